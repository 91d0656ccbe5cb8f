"""Memory, disk and time as a suite grows, and the plugin's cost where it is not used."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import plugin, python


def growth():
    for workload, backends in (
        ("20", "ort,trt,tvm"),
        ("200", "ort,trt,tvm"),
        ("1", "ort"),
        ("heavy", "ort"),
    ):
        cost = plugin(workload, backends, "--onnx-cache=off", watch=True)
        print(
            f"{workload:>5} on {backends:<12}{cost.seconds:6.0f} s, peak memory "
            f"{cost.memory_mb:5.0f} MB, peak temporary files {cost.disk_mb:6.1f} MB",
            flush=True,
        )


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_plain.py").write_text("def test_plain(): pass\n")
        command = ["-m", "pytest", "-q", folder, "--rootdir", folder]
        pairs = [
            (
                python(*command).seconds,
                python(*command, "-p", "no:pytest_onnxcompat.plugin").seconds,
            )
            for _ in range(40)
        ]
    ratio = statistics.median(loaded / without for loaded, without in pairs)
    print(f"an unrelated one-test suite takes {ratio:.3f} of its time without the plugin")


if __name__ == "__main__":
    start_up()
    growth()
