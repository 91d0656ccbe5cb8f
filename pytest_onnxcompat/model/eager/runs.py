"""Eager torch, as the reference that conversions are held to."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from ...compare.outputs import are_identical
from ...core.attribution import call_users
from ...core.machine import give_back_memory, threads_per_worker
from ...core.stopwatch import sample
from ..arguments.arrays import output_arrays
from ..arguments.call import Call, Tensors
from ..arguments.containers import map_leaves
from .randomness import generator_states, seeded
from .state import ModelState, modules_behind
from .tf32 import without_tf32

Around = Callable[[Tensors], contextlib.AbstractContextManager[Any]]


class Eager:
    """Calls a model in eval mode, each time from the state that it was handed over in."""

    def __init__(self, model: Callable[..., Any], call: Call, seed: int) -> None:
        self.model = model
        self.call = call
        self.seed = seed
        self.modules = modules_behind(model)
        self.state = ModelState(self.modules)
        self.calls = 0
        self._has_drawn = False

    @property
    def root(self) -> torch.nn.Module:
        """The one module that holds all of them."""
        return self.modules[0] if len(self.modules) == 1 else torch.nn.ModuleList(self.modules)

    @property
    def module_classes(self) -> dict[str, str]:
        named = self.root.named_modules(remove_duplicate=False)
        return {name: type(module).__name__ for name, module in named}

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Eval mode and fixed random numbers, with everything put back afterwards."""
        try:
            with seeded(self.seed):
                for module in self.modules:
                    # Modules from torch.export refuse, having had their mode fixed already.
                    with contextlib.suppress(NotImplementedError):
                        module.eval()
                yield
        finally:
            self.state.restore()

    @contextlib.contextmanager
    def inference(self, tensors: Tensors) -> Iterator[None]:
        precision = without_tf32() if self.is_on_gpu(tensors) else contextlib.nullcontext()
        with torch.no_grad(), _without_fast_path(), precision:
            yield

    def is_on_gpu(self, tensors: Tensors) -> bool:
        return any(tensor.is_cuda for tensor in [*tensors.values(), *self.state.tensors])

    def run(self, tensors: Tensors, around: Around = contextlib.nullcontext) -> Any:
        """`around` is given the model's own copies of the inputs, and entered for the call."""
        __tracebackhide__ = True
        with self.prepared():
            return self.forward_in_place(self.call.copies(tensors), around)

    def attempt(self, tensors: Tensors) -> Any | None:
        """Run on inputs that we made up. None if the model rejects them."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return self.run(tensors)
        return None

    @cached_property
    def is_random(self) -> bool:
        """Some models draw numbers even in eval mode and then ignore them, which is harmless."""
        if not self._has_drawn:
            return False
        results = []
        for seed in (0, 1):
            with self.prepared(), seeded(seed), warnings.catch_warnings(action="ignore"):
                results.append(output_arrays(self._forward(self.call.tensors)))
        return not are_identical(*results)

    def run_in_float64(self, tensors: Tensors) -> Any:
        default = torch.get_default_dtype()
        with self.prepared():
            for tensor in self.state.tensors:
                tensor.data = _widened(tensor.data)
            torch.set_default_dtype(torch.float64)
            try:
                return self._forward({name: _widened(value) for name, value in tensors.items()})
            finally:
                torch.set_default_dtype(default)

    def timings(self, tensors: Tensors) -> list[float]:
        """Of the bare call, without the copying and restoring that `run` puts around each."""
        inputs, is_on_gpu = self.call.with_copies(tensors), self.is_on_gpu(tensors)

        def call() -> None:
            self.model(*inputs.args, **inputs.kwargs)
            if is_on_gpu:
                torch.cuda.synchronize()

        with self.prepared(), self.inference(tensors):
            return sample(call)

    def _forward(self, tensors: Tensors) -> Any:
        return self.forward_in_place(self.call.copies(tensors))

    def forward_in_place(self, tensors: Tensors, around: Around = contextlib.nullcontext) -> Any:
        """One call within `prepared`. The model may change itself and these tensors."""
        __tracebackhide__ = True
        self.calls += 1
        if self.calls % 16 == 0:
            give_back_memory()
        inputs = self.call.with_tensors(tensors)
        generators = generator_states()
        with self.inference(tensors):
            with around(tensors):
                # Copied, because an output may be a buffer that is about to be restored.
                outputs = cloned(call_users(self.model, *inputs.args, **inputs.kwargs))
            self._has_drawn |= generators != generator_states()
            return outputs


def cloned(value: Any) -> Any:
    return map_leaves(lambda _, x: x.clone() if isinstance(x, torch.Tensor) else x, value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


@contextlib.contextmanager
def fair_share_of_cores() -> Iterator[None]:
    before, share = torch.get_num_threads(), threads_per_worker()
    if share is None or share >= before:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """Without gradients, nn.TransformerEncoder takes a short cut that zeroes padded positions.

    No exporter sees that path, and the model does not take it when called in the ordinary way.
    """
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
