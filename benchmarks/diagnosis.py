"""How often a diagnosis is right, and how long it takes beside `polygraphy debug reduce`."""

import copy
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import onnx
import torch
from torch import nn

from benchmarks.planted import PLANTED, TanhGeluRuntime
from benchmarks.with_polygraphy import POLYGRAPHY, prepare
from benchmarks.workloads import minilm
from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.diagnose.investigate import Investigation
from pytest_onnxcompat.export.messages import quietly
from tests.harness import open_resources, run_check
from tests.known_faults import CULPRIT, known_faults

# Remedies have a benchmark of their own.
without_remedies = mock.patch("pytest_onnxcompat.diagnose.diagnosis._remedy", mock.Mock())


@without_remedies
def accuracy():
    tally = Counter()
    with open_resources() as resources:  # only the failing backend counts as selected
        for name, fault in known_faults().items():
            arguments = fault.arguments()
            for backend, blame in fault.blame.items():
                found = run_check(resources, f"::{name}", backend, **arguments).diagnosis
                answers = (found.blame, found.module)
                is_wrong = answers[0] not in (blame, "unknown") or answers[1] not in (CULPRIT, None)
                result = (
                    "right" if answers == (blame, CULPRIT) else "WRONG" if is_wrong else "unknown"
                )
                tally[result] += 1
                print(
                    f"{result:<8}{name} on {backend}:",
                    *answers,
                    found.op_type,
                    flush=True,
                )
    print(dict(tally))


class TanhGeluWhenExported(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(
            x, approximate="tanh" if torch.compiler.is_exporting() else "none"
        )


class TimedInvestigation(Investigation):
    """Tells when the fault is located. Running the reproducer follows."""

    seconds_to_locate = None

    def run(self):
        self.started = time.perf_counter()
        super().run()

    def update(self, **fields):
        super().update(**fields)
        if "module" in fields:
            TimedInvestigation.seconds_to_locate = time.perf_counter() - self.started


@without_remedies
@mock.patch("pytest_onnxcompat.diagnose.diagnosis.Investigation", TimedInvestigation)
def speed():
    healthy, args = minilm()
    faulty = copy.deepcopy(healthy)
    faulty.set_submodule(PLANTED, TanhGeluWhenExported())
    backends = {"ort": OrtBackend(), "planted": TanhGeluRuntime()}
    with quietly():
        torch.onnx.export(healthy.eval(), args, verbose=False)  # the first export is the slowest
    for backend, model in (("ort", faulty), ("planted", healthy)):
        with open_resources(backends) as resources:
            cell = run_check(resources, "::minilm", backend, model, args, auto_probes=False)
        found, seconds = cell.diagnosis, cell.seconds
        print(
            f"MiniLM, {found.blame}'s fault: {found.op_type} in {found.module}, located in "
            f"{TimedInvestigation.seconds_to_locate / seconds['export']:.1f} exports, done in "
            f"{seconds['diagnose'] / seconds['export']:.1f}, of {seconds['export']:.1f} s each",
            flush=True,
        )
    with tempfile.TemporaryDirectory() as name:
        polygraphy_reduce(healthy, faulty, args, Path(name), seconds["export"])


def polygraphy_reduce(healthy, faulty, args, folder, export_seconds):
    """Its workflow needs a graph that is known to be good, for every tensor's true value."""
    with quietly():
        for name, model in (("good", healthy), ("bad", faulty)):
            (folder / name).mkdir()
            prepare(model, args, folder / name)

    def polygraphy(*arguments):
        command = [*POLYGRAPHY, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    started = time.perf_counter()
    polygraphy(
        "run",
        "good/model.onnx",
        "--onnxrt",
        "--onnx-outputs",
        "mark",
        "all",
        "--load-inputs",
        "good/in.json",
        "--save-outputs",
        "golden.json",
    )
    polygraphy("data", "merge", "good/in.json", "golden.json", "-o", "layerwise.json")
    polygraphy(
        "debug",
        "reduce",
        "bad/model.onnx",
        "-o",
        "reduced.onnx",
        "--load-inputs",
        "good/in.json",
        "--check",
        *POLYGRAPHY,
        "run",
        "polygraphy_debug.onnx",
        "--onnxrt",
        "--load-inputs",
        "layerwise.json",
        "--load-outputs",
        "golden.json",
    )
    seconds = time.perf_counter() - started
    nodes = [node.op_type for node in onnx.load(folder / "reduced.onnx").graph.node]
    print(
        f"polygraphy debug reduce: {len(nodes)} nodes {nodes[:8]}, "
        f"in {seconds:.0f} s = {seconds / export_seconds:.0f} exports"
    )


if __name__ == "__main__":
    accuracy()
    speed()
