"""How a graph's interface differs from an earlier one, and whether that breaks a caller."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .outcome import Outcome
from .result import Cause, Fault, Interface, Stage, Symptom, TensorInfo

LAST_GRAPH = "decode"  # of a model that is several
_NONE = "none"
_HALVED = {("float32", "float16"), ("float32", "bfloat16")}


@dataclass(frozen=True)
class Change:
    what: str  # such as "input 'x'" or "opset"
    before: str
    after: str
    breaks: bool = True

    def __str__(self) -> str:
        return f"{self.what}: {self.before} -> {self.after}"


def interface_changes(
    before: Interface, after: Interface, *, between_files: bool = False
) -> list[Change]:
    """One file is often a conversion of another, so what a conversion brings does not break."""
    old, new = ({**side.earlier, LAST_GRAPH: side} for side in (before, after))
    changes = [Change("graphs", ", ".join(old), ", ".join(new))]
    for name in filter(new.__contains__, old):
        where = f" in the {name} graph" if before.earlier else ""
        of_graph = _of_graph(old[name], new[name], between_files)
        changes += [replace(change, what=change.what + where) for change in of_graph]
    return [change for change in changes if change.before != change.after]


def findings(changes: Iterable[Change], against: str) -> Outcome:
    """A fault for each change that breaks a caller, and a warning for each other."""
    found = Outcome()
    for change in changes:
        text = f"the interface differs from {against} in its {change}"
        fault = Fault(Stage.VALIDATE, Cause.ERROR, text, about=change.what)
        fault = replace(fault, symptom=Symptom.UNMATCHED)
        found += Outcome(faults=(fault,)) if change.breaks else Outcome(warnings=(text,))
    return found


def without_axis_names(interface: Interface) -> Interface:
    """Exporters make up the names of dynamic axes, and a caller does not see them."""
    return replace(
        interface,
        inputs=tuple(map(_unnamed, interface.inputs)),
        outputs=tuple(map(_unnamed, interface.outputs)),
        earlier={name: without_axis_names(each) for name, each in interface.earlier.items()},
    )


def _unnamed(info: TensorInfo) -> TensorInfo:
    shape = info.shape and tuple(size if isinstance(size, int) else None for size in info.shape)
    return replace(info, shape=shape)


def _of_graph(before: Interface, after: Interface, between_files: bool) -> Iterator[Change]:
    yield from _of_tensors("input", before.inputs, after.inputs, between_files)
    yield from _of_tensors("output", before.outputs, after.outputs, between_files)
    for domain in sorted({*before.opsets, *after.opsets}):
        old, new = before.opsets.get(domain, 0), after.opsets.get(domain, 0)
        what = "opset" if domain == "ai.onnx" else f"opset of {domain}"
        breaks = new > old and not (between_files and not old)
        yield Change(what, str(old or _NONE), str(new or _NONE), breaks)
    old, new = before.ir_version, after.ir_version
    yield Change("IR version", str(old), str(new), new > old and not between_files)


def _of_tensors(
    kind: str, before: Sequence[TensorInfo], after: Sequence[TensorInfo], between_files: bool
) -> Iterator[Change]:
    old, new = ({info.name: _unnamed(info) for info in side} for side in (before, after))
    # A name that is gone was renamed if a new one stands in its place.
    successors = {name: name for name in old if name in new}
    successors |= {a: b for a, b in zip(old, new, strict=False) if a not in new and b not in old}
    for name, info in old.items():
        what = f"{kind} '{name}'"
        if name not in successors:
            yield Change(what, str(info), _NONE)
            continue
        now = new[successors[name]]
        yield Change(f"name of {what}", name, now.name)
        is_retyped = info.dtype != now.dtype
        breaks = is_retyped and not (between_files and (info.dtype, now.dtype) in _HALVED)
        breaks = breaks or _is_reshaped(info, now) or (kind == "input" and _is_narrowed(info, now))
        # Tools state more or less of an output's shape. Between files the real ones are compared.
        if breaks or is_retyped or kind == "input" or not between_files:
            yield Change(what, str(info), str(now), breaks)
    for name, info in new.items():
        if name not in successors.values():  # a caller may well unpack all of the outputs
            yield Change(f"{kind} '{name}'", _NONE, str(info))
    first, then = (", ".join(n for n in side if n in old and n in new) for side in (old, new))
    yield Change(f"order of {kind}s", first, then)


def _is_reshaped(before: TensorInfo, after: TensorInfo) -> bool:
    """Whether no tensor has both shapes."""
    if before.shape is None or after.shape is None:
        return False
    sizes = zip(before.shape, after.shape, strict=False)
    return len(before.shape) != len(after.shape) or any(
        None not in (old, new) and old != new for old, new in sizes
    )


def _is_narrowed(before: TensorInfo, after: TensorInfo) -> bool:
    """Whether the rank or a size was open, and is fixed."""
    if before.shape is None or after.shape is None:
        return after.shape is not None
    sizes = zip(before.shape, after.shape, strict=False)
    return any(old is None and new is not None for old, new in sizes)
