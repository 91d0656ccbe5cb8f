"""A built-in backend as source code that needs only its runtime, for a reproducer or a remedy.

The backend's module has a function `_load(path, feed, enter, **options)`, made of the functions
that the backend itself calls. It is printed with all that it uses of that module.
"""

from __future__ import annotations

import ast
import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence

from ..core.result import Cell
from .base import Backend, Feed
from .builtin import BuiltinBackend, is_our_own

_LOAD = '''\
def load(path, feed, enter=lambda stage: None):
    """Build the graph for such a feed. Returns a function from a feed to a list of arrays."""
    return _load(
        str(path),
        feed,
        enter,
{options}    )
'''


def load_source(backend: Backend, cell: Cell, feeds: Sequence[Feed] = ()) -> str | None:
    """A module that defines `load(path, feed)`. None if the class is a project's own."""
    if not isinstance(backend, BuiltinBackend) or not is_our_own(backend):
        return None
    # As JSON's types and through `ascii`, so that no option can be code.
    options = json.loads(json.dumps(backend._load_options(cell, feeds), default=_plain))
    lines = "".join(f"        {name}={value!a},\n" for name, value in options.items())
    source = inspect.getsource(sys.modules[type(backend).__module__])
    return "\n\n\n".join([*_with_all_it_uses("_load", source), _LOAD.format(options=lines)])


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _with_all_it_uses(name: str, source: str) -> Iterator[str]:
    """The imports, and then the definitions in the module's order."""
    statements, lines = ast.parse(source).body, source.splitlines()
    definitions = {name: statement for statement in statements for name in _defined(statement)}
    used, pending = set[str](), {name}
    while pending:
        used.add(name := pending.pop())
        if name in definitions:
            pending |= {n.id for n in ast.walk(definitions[name]) if isinstance(n, ast.Name)} - used
    imports = [s for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
    for statement in imports:
        statement.names = [alias for alias in statement.names if alias.name in used]
    yield "\n".join(ast.unparse(statement) for statement in imports if statement.names)
    for statement in statements:
        if used.intersection(_defined(statement)):
            first = min(s.lineno for s in [statement, *getattr(statement, "decorator_list", ())])
            yield "\n".join(lines[first - 1 : statement.end_lineno])


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Assign):
        names = (node for target in statement.targets for node in ast.walk(target))
        return [node.id for node in names if isinstance(node, ast.Name)]
    return [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else []
