"""Wall time of the plugin beside a bare script and a Polygraphy workflow.

Usage: python -m benchmarks.speed [WORKLOAD ...]
"""

import sys
import tempfile

from benchmarks.measure import plugin, python

ALL = "ort,trt,tvm"


def compare(workload):
    def show(label, cost, floor):
        print(f"  {label:<32}{cost.seconds:6.1f} s{cost.seconds / floor.seconds:7.2f}", flush=True)

    print(f"{workload}:")
    python("-m", "benchmarks.bare", "1" if workload.isdecimal() else workload, "ort")  # warm up
    bare = python("-m", "benchmarks.bare", workload, ALL)
    show("bare script", bare, bare)
    with tempfile.TemporaryDirectory() as caches:
        show("cold", plugin(workload, ALL, f"--onnx-cache={caches}/a"), bare)
        show(
            "again, with the engine cache", plugin(workload, ALL, f"--onnx-cache={caches}/a"), bare
        )
        show("cold, -n 2", plugin(workload, ALL, f"--onnx-cache={caches}/b", "-n2"), bare)
        show(
            "cold, automatic probes",
            plugin(workload, ALL, f"--onnx-cache={caches}/c", PROBES="1"),
            bare,
        )
    peer = python("-m", "benchmarks.with_polygraphy", workload)
    show("ort: Polygraphy workflow", peer, peer)
    show("ort: plugin", plugin(workload, "ort", "--onnx-cache=off"), peer)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["20", "resnet50", "minilm"]:
        compare(name)
