"""Reading `data=`: the user's real batches, iterated once and kept on disk."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core.attribution import call_users
from ..core.progress import Progress
from ..core.recording import Case, Recording, Role
from ..core.result import StageError, mistake
from ..core.text import describe_error
from ..graph.stored import spooled
from ..graph.validate import misfit
from .arguments.call import Call, Tensors
from .reference import Reference


def data_cases(
    reference: Reference, recording: Recording, folder: Path, progress: Progress
) -> tuple[Case, ...]:
    __tracebackhide__ = True
    data, cases = reference.request.data, []
    is_one_call = isinstance(data, torch.Tensor | Mapping | str)
    if is_one_call or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise mistake(
            f"data must be an iterable of calls, such as a DataLoader, not a {type(data).__name__}"
        )
    for number, batch in enumerate(iterate(data)):
        name = f"data[{number}]"
        progress.show(f"eager torch is on {name}")
        tensors = tensors_of(reference.call, batch, name)
        try:
            case = reference.case(name, tensors, reference.eager.run(tensors))
        except StageError:
            raise
        except Exception as error:
            raise mistake(f"eager torch fails on {name}: {describe_error(error)}") from error
        if problem := misfit(recording.graph, recording.feed(case)):
            raise mistake(
                f"{name} does not fit the graph: {problem}. Declare the axes that vary in "
                "dynamic_shapes=, or leave such batches out, as drop_last=True does"
            )
        cases.append(spooled(replace(case, role=Role.DATA), folder / str(number)))
    if not cases:
        raise mistake("data= is empty. If it is an iterator, something has used it up")
    return tuple(cases)


def tensors_of(call: Call, batch: Any, name: str) -> Tensors:
    """A batch's tensors. A list counts as a tuple, since a DataLoader turns tuples into lists."""
    is_one_list = isinstance(next(iter(call.arguments.values()), None), list)
    return call.tensors_of(tuple(batch) if type(batch) is list and not is_one_list else batch, name)


def iterate(calls: Any) -> Iterator[Any]:
    """Go through the user's iterable, so that whatever it raises is put down to them."""
    iterator, end = call_users(iter, calls), object()
    while (call := call_users(next, iterator, end)) is not end:
        yield call
