"""The same work as a pytest suite. WORKLOAD and PROBES come from the environment."""

import os

import pytest

from benchmarks.workloads import builders

BUILDERS = builders(os.environ.get("WORKLOAD", "20"))
HAS_PROBES = os.environ.get("PROBES", "1") == "1"


@pytest.mark.parametrize("build", BUILDERS, ids=map(str, range(len(BUILDERS))))
def test_model(onnx_compat, build):
    model, args, *probes = build()
    onnx_compat.check(model, args, probes=probes, auto_probes=HAS_PROBES)
