"""Which provider of onnxruntime took which nodes."""

from __future__ import annotations

from collections import Counter

from ..backends.base import Placement
from ..backends.ort import CPU
from ..core.outcome import Outcome
from ..core.recording import Graph
from ..core.text import plural
from ..graph.model import read_model
from ..graph.nodes import node_table

_PLACES_SHOWN = 5


def with_placement(outcome: Outcome, placement: Placement, graph: Graph) -> Outcome:
    """The counts are of the optimised graph, and are summed over a model's graphs."""
    counts = Counter({provider: len(nodes) for provider, nodes in placement.items()})
    outcome += Outcome(placement=dict(counts + Counter(outcome.placement)))
    if not counts[CPU] or next(iter(placement)) == CPU:
        return outcome
    modules = {node.name: node.module for node in node_table(read_model(graph.path), graph.modules)}
    places = Counter(
        f"{operator} in {modules[name]}" if modules.get(name) else operator
        for name, operator in placement[CPU]
    )
    shown = [f"{n} {place}" for place, n in places.most_common(_PLACES_SHOWN)]
    note = (
        f"{counts[CPU]} of {plural(counts.total(), 'node')} fell back to the CPU: "
        f"{', '.join(shown)}{', ...' if len(shown) < len(places) else ''}"
    )
    return outcome + Outcome(notes=(note,))
