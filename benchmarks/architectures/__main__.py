"""Verdicts, remedies and times on architectures that a hash picked, on onnxruntime.

There are three rounds, each in a new process: `first` starts with an empty cache, `again` repeats
it unchanged, and `failures` diagnoses what failed, pastes the remedies, and asks the raw libraries.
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
    parser.add_argument("--folder", type=Path, default=Path("build/architectures"))
    options = parser.parse_args()
    if "first" in options.rounds:
        for stale in [*ROUNDS, "cache"]:
            shutil.rmtree(options.folder / stale, ignore_errors=True)
    for name in sorted(options.rounds, key=ROUNDS.index):
        names = options.names
        if name != "first":
            results = ["fail"] if name == "failures" else ["pass", "pass*", "fail"]
            due = summary.having(summary.read(options.folder, "first"), *results)
            if not (names := [key for key in due if key in options.names or not options.names]):
                continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(rounds.run, name, names, options.folder).result()
    if not summary.read(options.folder, "first"):
        parser.error(f"{options.folder} has no results of the round `first`")
    summary.show(options.folder)


if __name__ == "__main__":
    main()
