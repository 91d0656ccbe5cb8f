"""Eager torch, as the reference that conversions are held to."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch

from ...compare.outputs import are_identical
from ...core.attribution import WatcherError, call_users, own_code, raising_own_errors
from ...core.exhaustion import NO_MEMORY, exhaustion
from ...core.machine import give_back_memory
from ...core.recording import Arrays
from ...core.seeds import derive_seed
from ...core.stopwatch import sample
from ..arguments.arrays import output_arrays
from ..arguments.call import Call, Tensors
from ..arguments.containers import map_leaves
from ..arguments.outputs import picked
from .gpu_guard import GpuGuard
from .hooks import Args, Kwargs
from .limits import NO_LIMIT, Cost, Meter, TooCostly
from .noise import PinnedNoise
from .randomness import generator_states, seeded
from .state import ModelState
from .tensors import is_dense
from .tf32 import without_tf32

T = TypeVar("T")


class Watcher(Protocol):
    """Something that runs a call's operators itself, to see or to change what they do."""

    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        """Is given the model's own copies of the inputs. The result is entered around the call."""

    def handle(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any: ...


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
        self.effort = 1.0  # multiplies every limit
        self.last_cost = Cost()  # of the latest call that went through `bounded`
        self.runaways = 0  # the calls that were stopped in an endless loop
        self._can_be_watched = True
        self.watcher_errors: list[str] = []  # those of our own code, inside calls of the model
        self.has_drawn = False  # whether any call has drawn random numbers
        self.noise: PinnedNoise | None = None  # set for a model that samples

    @property
    def root(self) -> torch.nn.Module:
        """One module that contains every module of the model."""
        return self.modules[0] if len(self.modules) == 1 else torch.nn.ModuleList(self.modules)

    @property
    def module_classes(self) -> dict[str, str]:
        named = self.root.named_modules(remove_duplicate=False)
        return {name: type(module).__name__ for name, module in named}

    @cached_property
    def module_names(self) -> dict[int, str]:
        """By id. TorchScript's modules are left out, since they call one another without hooks."""
        modules = self.root.named_modules()
        return {id(m): name for name, m in modules if not isinstance(m, torch.jit.ScriptModule)}

    @cached_property
    def weights(self) -> Tensors:
        return {name: weight for name, weight in self.root.named_parameters() if is_dense(weight)}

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
            if self.noise:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
                undo.enter_context(self.noise)
            with raising_own_errors(self.watcher_errors):
                yield

    @contextlib.contextmanager
    def with_noise(self, noise: PinnedNoise | None) -> Iterator[None]:
        before, self.noise = self.noise, noise
        try:
            yield
        finally:
            self.noise = before

    def generator(self, *label: object) -> torch.Generator:
        """For inputs that we make up. The same label gives the same numbers."""
        return torch.Generator().manual_seed(derive_seed(self.seed, *label))

    def is_on_gpu(self, tensors: Tensors) -> bool:
        return any(tensor.is_cuda for tensor in [*tensors.values(), *self.state.tensors])

    @contextlib.contextmanager
    def sparing_gpu(self, tensors: Tensors) -> Iterator[None]:
        """Around a call on inputs that may index out of range."""
        with contextlib.ExitStack() as guarding:
            if self.is_on_gpu(tensors):
                guarding.enter_context(torch.compiler.set_stance("force_eager"))
                guarding.enter_context(GpuGuard())  # type: ignore[no-untyped-call]
            yield

    def run(self, tensors: Tensors) -> Any:
        """For the user's own inputs, on which the model may cost what it likes."""
        __tracebackhide__ = True
        with self.prepared():
            return self._forward(self.call.copies(tensors))

    def run_bounded(
        self, tensors: Tensors, watcher: Watcher | None = None, limit: Cost | None = None
    ) -> Any:
        """For inputs that we made up. Raises TooCostly, or whatever the model raises."""
        with self.bounded_calls():
            return self.call_bounded(self.call.copies(tensors), watcher, limit)

    def attempt(self, tensors: Tensors, limit: Cost | None = None) -> Any | None:
        """As `run_bounded`, but None if the model rejects the inputs or is stopped."""
        with contextlib.suppress(Exception):
            return self.run_bounded(tensors, limit=limit)
        return None

    @contextlib.contextmanager
    def bounded_calls(self) -> Iterator[None]:
        """Within this, each `call_bounded` starts from the state that the one before has left."""
        _ = self.usual_cost  # measured first, since that puts the state back
        with self.prepared(), warnings.catch_warnings(action="ignore"):
            yield

    def call_bounded(
        self, tensors: Tensors, watcher: Watcher | None = None, limit: Cost | None = None
    ) -> Any:
        """One call within `bounded_calls`. The model may change itself and these tensors."""
        limit = limit or self.limit_for(tensors)
        return self._forward(tensors, lambda call: self.bounded(call, tensors, limit, watcher))

    def call_again(self, tensors: Tensors, limit: Cost | None = None) -> Any:
        """As `call_bounded`, for inputs that have been let through before. Only lines are counted.

        Watching the operators can make torch choose another kernel, which rounds otherwise.
        """
        return self._forward(tensors, Meter(limit or self.limit_for(tensors)).call)

    def bounded(
        self, call: Callable[[], T], tensors: Tensors, limit: Cost, watcher: Watcher | None = None
    ) -> T:
        """The one door, through which every call of the model on inputs of ours goes."""
        meter = Meter(limit, watcher.handle if watcher else None)
        with raising_own_errors(self.watcher_errors), contextlib.ExitStack() as watching:
            if watcher or self._can_be_watched:
                # Compiled code would hide its operators, and be compiled anew for each probe.
                watching.enter_context(torch.compiler.set_stance("force_eager"))
                watching.enter_context(self.sparing_gpu(tensors))
                if watcher:
                    with own_code():
                        watching.enter_context(watcher.start(tensors))
                watching.enter_context(meter)
            try:
                return meter.call(call)
            except Exception as error:
                if exhaustion(error) == NO_MEMORY:
                    raise TooCostly(NO_MEMORY) from None
                raise
            finally:
                self.last_cost = meter.cost
                self.runaways += meter.has_run_away

    @cached_property
    def usual_cost(self) -> Cost:
        """That of the example. Of a model that fails when it is watched, only lines are counted."""
        for is_watched in (True, False):
            self._can_be_watched = is_watched
            with contextlib.suppress(WatcherError), tolerating_failure(), self.prepared():
                self.call_bounded(self.call.copies(self.call.tensors), limit=NO_LIMIT)
                break
        return self.last_cost

    def limit_for(self, tensors: Tensors) -> Cost:
        """What a call on these inputs may cost, going by the example."""
        size, usual = (sum(map(torch.numel, t.values())) for t in (tensors, self.call.tensors))
        return self.usual_cost.allowance(size / max(1, usual), self.effort, runaways=self.runaways)

    def near(self, known: Tensors, run: Callable[[Cost], Any]) -> Any:
        """For a variation on a call that is known to end, and may cost far more than the example.

        `run` is given a limit. Only if it is stopped is that call measured, for a limit of its own.
        """
        try:
            return run(limit := self.limit_for(known))
        except TooCostly:
            self.run_bounded(known, limit=NO_LIMIT)
            if (own := self.last_cost.allowance(effort=self.effort)) == limit:
                raise
            return run(own)

    @cached_property
    def is_random(self) -> bool:
        """Whether the seed changes the result. Some models draw numbers and then ignore them."""
        return self.has_drawn and not are_identical(*self._with_two_seeds())

    def pin_noise(self) -> bool:
        """From now on, give a model that samples fixed noise, if all of it can be fixed."""
        if not self.is_random:
            return False
        with self.with_noise(noise := PinnedNoise()):
            one, other = self._with_two_seeds()
        # Pinned draws are all alike, so a model may get a NaN from the difference of two, or be
        # stopped while it waits for one that it likes.
        if one and are_identical(one, other) and all((x == x).all() for x in one.values()):
            self.noise = noise
        return self.noise is not None

    def _with_two_seeds(self) -> Iterator[Arrays]:
        for seed in (0, 1):
            outputs = None
            with contextlib.suppress(Exception), self.bounded_calls(), seeded(seed):
                outputs = self.call_bounded(self.call.copies(self.call.tensors))
            yield output_arrays(outputs)

    def run_in_float64(self, tensors: Tensors, limit: Cost) -> Any:
        with self.bounded_calls(), contextlib.ExitStack() as undo:
            for tensor in self.state.tensors:
                tensor.data = _widened(tensor.data)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            widened = {name: _widened(tensor).clone() for name, tensor in tensors.items()}
            return self.call_bounded(widened, limit=limit)

    def timings(self, tensors: Tensors) -> list[float]:
        """Seconds for the bare call, without the copying and restoring that `run` adds."""
        is_on_gpu, inputs = self.is_on_gpu(tensors), [self.call.with_copies(tensors)]

        def call() -> None:
            self.model(*inputs[0].args, **inputs[0].kwargs)
            if is_on_gpu:
                torch.cuda.synchronize()

        def start_afresh() -> None:
            """A call may have written to its inputs, or made a cache or a history longer."""
            inputs[0] = self.call.with_copies(tensors)
            if is_changing:
                warm.restore()
            if is_on_gpu:
                torch.cuda.synchronize()

        with self.prepared(), self.with_noise(None), self.inference(tensors):
            call()  # what a model works out once and then keeps is not charged to each call
            warm, is_changing = ModelState(self.model), False
            variables = dict(warm.variables())
            start_afresh()
            call()
            is_changing = any(warm.changes(variables))
            return sample(call, start_afresh)

    def _forward(self, tensors: Tensors, through: Callable[..., Any] = operator.call) -> Any:
        """One call within `prepared`, which is made by `through(call)`."""
        __tracebackhide__ = True
        self.calls += 1
        if self.calls % 16 == 0:
            give_back_memory()
        inputs = self.call.with_tensors(tensors)
        generators = generator_states()

        def call() -> Any:
            __tracebackhide__ = True
            results = call_users(self.model, *inputs.args, **inputs.kwargs)
            # Copied, because an output may be a buffer that is about to be restored.
            return cloned(picked(self.call.outputs, results))

        with self.inference(tensors):
            outputs = through(call)
        self.has_drawn |= generators != generator_states()
        return outputs


def cloned(value: Any) -> Any:
    return map_leaves(lambda _, x: x.clone() if isinstance(x, torch.Tensor) else x, value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


@contextlib.contextmanager
def threads_at_most(share: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    with contextlib.ExitStack() as undo:
        if share is not None and share < before:
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(share)
        yield
