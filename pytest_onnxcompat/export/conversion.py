"""One model's way from torch to a valid graph, and what its outputs are then held to."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from ..case import Case, Trace
from ..collector import collector_paused
from ..compare import Array, Arrays, Comparison, compare_outputs, is_float
from ..graph.model import Graph
from ..graph.validate import check_graph
from ..result import EXAMPLE, Cause, Fault, Stage, mistake
from ..text import describe_error, plural
from ..tolerance import Tolerance
from .arrays import output_arrays, output_leaves, postprocessed_arrays, restructure, to_array
from .axes import read_axes
from .binding import Binding, bind_export, bind_foreign
from .call import Call, Inputs
from .eager import Eager
from .exporters import ExportSettings, export
from .fidelity import check_fidelity
from .probes import Probe, automatic_probes, symbolic_axes
from .ties import differ_by_ties
from .trace import record_trace
from .tree import map_leaves, unique_names


@dataclass(frozen=True)
class Request:
    """The arguments of `check`, with the run's settings filled in."""

    model: Callable[..., Any]
    args: Any
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    source: ExportSettings | str | os.PathLike[str] | onnx.ModelProto
    probes: Sequence[Any] = ()
    auto_probes: bool = False
    postprocess: Callable[[Any, Inputs], Any] | None = None


