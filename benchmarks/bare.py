"""The floor: export each model once and call each runtime directly, all in one process.

Usage: python -m benchmarks.bare WORKLOAD [BACKEND,BACKEND]
"""

import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.workloads import builders


def on_ort(path, arrays):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))[0]


def on_tvm(path, arrays):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = tvm.relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(path)))
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


@cache
def tensorrt():
    import tensorrt_rtx

    return tensorrt_rtx, tensorrt_rtx.Logger(tensorrt_rtx.Logger.ERROR)


def on_trt(path, arrays):
    trt, logger = tensorrt()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(path)
    assert builder.build_serialized_network(network, builder.create_builder_config())


def main(workload, backends=""):
    known = {"ort": on_ort, "tvm": on_tvm, "trt": on_trt}
    runners = [known[name] for name in backends.split(",") if name]
    for build in builders(workload):
        model, args = build()
        with torch.no_grad():
            expected = model.eval()(*args).numpy()
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.onnx"))
            torch.onnx.export(model, args, path, verbose=False)
            for run in runners:
                if (actual := run(path, [tensor.numpy() for tensor in args])) is not None:
                    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
