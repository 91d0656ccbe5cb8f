"""Verdicts, remedies and times on architectures that a hash picked, with a column for each backend.

Each round runs in a new process. `first` gives the verdicts, from an empty cache. `raw` repeats
each failure without the plugin. `remedies` diagnoses it, and pastes its remedy. `again` repeats
`first` unchanged, for its time. The later columns get what the first could export.
"""

import argparse
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.architectures import rounds, summary
from benchmarks.architectures.results import Results

ROUNDS = {
    "first": rounds.verdicts,
    "again": rounds.verdicts,
    "raw": rounds.raw,
    "remedies": rounds.remedies,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, as in transformers/bert or timm/eva")
    parser.add_argument(
        "--rounds",
        nargs="*",
        choices=ROUNDS,
        default=["first", "raw", "remedies"],
        help="none shows the last results",
    )
    parser.add_argument("--backends", default="ort,trt,tvm,openvino,ort-web")
    parser.add_argument("--resume", action="store_true", help="keep the cells that are done")
    parser.add_argument("--folder", type=Path, default=Path("build/architectures"))
    options = parser.parse_args()
    folder, columns = options.folder, options.backends.split(",")
    stale = [*ROUNDS, "cache", "evidence"] if "first" in options.rounds else options.rounds
    for name in [] if options.resume else stale:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in filter(options.rounds.__contains__, ROUNDS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(ROUNDS[name], Results(folder, name), options.names, columns).result()
    if not Results(folder).column(columns[0]):
        parser.error(f"{folder} has no results of the round `first` on {columns[0]}")
    summary.show(folder, columns)


if __name__ == "__main__":
    main()
