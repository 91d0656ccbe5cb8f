"""Timing a command, and watching the memory and disk of its whole process tree."""

import argparse
import contextlib
import os
import statistics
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


def python(*arguments, watch=False, status=0, **environment):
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
                disk = max(disk, bytes_in(scratch))
            time.sleep(0.03)
        if process.wait() != status:
            log.seek(0)
            sys.exit(f"{arguments} ended with {process.returncode}:\n{log.read()[-3000:]}")
        return Cost(time.perf_counter() - started, memory / 1e6, disk / 1e6)


def plugin(workload, backends, *options, **settings):
    suite = Path(__file__).with_name("with_plugin.py")
    arguments = ["-m", "pytest", "-q", suite, f"--onnx-backends={backends}", *options]
    return python(*arguments, WORKLOAD=workload, **settings)


def bytes_in(folder):
    """A file with several names counts once."""
    files = (path.stat() for path in Path(folder).rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


@dataclass(frozen=True)
class Row:
    label: str
    measure: object  # given the round's runs, returns a figure and what it is divided by
    unit: str
    aim: float | None = None
    is_default: bool = True


def main(description, rows, new_round):
    """Each round measures all chosen rows, so that a slow spell of the machine hits all alike."""
    listing = (f"  {n:<22}{r.label}{'' if r.is_default else ' (*)'}" for n, r in rows.items())
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join(["rows (* only if named, or with 'all'):", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--rounds", type=int, default=1, help="the median counts (default: 1)")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *rows}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = options.rows or [name for name, row in rows.items() if row.is_default]
    pairs = {name: [] for name in (rows if "all" in names else names)}
    for number in range(1, options.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            runs = new_round(Path(folder))
            for name, measured in pairs.items():
                measured.append(rows[name].measure(runs))
                if number == options.rounds:
                    print(_line(rows[name], measured), flush=True)


def _line(row, pairs):
    ratios = [own / base for own, base in pairs]
    own, base = map(statistics.median, zip(*pairs, strict=True))
    spread = f", {min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    aim = f"  aim {row.aim:g}" if row.aim else ""
    figures = f"{own:.1f} over {base:.1f} {row.unit}{spread}"
    return f"{row.label:<62}{statistics.median(ratios):6.2f} ({figures}){aim}"
