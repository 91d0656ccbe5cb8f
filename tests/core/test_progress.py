import io
import re
import time

import pytest

from pytest_onnxcompat.core import progress
from pytest_onnxcompat.core.progress import doing, got_to, ticking


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(progress, "EVERY_IN_A_LOG", 0.01)
    return io.StringIO()


def next_line(stream):
    """The first that was begun from now on."""
    known = len(stream.getvalue().splitlines())
    while len(lines := stream.getvalue().splitlines()) < known + 2:
        time.sleep(0.005)
    return re.sub(r"\d+ s so far", "", lines[-1])


def test_line_says_what_is_being_done_now(stream):
    with ticking("replay", stream):
        got_to("1 of 2")
        with ticking("row on tvm"), doing("compile"):
            got_to("a\nb")
            assert re.fullmatch("row on tvm: 1 of 2, compile, a.*b, ", next_line(stream))
        assert next_line(stream) == "replay: 1 of 2, "
    stream.close()  # nothing writes to it any more


def test_debugger_is_not_interrupted(stream):
    names = {"__name__": "bdb", "ticking": ticking, "stream": stream, "time": time}
    exec("with ticking('row', stream): time.sleep(0.1)", names)
    assert not stream.getvalue()
