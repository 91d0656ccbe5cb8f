"""The arguments that a model is called with, and the graph inputs that they become."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from ...core.inputs import Inputs
from ...core.result import mistake
from ...core.text import quoted
from .arrays import SCALARS, check_tensor
from .containers import Path, leaves, map_leaves, name_of, unique_names

Tensors = Mapping[str, torch.Tensor]
_CONSTANTS = (*SCALARS, str, type(None), enum.Enum, torch.dtype, torch.device)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Call:
    """The example's arguments. Its tensors are the inputs; all else is fixed at export."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None):
        if not callable(model):
            raise mistake(f"model must be a torch module or a function, not {type(model).__name__}")
        if not isinstance(kwargs, Mapping | None):
            raise mistake(f"kwargs must be a dict, not {type(kwargs).__name__}")
        self._model = model
        self.signature = _signature(model)
        given = self._interpret(args, kwargs or {}, self.signature.bind, "the example")
        self._positional = len(given.args)
        #: The arguments by parameter, in the signature's order, with *args and **kwargs unpacked.
        self.arguments = self._by_parameter(given)
        found = dict(leaves(self.arguments))
        for path, leaf in found.items():
            _check_argument(name_of(path), leaf)
        paths = [path for path, leaf in found.items() if isinstance(leaf, torch.Tensor)]
        self.names: dict[Path, str] = dict(
            zip(paths, unique_names(map(name_of, paths)), strict=True)
        )
        self.tensors: Tensors = {name: found[path].detach() for path, name in self.names.items()}
        #: The patterns of `outputs=`. Without any, all of the model's outputs count.
        self.outputs: Sequence[str] = ()
        first: dict[int, str] = {}
        #: For `model(x, x)`: the second input's name, mapped to the first one's.
        self.aliases = {
            name: earlier
            for path, name in self.names.items()
            if (earlier := first.setdefault(id(found[path]), name)) != name
        }
        self.constants = {path: leaf for path, leaf in found.items() if path not in self.names}

    @property
    def uses_variadics(self) -> bool:
        parameters = self.signature.parameters
        return any(n not in parameters or parameters[n].kind in _VARIADIC for n in self.arguments)

    def with_tensors(self, tensors: Tensors) -> Inputs:
        """The example's arguments, with these tensors in place of its own."""
        arguments = map_leaves(
            lambda path, leaf: tensors[self.names[path]] if path in self.names else leaf,
            self.arguments,
            is_strict=True,
        )
        return self._as_inputs(arguments)

    def replaced(self, arguments: Mapping[str, Any]) -> Call:
        """The same call, with these arguments in place of the example's."""
        return Call(self._model, self._as_inputs({**self.arguments, **arguments}), None)

    def spread(self, by_parameter: Mapping[str, Any]) -> dict[str, Any]:
        """Unpack the entries for *args and **kwargs: `{"args": (a, b)}` gives args_0 and args_1."""
        spread, parameters = {}, self.signature.parameters
        for name, value in by_parameter.items():
            kind = parameters[name].kind if name in parameters else None
            if kind is Parameter.VAR_POSITIONAL:
                spread.update({f"{name}_{index}": item for index, item in enumerate(value or ())})
            elif kind is Parameter.VAR_KEYWORD:
                spread.update(value or {})
            else:
                spread[name] = value
        return spread

    def copies(self, tensors: Tensors) -> Tensors:
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def with_copies(self, tensors: Tensors) -> Inputs:
        return self.with_tensors(self.copies(tensors))

    def tensors_of(self, other: Any, what: str) -> Tensors:
        """The tensors of another call. Arguments that it leaves out stay the example's."""
        args, kwargs = (other.args, other.kwargs) if isinstance(other, Inputs) else (other, {})
        given = self._interpret(args, kwargs or {}, self.signature.bind_partial, what)
        found = dict(leaves({**self.arguments, **self._by_parameter(given)}))
        expected = {**self.names, **self.constants}
        if found.keys() != expected.keys():
            raise mistake(
                f"{what} has the inputs {quoted(map(name_of, found))}, but the model was exported "
                f"with {quoted(map(name_of, expected))}. Another structure needs its own export"
            )
        for path, constant in self.constants.items():
            if isinstance(found[path], torch.Tensor) or found[path] != constant:
                raise mistake(
                    f"{what} changes '{name_of(path)}', but only tensors are graph inputs, and "
                    f"the export fixed it at {constant!r}. Pass a tensor, or write another check"
                )
        for path, name in self.names.items():
            dtype = self.tensors[name].dtype
            if not isinstance(found[path], torch.Tensor) or found[path].dtype != dtype:
                raise mistake(f"in {what}, '{name}' must be a {dtype} tensor, as in the example")
            check_tensor(found[path], f"in {what}, '{name}'")
        return {name: found[path].detach() for path, name in self.names.items()}

    def _interpret(
        self, args: Any, kwargs: Mapping[str, Any], bind: Callable[..., Any], what: str
    ) -> Inputs:
        """Read `args` as all the arguments or as a single one, whichever fits the signature."""
        readings = [Inputs((args,), kwargs)]
        if isinstance(args, Inputs):
            readings = [Inputs(args.args, {**args.kwargs, **kwargs})]
        elif isinstance(args, tuple):
            # Only a named tuple may also be the one argument.
            readings = [
                Inputs(tuple(args), kwargs),
                *(readings if hasattr(args, "_fields") else ()),
            ]
        elif isinstance(args, Mapping):
            readings.insert(0, Inputs((), {**args, **kwargs}))
        elif isinstance(args, list):
            readings.append(Inputs(tuple(args), kwargs))
        errors = []
        for reading in readings:
            try:
                bind(*reading.args, **reading.kwargs)
            except TypeError as error:
                errors.append(error)
            else:
                return reading
        raise mistake(
            f"{what} does not fit the model's parameters {quoted(self.signature.parameters)}: "
            f"{errors[0]}"
        )

    def _by_parameter(self, given: Inputs) -> dict[str, Any]:
        return self.spread(self.signature.bind_partial(*given.args, **given.kwargs).arguments)

    def _as_inputs(self, arguments: Mapping[str, Any]) -> Inputs:
        items = list(arguments.items())
        args = tuple(value for _, value in items[: self._positional])
        return Inputs(args, dict(items[self._positional :]), arguments)


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    model = getattr(model, "_orig_mod", model)  # torch.compile hides the signature
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if schema := getattr(function, "schema", None):  # TorchScript
        parameters = []
        for argument in schema.arguments:
            default = argument.default_value if argument.has_default_value() else Parameter.empty
            name = argument.name.replace(".", "_")
            parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
        return inspect.Signature([p for p in parameters if p.name != "self"])
    try:
        return inspect.signature(function)
    except ValueError:  # torch's built-in functions have none
        return inspect.signature(lambda *args, **kwargs: None)


def _check_argument(name: str, leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor):
        check_tensor(leaf, f"argument '{name}'")
    elif not isinstance(leaf, _CONSTANTS):
        remedy = (
            "Convert it with torch.as_tensor()"
            if hasattr(leaf, "__array__")
            else "Pass tensors, numbers, strings or None, in tuples, lists, dicts or dataclasses, "
            "or wrap the model in a function that builds it from those"
        )
        raise mistake(
            f"argument '{name}' is a {type(leaf).__name__}, which cannot be exported. {remedy}"
        )
