"""Every TensorRT name in our source exists in the real bindings, and takes as many arguments.

This file needs pytest alone, so that tox can run it against several releases of the bindings.
"""

import ast
import ctypes
import importlib
import re
import subprocess
from functools import reduce
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

SOURCES = sorted((Path(__file__).parents[3] / "pytest_onnxcompat/backends/tensorrt").glob("*.py"))
# The source calls each kind of TensorRT object by one name.
CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "engine": "ICudaEngine",
    "error": "ParserError",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "ranges": "IOptimizationProfile",
    "runtime_config": "IRuntimeConfig",
    "tensor": "ITensor",
    "_runtime": "Runtime",
}
RTX_ONLY = (
    "ComputeCapability",
    "compute_capabilit",
    "Specialization",
    "runtime_config",
    "RuntimeConfig",
)
ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL getPluginRegistry
    createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL
    getBuilderPluginRegistry getNvOnnxParserVersion initLibNvInferPlugins"""


def dotted(node):
    """The path in the bindings that an expression refers to, if any."""
    if isinstance(node, ast.Call):
        return [CLASSES["_runtime"]] if getattr(node.func, "id", "") == "_runtime" else None
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)) is not None:
        return [*owner, node.attr]
    name = getattr(node, "id", None) or getattr(node, "attr", None)
    return [] if name == "trt" else [CLASSES[name]] if name in CLASSES else None


def uses():
    """Each name, with the number of arguments where it is called."""
    found = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        target, count = (node.func, len(node.args)) if isinstance(node, ast.Call) else (node, None)
        if isinstance(target, ast.Attribute) and (path := dotted(target)):
            found.add((".".join(path), count))
    return found


@pytest.fixture(scope="module")
def trt(tmp_path_factory):
    if not find_spec("tensorrt_bindings") or find_spec("tensorrt"):
        return pytest.importorskip("tensorrt" if find_spec("tensorrt") else "tensorrt_rtx")
    # Without their libraries, the bindings import against stubs that have the entry points.
    major = metadata.version("tensorrt-cu12-bindings").partition(".")[0]
    source = "".join(f"void *{name}(void) {{ return 0; }}" for name in ENTRY_POINTS.split())
    folder = tmp_path_factory.mktemp("stubs")
    for stem in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        stub = folder / f"lib{stem}.so.{major}"
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{stub.name}", "-xc", "-", "-o", stub]
        subprocess.run(command, input=source.encode(), check=True)
        ctypes.CDLL(str(stub))
    return importlib.import_module("tensorrt_bindings")


def accepted_counts(function):
    """From the signatures that pybind11 writes into a docstring."""
    for parameters in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__, re.MULTILINE):
        most = len(re.findall(r"(?:^|, )(?!self:)\w+: ", parameters))
        yield from range(most - parameters.count(" = "), most + 1)


def test_the_source_is_understood():
    assert {
        ("Builder.build_serialized_network", 2),
        ("BuilderFlag.TF32", None),
        ("IBuilderConfig.set_timing_cache", 2),
        ("IOptimizationProfile.set_shape_input", None),
        ("OnnxParser", 2),
        ("Runtime.deserialize_cuda_engine", 1),
    } <= uses()


def test_names_and_argument_counts(trt):
    problems = []
    for name, count in uses():
        if "rtx" not in trt.__name__ and any(part in name for part in RTX_ONLY):
            continue
        if name.startswith("ITensor.name."):  # a method of str
            continue
        owner, *path = name.split(".")
        if name == "ITensor.dtype.name":
            owner, path = "DataType", ["name"]
        found = reduce(lambda value, part: getattr(value, part, None), [owner, *path], trt)
        if found is None:
            problems.append(f"{name} does not exist")
        elif count is not None:
            counts = set(accepted_counts(found.__init__ if isinstance(found, type) else found))
            if count not in counts:
                problems.append(f"{name} takes {counts} arguments, not {count}")
    assert problems == []


def test_dtypes_have_the_names_that_we_translate(trt):
    assert {"FLOAT", "HALF", "BF16", "INT32", "INT64", "BOOL"} <= set(trt.DataType.__members__)
