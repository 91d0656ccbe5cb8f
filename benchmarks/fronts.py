"""Wall time of a check on ort through each front, with its default settings."""

import sys
from functools import cached_property, partial
from pathlib import Path

from benchmarks.measure import Row, main, plugin, python

NAMES = {"recurrent": "a small GRU", "distilbert": "DistilBERT"}
IN_A_SCRIPT = """
from benchmarks.workloads import builders
from pytest_onnxcompat import check
assert check(*builders({!r})[0]())
"""


class Runs:
    """Those of one model in one round. Each is made once, and gives its seconds."""

    def __init__(self, workload, folder):
        self._workload, self._folder = workload, folder

    @cached_property
    def bare(self):
        return python("-m", "benchmarks.bare", self._workload, "ort").seconds

    @cached_property
    def pytest(self):
        return self._suite(f"--onnx-cache={self._folder / 'cache'}")

    @cached_property
    def script(self):
        return python("-c", IN_A_SCRIPT.format(self._workload)).seconds

    @cached_property
    def keeping(self):
        options = {"cache": "other", "record": "recorded", "save": "saved", "baseline": "base.json"}
        paths = (f"--onnx-{option}={self._folder / name}" for option, name in options.items())
        return self._suite(*paths, "--onnx-baseline-update")

    @cached_property
    def polygraphy(self):
        program = Path(sys.executable).with_name("polygraphy")
        return python(program, "run", self._file, "--onnxrt").seconds

    @cached_property
    def command(self):
        return self._onnxcompat("check", self._file)

    @cached_property
    def pair(self):
        return self._onnxcompat("check", self._file, f"--reference={self._file}")

    @cached_property
    def replay(self):
        return self._onnxcompat("replay", self._kept / "recorded", "--require=ort")

    @property
    def _file(self):
        return next((self._kept / "saved").rglob("*.onnx"))

    @property
    def _kept(self):
        _ = self.keeping
        return self._folder

    def _suite(self, *options):
        return plugin(self._workload, "ort", *options).seconds

    def _onnxcompat(self, *arguments):
        return python("-m", "pytest_onnxcompat", *arguments).seconds


def new_round(folder):
    python("-m", "compileall", "-q", "pytest_onnxcompat")  # as pip has done for the peers
    plugin("1", "ort", f"--onnx-cache={folder / 'first'}")  # which makes the self-check of reuse
    for workload in NAMES:  # so that no run has to fetch the libraries or the weights
        python("-c", f"from benchmarks.workloads import {workload}; {workload}()")
    return {workload: Runs(workload, folder / workload) for workload in NAMES}


def rows():
    def measure(workload, own, base, runs):
        return getattr(runs[workload], own), getattr(runs[workload], base)

    for workload, name in NAMES.items():
        for own, base, label in (
            ("pytest", "bare", "pytest, over the bare script"),
            ("script", "bare", "check(), over the bare script"),
            ("keeping", "pytest", "recording, saving and a baseline, over pytest"),
            ("replay", "pytest", "a replay, over pytest"),
            ("command", "polygraphy", "the command, over polygraphy run"),
            ("pair", "polygraphy", "with --reference, over polygraphy run"),
        ):
            row = Row(f"{name}: {label}", partial(measure, workload, own, base), "s")
            yield f"{workload}-{own}", row


if __name__ == "__main__":
    main(__doc__, dict(rows()), new_round)
