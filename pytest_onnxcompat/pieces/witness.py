"""Samples of all of a graph's values, taken inside a worker so that the values stay there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..backends.isolation.worker import Worker
from ..core.machine import threads_per_worker
from ..core.recording import Array, Arrays
from ..core.trace import Sample

if TYPE_CHECKING:
    from ..graph.cutting import Cutter

T = TypeVar("T")


def sample_values(
    worker: Worker, cutter: Cutter, feed: Arrays, only: Collection[str] | None = None
) -> dict[str, Sample]:
    """From onnxruntime without its optimiser. Raises StageError or BackendUnavailable."""
    names = [name for name in cutter.producers if only is None or name in only]
    sizes = {name for name in names if not cutter.is_data(name)}
    return _of_values(worker, cutter, names, feed, partial(_sampled, sizes))


def whole_values(worker: Worker, cutter: Cutter, feed: Arrays) -> Arrays:
    return _of_values(worker, cutter, cutter.producers, feed, _whole)


def _sampled(sizes: Collection[str], name: str, value: Array) -> Sample:
    return Sample.of(value, with_ends=name in sizes)


def _whole(name: str, value: Array) -> Array:
    return value


def _of_values(
    worker: Worker,
    cutter: Cutter,
    names: Iterable[str],
    feed: Arrays,
    take: Callable[[str, Array], T],
) -> dict[str, T]:
    import onnx

    from ..transforms.isolated import run_isolated

    declared = {info.name for info in cutter.graph.outputs}
    outputs = [onnx.ValueInfoProto(name=name) for name in names if name not in declared]
    # Two protobuf messages in a row are read as one, so the worker need not import onnx.
    more = onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()
    return run_isolated(worker, partial(_taken, cutter.graph.path, more, take, dict(feed)))


def _taken(path: Path, more: bytes, take: Callable[[str, Array], T], feed: Arrays) -> dict[str, T]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads_per_worker() or 0
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(path.parent))
    session = onnxruntime.InferenceSession(
        path.read_bytes() + more, options, ["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return {
        name: take(name, value)
        for name, value in (*feed.items(), *zip(names, session.run(None, feed), strict=True))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    }
