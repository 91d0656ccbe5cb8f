"""Every intermediate value of an eager run, with the module and line that made it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ...core.recording import Step, Trace
from ...graph.nodes import users_line
from ..arguments.arrays import output_leaves, to_array
from ..arguments.call import Tensors
from .hooks import Args, FunctionHook, Kwargs, tracking_modules
from .runs import Eager
from .tensors import tensor_leaves

_MOST_BYTES = 2 << 30


class _Recorder:
    def __init__(self, eager: Eager) -> None:
        self.steps: list[Step] = []
        self.running: list[str] = []  # the modules that are being called, the innermost last
        self._classes = eager.module_classes
        # By id, each tensor with its last step. Holding the tensor keeps its id from being reused.
        self._latest: dict[int, tuple[torch.Tensor, int]] = {}
        self._bytes = 0

    def call(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        operands = tensor_leaves((args, kwargs))
        versions = list(map(_version, operands))
        result = func(*args, **kwargs)
        written = [t for t, old in zip(operands, versions, strict=True) if _version(t) != old]
        # Writing through a view gives its base a new value too.
        written += [tensor._base for tensor in written if tensor._base is not None]
        fresh = [new for new in tensor_leaves(result) if all(new is not t for t in operands)]
        parents = tuple(i for t in [*operands, *written] if (i := self.step_of(t)) is not None)
        for tensor in [*written, *fresh]:
            self._record(name, tensor, parents)
        return result

    def step_of(self, tensor: torch.Tensor) -> int | None:
        return self._latest[id(tensor)][1] if id(tensor) in self._latest else None

    def _record(self, function: str, tensor: torch.Tensor, parents: tuple[int, ...]) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return
        self._bytes += tensor.nbytes
        if self._bytes > _MOST_BYTES:
            raise MemoryError("the model's intermediate values take more than 2 GB")
        module = self.running[-1] if self.running else ""
        module_class = self._classes[module] if self.running else None
        self._latest[id(tensor)] = tensor, len(self.steps)
        frames = list(_frames_of_the_model())
        source, callers = users_line(reversed(frames)), frozenset(users_line([f]) for f in frames)
        self.steps.append(
            Step(function, to_array(tensor), parents, module, module_class, source, callers)
        )


def record_trace(eager: Eager, tensors: Tensors) -> Trace:
    recorder = _Recorder(eager)
    inputs = eager.call.with_copies(tensors)
    modules = tracking_modules(eager.module_names, recorder.running, called=set())
    with eager.prepared(), eager.inference(tensors), modules, FunctionHook(recorder.call):
        outputs = eager.model(*inputs.args, **inputs.kwargs)
    steps = {name: recorder.step_of(leaf) for name, (_, leaf) in output_leaves(outputs).items()}
    return Trace(recorder.steps, {name: step for name, step in steps.items() if step is not None})


def _frames_of_the_model() -> Iterator[tuple[str, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is record_trace.__code__:
            return
        yield frame.f_code.co_filename, line


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
