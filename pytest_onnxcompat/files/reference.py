"""The reference stage for a file: a literal runtime's results for the example and the probes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ..backends.isolation.worker import Worker
from ..backends.pool import WorkerPool
from ..compare.probes import largest_difference
from ..compare.rounding import OTHER_ROUNDINGS
from ..core.attribution import call_users
from ..core.inputs import Inputs
from ..core.ranges import read_ranges
from ..core.recording import EVALUATOR, Array, Arrays, Case, Graph, Recording
from ..core.result import EXAMPLE, BackendUnavailable, Fault, StageError, mistake
from ..core.text import unknown_name
from ..graph.axes import Axis, dynamic_axes
from ..graph.cutting import Cutter
from ..graph.model import inlined, read_model
from ..graph.noise import noises_behind, pinned
from ..graph.writing import copy_weights, save_model
from . import copies
from .arguments import FileRequest, arrays_of, as_array, declared_axes, with_limits
from .engines import Engines
from .example import example_for
from .padding import padding_in
from .roles import Roles
from .trace import GraphTrace

GENERATED = "generated"  # the example's name, where none was given
_PINNING_OPSET = 11  # which has the operators that it takes
_TRUSTED = 1e-2  # beyond this, the result in float64 is more likely the evaluator's fault


class FileReference:
    """It is also the `LiveModel` of its recording."""

    is_random, before = False, None

    def __init__(
        self,
        request: FileRequest,
        graph: Graph,
        pool: WorkerPool,
        seed: int,
        folder: Path,
        cleanup: contextlib.ExitStack,
        is_exact: bool,
        needs_pieces: bool,
    ) -> None:
        __tracebackhide__ = True
        self.request, self.graph, self.seed, self._pool = request, graph, seed, pool
        self.engines = Engines(cleanup)
        self.noises = noises_behind(graph)
        self.is_pinned = bool(self.noises) and (graph.opset or 0) >= _PINNING_OPSET
        # The copies that are made of it lie beside it, and so share its weights.
        model = read_model(graph.path)
        model = model if self.noises else inlined(model)  # noise is pinned by its place
        copy_weights(model, graph.path.parent, folder)
        self.unpinned = replace(graph, path=save_model(model, folder / "the model.onnx"))
        own = pinned(self.unpinned, folder / "pinned") if self.is_pinned else self.unpinned
        self.cutter = Cutter(own)
        self.roles = Roles(self.cutter)
        self.weights = sum(int(np.prod(weight.dims)) for weight in model.graph.initializer)
        self.names = self._compared_names()
        self.obstacles: list[str] = []  # why the witnesses before `worker` cannot run it
        self.worker = pool.literal
        self.generated: Sequence[str] = ()  # the example's inputs that we made up
        self.given: Sequence[Case] = ()
        self.ranges: Mapping[str, tuple[float, float]] = {}
        self.needs_pieces = needs_pieces
        self.is_exact = is_exact  # whether the outputs for padding are compared as well
        self._record()

    @property
    def can_run(self) -> bool:
        return len(self.obstacles) < len(self._witnesses)

    def _record(self) -> None:
        """Settle the user's cases. They lack outputs if none were given and nothing runs it."""
        __tracebackhide__ = True
        request, graph = self.request, self.graph
        if not isinstance(request.probes, list | tuple):
            raise mistake("probes must be a list, each entry a tuple, a dict or Inputs")
        if not isinstance(request.kwargs, Mapping | None):
            raise mistake(f"kwargs must be a dict, not {type(request.kwargs).__name__}")
        args = request.args if isinstance(request.args, tuple | list) else (request.args,)
        own = arrays_of(graph, Inputs(args, request.kwargs or {}), "the example", is_whole=False)
        probes = {f"probes[{at}]": probe for at, probe in enumerate(request.probes)}
        others = [Case(name, arrays_of(graph, probe, name)) for name, probe in probes.items()]
        self.generated = [i.name for i in graph.inputs if i.name not in own and not request.cases]
        name = GENERATED if not own else EXAMPLE
        example = partial(example_for, graph, self.roles, own, request.shapes, self.seed)
        no_sizes = None
        for worker in self._witnesses:
            self.worker = worker
            try:
                self.engines.load(self.worker, self.cutter.graph.path)
                cases = [*(request.cases or [Case(name, example(self.run))]), *others]
                results = [self.run(case.inputs) for case in cases]
                break
            except (StageError, BackendUnavailable) as error:
                party = isinstance(error, StageError) and error.faults[0].party
                if party and party != "test":
                    raise
                no_sizes = no_sizes or (error if party else None)
                self.obstacles.append(f"{self.worker.name} cannot run it ({_first_line(error)})")
        else:
            if no_sizes:
                raise no_sizes
            cases, results = [*(request.cases or [Case(name, example(None))]), *others], []
        self.given = cases  # the example says which inputs are masks
        self.given = [
            replace(case, outputs=self.picked(case.outputs), is_certain=True)
            if case.outputs
            else self.case(case.name, case.inputs, results[at])
            if results
            else case
            for at, case in enumerate(cases)
        ]
        inputs = self.given[0].inputs
        self.ranges = read_ranges(request.ranges, inputs, exempt=self.generated)
        if declared := [name for name in self.generated if name in self.ranges]:
            self._move_into_ranges(declared)

    def _move_into_ranges(self, names: Sequence[str]) -> None:
        example, random = self.given[0], np.random.default_rng(abs(self.seed))
        inputs = dict(example.inputs)
        for name in names:
            (low, high), values = self.ranges[name], inputs[name]
            is_free = name not in self.roles.lookups and not self.roles.is_mask(name)
            is_wide = is_free and np.isfinite(float(high) - low)
            values = random.uniform(low, high, values.shape) if is_wide else values.astype(float)
            inputs[name] = np.asarray(np.clip(values, low, high)).astype(inputs[name].dtype)
        try:
            outputs = self.run(inputs) if self.can_run else None
        except StageError as error:
            raise mistake(f"the model rejects values within ranges=: {error}") from None
        moved = self.case(example.name, inputs, outputs) if outputs else Case(example.name, inputs)
        self.given = [moved, *self.given[1:]]

    def run(
        self, feed: Arrays, path: Path | None = None, seconds: float | None = None
    ) -> list[Array]:
        """The graph's outputs, or those of a copy. Raises StageError or BackendUnavailable."""
        return self.engines.run(self.worker, path or self.cutter.graph.path, feed, seconds)

    def case(self, name: str, inputs: Arrays, outputs: Sequence[Array]) -> Case:
        __tracebackhide__ = True
        case = Case(name, inputs, self.picked(self.graph.named(outputs)))
        if self.request.postprocess:
            return replace(case, postprocessed=self.postprocessed(case, case.outputs))
        example = self.given[0].inputs
        padding = padding_in(case, example, self.graph, self.roles, only_left=self.is_exact)
        return replace(case, undecided=padding)

    def case_if_any(self, name: str, inputs: Arrays, outputs: Sequence[Array]) -> Case | None:
        with contextlib.suppress(Exception):  # the user's postprocess may reject them
            return self.case(name, inputs, outputs)
        return None

    def picked(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.names}

    def axes(self, recording: Recording) -> list[Axis]:
        """The model's dynamic ones, with what the user has declared of them."""
        names = [info.name for info in self.graph.outputs]
        declared = declared_axes(self.request, self.given[0].inputs, names)
        own = replace(recording, graph=self.graph, inputs={name: name for name in recording.inputs})
        axes = {(axis.input, axis.index): axis for axis in dynamic_axes(own)}
        if fixed := [axis for axis in declared if (axis.input, axis.index) not in axes]:
            raise mistake(f"{fixed[0]} is declared dynamic, but it is fixed in the model's file")
        axes |= {(axis.input, axis.index): axis for axis in declared}
        return with_limits(list(axes.values()), self.request, self.given[0].inputs)

    def fingerprint(self, other: Graph) -> str:
        """A hash that is equal for checks that may share their probes."""
        request, digest = self.request, hashlib.sha256()
        asked = (request.dynamic_shapes, request.dynamic_axes, self.ranges, request.effort)
        digest.update(ascii((asked, self.names, request.auto_probes, self.is_exact)).encode())
        for path, graph in {each.path: each for each in (self.graph, other)}.items():
            for name in (path.name, *graph.external_files):
                with (path.parent / name).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        for array in (x for c in self.given for x in (*c.inputs.values(), *c.compared.values())):
            digest.update(ascii(array.shape).encode() + array.tobytes())
        return digest.hexdigest()

    def postprocessed(self, case: Case, outputs: Arrays) -> Arrays:
        """It gets the only output, or else all of them by name."""
        __tracebackhide__ = True
        assert self.request.postprocess is not None
        own, inputs = ({n: x.copy() for n, x in side.items()} for side in (outputs, case.inputs))
        given = own if len(own) > 1 else next(iter(own.values()))
        result = call_users(self.request.postprocess, given, Inputs(kwargs=inputs))
        if isinstance(result, tuple):
            result = {f"output_{at}": part for at, part in enumerate(result)}
        parts = result if isinstance(result, Mapping) else {"output": result}
        if not (found := {str(n): as_array(x) for n, x in parts.items() if x is not None}):
            raise mistake("postprocess returns no tensor or number, so there is nothing to compare")
        return found

    def in_float64(self, case: Case) -> Arrays:
        if case.is_certain or case.postprocessed is not None or self.graph.precision:
            return {}
        if self._exact[0] != case.name:
            feed = {
                n: x.astype(float) if x.dtype == np.float32 else x for n, x in case.inputs.items()
            }
            self._exact = case.name, {}
            with contextlib.suppress(StageError, BackendUnavailable):
                outputs = self.engines.run(self._pool.witnesses[EVALUATOR], self._wide_copy, feed)
                self._exact = case.name, _plausible(self.graph.named(outputs), case.outputs)
        return self._exact[1]

    _exact: tuple[str | None, Arrays] = (None, {})  # only the case at hand is asked about again

    def scatters(self, case: Case, output: str) -> Iterator[Array]:
        largest = np.zeros(())
        with contextlib.suppress(StageError, BackendUnavailable):
            for _ in range(OTHER_ROUNDINGS):
                outputs = self.run(case.inputs, self.perturbed_copy)
                other = self.case_if_any(case.name, case.inputs, outputs)
                if other is None or other.compared[output].shape != case.compared[output].shape:
                    return
                change = np.abs(other.compared[output] - case.compared[output])
                largest = np.fmax(largest, np.nan_to_num(np.atleast_1d(change), posinf=0))
                yield largest

    def explained(self, fault: Fault, case: Case, actual: Arrays) -> Fault:
        return fault

    def median_seconds(self, case: Case) -> float | None:
        return None

    def traced(self, case: Case) -> GraphTrace:
        return GraphTrace(self.cutter, self._pool.literal, self.engines, case.inputs)

    def trace(self, case: Case) -> GraphTrace | None:
        with contextlib.suppress(StageError, BackendUnavailable):
            return None if case.is_certain else self.traced(case)
        return None

    @cached_property
    def perturbed_copy(self) -> Path:
        return copies.perturbed(self.cutter)

    @cached_property
    def _wide_copy(self) -> Path:
        return copies.in_float64(self.cutter)

    @property
    def _witnesses(self) -> list[Worker]:
        pool, chosen = self._pool, self.request.runtime
        return [pool.witnesses[chosen]] if chosen else [pool.literal, pool.witnesses[EVALUATOR]]

    def _compared_names(self) -> list[str]:
        names, picked = [info.name for info in self.graph.outputs], self.request.outputs
        if picked is not None and not (isinstance(picked, list | tuple) and picked):
            raise mistake(f"outputs must be a list of the names of outputs, not {picked!r}")
        for name in (name for name in picked or () if name not in names):
            raise mistake(f"outputs: {unknown_name('output', name, names)}")
        for value in read_model(self.unpinned.path).graph.output:
            if value.type.WhichOneof("value") not in (None, "tensor_type"):
                raise mistake(
                    f"output '{value.name}' is not a tensor, and only those can be compared"
                )
        return list(picked or names)


def _plausible(exact: Arrays, expected: Arrays) -> Arrays:
    """The evaluator is not always right, and must not make the model look ill-conditioned."""
    return {
        name: exact[name]
        for name, array in expected.items()
        if exact[name].dtype == float and exact[name].shape == array.shape
        if largest_difference(exact[name].astype(array.dtype), array) <= _TRUSTED
    }


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
