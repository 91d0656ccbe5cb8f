"""Tracing an eager run, so that any stretch of it can be run again on other values.

Each step is a pure function of earlier steps. An operator that writes in place gets a copy to write
to, and a view that has been written through is read anew from its storage.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...core.trace import INPUT, Place, Sample, Step, positions
from ..arguments.arrays import output_leaves, to_array
from ..arguments.call import Tensors
from .hooks import Args, FunctionHook, Kwargs, calling_line, tracking_modules
from .limits import NO_LIMIT
from .replay import Call, Operand, TorchTrace, each_operand
from .runs import Eager
from .tensors import dense_tensors, is_dense

_KEPT_BYTES = 128 << 20  # of values. Further ones are computed again if they are needed
_FEW = 32  # elements, up to which a constant operand counts as numbers, and not as weights
_READS = ("local_scalar_dense", "equal", "allclose")
# Beside views, these are sums of products, or only move values.
_LINEAR = frozenset(
    {"add", "addcmul", "addmm", "baddbmm", "bmm", "convolution", "mean", "mm", "mul", "neg", "rsub"}
    | {"sub", "sum", "native_batch_norm", "native_batch_norm_legit_no_training", "avg_pool2d"}
    | {"adaptive_avg_pool2d", "upsample_bilinear2d", "upsample_nearest2d", "cat", "clone", "copy"}
    | {"constant_pad_nd", "embedding", "flip", "index", "index_select", "repeat", "roll", "stack"}
)


class _Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    flags: tuple[bool, bool]  # `conj` and its `imag` change no element, and only set these

    @staticmethod
    def of(tensor: torch.Tensor) -> _Layout:
        offset, flags = int(tensor.storage_offset()), (tensor.is_conj(), tensor.is_neg())
        return _Layout(tensor.dtype, (*tensor.shape,), tensor.stride(), offset, flags)

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        typed = memory if memory.dtype == self.dtype else memory.view(self.dtype)
        view = typed.as_strided(self.shape, self.strides, self.offset)
        return view.conj() if self.flags[0] else view


@dataclass
class _Storage:
    """The steps that hold a storage's present values."""

    whole: _Layout  # that of a step which has them all
    views: dict[_Layout, int] = field(default_factory=dict)


def record_trace(eager: Eager, tensors: Tensors) -> TorchTrace:
    """For inputs that the model is known to take."""
    tracer = _Tracer(eager, tensors)
    outputs = output_leaves(eager.run_bounded(tensors, tracer, NO_LIMIT))
    steps = {name: tracer.step_of(leaf) for name, (_, leaf) in outputs.items()}
    trace = tracer.trace
    for name, step in steps.items():
        if step is not None:  # that of the copy which each output gets, or else its own
            own = trace.steps[step]
            trace.outputs[name] = own.parents[0] if own.operator == "clone" else step
    return trace


