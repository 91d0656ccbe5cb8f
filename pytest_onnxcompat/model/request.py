"""What a test asks for."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import torch

from ..cache.disk import EngineCache
from ..core.inputs import Inputs
from ..core.recording import Array, Graph
from ..core.result import EXAMPLE, mistake
from ..core.text import unknown_name

_OWN_PARAMETERS = {
    "dynamo": "exporter",
    "opset_version": "opset",
    "dynamic_shapes": "dynamic_shapes",
    "dynamic_axes": "dynamic_axes",
    "args": "args",
    "kwargs": "kwargs",
    "model": "model",
    "f": "onnx_model",
}


@dataclass(frozen=True)
class ExportSettings:
    exporter: str
    opset: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = math.inf
    cache: EngineCache | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.opset, int | None):
            raise mistake(f"opset must be a whole number, not {self.opset!r}")
        known = inspect.signature(torch.onnx.export).parameters
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in known.values())
        for option in self.options:
            if option in _OWN_PARAMETERS:
                ours = _OWN_PARAMETERS[option]
                raise mistake(f"instead of export_options[{option!r}], use {ours}=")
            if option not in known and not takes_any:
                raise mistake(unknown_name("export option", option, known))


@dataclass(frozen=True)
class OwnExporter:
    """The user's own export, as a function of `(model, args, kwargs, target)`."""

    name: str
    # A function that a test defines is another object for each backend, and yet the same export.
    function: Callable[..., Any] = field(repr=False)
    timeout: float = math.inf

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind("model", "args", "kwargs", "target")
        except TypeError as error:
            raise mistake(
                f"exporter '{self.name}' must take (model, args, kwargs, target): {error}"
            ) from None


@dataclass(frozen=True)
class GenerationPart:
    """What a request needs in addition when it is for one graph of `check_generation`."""

    name: str | None  # "encoder", "prefill" or "decode"; None where there is only one graph
    example: str = EXAMPLE  # the name of its first call, such as "step=1" after a prefill
    first_step: int = 0
    probes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    exported_from: str | None = None  # a probe to export with, as torch may fix sizes of 0 or 1
    handed: Mapping[str, str] = field(default_factory=dict)  # input: an earlier graph's output
    # For each input, the other names that it may have in a graph of the user's own.
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    last_logits: Array | None = None  # what `generate` itself got on the last step
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    longest: float = float("inf")  # tokens, from which on a limit needs no star


@dataclass(frozen=True)
class Request:
    """The arguments of `check`, with the run's settings filled in."""

    model: Callable[..., Any]
    args: Any
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    source: ExportSettings | OwnExporter | Any  # or the user's own graph, from `onnx_model=`
    dynamic_axes: Any = None
    outputs: Any = None
    probes: Sequence[Any] = ()
    auto_probes: bool = False
    postprocess: Callable[[Any, Inputs], Any] | None = None
    ranges: Any = None
    effort: float = 1
    data: Any = None
    carry: Any = None
    steps: Any = None
    max_new_tokens: int | None = None  # set by `check_generation`
    part: GenerationPart | None = None
    has_own_assertions: bool = False  # the test chooses the inputs, and compares the outputs
    trial_seconds: float | None = None  # for a remedy's export, which runs in a process of its own
    replaces: Graph | None = None  # for a remedy: the graph of the check that failed
    is_transform_optional: bool = False  # the transform is from --onnx-transforms, not the check

    @property
    def settings(self) -> ExportSettings | None:
        """None for a graph from the user's own pipeline."""
        return self.source if isinstance(self.source, ExportSettings) else None

    @property
    def exporter(self) -> str | None:
        """None for a graph that is given as it is, and so has weights of its own."""
        if isinstance(self.source, OwnExporter):
            return self.source.name
        return self.settings.exporter if self.settings else None
