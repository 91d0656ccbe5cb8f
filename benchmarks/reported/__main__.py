"""The plugin's verdicts on the cases, with default options. Names select cases.

Their author read neither the search nor its manual. Do not change a case because of its verdict.
`python -m benchmarks.reported.cases` validates them with plain torch and onnxruntime.
"""

import argparse
import logging
import warnings
from collections import Counter

import torch

from benchmarks.reported.cases import FAULTY, HEALTHY, exported
from pytest_onnxcompat.report.matrix import status_word
from tests.harness import open_resources, run_check


def cell_of(resources, name, case):
    """The plugin never gets the input that shows the fault."""
    exporter = (lambda *_: exported(case)) if "edit" in case else case.get("exporter")
    options = {"exporter": exporter, "dynamic_shapes": case.get("dynamic_shapes")}
    return run_check(resources, f"::{name}", "ort", case["model"], case["args"], **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    with open_resources(diagnose_seconds=0, seed=options.seed) as resources:
        for name in options.names or [*FAULTY, *HEALTHY]:
            torch.manual_seed(options.seed)
            cell = cell_of(resources, name, (FAULTY | HEALTHY)[name]())
            kind, word = "faulty" if name in FAULTY else "healthy", status_word(cell)
            counts[kind, word] += 1
            why = cell.faults[0].probe or cell.stage if cell.faults else " ".join(cell.unchecked)
            print(f"{kind:8}{name:44}{word:6}{why}", flush=True)
    for kind in ("faulty", "healthy"):
        print(kind, {word: counts[kind, word] for word in ("fail", "pass*", "pass")})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
