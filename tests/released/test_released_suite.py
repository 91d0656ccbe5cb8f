"""What was written against the first release keeps working, on the baseline that it recorded."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import needs_tvm

pytestmark = pytest.mark.slow


@needs_tvm
def test_suite_stays_green_on_its_baseline(project):
    shutil.copytree(Path(__file__).with_name("suite"), project.path, dirs_exist_ok=True)
    result = project.run(
        "--onnx-backends=ort,tvm,own",
        "--onnx-require=ort",
        "--onnx-exporters=dynamo",
        "--onnx-baseline=onnx-baseline.json",
    )
    assert result.ret == 0
    on_ort = [cell for (_, backend), cell in result.cells.items() if backend == "ort"]
    assert Counter(cell["status"] for cell in on_ort) == {"pass": 8, "ran": 1, "gap": 11}
    assert [
        warning for cell in on_ort for warning in cell["warnings"] if "no longer" in warning
    ] == []
    assert "its test is gone" not in result.text


def test_backend_that_is_unavailable_is_skipped(project):
    shutil.copytree(Path(__file__).with_name("suite"), project.path, dirs_exist_ok=True)
    result = project.run("--onnx-backends=ort-plain,absent", "-k", "test_own_file")
    assert result.statuses == {
        ("test_own_file", "ort-plain"): "pass",
        ("test_own_file", "absent"): "skip",
    }
