"""The declaration under which a graph is right: narrower or fixed axes, as `dynamic_shapes=`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.recording import Graph
from ...graph.axes import Axis
from ...model.arguments.call import Call
from .change import Change, Cost, Trial, one, source_of

_LARGEST_FACTOR = 64


@dataclass(frozen=True)
class _Sizes:
    """Those of one axis on each passing and each failing case. Axes that are one have the same."""

    good: tuple[int, ...]
    bad: tuple[int, ...]


def redeclared(declared: Sequence[Axis], axes: Sequence[Axis], call: Call) -> Change:
    """From the axes that the check declares to these. Any that is left out becomes fixed."""
    new, losses, rules = {(axis.input, axis.index): axis for axis in axes}, [], []
    for axis in declared:
        if (now := new.get((axis.input, axis.index))) is None:
            losses.append(f"{axis} is fixed at {call.tensors[axis.input].shape[axis.index]}")
        elif now != axis:
            words = [f"a multiple of {now.factor}"] if now.factor > 1 else []
            words += [f"at least {now.least * now.factor}"] if now.least > axis.least else []
            words += [f"at most {now.most * now.factor}"] if now.most else []
            rules.append(" and ".join(words))
            losses.append(f"{axis} must be {rules[-1]}")
    price = ", and ".join(losses[:2]) + (
        f", and likewise for {len(losses) - 2} more" if losses[2:] else ""
    )
    if len(axes) < len(declared):
        return one("fix sizes", price, Cost.FIXED, axes=axes)
    what = f"declare narrower axes ({'; '.join(dict.fromkeys(rules))})"
    return one(what, price, Cost.NARROWER, axes=axes)


def narrower(
    axes: Sequence[Axis], trial: Trial, call: Call, first: Graph | None
) -> Iterator[list[Axis]]:
    """Without the axes that the export froze, or with a rule that keeps out the failing sizes.

    `first` is the check's own graph, which knows torch's guards even where the trial's does not.
    """
    graph, faults = trial.prepared.graph, trial.cell.faults
    if graph is None:  # torch's refusal may say which axes the model has fixed
        static = faults[0].static_axes
        rest = [a for a in axes if (a.index, call.tensors[a.input].shape[a.index]) not in static]
        rest = [axis for axis in rest if axis.symbol not in static]
        yield from [rest] if rest and rest != list(axes) else ()
        return
    varying = [axis for axis in axes if not _is_frozen(axis, graph)]
    if varying != list(axes) and (trial.change.captures or not trial.parts):
        yield varying
        return
    cases = {case.name: case for p in trial.parts for case in (*p.cases, *p.second_round)}
    failing = [cases.get(fault.probe or "") for fault in faults]
    passing = [
        cases[name] for name in {o.probe for o in trial.cell.outputs} - {f.probe for f in faults}
    ]
    # Narrowing would hide a fault that is about values, and cannot rule out the user's own probes.
    origins = [case and case.origin for case in failing]
    if not passing or not all(o and o.resizes and not o.leaves_range for o in origins):
        return

    def sizes_in(some: Sequence[Any], axis: Axis) -> tuple[int, ...]:
        return tuple(case.inputs[axis.input].shape[axis.index] for case in some)

    seen = [_Sizes(sizes_in(passing, axis), sizes_in(failing, axis)) for axis in axes]
    # A rule goes by the name of the first axis with these sizes.
    named = [
        replace(axis, declared=None, symbol=_symbol(axes[seen.index(sizes)]))
        for axis, sizes in zip(axes, seen, strict=True)
    ]
    for factor in range(2, _LARGEST_FACTOR + 1):
        divisible = (
            s for s in seen if {*s.good} != {factor} and not any(n % factor for n in s.good)
        )
        if chosen := _culprits({s: [n % factor > 0 for n in s.bad] for s in divisible}):
            yield [
                _multiples(new, factor) if sizes in chosen else axis
                for axis, new, sizes in zip(axes, named, seen, strict=True)
            ]
            break
    if chosen := _culprits({s: [not min(s.good) <= n <= max(s.good) for n in s.bad] for s in seen}):
        yield [
            _within_good(new, sizes, first or graph) if sizes in chosen else axis
            for axis, new, sizes in zip(axes, named, seen, strict=True)
            if sizes not in chosen or len({*sizes.good}) > 1
        ]


def declaration(axes: Sequence[Axis], call: Call) -> str:
    """The source code of a `dynamic_shapes=` with these axes."""
    paths, tree = {name: path for path, name in call.names.items()}, dict[Any, Any]()
    for axis in axes:
        branch = tree
        for key in paths[axis.input]:
            branch = branch.setdefault(key if isinstance(key, int) else str(key), {})
        branch[axis.index] = axis

    def spelled(value: Any) -> str:
        if isinstance(value, Axis):
            return dim(value)
        return "{" + ", ".join(f"{source_of(k)}: {spelled(v)}" for k, v in value.items()) + "}"

    return spelled(tree) if tree else "None"


def _is_frozen(axis: Axis, graph: Graph) -> bool:
    """torch may also give a size that it has frozen a name, such as "5"."""
    info = graph.input(axis.input)
    return bool(info and info.shape and str(info.shape[axis.index]).isdecimal())


def _culprits(breaks_rule: dict[_Sizes, list[bool]]) -> set[_Sizes]:
    """The axes that account for the failing cases. None unless each case breaks the rule."""
    by_case = zip(*breaks_rule.values(), strict=True)
    broken = [
        {s for s, breaks in zip(breaks_rule, case, strict=True) if breaks} for case in by_case
    ]
    if not all(broken):
        return set()
    # Where several axes move at once, only those count that have also failed by themselves.
    alone = set[_Sizes]().union(*(each for each in broken if len(each) == 1))
    return alone if all(each & alone for each in broken) else alone.union(*broken)


def _multiples(axis: Axis, factor: int) -> Axis:
    least, most = -(-axis.least * axis.factor // factor), axis.most and axis.most * axis.factor
    return replace(axis, factor=factor, offset=0, least=least, most=most and most // factor)


def _within_good(axis: Axis, sizes: _Sizes, graph: Graph) -> Axis:
    if min(sizes.bad) < min(sizes.good):
        axis = replace(axis, least=min(sizes.good) // axis.factor)
    if max(sizes.bad) > max(sizes.good):  # the exporter may know just where the limit is
        place = axis.input, axis.index
        too_large = min(size for size in sizes.bad if size > max(sizes.good))
        limits = [guard.size - 1 for guard in graph.guards if guard[:2] == place]
        limits.append(graph.narrowed.get(place, 0))
        most = max([*sizes.good, *(limit for limit in limits if limit < too_large)])
        axis = replace(axis, most=most // axis.factor)
    return axis


def dim(axis: Axis) -> str:
    if isinstance(axis.declared, str):
        return source_of(axis.declared)
    ends = [f"{end}={size}" for end, size in (("min", axis.least), ("max", axis.most)) if size]
    if axis.symbol is None:
        hint = f"torch.export.Dim.{'AUTO' if axis.may_be_fixed else 'DYNAMIC'}"
        return f"{hint}({', '.join(ends)})" if ends else hint
    dim = f"torch.export.Dim({', '.join([source_of(axis.symbol), *ends])})"
    dim = dim if axis.factor == 1 else f"{axis.factor} * {dim}"
    return f"{dim} {'+' if axis.offset > 0 else '-'} {abs(axis.offset)}" if axis.offset else dim


def _symbol(axis: Axis) -> str:
    names = (axis.symbol or "", f"{axis.input}_{axis.index}", f"size_{axis.index}")
    return next(filter(str.isidentifier, names))
