"""Samples of all of a graph's values, taken inside a worker so that the values stay there."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..backends.isolation.worker import Worker
from ..core.machine import threads_per_worker
from ..core.recording import Arrays
from ..core.trace import Sample

if TYPE_CHECKING:
    from ..graph.cutting import Cutter


def sample_values(
    worker: Worker, cutter: Cutter, feeds: Sequence[Arrays]
) -> list[dict[str, Sample]]:
    """From onnxruntime without its optimiser. Raises StageError or BackendUnavailable."""
    import onnx

    from ..transforms.isolated import run_isolated

    declared = {info.name for info in cutter.graph.outputs}
    outputs = [onnx.ValueInfoProto(name=name) for name in cutter.producers if name not in declared]
    # Two protobuf messages in a row are read as one, so the worker need not import onnx.
    more = onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()
    sizes = {name for name in cutter.producers if not cutter.is_data(name)}
    job = partial(_sampled, cutter.graph.path, more, sizes, [*map(dict, feeds)])
    return run_isolated(worker, job)


def _sampled(
    path: Path, more: bytes, sizes: Collection[str], feeds: Sequence[Arrays]
) -> list[dict[str, Sample]]:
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
    return [
        {
            name: Sample.of(value, with_ends=name in sizes)
            for name, value in (*feed.items(), *zip(names, session.run(None, feed), strict=True))
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        }
        for feed in feeds
    ]
