"""Saying which input a fault showed on, and what was special about it if we made it up."""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from ..compare.outputs import is_float
from ..core.outcome import Outcome
from ..core.recording import Array, Arrays, Case, Origin, Recording
from ..core.result import Fault, Goal, GoalState

_PROBLEM_WIDTH = 160


def placed(fault: Fault, case: Case, recording: Recording, so_far: Outcome) -> Fault:
    fault = fault.with_line(f"on {recording.describe(case)}")
    # The user's cases come first, and what fails on those needs no more explaining.
    if not case.origin or any(other.probe not in so_far.origins for other in so_far.faults):
        return fault
    line = f"only automatic probes show this. Here: {_special(case, case.origin)}"
    return fault.with_line(line, rule_out=_rule_out(case, case.origin, recording.cases[0]))


def doubted(fault: Fault, origin: Origin) -> str:
    """The star for a fault on an input that may be illegal."""
    return (
        f"the graph differs from the model on {origin.goal}, which the example does not show to "
        f"be legal ({_problem(fault)}). {origin.doubt}"
    )


def strayed(fault: Fault, case: Case) -> str:
    """The star for a NaN or another shape, in a step that is right from eager torch's state."""
    return (
        "a step went wrong from the backend's own state, which magnified rounding may explain. "
        f"On {case.name}: {_problem(fault)}"
    )


def undecided(case: Case) -> Goal:
    """The star for a small difference on an input that eager torch is slightly unsteady on."""
    assert case.origin is not None
    star = (
        f"the graph is slightly beyond the tolerance on the probe '{case.name}' "
        f"({case.origin.special}), but rounding may explain that: it changes the model's own "
        "result there too. To check it, give such an input in probes="
    )
    return Goal(case.origin.goal or case.name, GoalState.UNMET, star)


def _problem(fault: Fault) -> str:
    return fault.message.partition("\n")[0][:_PROBLEM_WIDTH]


def _special(case: Case, origin: Origin) -> str:
    # The ends of a mask or of a constant say nothing.
    arrays = {} if _is_about_size(origin) else _with_ends(case, origin)
    spans = [
        f"'{name}' is " + (f"{x.item():g}" if x.size == 1 else f"from {' to '.join(_ends(x))}")
        for name, x in arrays.items()
        if x.size == 1 or len(np.unique(x.ravel()[:999])) > 2
    ]
    return f"{origin.special} ({_first_two(spans)})" if spans else origin.special


def _rule_out(case: Case, origin: Origin, example: Case) -> str | None:
    if not origin.is_wide:
        return None
    if _is_about_size(origin):
        return (
            "if the axis never has that size, say so with Dim(..., min=, max=) in dynamic_shapes="
        )
    usual = {
        name: example.inputs[name]
        for name, values in _with_ends(case, origin).items()
        if _leaves_range(values, example.inputs[name])
    }
    if not (ends := {name: _ends(x) for name, x in usual.items()}):
        return "if the model never gets such values, give your own probes= and auto_probes=False"
    # Equal ends would pin the input to its dummy, and so hide every fault that it has.
    if constant := [n for n, x in usual.items() if (x == x.ravel()[:1]).all()]:
        return (
            f"if the model never gets such values, give the lowest and highest that it does get, "
            f"as ranges={{{constant[0]!r}: (low, high)}}. A constant example does not show them"
        )
    ranges = [f"{name!r}: ({', '.join(pair)})" for name, pair in ends.items()]
    return (
        "if the model never gets such values, declare those that it does get. The example has "
        f"ranges={{{_first_two(ranges)}}}"
    )


def _leaves_range(values: Array, usual: Array) -> bool:
    """Whether a range could rule these values out. That of a mask holds every other mask too."""
    if not (values.size and usual.size):
        return False
    is_mask = len(np.union1d(values, usual)) == 2 and len(np.unique(values)) == 2
    return not is_mask and bool(values.min() < usual.min() or values.max() > usual.max())


def _is_about_size(origin: Origin) -> bool:
    """Other values may also be tried at another size than the example's."""
    return origin.resizes and not origin.leaves_range


def _with_ends(case: Case, origin: Origin) -> Arrays:
    """The inputs that the probe changed, but for complex ones, which have no range."""
    return {n: case.inputs[n] for n in origin.changed if not np.iscomplexobj(case.inputs[n])}


def _ends(values: Array) -> list[str]:
    """Rounded outwards, so that they can be pasted."""
    values = values[values == values]
    ends = [float(values.min()), float(values.max())] if values.size else [0.0, 0.0]
    if is_float(values):
        contexts = (Context(3, ROUND_FLOOR), Context(3, ROUND_CEILING))
        ends = [float(c.create_decimal(end)) for c, end in zip(contexts, ends, strict=True)]
    return [f"{end:.12g}" for end in ends]


def _first_two(texts: list[str]) -> str:
    return ", ".join(texts[:2]) + (", ..." if texts[2:] else "")
