"""The reference stage: eager torch's results for the example and for each of the user's probes."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ..core.attribution import call_users
from ..core.ranges import read_ranges
from ..core.recording import Array, Arrays, Case
from ..core.result import EXAMPLE, mistake
from ..graph.axes import Axis
from .arguments.arrays import output_arrays, postprocessed_arrays, to_array, to_tensor
from .arguments.axes import read_axes
from .arguments.call import Tensors
from .arguments.outputs import in_graph_order, picked, read_outputs
from .carry import call_with_caches, read_carry
from .eager.runs import Eager, cloned
from .eager.tensors import tensor_digest
from .padding import attention_mask_of, has_cache, left_padding
from .request import Request


def as_values(array: Array, like: torch.Tensor) -> Array:
    """A case has complex numbers as pairs of floats. This makes them complex again."""
    return array.view(f"c{2 * array.itemsize}")[..., 0] if like.is_complex() else array


class Reference:
    """It does not change once it is made. `with_axes` and `exporting_from` give copies."""

    def __init__(
        self, request: Request, seed: int, *, borrows: bool = False, pins_noise: bool = False
    ) -> None:
        """With `borrows`, cases share the test's memory, and must not outlive the check."""
        __tracebackhide__ = True
        self.request = request
        self.call = call = call_with_caches(
            request.model, request.args, request.kwargs, request.carry is not None, seed
        )
        if request.steps is not None and request.carry is None and not request.part:
            raise mistake("steps= needs carry=. For calls that share no state, use probes=")
        if request.dynamic_axes is not None and request.dynamic_shapes is not None:
            raise mistake("dynamic_axes= and dynamic_shapes= say the same thing: give one of them")
        self.axes = read_axes(request.dynamic_shapes, call)
        ranged = call.tensors.items() if request.ranges is not None else ()
        inputs = {name: as_values(to_array(t, copy=False), t) for name, t in ranged}
        self.ranges = read_ranges(request.ranges, inputs, {n: p[0] for p, n in call.names.items()})
        if not isinstance(request.probes, list | tuple):
            raise mistake("probes must be a list, each entry a tuple, a dict or Inputs")
        probes = {}
        for index, probe in enumerate(request.probes):
            if isinstance(probe, torch.Tensor) and len(call.tensors) > 1:
                raise mistake(
                    "each probe is a whole call: write probes=[(x, y)], not probes=(x, y)"
                )
            probes[f"probes[{index}]"] = call.tensors_of(probe, f"probes[{index}]")
        self._exported_from: Tensors | None = None
        if part := request.part:
            probes = {name: call.tensors_of(probe, name) for name, probe in part.probes.items()}
            self._exported_from = probes.get(part.exported_from or "")
        self.eager = eager = Eager(request.model, call, seed)
        eager.effort = max(1, request.effort)
        results = eager.run(call.tensors)
        call.outputs = read_outputs(request.outputs, results)
        #: The example's outputs as the model returns them.
        self.structure = picked(call.outputs, results)
        if pins_noise and eager.pin_noise():
            self.structure = eager.run(call.tensors)
        case = partial(self.case, copy=not borrows)
        self.example = case(part.example if part else EXAMPLE, call.tensors, self.structure)
        self.carry = read_carry(request.carry, call, self.structure)
        self.given = (self.example, *(case(n, t, eager.run(t)) for n, t in probes.items()))
        if not self.example.outputs or not self.example.compared:
            culprit = "postprocess" if self.example.outputs else "the model"
            raise mistake(f"{culprit} returns no tensor or number, so there is nothing to compare")

    def with_axes(self, axes: Sequence[Axis]) -> Reference:
        """With further dynamic axes, which only the steps or the graph have shown."""
        other = copy.copy(self)
        other.axes = [*self.axes, *axes]
        return other

    def exporting_from(self, case: Case) -> Reference:
        """For an example with sizes of 0 or 1, which torch would fix."""
        other = copy.copy(self)
        other._exported_from = self.tensors(case)
        return other

    def for_export(self) -> Tensors:
        """Copies to export with. Inputs that are one tensor in the example remain one."""
        call = self.call
        if self._exported_from is not None:
            return call.copies(self._exported_from)
        copies = call.copies(call.tensors)
        return {name: copies[call.aliases.get(name, name)] for name in copies}

    def case(self, name: str, tensors: Tensors, outputs: Any, *, copy: bool = True) -> Case:
        __tracebackhide__ = True
        inputs = {key: to_array(tensor, copy=copy) for key, tensor in tensors.items()}
        postprocessed = self.compared(outputs, tensors) if self.request.postprocess else None
        arrays = output_arrays(in_graph_order(self.call.outputs, outputs), copy=False)
        is_decoder = bool(self.request.part)
        mask = inputs.get(self._mask or "") if is_decoder or has_cache(arrays) else None
        padding = left_padding(mask, arrays, is_decoder=is_decoder)
        return Case(name, inputs, arrays, postprocessed, undecided={} if postprocessed else padding)

    @cached_property
    def _mask(self) -> str | None:
        is_plain = self.request.part or "attention_mask" in self.call.tensors
        return "attention_mask" if is_plain else attention_mask_of(self.eager)

    def read_batch(self, batch: Any, name: str) -> Arrays:
        """A list counts as a tuple, since a DataLoader turns tuples into lists."""
        is_one_list = isinstance(next(iter(self.call.arguments.values()), None), list)
        batch = tuple(batch) if type(batch) is list and not is_one_list else batch
        return {n: to_array(t, copy=False) for n, t in self.call.tensors_of(batch, name).items()}

    def case_of(self, name: str, inputs: Arrays) -> Case:
        __tracebackhide__ = True
        tensors = self.tensors(Case(name, inputs))
        return self.case(name, tensors, self.eager.run(tensors))

    def tensors(self, case: Case) -> Tensors:
        """A case's inputs as tensors. They share its memory, so do not write to them."""
        likes = self.call.tensors.items()
        return {name: to_tensor(case.inputs[name], like, copy=False) for name, like in likes}

    def compared(self, outputs: Any, tensors: Tensors) -> Arrays:
        __tracebackhide__ = True
        if self.request.postprocess is None:
            return output_arrays(outputs)
        inputs = self.call.with_copies(tensors)
        return postprocessed_arrays(call_users(self.request.postprocess, cloned(outputs), inputs))

    def fingerprint(self) -> str | None:
        """A hash that is equal for checks that may share an export, or None if that is unknown."""
        model = self.request.model
        if self.request.exporter is None:
            return None
        modules = [repr(module) for module in self.eager.modules]
        code = getattr(model, "__qualname__", type(model).__qualname__)
        inputs = (self.call.names, self.call.constants, self.call.aliases, self.axes, self.ranges)
        described = (code, modules, inputs, self.request.source, self.carry, self.request.effort)
        digest = hashlib.sha256(ascii(described).encode())
        seen = [array for c in self.given for array in (*c.inputs.values(), *c.outputs.values())]
        try:
            for tensor in self.eager.state.tensors:
                digest.update(f"{tensor.dtype}{tensor.shape}{tensor_digest(tensor)}".encode())
            for array in seen:
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(array.reshape(-1).view("uint8").data)
        except (TypeError, RuntimeError):  # weights that are not dense
            return None
        return digest.hexdigest()
