import functools
import gc
import json
import os
import sys
import tempfile
import textwrap
from pathlib import Path

import jsonschema
import pytest
import torch

from tests.harness import open_resources, run_check

ROOT = Path(__file__).parents[1]
SCHEMA = json.loads((ROOT / "pytest_onnxcompat/report/schema.json").read_text())
PREAMBLE = """\
import pytest
import torch
from torch import nn

X = torch.arange(6.0).reshape(2, 3)

def quick(onnx_compat, model=lambda x: x * 2, args=(X,), **options):
    return onnx_compat.check(model, args, **{"exporter": "torchscript", **options})
"""


def pytest_configure(config):
    """The tests have a cache folder in place of the user's, which all their processes share."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="onnxcompat-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name


def pytest_collection_finish():
    """Two savings, of which neither changes what a test does."""
    from torch.onnx._internal.exporter import _schemas

    # For each export, torch reads the annotations of all its translations anew.
    _schemas.op_signature_from_function = functools.cache(_schemas.op_signature_from_function)
    gc.freeze()  # so that no collection walks through all the imported libraries


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def resources():
    with open_resources(diagnose_seconds=0) as resources:
        yield resources


@pytest.fixture
def check(resources, request):
    """`onnx_compat.check` on a real backend, which also returns the cell where it is a failure."""

    def check(*args, backend="ort", resources=resources, **options):
        try:
            return run_check(resources, request.node.nodeid, backend, *args, **options)
        finally:
            resources.exports.release(request.node.nodeid)

    return check


class Project:
    """A user's project, run with pytester."""

    def __init__(self, pytester, libraries):
        self.pytester = pytester
        self._libraries = libraries
        self.path = pytester.path

    def tests(self, source, name="test_models"):
        self.pytester.makepyfile(**{name: PREAMBLE + textwrap.dedent(source)})

    def backends(self, **expressions):
        entries = ", ".join(f"{n.replace('_', '-')!r}: {code}" for n, code in expressions.items())
        self.pytester.makeconftest(
            "from pytest_onnxcompat import *\nfrom tests.fakes import *\n"
            f"def pytest_onnx_backends():\n    return {{{entries}}}"
        )

    def run(self, *args, subprocess=False):
        """The result also has `cells`, by row and backend, and `statuses`."""
        args = ("--onnx-report=report.json", "--onnx-diagnose=off", "-pno:hypothesispytest", *args)
        result = self.pytester.runpytest_subprocess(*args) if subprocess else self._inline(args)
        report = self.path / "report.json"
        result.report = json.loads(report.read_text()) if report.exists() else {"cells": []}
        if report.exists():
            jsonschema.validate(result.report, SCHEMA)
        result.cells = {
            (cell["model"].partition("::")[2], cell["backend"]): cell
            for cell in result.report["cells"]
        }
        result.statuses = {
            key: " ".join(filter(None, [cell["status"], cell["stage"]]))
            for key, cell in result.cells.items()
        }
        result.text = " ".join(" ".join(result.outlines + result.errlines).split())
        return result

    def _inline(self, args):
        imported = {}

        class Keeper:
            def pytest_unconfigure(self):
                imported.update(sys.modules)

        result = self.pytester.runpytest_inprocess(*args, plugins=[Keeper()])
        for name, module in imported.items():
            file = vars(module).get("__file__") if module else None
            if not str(file).startswith(str(self.path)):
                self._libraries[name] = sys.modules.setdefault(name, module)
        return result


@pytest.fixture
def libraries():
    """pytester forgets modules after a run and after a test, but torch's import only once."""
    modules = {}
    yield modules
    for name, module in modules.items():
        sys.modules.setdefault(name, module)


@pytest.fixture
def project(libraries, pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("GITHUB_STEP_SUMMARY", "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    return Project(pytester, libraries)
