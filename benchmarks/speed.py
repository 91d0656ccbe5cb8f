"""Wall time of the plugin beside a bare script and a Polygraphy workflow.

Usage: python -m benchmarks.speed [WORKLOAD ...]
"""

import statistics
import sys
import tempfile

from benchmarks.measure import plugin, python

ALL = "ort,trt,tvm"
ROUNDS = 3  # each runs everything, so that a slow spell of the machine hits all alike


def one_round(workload):
    """For each run, its seconds and those of the run that it is measured against."""
    with tempfile.TemporaryDirectory() as caches:
        bare = python("-m", "benchmarks.bare", workload, ALL)
        runs = {
            "bare script": bare,
            "cold": plugin(workload, ALL, f"--onnx-cache={caches}/a"),
            "again, with the engine cache": plugin(workload, ALL, f"--onnx-cache={caches}/a"),
            "cold, -n 2": plugin(workload, ALL, f"--onnx-cache={caches}/b", "-n2"),
            "cold, automatic probes": plugin(workload, ALL, f"--onnx-cache={caches}/c", PROBES="1"),
            "bare script, exports alone": python("-m", "benchmarks.bare", workload),
        }
    peer = python("-m", "benchmarks.with_polygraphy", workload)
    return {
        **{label: (cost.seconds, bare.seconds) for label, cost in runs.items()},
        "ort, over Polygraphy": (plugin(workload, "ort", "--onnx-cache=off").seconds, peer.seconds),
    }


def compare(workload):
    python("-m", "benchmarks.bare", "1" if workload.isdecimal() else workload, ALL)  # warm up
    rounds = [one_round(workload) for _ in range(ROUNDS)]
    print(f"{workload}: median seconds, and median ratio (least to greatest)")
    for label in rounds[0]:
        pairs = [runs[label] for runs in rounds]
        seconds = statistics.median(own for own, _ in pairs)
        ratios = [own / floor for own, floor in pairs]
        print(
            f"  {label:<32}{seconds:6.1f} s{statistics.median(ratios):7.2f}"
            f" ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["20", "resnet50", "minilm"]:
        compare(name)