class Conversion:
    """Creating it is the reference stage: eager torch runs on the example and the given probes."""

    def __init__(self, request: Request, seed: int) -> None:
        __tracebackhide__ = True
        self.request = request
        self.call = call = Call(request.model, request.args, request.kwargs)
        self.axes = read_axes(request.dynamic_shapes, call)
        if not isinstance(request.probes, list | tuple):
            raise mistake("probes must be a list, each entry a tuple, a dict or Inputs")
        inputs = {EXAMPLE: call.tensors}
        for index, probe in enumerate(request.probes):
            if isinstance(probe, torch.Tensor) and len(call.tensors) > 1:
                raise mistake(
                    "each probe is a whole call: write probes=[(x, y)], not probes=(x, y)"
                )
            inputs[f"probes[{index}]"] = call.tensors_of(probe, f"probes[{index}]")
        self.eager = Eager(request.model, call, seed)
        self.probes = []
        self._expected: dict[str, Arrays] = {}
        for name, tensors in inputs.items():
            self.probes.append(Probe(name, tensors, self.eager.run(tensors)))
            self._expected[name] = self._compared(self.probes[-1].outputs, self.probes[-1])
        self.example = self.probes[0]
        self.output_names = list(output_leaves(self.example.outputs))
        if not self.output_names or not self.compared_names:
            culprit = "postprocess" if self.output_names else "the model"
            raise mistake(f"{culprit} returns no tensor or number, so there is nothing to compare")

    @property
    def compared_names(self) -> list[str]:
        return list(self._expected[EXAMPLE])

    @property
    def is_random(self) -> bool:
        return self.eager.is_random

    @property
    def module_classes(self) -> dict[str, str]:
        named = self.eager.root.named_modules(remove_duplicate=False)
        return {name: type(module).__name__ for name, module in named}

    def trace(self, probe: str) -> Trace:
        return record_trace(self.eager, next(p.tensors for p in self.probes if p.name == probe))

    def fingerprint(self) -> str | None:
        """Equal for two conversions that may share one export. None if it cannot be told."""
        if not isinstance(self.request.source, ExportSettings):
            return None
        modules = [repr(module) for module in self.eager.modules]
        code = getattr(self.request.model, "__qualname__", type(self.request.model).__qualname__)
        described = (code, modules, self.call.names, self.call.constants, self.axes)
        digest = hashlib.sha256(ascii((*described, self.request.source)).encode())
        try:
            for array in _arrays(self.eager.state.tensors, self.probes):
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(array.reshape(-1).view("uint8").data)
        except (TypeError, RuntimeError):  # weights that NumPy cannot hold, such as sparse ones
            return None
        return digest.hexdigest()

    def write_graph(self, folder: Path) -> tuple[Path, list[str]]:
        """The export stage. Returns the file, and notes."""
        source, path = self.request.source, folder / "model.onnx"
        if isinstance(source, ExportSettings):
            names = self._requested_names(source)
            with collector_paused():
                return path, export(
                    self.eager, self.example.outputs, self.axes, source, names, path
                )
        if isinstance(source, onnx.ModelProto):
            # Saving with external data moves the weights out of the message, hence the copy.
            onnx.save(copy.deepcopy(source), path, save_as_external_data=True, location="weights")
            return path, []
        if not isinstance(source, str | os.PathLike):
            raise mistake(f"onnx_model must be a path or a ModelProto, not {type(source).__name__}")
        if not Path(source).is_file():
            raise mistake(f"onnx_model: there is no file {Path(source).absolute()}")
        # A hub's cache links each file to a blob; the link's folder is the one with the weights.
        return Path(source).absolute(), []

    def write_unoptimized_graph(self, folder: Path) -> Path | None:
        """None where the graph was not optimised by an export of ours."""
        source, path = self.request.source, folder / "unoptimized.onnx"
        if not isinstance(source, ExportSettings):
            return None
        option = "optimize" if source.exporter == "dynamo" else "do_constant_folding"
        if not source.options.get(option, True):
            return None
        source = replace(source, options={**source.options, option: False})
        export(
            self.eager, self.example.outputs, self.axes, source, self._requested_names(source), path
        )
        return path

    def validate(self, graph: Graph) -> Binding:
        source = self.request.source
        check_graph(graph)
        inputs, opset = list(self.call.tensors), None
        if isinstance(source, ExportSettings):
            names = dict(zip(inputs, self._requested_names(source)[0], strict=True))
            binding, opset = bind_export(graph, names, self.output_names), source.opset
        else:
            paths = {name: path for name, (path, _) in output_leaves(self.example.outputs).items()}
            paths.update({name: path for path, name in self.call.names.items()})
            invented = [name for name, path in paths.items() if path and isinstance(path[-1], int)]
            binding = bind_foreign(graph, inputs, self.output_names, invented)
        harmless = check_fidelity(self.eager, self.probes, self.axes, binding, opset)
        return replace(binding, notes=(*binding.notes, *harmless))

    def add_automatic_probes(self, binding: Binding) -> list[str]:
        """Returns notes on what stays unprobed."""
        axes = self.axes
        if not axes and not isinstance(self.request.source, ExportSettings):
            axes = symbolic_axes(binding)
        if not self.request.auto_probes:
            return [
                f"{axis} was not probed: auto_probes is off, and no probe changes it"
                for axis in axes
                if len({p.tensors[axis.input].shape[axis.index :][:1] for p in self.probes}) == 1
            ]
        may_be_traced = getattr(self.request.source, "exporter", None) != "dynamo"
        probes, notes = automatic_probes(self.eager, self.probes, axes, binding, may_be_traced)
        for probe in probes:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._expected[probe.name] = self._compared(probe.outputs, probe)
            except Exception as error:
                notes.append(f"probe {probe.name} was dropped: postprocess raised {error!r}")
            else:
                self.probes.append(probe)
        return notes

    def cases(self, binding: Binding, tolerances: Sequence[Tolerance]) -> list[Case]:
        return [self._case(probe, binding, tolerances) for probe in self.probes]

    def _case(self, probe: Probe, binding: Binding, tolerances: Sequence[Tolerance]) -> Case:
        expected = self._expected[probe.name]

        @functools.cache
        def in_float64() -> Arrays:
            if self.is_random:  # its noise would pass for rounding
                return {}
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                return self._compared(self.eager.run_in_float64(probe.tensors), probe)
            return {}

        def compare(outputs: Sequence[Array]) -> Comparison:
            actual: Arrays = binding.named(outputs)
            try:
                if self.request.postprocess:
                    actual = self._compared(restructure(dict(actual), probe.outputs), probe)
            except Exception as error:
                message = f"postprocess fails on the backend's outputs: {describe_error(error)}"
                return Comparison(faults=(Fault(Stage.COMPARE, Cause.ERROR, message, probe.name),))
            found = compare_outputs(
                actual, expected, probe=probe.name, tolerances=tolerances, in_float64=in_float64
            )
            explained = (self._explain(fault, probe, actual) for fault in found.faults)
            return replace(found, faults=tuple(explained))

        raw = output_arrays(probe.outputs) if self.request.postprocess else expected
        return Case(
            probe.name,
            binding.feed(probe.tensors),
            {theirs: raw[ours] for ours, theirs in binding.outputs.items() if ours in raw},
            expected,
            {} if self.request.postprocess else {v: k for k, v in binding.outputs.items()},
            compare,
        )

    def _explain(self, fault: Fault, probe: Probe, actual: Arrays) -> Fault:
        if fault.output not in actual:
            return fault
        assert fault.output is not None
        if self.eager.is_random:
            return replace(
                fault,
                message=f"{fault.message}\nthe model is random: it draws numbers even in eval mode",
                hint="pass the noise in as an input, or look for F.dropout without training=",
            )
        expected = self._expected[probe.name][fault.output]
        if differ_by_ties(self.eager, probe.tensors, actual[fault.output], expected):
            return replace(
                fault,
                message=f"{fault.message}\nthe indices differ only because their scores tie",
                hint="either order is right: use postprocess= to compare the scores, or to sort",
            )
        weights = [t.dtype for t in self.eager.state.tensors if t.is_floating_point()]
        if is_float(expected) and weights and max(d.itemsize for d in weights) < expected.itemsize:
            hint = (
                f"the output is {expected.dtype.name}, and is held to that, but the weights are "
                f"{weights[0]}: return it in that type, or set an onnx_tolerance"
            )
            return replace(fault, hint=hint)
        if self.eager.changes_its_buffers(probe.tensors):
            hint = (
                "the model changes its buffers in place, and a trace saves them as they are after "
                "that: use exporter='dynamo', or pass the state in and out"
            )
            return replace(fault, hint=hint)
        return fault

    def _compared(self, outputs: Any, probe: Probe) -> Arrays:
        __tracebackhide__ = True
        if self.request.postprocess is None:
            return output_arrays(outputs)
        copies = map_leaves(
            lambda _, leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, outputs
        )
        return postprocessed_arrays(
            self.request.postprocess(copies, self.call.with_copies(probe.tensors))
        )

    def _requested_names(self, settings: ExportSettings) -> tuple[list[str], list[str]]:
        """The graph's names: the model's own, unless the export options give others."""
        inputs = _renamed(list(self.call.tensors), settings, "input_names")
        return inputs, unique_names(_renamed(self.output_names, settings, "output_names"), inputs)


def _renamed(own: list[str], settings: ExportSettings, option: str) -> list[str]:
    given = list(settings.options.get(option) or ())
    if len(given) > len(own):
        raise mistake(f"export_options has {plural(len(given), 'name')} in {option}, for {own}")
    return unique_names([*given, *own[len(given) :]])


def _arrays(weights: Sequence[torch.Tensor], probes: Sequence[Probe]) -> Iterator[Array]:
    yield from map(to_array, weights)
    for probe in probes:
        yield from map(to_array, probe.tensors.values())
        yield from output_arrays(probe.outputs).values()
