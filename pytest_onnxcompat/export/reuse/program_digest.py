"""A digest of everything in a captured program but the lines that it came from.

Only what is known to be described in full is accepted. Anything else raises `NotReusable`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from ...model.arguments.containers import leaves
from ...model.eager.tensors import tensor_digest
from . import NotReusable
from .module_snapshot import OPERATOR

# Any other operator may bring Python code of its own, which runs only after the capture.
_NAMESPACES = ("aten", "prims", "onnx", "onnx_symbolic")
_WITH_SUBGRAPHS = ("cond", "while_loop", "scan", "wrap_with_autocast", "wrap_with_set_grad_enabled")
_FUNCTION_MODULES = ("_operator", "math", "torch")
_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_META = torch.device("meta")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Metadata that does not affect the graph: where a node came from, and a summary of its `val`.
_IGNORED_METADATA = ("stack_trace", "from_node", "seq_nr", "source_fn_stack", "tensor_meta")


def program_digest(program: ExportedProgram, *more: object) -> str:
    """`more` goes into the digest as well, and may hold plain values and Dims."""
    inputs = [leaf for _, leaf in leaves(program.example_inputs)]
    tensors = {"weights": program.state_dict, "constants": program.constants, "inputs": inputs}
    everything = (
        [(name, list(_nodes(module))) for name, module in _graphs(program)],
        repr(program.graph_signature),
        repr(program.range_constraints),
        repr(program.module_call_graph),
        list(_assumptions(program)),
        _described(tensors),
        _aliases([*program.state_dict.values(), *program.constants.values(), *inputs]),
        _described(more),
    )
    return hashlib.sha256(ascii(everything).encode()).hexdigest()


def stack_traces(program: ExportedProgram) -> list[str]:
    """Each node's stack trace. Programs with equal digests list their nodes in the same order."""
    nodes = (node for _, module in _graphs(program) for node in module.graph.nodes)
    return [node.meta.get("stack_trace") or "" for node in nodes]


def _graphs(program: ExportedProgram) -> Iterator[tuple[str, fx.GraphModule]]:
    for name, module in program.graph_module.named_modules(remove_duplicate=False):
        if not isinstance(module, fx.GraphModule):
            raise NotReusable(f"the captured program calls the module {name}")
        yield name, module


def _nodes(module: fx.GraphModule) -> Iterator[object]:
    for node in module.graph.nodes:
        metadata = {key: value for key, value in node.meta.items() if key not in _IGNORED_METADATA}
        bindings = repr(metadata.pop("unbacked_bindings", None))
        held = getattr(module, node.target) if node.op == "get_attr" else None
        parts = (node.target, node.args, node.kwargs, metadata)
        tensor = None if isinstance(held, fx.GraphModule) else held
        yield node.op, node.name, bindings, _described((*parts, tensor))


def _assumptions(program: ExportedProgram) -> Iterator[object]:
    """The guards and ranges that the capture found for symbolic sizes. Decomposing uses them."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    modes = (value.fake_mode for value in values if _is_fake(value))
    for sizes in {id(mode.shape_env): mode.shape_env for mode in modes if mode.shape_env}.values():
        yield sorted(map(str, sizes.get_axioms())), repr((sizes.var_to_range, sizes.replacements))
        yield sorted(map(str, getattr(sizes, "size_like", ())))  # later torch has no such set


def _aliases(values: list[Any]) -> list[tuple[int, int]]:
    """Which tensors are one, and which share memory, as tied weights do."""
    objects: dict[int, int] = {}
    memories: dict[int, int] = {}
    return [
        (objects.setdefault(id(v), n), memories.setdefault(v.untyped_storage().data_ptr(), n))
        for n, v in enumerate(values)
        if isinstance(v, torch.Tensor)
    ]


def _described(value: Any) -> object:
    if type(value) in _LITERALS or isinstance(value, _TORCH_VALUES + _SYMBOLIC):
        return type(value).__name__, repr(value)
    if isinstance(value, fx.Node):
        return "node", value.name
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, list | tuple):
        return type(value).__name__, [_described(item) for item in value]
    if isinstance(value, Mapping):
        return "mapping", [(_described(key), _described(item)) for key, item in value.items()]
    if isinstance(value, slice):
        return "slice", _described((value.start, value.stop, value.step))
    if isinstance(value, Dim | type(Dim.AUTO)):
        return "dim", repr(value)
    return _operator(value)


def _is_fake(value: Any) -> bool:
    """Whether it is one of the tensors without values that torch captures a model with."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return type(value).__module__.startswith("torch.") and value.untyped_storage().device == _META


def _tensor(tensor: torch.Tensor) -> object:
    is_fake = _is_fake(tensor)
    is_plain = is_fake or type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise NotReusable("the model has a tensor that is sparse, quantised or of a subclass")
    geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    flags = (tensor.requires_grad, tensor.is_conj(), tensor.is_neg())
    kind = (type(tensor).__name__, tensor.dtype, tensor.device)
    return repr((kind, geometry, flags)), None if is_fake else tensor_digest(tensor)


def _operator(value: Any) -> object:
    if isinstance(value, OPERATOR):
        if value.namespace in _NAMESPACES:
            return "operator", str(value)
    elif getattr(value, "namespace", None) == "higher_order":
        if value.name() in _WITH_SUBGRAPHS:
            return "operator", value.name()
    elif callable(value) and getattr(value, "__module__", None) in _FUNCTION_MODULES:
        return "function", value.__module__, value.__qualname__
    what = value if hasattr(value, "namespace") else f"a {type(value).__name__}"
    raise NotReusable(f"the captured program has {what}, which may bring code of its own")
