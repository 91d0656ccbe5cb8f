import pytest


@pytest.fixture
def no_remedies(monkeypatch):
    """For the tests of locating a fault, which need not wait for trial exports."""
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._remedy", lambda *_: None)
