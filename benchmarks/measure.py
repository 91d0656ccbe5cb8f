"""Timing a command, and watching the memory and disk of its whole process tree."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory_mb: float  # the peak of the proportional set size, summed over all processes
    disk_mb: float  # the peak size of the temporary folder


def python(*arguments, watch=False, **environment):
    """Watching takes time of its own, so timings are made without it."""
    memory = disk = 0
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "TMPDIR": scratch, **environment},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        while watch and process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                tree = [process, *process.children(recursive=True)]
                memory = max(memory, sum(member.memory_full_info().pss for member in tree))
                files = Path(scratch).rglob("*")
                disk = max(disk, sum(file.stat().st_size for file in files if file.is_file()))
            time.sleep(0.1)
        if process.wait():
            log.seek(0)
            sys.exit(f"{arguments} failed:\n{log.read()[-3000:]}")
        return Cost(time.perf_counter() - started, memory / 1e6, disk / 1e6)


def plugin(workload, backends, *options, **settings):
    suite = Path(__file__).with_name("with_plugin.py")
    arguments = ["-m", "pytest", "-q", suite, f"--onnx-backends={backends}", *options]
    return python(*arguments, WORKLOAD=workload, **settings)
