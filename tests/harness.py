"""Running checks without pytest, to get at their cells."""

import contextlib
import tempfile
from pathlib import Path

from pytest_onnxcompat.backends.pool import builtin_backends
from pytest_onnxcompat.core.result import CheckFailed
from pytest_onnxcompat.core.settings import Settings
from pytest_onnxcompat.pipeline.compat import Compat
from pytest_onnxcompat.pipeline.item import Item
from pytest_onnxcompat.pipeline.plan import Plan, Variant
from pytest_onnxcompat.pipeline.resources import Resources


@contextlib.contextmanager
def open_resources(backends=None, selected=("ort",), cache=None, **settings):
    with tempfile.TemporaryDirectory() as artifacts:
        settings = Settings(
            backends=selected, artifacts=Path(artifacts), dashes="--onnx-", **settings
        )
        resources = Resources(settings, backends or builtin_backends(), cache=cache)
        with contextlib.closing(resources):
            yield resources


def run_check(resources, test, backend, *args, tolerances=(), generates=False, **options):
    """`onnx_compat.check`, which here also returns the cell where it is a failure."""
    item = Item(Plan(test, Variant(backend), tolerances=tolerances), resources)
    with contextlib.suppress(CheckFailed):
        (Compat.check_generation if generates else Compat.check)(Compat(item), *args, **options)
    [cell] = item.cells.all
    return cell
