"""Each runtime as its own manual uses it, in a process that may crash or hang.

Usage: python -m benchmarks.architectures.runtimes BACKEND GRAPH INPUTS.npz OUTPUTS.npz
"""

import sys

import numpy as np
import onnx


def on_ort(path, feed):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, feed)


def on_trt(path, feed):
    """It only builds, for the shapes of the feed."""
    import tensorrt_rtx as trt

    builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    if not parser.parse_from_file(path):
        raise RuntimeError(parser.get_error(0))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, array in feed.items():
        profile.set_shape(name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError("the build failed")
    return []


def on_tvm(path, feed):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = tvm.relax.transform.DecomposeOpsForInference()(from_onnx(model := onnx.load(path)))
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    outputs = machine["main"](*(tvm.runtime.tensor(feed[x.name]) for x in model.graph.input))
    return [output.numpy() for output in (outputs if model.graph.output[1:] else [outputs])]


def on_openvino(path, feed):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(feed).to_tuple()


def on_ort_web(path, feed):
    """Through a reproducer's function, since arrays have to get to Node.js somehow."""
    from pytest_onnxcompat.backends.ort_web import _load

    return _load(path, feed, lambda stage: None, folder="", optimization="all")(feed)


if __name__ == "__main__":
    # TVM would be slow to import the one, and OpenVINO would report its use through the other.
    sys.modules["torch"] = sys.modules["openvino_telemetry"] = None
    backend, graph, inputs, outputs = sys.argv[1:]
    try:
        run = globals()[f"on_{backend.replace('-', '_')}"]
        np.savez(outputs, *run(graph, dict(np.load(inputs))))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
