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
from .randomness import derive_seed, generator_states, seeded
from .state import ModelState
from .tf32 import without_tf32

Around = Callable[[Tensors], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def tolerating_failure() -> Iterator[None]:
    """For runs that the user did not ask for, whose errors and warnings are not theirs to see."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


class Eager:
    """Calls a model in eval mode, each time from the state that it was handed over in."""

    def __init__(self, model: Callable[..., Any], call: Call, seed: int) -> None:
        self.model = model
        self.call = call
        self.seed = seed
        self.state = ModelState(model)
        self.modules = self.state.roots
        self.calls = 0
        self._has_drawn = False  # whether any call has drawn random numbers

    @property
    def root(self) -> torch.nn.Module:
        """One module that contains every module of the model."""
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
        """No gradients, full float32 precision, and the code path that an exporter sees."""
        precision = without_tf32() if self.is_on_gpu(tensors) else contextlib.nullcontext()
        attention = torch.backends.mha
        with torch.no_grad(), precision, contextlib.ExitStack() as undo:
            # Without gradients, nn.TransformerEncoder would take a fast path that zeroes padded
            # positions. Neither an export nor an ordinary call does that.
            undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
            yield

    def generator(self, *label: object) -> torch.Generator:
        """For inputs that we make up. The same label gives the same numbers."""
        return torch.Generator().manual_seed(derive_seed(self.seed, *label))

    def is_on_gpu(self, tensors: Tensors) -> bool:
        return any(tensor.is_cuda for tensor in [*tensors.values(), *self.state.tensors])

    def run(self, tensors: Tensors, around: Around = contextlib.nullcontext) -> Any:
        """`around` is given the model's own copies of the inputs, and entered for the call."""
        __tracebackhide__ = True
        with self.prepared():
            return self.forward_in_place(self.call.copies(tensors), around)

    def attempt(self, tensors: Tensors) -> Any | None:
        """Run on inputs that we made up. None if the model rejects them."""
        with tolerating_failure():
            return self.run(tensors)
        return None

    @cached_property
    def is_random(self) -> bool:
        """Whether the seed changes the result. Some models draw numbers and then ignore them."""
        if not self._has_drawn:
            return False
        results = []
        for seed in (0, 1):
            with self.prepared(), seeded(seed), warnings.catch_warnings(action="ignore"):
                outputs = self.forward_in_place(self.call.copies(self.call.tensors))
                results.append(output_arrays(outputs))
        return not are_identical(*results)

    def run_in_float64(self, tensors: Tensors) -> Any:
        with self.prepared(), contextlib.ExitStack() as undo:
            for tensor in self.state.tensors:
                tensor.data = _widened(tensor.data)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            return self.forward_in_place({n: _widened(t).clone() for n, t in tensors.items()})

    def timings(self, tensors: Tensors) -> list[float]:
        """Seconds for the bare call, without the copying and restoring that `run` adds."""
        inputs, is_on_gpu = self.call.with_copies(tensors), self.is_on_gpu(tensors)

        def call() -> None:
            self.model(*inputs.args, **inputs.kwargs)
            if is_on_gpu:
                torch.cuda.synchronize()

        with self.prepared(), self.inference(tensors):
            return sample(call)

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
    with contextlib.ExitStack() as undo:
        if share is not None and share < before:
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(share)
        yield
