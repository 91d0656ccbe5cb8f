"""Verdicts, remedies and times on architectures that a hash picked, with a column for each backend.

A column has three rounds, each in a new process: `first` starts with an empty cache, `again`
repeats it unchanged, and `failures` diagnoses what failed, pastes the remedies, and asks the raw
libraries. The later columns get the architectures that the first could export.
"""

import argparse
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.architectures import rounds, summary

ROUNDS = ["first", "again", "failures"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, as in transformers/bert or timm/eva")
    parser.add_argument(
        "--rounds", nargs="*", choices=ROUNDS, default=ROUNDS, help="none shows the last results"
    )
    parser.add_argument("--backends", default="ort", help="as in ort,trt,tvm,openvino,ort-web")
    parser.add_argument("--folder", type=Path, default=Path("build/architectures"))
    options = parser.parse_args()
    columns, names = {}, options.names
    for backend in options.backends.split(","):
        folder = options.folder / backend
        _run_column(backend, names, options.rounds, folder)
        if not (rows := summary.read(folder, "first")):
            parser.error(f"{folder} has no results of the round `first`")
        if not columns:  # what is left out or does not export says nothing about a backend
            names = [name for name in summary.exported(rows) if name in (options.names or rows)]
        columns[backend] = rows
        print(f"\n{backend}")
        summary.show(folder)
        if not names:
            break
    summary.show_matrix(columns)


def _run_column(backend, wanted, round_names, folder):
    if "first" in round_names:
        for stale in [*ROUNDS, "cache"]:
            shutil.rmtree(folder / stale, ignore_errors=True)
    for name in sorted(round_names, key=ROUNDS.index):
        names = wanted
        if name != "first":
            results = ["fail"] if name == "failures" else ["pass", "pass*", "built", "fail"]
            due = summary.having(summary.read(folder, "first"), *results)
            if not (names := [key for key in due if key in wanted or not wanted]):
                continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(rounds.run, name, names, folder, backend).result()


if __name__ == "__main__":
    main()
