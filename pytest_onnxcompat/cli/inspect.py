"""The `inspect` subcommand: an ONNX file's versions, inputs, outputs and nodes."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ..core.recording import Graph
from ..core.text import one_line, plural
from ..graph.model import read_graph, read_model
from ..graph.nodes import node_table
from . import BadInput


def inspect(options: Namespace) -> int:
    print(*_lines(open_graph(options.model)), sep="\n")
    return 0


def open_graph(path: Path) -> Graph:
    try:
        return read_graph(path)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _lines(graph: Graph) -> Iterator[str]:
    model = read_model(graph.path)
    opsets = ", ".join(
        f"{o.version}" + (f" ({o.domain})" if o.domain else "") for o in model.opset_import
    )
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unnamed tool"
    yield one_line(
        f"{graph.path.name}: opset {opsets}, IR version {graph.ir_version}, written by {producer}"
    )
    for heading, values in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        yield f"{heading}:"
        yield from (f"  {one_line(f'{info.name} {info}')}" for info in values)
        if not values:
            yield "  none: the graph has no inputs, so it always computes the same result"
    nodes = node_table(model, {})
    yield f"{plural(len(nodes), 'node')}, {plural(len(model.graph.initializer), 'weight')}:"
    rows = [
        [
            one_line(text or "")
            for text in (n.op_type, n.name, ", ".join(map(str, n.outputs)), n.module, n.source)
        ]
        for n in nodes
    ]
    widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
