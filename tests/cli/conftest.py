import pytest

from pytest_onnxcompat.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Returns its status, and its output with spaces folded."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        status = main(command.split())
        out, err = capsys.readouterr()
        if status == 2:  # on a slow machine, lines of progress may come before it
            assert len(err[err.index("onnxcompat: ") :].splitlines()) == 1
        return status, " ".join((out + err).split())

    return run
