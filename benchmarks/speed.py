"""Wall time of the plugin beside a bare script and a Polygraphy workflow."""

import json
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.measure import Row, main, plugin, python

ALL = "ort,trt,tvm"
NAMES = {"20": "20 small models", "resnet50": "ResNet-50", "minilm": "MiniLM"}


class Runs:
    """Those of one round. Each is made once, when a row first needs it."""

    def __init__(self, folder):
        self._folder, self._seconds = folder, {}
        python("-m", "compileall", "-q", "pytest_onnxcompat")  # as pip has done for the peers
        python("-m", "benchmarks.bare", "1", ALL)  # so that no run has to fetch the libraries
        plugin("1", "ort", f"--onnx-cache={folder / 'first'}")  # or to make the self-check of reuse

    def script(self, *arguments):
        if arguments not in self._seconds:
            self._seconds[arguments] = python("-m", *arguments).seconds
        return self._seconds[arguments]

    def suite(self, workload, backends, *options, again=False, **settings):
        """Its seconds, and those of its export stages. The first run has an empty cache."""
        if again:
            self.suite(workload, backends, *options, **settings)
        name = "-".join([workload, backends, *options, *settings])
        report = self._folder / f"{name}-{again}.json"
        if report not in self._seconds:
            paths = (f"--onnx-cache={self._folder / name}", f"--onnx-report={report}")
            self._seconds[report] = plugin(workload, backends, *paths, *options, **settings).seconds
        cells = json.loads(report.read_text())["cells"]
        return self._seconds[report], sum(cell["seconds"]["export"] for cell in cells)


def over_bare(workload, *options, **settings):
    def measure(runs):
        bare = runs.script("benchmarks.bare", workload, ALL)
        return runs.suite(workload, ALL, *options, **settings)[0], bare

    return measure


def export_again(workload):
    return lambda runs: (runs.suite(workload, "ort", again=True)[1], runs.suite(workload, "ort")[1])


def over_polygraphy(workload, **settings):
    def measure(runs):
        peer = runs.script("benchmarks.with_polygraphy", workload)
        return runs.suite(workload, "ort", **settings)[0], peer

    return measure


def file_over_polygraphy(runs):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    peer = python(Path(sys.executable).with_name("polygraphy"), "run", path, "--onnxrt")
    return python("-m", "pytest_onnxcompat", "check", path).seconds, peer.seconds


def exports_alone(workload):
    bare = ("benchmarks.bare", workload)
    return lambda runs: (runs.script(*bare), runs.script(*bare, ALL))


def rows():
    for workload, name in NAMES.items():
        bare, peer = partial(over_bare, workload), partial(over_polygraphy, workload)
        # Each with its aim for the small models, and for a large one.
        for kind, label, measure, aims in (
            ("cold", "cold, over the bare script", bare(), (0.75, 2.3)),
            ("plain", "no probes, over the bare script", bare(PROBES="0"), (0.75, None)),
            ("again", "again, over the bare script", bare(again=True), (0.25, None)),
            ("n2", "cold, -n 2, over the bare script", bare("-n2"), (0.65, None)),
            ("floor", "the bare script's exports, over it", exports_alone(workload), (None, None)),
            ("peer", "on ort, over Polygraphy", peer(), (None, 1)),
            ("peer-plain", "on ort, no probes, over Polygraphy", peer(PROBES="0"), (None, 1)),
            ("export", "export stage, again over first", export_again(workload), (None, 0.35)),
        ):
            aim = aims[workload != "20"]
            yield f"{workload}-{kind}", Row(f"{name}: {label}", measure, "s", aim, bool(aim))
    label = "MiniLM's file: onnxcompat check, over polygraphy run"
    yield "minilm-file", Row(label, file_over_polygraphy, "s", 3)


if __name__ == "__main__":
    main(__doc__, dict(rows()), Runs)
