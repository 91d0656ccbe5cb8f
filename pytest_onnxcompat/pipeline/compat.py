"""The keywords of a check, listed once for the fixture and for `pytest_onnxcompat.check`.

Every pytest run loads this module, so it imports nothing of the pipeline itself.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir
    from onnx import ModelProto

    from ..core.inputs import Inputs
    from ..core.result import Cell
    from .item import Item

    OwnGraph = str | os.PathLike[str] | ModelProto | onnx_ir.Model | Any  # or an ONNXProgram

# torch exports one model at a time, and a check borrows the process's streams and generators.
TURN = threading.RLock()


class Compat:
    def __init__(self, item: Item) -> None:
        self._item = item

    def check(
        self,
        model: Callable[..., Any] | OwnGraph,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
        probes: Sequence[Any] = (),
        auto_probes: bool = True,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | None = None,
        postprocess: Callable[[Any, Inputs], Any] | None = None,
        name: str | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        redraw_weights: bool = False,
        transform: Any = None,
        data: Iterable[Any] | None = None,
        carry: Mapping[str, str] | None = None,
        steps: Iterable[Any] | int | None = None,
        effort: float | None = None,
    ) -> Cell:
        """Export the model, run it on this item's backend, and compare with eager torch.

        A model that is an ONNX file is compared with a literal runtime's run of it instead.
        Raises if the cell is a `fail`, and returns it otherwise.
        """
        __tracebackhide__ = True
        with TURN:
            return self._item.check(**arguments_in(locals()))

    def check_generation(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        max_new_tokens: int = 16,
        *,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | Mapping[str, OwnGraph] | None = None,
        name: str | None = None,
        redraw_weights: bool = False,
        transform: Any = None,
    ) -> Cell:
        """Check a transformers model's prefill and each decoding step, on the backend's own cache.

        `inputs` is what `generate` takes as keywords. The other arguments are those of `check`.
        """
        __tracebackhide__ = True
        arguments = arguments_in(locals())
        arguments["kwargs"] = arguments.pop("inputs")
        with TURN:
            return self._item.check(args=(), dynamic_shapes=None, **arguments)


def arguments_in(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A method's own arguments, from its `locals()`, to pass on by name."""
    return {n: value for n, value in variables.items() if n != "self" and not n.startswith("_")}
