"""A change as text: the lines to paste into the test, and remedy.py for production."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields

from ...backends.standalone import load_source
from ...core.row import Row
from ...core.source import standalone
from ...transforms.builtin import BUILT_IN, LOWERING, OUR_OWN
from ...transforms.chain import Transform
from .change import WITHOUT_GRADIENTS, Change, Trial, keywords_of, source_of
from .trials import Trials

# All that the functions of remedy.py may use.
IMPORTS = """
import contextlib
import tempfile
from pathlib import Path
import torch
from pytest_onnxcompat.export.plain import Wrapper, capture, decomposed, in_order
from pytest_onnxcompat.export.plain import tensors_in, with_floats_as
from pytest_onnxcompat.model.eager.holdings import modules_behind
from pytest_onnxcompat.transforms.builtin import MayMiss, fold, fp16, inlined, int8, ir9, slim
"""
_DOCSTRING = '"""A remedy, as it was tried. Copy this file into your project, to use it there."""'


def pasted_lines(change: Change, trials: Trials) -> str:
    """Decorators for the test, then statements, then keywords for the check."""
    keywords = trials.retry.keywords(change) if trials.retry else {}
    if change.keep or change.transforms:
        steps = [_spelled(transform, trials) for transform in trials.chain_with(change)]
        keywords["transform"] = f"[{', '.join(steps)}]" if steps[1:] else steps[0]
    lines = sorted(change.statements, key=lambda line: line != WITHOUT_GRADIENTS)
    lines.append(", ".join(f"{name}={value}" for name, value in keywords.items()))
    cell, backend = trials.failed.cell, trials.backend_with(change)
    if change.options and Row.of(cell).is_from_test:
        name = source_of(cell.backend.partition("==")[0])
        lines.insert(0, f"@pytest.mark.onnx_options({name}, {keywords_of(change.options)})")
    elif change.options:
        given = {
            option.name: getattr(backend, option.name)
            for option in fields(backend)
            if getattr(backend, option.name) != option.default and option.name[0] != "_"
        }
        lines.append(f"{type(backend).__name__}({keywords_of(given)})")
    return "\n".join(filter(None, lines))


def remedy_py(trial: Trial, export: str, trials: Trials) -> str | None:
    """`export` is the source of what it does to the model and its export."""
    change, own = trial.change, export
    if change.inlined:  # the test takes it in this form
        call = f"inlined(source, target, feeds, {source_of(list(change.inlined))})"
        own += function("inline(source, target, feeds=())", [call])
    if change.keep or change.transforms:
        own += function("transform(source, target, feeds)", _transforming(trial, trials))
    parts = [standalone(IMPORTS + own)] if own else []
    if change.options:
        parts.append(
            load_source(trials.backend_with(change), trial.cell, trials.failed.feeds) or ""
        )
    return "\n\n".join([_DOCSTRING, *parts]) if parts else None


def function(signature: str, body: Iterable[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(body), "    ") + "\n"


def _spelled(transform: Transform, trials: Trials) -> str:
    name, options = transform.name, transform.options
    if {**BUILT_IN, **trials.failed.transforms}.get(name) is not transform.function:
        return name  # it is a function in the test, or in remedy.py
    return source_of({name: options} if options else name)


def _transforming(trial: Trial, trials: Trials) -> Iterator[str]:
    """The whole chain, as far as it is made of our transforms on either side of the change."""
    chain = trials.chain_with(trial.change)
    is_lowering = [t.name in LOWERING and t.function in OUR_OWN for t in chain]
    changed = is_lowering.index(True) if trial.change.keep else len(chain) - 1
    theirs = [at for at, transform in enumerate(chain) if transform.function not in OUR_OWN]
    start = max((at + 1 for at in theirs if at < changed), default=0)
    end = min((at for at in theirs if at > changed), default=len(chain))
    steps = chain[start:end]
    is_exported = not trials.failed.is_of_a_file
    source = "the result of your own transform" if start else "the graph"
    yield f'"""Read {source} from the file `source`, and write the file `target`.\n'
    if any(step.name == "int8" for step in steps):
        yield "`feeds` are for calibration: dicts of NumPy arrays, by the graph's input names."
        inputs = "its data=" if trial.parts[-1].has_data else "its example and probes"
        yield f"The check used {inputs}."
    else:
        yield "`feeds` is not used."
    if is_exported and any(step.options.get("keep") for step in steps):
        yield "Export as the check does, since the names of the nodes depend on that."
    yield from ["Your own further transforms come after this."] * (end < len(chain))
    yield '"""'
    paths = [
        "Path(source)",
        *(f'Path(folder, "{n}.onnx")' for n in range(1, len(steps))),
        "Path(target)",
    ]
    calls = [_call(step, paths[n : n + 2], len(trial.parts) > 1) for n, step in enumerate(steps)]
    if calls[1:]:
        yield "with tempfile.TemporaryDirectory() as folder:"
    yield textwrap.indent("\n".join(calls), "    " if calls[1:] else "")


def _call(step: Transform, paths: Sequence[str], is_for_several_graphs: bool) -> str:
    options = {name: source_of(list(value)) for name, value in step.options.items()}
    if is_for_several_graphs and "keep" in options:
        options["keep"] = f"list(map(MayMiss, {options['keep']}))"
    arguments = [*paths, "feeds", *(f"{name}={value}" for name, value in options.items())]
    return f"{step.function.__name__}({', '.join(arguments)})"
