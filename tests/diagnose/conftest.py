import pytest

from pytest_onnxcompat.backends.pool import builtin_backends
from pytest_onnxcompat.diagnose.remedies.search import Search
from pytest_onnxcompat.report.account import account
from tests.diagnose.pasting import paste, printed_remedy
from tests.diagnose.picky import PICKY
from tests.harness import open_resources


@pytest.fixture(scope="session")
def resources():
    """With diagnosis on. All the files here share it, so that each worker is started once."""
    with open_resources({**builtin_backends(), **PICKY}) as resources:
        yield resources


@pytest.fixture(autouse=True)
def _nothing_mended_yet(resources):
    resources.mended.clear()


@pytest.fixture
def no_remedies(monkeypatch):
    """For the tests of locating a fault, which need not wait for trial exports."""
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._remedy", lambda *_: None)


@pytest.fixture
def no_reproducer(monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._leave_reproducer", lambda *_: None)


@pytest.fixture
def only(monkeypatch):
    """Leaves out all but these kinds of change, since each of the others would take an export."""

    every = Search._likely

    def only(kinds):
        def likely(*arguments):
            return [change for change in every(*arguments) if change.kinds[0] in kinds.split()]

        monkeypatch.setattr(Search, "_likely", likely)

    return only


@pytest.fixture
def with_settings(resources, monkeypatch):
    """Changes the run's settings, which is quicker than starting workers for another run."""
    return lambda **new: monkeypatch.setattr(
        resources, "settings", resources.settings._replace(**new)
    )


@pytest.fixture
def mend(check, resources):
    """The failed cell and its best remedy, once that has passed by being pasted."""

    def mend(backend="ort", resources=resources, **arguments):
        cell = check(**arguments, backend=backend, resources=resources)
        assert (cell.status, bool(printed_remedy(cell))) == ("fail", True), account(cell)
        [best] = [remedy for remedy in cell.remedies if remedy.is_best]
        pasted = paste(cell, resources, **arguments)
        assert pasted.status == ("built" if best.is_only_built else "pass"), pasted.message
        assert all(star in cell.unchecked or star in best.price for star in pasted.unchecked)
        assert best.code, cell.diagnosis.notes
        return cell, best

    return mend
