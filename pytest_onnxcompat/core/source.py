"""This package's own source, for a user to run without the package."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_FOLDER = Path(__file__).parents[1]


def standalone(module: str) -> str:
    """The module's code, followed by all that it uses of this package in place of those imports.

    Only the imports at the top of a file are followed, and those that nothing uses are left out.
    """
    needs = _Needs()
    own = [s for s in ast.parse(module).body if not isinstance(s, ast.Import | ast.ImportFrom)]
    for statement in own:
        needs.follow(statement, module, "")
    texts = [*(_text(statement, module) for statement in own), "\n".join(needs.constants)]
    parts = dict.fromkeys([needs.import_lines(), *texts, *needs.definitions])
    return "from __future__ import annotations\n\n" + "\n\n\n".join(filter(None, parts)) + "\n"


class _Needs:
    def __init__(self) -> None:
        self.constants: dict[str, None] = {}  # each after those that it uses
        self.definitions: dict[str, None] = {}
        self._modules: set[str] = set()
        self._names: dict[str, set[str]] = defaultdict(set)  # by the module that they are from
        self._seen: set[tuple[str, str]] = set()

    def follow(self, statement: ast.stmt, source: str, package: str) -> None:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._add(node.id, source, package)

    def import_lines(self) -> str:
        lines = [f"import {alias}" for alias in sorted(self._modules)]
        lines += [f"from {m} import {', '.join(sorted(n))}" for m, n in sorted(self._names.items())]
        standard = [x for x in lines if x.split()[1].partition(".")[0] in sys.stdlib_module_names]
        return "\n".join([*standard, "", *(x for x in lines if x not in standard)]).strip()

    def _add(self, name: str, source: str, package: str) -> None:
        if (name, source) in self._seen or not (statement := _statements(source).get(name)):
            return
        self._seen.add((name, source))
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            self.follow(statement, source, package)
            is_constant = isinstance(statement, ast.Assign | ast.AnnAssign)
            (self.constants if is_constant else self.definitions)[_text(statement, source)] = None
            return
        alias = ast.unparse(next(a for a in statement.names if (a.asname or a.name) == name))
        if isinstance(statement, ast.Import):
            self._modules.add(alias)
            return
        module = resolve_name("." * statement.level + (statement.module or ""), package)
        top, *path = module.split(".")
        if top == _FOLDER.name:
            text = _FOLDER.joinpath(*path).with_suffix(".py").read_text("utf-8")
            self._add(name, text, module.rpartition(".")[0])
        else:
            self._names[module].add(alias)


@cache
def _statements(source: str) -> dict[str, ast.stmt]:
    """By the name that each binds."""
    found: dict[str, ast.stmt] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name for alias in statement.names]
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = [statement.name]
        else:
            nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            names = [node.id for node in nodes if isinstance(node.ctx, ast.Store)]
        found |= dict.fromkeys(names, statement)
    return found


def _text(statement: ast.stmt, source: str) -> str:
    """With the decorators and comments above it."""
    lines, start = source.split("\n"), statement.lineno - 1
    while start and lines[start - 1].startswith(("#", "@")):
        start -= 1
    return "\n".join(lines[start : statement.end_lineno])
