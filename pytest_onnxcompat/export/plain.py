"""What the `export` of a remedy.py is made of. It is printed, so it needs nothing but torch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree


def in_order(kwargs: Mapping[str, Any] | None, parameters: Sequence[str]) -> dict[str, Any]:
    """The order of the keywords is that of the graph's inputs."""
    given = dict(kwargs or {})
    return {name: given[name] for name in parameters if name in given} | given


def leaves(value: Any) -> Iterator[Any]:
    """All that is inside the containers, including those that torch cannot take apart."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf):
            yield from leaves([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        elif hasattr(leaf, "items"):
            yield from leaves(dict(leaf))
        elif isinstance(leaf, tuple | list):
            yield from leaves(list(leaf))
        elif hasattr(leaf, "layers"):  # a cache of transformers
            yield from leaves([(layer.keys, layer.values) for layer in leaf.layers])
        else:
            yield leaf


def tensors_in(value: Any) -> tuple[torch.Tensor, ...]:
    return tuple(filter(torch.is_tensor, leaves(value)))


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """A copy with these tensors in place of its own."""
    return copy.deepcopy(value, dict(zip(map(id, tensors_in(value)), tensors, strict=True)))


def with_floats_as(value: Any, dtype: torch.dtype) -> Any:
    tensors = tensors_in(value)
    return with_tensors(value, [x.to(dtype) if x.is_floating_point() else x for x in tensors])


class Wrapper(torch.nn.Module):
    """Takes and returns tensors only.

    `outputs` are positions among all that the model returns. `modules` are those that it uses, if
    it is a function, so that their weights are exported as weights.
    """

    def __init__(
        self,
        model: Any,
        example: Any,
        outputs: Sequence[int] = (),
        modules: Iterable[torch.nn.Module] = (),
    ) -> None:
        super().__init__()
        self.model, self.used = model, torch.nn.ModuleList(modules)
        self.example: Callable[[], Any] = lambda: example  # which hides its tensors from torch
        self.outputs = outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = with_tensors(self.example(), tensors)
        results = list(leaves(self.model(*args, **(kwargs or {}))))
        results = [results[position] for position in self.outputs] or results
        numbers = (x for x in results if isinstance(x, torch.Tensor | int | float))
        return tuple(x if torch.is_tensor(x) else torch.tensor(x) for x in numbers)


def capture(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> Any:
    """As in torch.onnx.export: `is_in_onnx_export()` is true, and a size of 1 may be dynamic."""
    from torch.fx.experimental import _config
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined,unused-ignore]
        export = set_onnx_exporting_flag(torch.export.export)
        return export(model, args, kwargs, dynamic_shapes=dynamic_shapes)


def decomposed(program: Any, operators: Sequence[Any]) -> Any:
    """With torch's own decompositions in place of these operators."""
    known = {**torch.export.default_decompositions()}
    known |= torch._decomp.get_decompositions(operators)
    chosen = {op: known[op] for op in known if getattr(op, "overloadpacket", op) in operators}
    return program.run_decompositions(chosen)
