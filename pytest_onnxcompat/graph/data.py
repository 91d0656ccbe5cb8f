"""Reading `data=`: the user's real batches, iterated once and kept on disk."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.attribution import call_users
from ..core.progress import got_to
from ..core.recording import Arrays, Case, Recording, Role
from ..core.result import StageError, mistake
from ..core.text import describe_error
from .stored import spooled
from .validate import misfit

Read = Callable[[Any, str], Arrays]  # the inputs of one of the user's calls, given with its name
MOST_CALLS = 100_000  # of `data=`, and of `steps=`
_CUT = "If it is endless, cut it with itertools.islice"
_GIB = 1 << 30
_MOST_UNCOUNTED = 4 * _GIB  # of inputs, from an iterable that does not tell its length
_MOST_ON_DISK = 64 * _GIB


def data_cases(
    data: Any,
    read: Read,
    run: Callable[[str, Arrays], Case],
    recording: Recording,
    folder: Path,
) -> tuple[Case, ...]:
    __tracebackhide__ = True
    cases = []
    is_one_call = isinstance(data, Mapping | str) or hasattr(data, "__dlpack__")
    if is_one_call or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise mistake(
            f"data must be an iterable of calls, such as a DataLoader, not a {type(data).__name__}"
        )
    count, calls = read_calls(read, data, "data", "data[{}]".format)
    written = 0
    for number, inputs in enumerate(calls):
        name = f"data[{number}]"
        got_to(f"the model is on {name}")
        try:
            case = run(name, inputs)
        except StageError:
            raise
        except Exception as error:
            raise mistake(f"the model fails on {name}: {describe_error(error)}") from error
        if problem := misfit(recording.graph, recording.feed(case)):
            raise mistake(
                f"{name} does not fit the graph: {problem}. Declare the axes that vary in "
                "dynamic_shapes=, or leave such batches out, as drop_last=True does"
            )
        written += bytes_of(case)
        check_room("data", written / (number + 1) * count)
        cases.append(spooled(replace(case, role=Role.DATA), folder / str(number)))
    if not cases:
        raise mistake("data= is empty. If it is an iterator, something has used it up")
    return tuple(cases)


def read_calls(
    read: Read, calls: Any, keyword: str, name_of: Callable[[int], str]
) -> tuple[int, Iterator[Arrays]]:
    """How many calls the user's iterable has, and the inputs of each.

    One without a length may be endless. It is read to its end before the model runs on any of it.
    """
    too_many = f"{keyword}= has more than {MOST_CALLS:,} calls, which is the limit"

    def each() -> Iterator[Arrays]:
        iterator, end = call_users(iter, calls), object()  # what these raise is the user's
        for number in itertools.count():
            if (batch := call_users(next, iterator, end)) is end:
                return
            if number == MOST_CALLS:
                raise mistake(f"{too_many}. {_CUT}")
            yield read(batch, name_of(number))

    with contextlib.suppress(TypeError, NotImplementedError):
        if len(calls) > MOST_CALLS:
            raise mistake(too_many)
        return len(calls), each()
    queue, count = tempfile.TemporaryFile(), 0  # noqa: SIM115 (`read_back` closes it)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(queue)
        for count, inputs in enumerate(each(), 1):
            pickle.dump(inputs, queue)
            if queue.tell() > _MOST_UNCOUNTED:
                raise mistake(
                    f"{keyword}= has given over {_MOST_UNCOUNTED // _GIB} GiB in {count:,} calls, "
                    f"which is the limit for an iterable without a length. {_CUT}"
                )
        on_failure.pop_all()

    def read_back() -> Iterator[Arrays]:
        with queue:
            queue.seek(0)
            for _ in range(count):
                yield pickle.load(queue)

    return count, read_back()


def bytes_of(case: Case) -> int:
    return sum(array.nbytes for array in (*case.inputs.values(), *case.outputs.values()))


def check_room(keyword: str, expected_bytes: float) -> None:
    if expected_bytes > _MOST_ON_DISK:
        raise mistake(
            f"the calls of {keyword}= would take {expected_bytes / _GIB:.0f} GiB on disk with "
            f"their outputs, and the limit is {_MOST_ON_DISK // _GIB} GiB. Give fewer"
        )