class _Tracer:
    def __init__(self, eager: Eager, given: Tensors) -> None:
        self.trace = TorchTrace()
        self._eager, self._given = eager, given
        self._classes = eager.module_classes
        self._running: list[str] = []  # the modules that are being called, the innermost last
        self._storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()
        self._bytes = 0
        self._function = ""  # that Python has called. TorchScript calls operators alone

    @contextlib.contextmanager
    def start(self, tensors: Tensors) -> Iterator[None]:
        for name, tensor in tensors.items():
            step = self.trace.inputs[name] = self._add(Step(INPUT, (), _sample(tensor)), tensor)
            self.trace.kept[step] = self._given[name]  # the model may write to its own copy
            self._assign(tensor, step)
        modules = tracking_modules(self._eager.module_names, self._running, called=set())
        with modules, FunctionHook(self._on_function):
            yield

    def _on_function(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        # Some reads go through no operator.
        if name in ("tolist", "numpy", "__array__") and is_dense(args[0]):
            storage = self._storages.get(args[0].untyped_storage())
            self._assume([storage.views[storage.whole]] if storage else [])
        self._function = name
        try:
            return func(*args, **kwargs)
        finally:
            self._function = ""

    def handle(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        traits = _traits(func)
        steps = {id(t): self.step_of(t) for t in dense_tensors([*args, *kwargs.values()])}
        parents = tuple(dict.fromkeys(step for step in steps.values() if step is not None))
        if not parents or name.endswith("_like") or name.startswith("new_") or traits.reshapes_self:
            return func(*args, **kwargs)
        given = (args[at] if at < len(args) else kwargs.get(key) for at, key in traits.written)
        written = dense_tensors(list(given))
        before = [self._before_writing(tensor) for tensor in written]

        def recorded(tensor: torch.Tensor) -> Operand:
            is_written = any(tensor is other for other in written)
            if (step := steps[id(tensor)]) is not None:
                return Operand(step, None, is_written)
            return Operand(None, (tensor.clone() if is_written else tensor).detach(), is_written)

        call = Call(name, func, *each_operand(recorded, args, kwargs, torch.Tensor))
        result = func(*args, **kwargs)
        if name in _READS:
            self._assume(parents)
        step = self._step(name, call, parents, traits)
        for position, tensor in enumerate(dense_tensors(result)):
            storage = self._storages.get(tensor.untyped_storage())
            if written or not storage or _Layout.of(tensor) not in storage.views:
                made = self._add(replace(step, sample=_sample(tensor)), tensor, call, position)
                old = next((b for t, b in zip(written, before, strict=True) if t is tensor), None)
                self._assign(tensor, made, old)
        return result

    def step_of(self, tensor: Any) -> int | None:
        """None for a constant."""
        storage = self._storages.get(tensor.untyped_storage()) if is_dense(tensor) else None
        if storage is None:
            return None
        if (layout := _Layout.of(tensor)) not in storage.views:
            whole, size = storage.views[storage.whole], tensor.untyped_storage().nbytes()
            read = functools.partial(_read, size, storage.whole, layout)
            step = Step("view", (whole,), _sample(tensor), self._place("view"), is_view=True)
            call = Call("view", read, (Operand(whole),), {})
            storage.views[layout] = self._add(replace(step, is_linear=True), tensor, call)
        return storage.views[layout]

    def _before_writing(self, tensor: torch.Tensor) -> tuple[_Layout, Operand]:
        """What is in its storage now. The values that were kept from there are about to change."""
        if storage := self._storages.get(tensor.untyped_storage()):
            for step in set(storage.views.values()) - set(self.trace.inputs.values()):
                self.trace.kept.pop(step, None)
            return storage.whole, Operand(storage.views[storage.whole])
        memory = _memory_of(tensor)
        return _Layout.of(memory), Operand(None, None if _fills(tensor) else memory.clone())

    def _assign(
        self, tensor: torch.Tensor, step: int, before: tuple[_Layout, Operand] | None = None
    ) -> None:
        key, layout = tensor.untyped_storage(), _Layout.of(tensor)
        if before and not _fills(tensor):
            (whole, old), memory = before, _memory_of(tensor)
            write = functools.partial(_written, key.nbytes(), whole, layout)
            parents = (step,) if old.step is None else (old.step, step)
            merged = Step("copy", parents, _sample(memory), self._place("copy"), is_linear=True)
            step_of_all = self._add(merged, memory, Call("copy", write, (old, Operand(step)), {}))
            self._storages[key] = _Storage(flat := _Layout.of(memory), {flat: step_of_all})
        elif before or key not in self._storages:
            self._storages[key] = _Storage(layout)
        self._storages[key].views[layout] = step

    def _step(self, name: str, call: Call, parents: tuple[int, ...], traits: _Traits) -> Step:
        """All but its sample."""
        constants = [o.constant for o in call.operands if o.constant is not None]
        small = [c for c in constants if c.numel() <= _FEW and not c.is_complex()]
        scalars = [x for at, key in traits.numbers if (x := call.argument(at, key)) is not None]
        numbers = [float(x) for x in scalars if isinstance(x, int | float)]
        numbers += [x for constant in small for x in constant.double().flatten().tolist()]
        lone = [float(constant) for constant in small if constant.numel() == 1]
        plain = [x for x in (*call.args, *call.kwargs.values()) if not _may_hold_sizes(x)]
        divisor = call.argument(1, "other")
        is_division = name == "div" and not call.kwargs.get("rounding_mode")
        is_linear = traits.is_view or name in _LINEAR
        is_linear |= is_division and getattr(divisor, "step", None) is None
        is_linear |= name == "to_copy" and call.kwargs.get("dtype") in (torch.float, torch.double)
        return Step(
            name,
            parents,
            self.trace.steps[parents[0]].sample,
            self._place(name),
            tuple(numbers),
            sum(map(torch.numel, constants)),
            (str(call.func), *map(str, plain), *lone) if not traits.is_view else name,
            traits.is_view,
            is_linear,
            traits.is_elementwise or name == "to_copy",
            traits.has_varying_shape and (name != "index" or call.has_a_mask(self.trace.steps)),
        )

    def _add(
        self, step: Step, tensor: torch.Tensor, call: Call | None = None, position: int = 0
    ) -> int:
        trace, number = self.trace, len(self.trace.steps)
        trace.steps.append(step)
        trace.results.append((call, position))
        trace.dtypes.append(tensor.dtype)
        self._bytes += 0 if step.is_view else tensor.nbytes
        if self._bytes <= _KEPT_BYTES:
            trace.kept[number] = tensor
        return number

    def _assume(self, steps: Sequence[int]) -> None:
        for step in steps:
            self.trace.steps[step] = replace(self.trace.steps[step], is_assumed=True)
            self.trace.read.add(step)

    def _place(self, operator: str) -> Place:
        module = self._running[-1] if self._running else ""
        module_class = self._classes[module] if self._running else None
        return Place(module, module_class, calling_line(), self._function or operator)


class _Traits(NamedTuple):
    written: tuple[tuple[int, str], ...]  # the arguments that it writes to, by position and name
    # Those that may be numbers to compute with, unlike an axis.
    numbers: tuple[tuple[int, str], ...]
    is_view: bool
    is_elementwise: bool
    has_varying_shape: bool
    reshapes_self: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    arguments = list(enumerate(func._schema.arguments)) if hasattr(func, "_schema") else []
    tags = getattr(func, "tags", ())
    kinds = ("Tensor", "number", "float")
    return _Traits(
        tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write),
        tuple((at, a.name) for at, a in arguments if any(k in str(a.type) for k in kinds)),
        getattr(func, "is_view", False) or func.__name__.startswith(("_unsafe_view", "unsafe_")),
        torch.Tag.pointwise in tags,
        torch.Tag.dynamic_output_shape in tags,
        torch.Tag.inplace_view in tags,
    )


def _may_hold_sizes(argument: Any) -> bool:
    return isinstance(argument, Operand | list | tuple) or callable(argument)


def _sample(tensor: torch.Tensor) -> Sample:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    try:
        picked = to_array(tensor.take(_positions(tensor.numel(), tensor.device)), copy=False)
    except (RuntimeError, TypeError):  # a type that `take` or NumPy lacks, such as float8
        return Sample(str(tensor.dtype), (*tensor.shape,), positions(0))
    return Sample(picked.dtype.name, (*tensor.shape,), picked)


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(positions(size)).to(device)


def _fills(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def _laid_out(size: int, layout: _Layout, values: torch.Tensor) -> torch.Tensor:
    memory = values.new_zeros(size // values.element_size())
    layout.within(memory).copy_(values)
    return memory


def _read(size: int, whole: _Layout, part: _Layout, values: torch.Tensor) -> torch.Tensor:
    return part.within(_laid_out(size, whole, values))


def _written(
    size: int, whole: _Layout, part: _Layout, old: torch.Tensor, new: torch.Tensor
) -> torch.Tensor:
    memory = _laid_out(size, whole, old)
    part.within(memory).copy_(new)
    return memory if memory.dtype == part.dtype else memory.view(part.dtype)
