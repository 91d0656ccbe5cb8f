"""What a large output, many probes or a large model add to memory and disk."""

import statistics
from functools import partial

from benchmarks.measure import Row, bytes_in, main, plugin, python

ALL = "ort,trt,tvm"


class Runs:
    """Those of one round. Each is made once, when a row first needs it."""

    def __init__(self, folder):
        self.folder, self._costs = folder, {}

    def cost(self, workload, backends="ort", **settings):
        name = "-".join([workload, backends, *settings])
        if name not in self._costs:
            cache = f"--onnx-cache={self.folder / name}"
            settings = {"PROBES": "0", **settings}
            self._costs[name] = plugin(workload, backends, cache, watch=True, **settings)
        return self._costs[name]


def added(workload, megabytes, runs, **settings):
    """To the peak of a suite with one small model."""
    return runs.cost(workload, **settings).memory_mb - runs.cost("1").memory_mb, megabytes


def temporary_files(runs):
    return runs.cost("heavy").disk_mb, 500


def artifacts(runs):
    folder = runs.folder / "artifacts"
    options = (f"--onnx-artifacts={folder}", "--onnx-diagnose=off", "--onnx-cache=off")
    plugin("faulty", "ort,tvm", *options, status=1, PROBES="0")
    return bytes_in(folder) / 1e6, bytes_in(next(folder.glob("*-ort-*"))) / 1e6


def growth(runs):
    return runs.cost("200", ALL).memory_mb, runs.cost("20", ALL).memory_mb


def start_up(runs):
    (suite := runs.folder / "plain").mkdir()
    (suite / "test_plain.py").write_text("def test_plain(): pass\n")
    command = ["-m", "pytest", "-q", suite, "--rootdir", suite]
    pairs = [
        (python(*command).seconds, python(*command, "-p", "no:pytest_onnxcompat.plugin").seconds)
        for _ in range(40)
    ]
    return [1000 * statistics.median(seconds) for seconds in zip(*pairs, strict=True)]


def memory(label, workload, megabytes, aim=None, **settings):
    measure = partial(added, workload, megabytes, **settings)
    return Row(f"added memory over {label}", measure, "MB", aim, bool(aim))


ROWS = {
    "output": memory("one output of 200 MB", "wide", 200, 4),
    "output-input": memory("the same, from an input as large", "elementwise", 200, 4),
    "output-probed": memory("one such output, with automatic probes", "wide", 200, PROBES="1"),
    "probes": memory("200 probes' outputs of 1 MB", "probed", 200, 2),
    "probes-input": memory("the same, from inputs as large", "probed_elementwise", 200, 2),
    "model": memory("a model of 500 MB", "heavy", 500, 3),
    "temporary": Row("temporary files over that model's size", temporary_files, "MB"),
    "artifacts": Row("artifacts of two failed backends, over one's", artifacts, "MB"),
    "growth": Row("peak memory of 200 small models, over 20", growth, "MB", is_default=False),
    "start-up": Row("an unrelated suite, over no plugin", start_up, "ms", is_default=False),
}

if __name__ == "__main__":
    main(__doc__, ROWS, Runs)
