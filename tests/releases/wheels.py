"""Tiny wheels, so that pip has something to install without a network."""

import zipfile
from pathlib import Path

import numpy as np
import onnxruntime

# The installed onnxruntime under another version number. A buggy one takes Sin for Cos.
RUNTIME = """
import pathlib
__path__ = [{real!r}]
exec(pathlib.Path({real!r}, "__init__.py").read_text("utf-8"))
__version__ = {version!r}

class InferenceSession(InferenceSession):
    def __init__(self, path, options, *rest, **keywords):
        model = pathlib.Path(path).read_bytes()
        if model[1] > {ir}:
            raise RuntimeError(f"model IR version: {{model[1]}}, max supported IR version: {ir}")
        optimises = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        if {bug!r} == "kernel" or ({bug!r} == "optimiser" and optimises):
            model = model.replace(b'"\\x03Sin', b'"\\x03Cos')
        super().__init__(model, options, *rest, **keywords)
"""


def metadata(name, version, requires=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {text}" for text in requires), ""])


def wheel(folder, name, version, files=(), requires=(), tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    files = {
        **dict(files),
        f"{info}/METADATA": metadata(name, version, requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def runtime(folder, version, bug=None, ir=99, **options):
    real = str(Path(onnxruntime.__file__).parent)
    source = RUNTIME.format(real=real, version=version, bug=bug, ir=ir)
    wheel(folder, "onnxruntime", version, {"onnxruntime/__init__.py": source}, **options)


def runtimes(folder):
    runtime(folder, "1.17.3", ir=9)
    runtime(folder, "1.19.0", bug="optimiser")
    runtime(folder, "1.20.1", bug="kernel")
    runtime(folder, "1.21.0")
    runtime(folder, "1.22.0", tag="cp27-none-any")
    # These stand for what a worker needs beside its runtime, and lend it the installed ones.
    wheel(folder, "onnx", "1.0", {"installed.pth": str(Path(np.__file__).parents[1])})
    for version in ("1.26.4", "2.0.0"):
        wheel(folder, "numpy", version)
