"""The peer: export each model, then `polygraphy run` it against torch's outputs.

Usage: python -m benchmarks.with_polygraphy WORKLOAD
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

from benchmarks.workloads import builders

POLYGRAPHY = [sys.executable, str(Path(sys.executable).with_name("polygraphy"))]


def prepare(model, args, folder, reference=None):
    """Write the graph, inputs and outputs, and return the options that compare with them."""
    names = [f"input{index}" for index in range(len(args))]
    torch.onnx.export(
        model.eval(),
        args,
        folder / "model.onnx",
        input_names=names,
        output_names=["y"],
        verbose=False,
    )
    with torch.no_grad():
        outputs = IterationResult({"y": (reference or model).eval()(*args).numpy()})
    save_json([{n: x.numpy() for n, x in zip(names, args, strict=True)}], str(folder / "in.json"))
    RunResults([("torch", [outputs])]).save(str(folder / "out.json"))
    return ["--onnxrt", "--load-inputs", folder / "in.json", "--load-outputs", folder / "out.json"]


def main(workload):
    for build in builders(workload):
        with tempfile.TemporaryDirectory() as name:
            options = prepare(*build(), Path(name))
            command = [*POLYGRAPHY, "run", Path(name, "model.onnx"), *options]
            subprocess.run([*command, "--atol=1e-4", "--rtol=1e-3"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
