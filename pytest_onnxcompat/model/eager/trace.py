"""Every intermediate value of an eager run, with the module and line that made it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...core.recording import Step, Trace
from ...graph.nodes import users_line
from ..arguments.arrays import output_leaves, to_array
from ..arguments.call import Tensors
from ..arguments.containers import leaves
from .runs import Eager

_MOST_BYTES = 2 << 30


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.modules: list[tuple[str, str]] = []  # the name and class of those being called
        self._latest: dict[int, tuple[torch.Tensor, int]] = {}  # holding a tensor keeps its id
        self._bytes = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        operands = _tensors((args, kwargs))
        versions = list(map(_version, operands))
        result = func(*args, **(kwargs or {}))
        written = [
            t for t, version in zip(operands, versions, strict=True) if _version(t) != version
        ]
        # Writing through a view gives its base a new value too.
        written += [tensor._base for tensor in written if tensor._base is not None]
        fresh = [tensor for tensor in _tensors(result) if all(tensor is not t for t in operands)]
        parents = tuple(i for t in [*operands, *written] if (i := self.step_of(t)) is not None)
        for tensor in [*written, *fresh]:
            self._record(getattr(func, "__name__", str(func)), tensor, parents)
        return result

    def step_of(self, tensor: torch.Tensor) -> int | None:
        return self._latest[id(tensor)][1] if id(tensor) in self._latest else None

    def _record(self, function: str, tensor: torch.Tensor, parents: tuple[int, ...]) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return
        self._bytes += tensor.nbytes
        if self._bytes > _MOST_BYTES:
            raise MemoryError("the model's intermediate values take more than 2 GB")
        module, module_class = self.modules[-1] if self.modules else ("", None)
        self._latest[id(tensor)] = tensor, len(self.steps)
        frames = list(_frames_of_the_model())
        step = Step(
            function,
            to_array(tensor),
            parents,
            module,
            module_class,
            source=users_line(reversed(frames)),
            callers=frozenset(map(_line_of, frames)),
        )
        self.steps.append(step)


def record_trace(eager: Eager, tensors: Tensors) -> Trace:
    recorder = _Recorder()
    inputs = eager.call.with_copies(tensors)
    with eager.prepared(), eager.inference(tensors), contextlib.ExitStack() as hooks:
        for name, module in eager.root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                entry = (name, type(module).__name__)
                enter = module.register_forward_pre_hook(
                    lambda *_, e=entry: recorder.modules.append(e)
                )
                leave = module.register_forward_hook(lambda *_: recorder.modules.__delitem__(-1))
                hooks.callback(enter.remove)
                hooks.callback(leave.remove)
        with recorder:
            outputs = eager.model(*inputs.args, **inputs.kwargs)
    steps = {name: recorder.step_of(leaf) for name, (_, leaf) in output_leaves(outputs).items()}
    return Trace(recorder.steps, {name: step for name, step in steps.items() if step is not None})


def _frames_of_the_model() -> Iterator[tuple[str, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is record_trace.__code__:
            return
        yield frame.f_code.co_filename, line


def _line_of(frame: tuple[str, int]) -> str | None:
    return users_line([frame])


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
