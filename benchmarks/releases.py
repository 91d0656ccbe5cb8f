"""Wall time of a pinned column that is installed already, beside an ordinary one.

Both have the same release of onnxruntime, so that only the pinning differs.

Usage: python -m benchmarks.releases [WORKLOAD ...]
"""

import statistics
import sys
from importlib.metadata import version

from benchmarks.measure import plugin

ROUNDS = 3  # each runs both, so that a slow spell of the machine hits them alike
PINNED = f"ort=={version('onnxruntime')}"


def compare(workload):
    plugin(workload, PINNED)  # installs it, and fills the cache of exports, which hide the column
    ratios = [
        plugin(workload, PINNED).seconds / plugin(workload, "ort").seconds for _ in range(ROUNDS)
    ]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{workload}: {PINNED} over ort, median {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["20"]:
        compare(name)
