"""Running checks without pytest, to get at their cells."""

import contextlib
import tempfile
from pathlib import Path

from pytest_onnxcompat.backends.registry import builtin_backends
from pytest_onnxcompat.plan import Plan, Variant
from pytest_onnxcompat.plugin.fixtures import Compat
from pytest_onnxcompat.result import CheckFailed
from pytest_onnxcompat.settings import Settings
from pytest_onnxcompat.trial import Trial
from pytest_onnxcompat.workshop import Workshop


@contextlib.contextmanager
def open_workshop(backends=None, **settings):
    with tempfile.TemporaryDirectory() as artifacts:
        settings = Settings(artifacts=Path(artifacts), **settings)
        with contextlib.closing(Workshop(settings, backends or builtin_backends())) as workshop:
            yield workshop


def run_check(workshop, test, backend, *args, tolerances=(), **options):
    """`onnx_compat.check`, which here also returns the cell where it is a failure."""
    trial = Trial(Plan(test, Variant(backend), tolerances=tolerances), workshop)
    with contextlib.suppress(CheckFailed):
        Compat(trial).check(*args, **options)
    [cell] = trial.cells
    return cell
