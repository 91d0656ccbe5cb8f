"""Making good use of the machine, and telling it from others."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .text import plural

_SHARE = "_ONNXCOMPAT_SHARE"  # in the environment, so that backends' processes inherit it
_PROCESSOR_NAME = ("model name", "CPU implementer", "CPU part")  # the last two are Arm's


@contextlib.contextmanager
def machine_share(index: int, count: int) -> Iterator[None]:
    """Act as one of `count` processes that divide the cores and GPUs, as xdist's workers do."""
    before, os.environ[_SHARE] = os.environ.get(_SHARE, ""), f"{index}/{count}"
    try:
        yield
    finally:
        os.environ[_SHARE] = before


def own_share() -> tuple[int, int]:
    """This process's index among those that check side by side, and their number."""
    index, _, count = os.environ.get(_SHARE, "").partition("/")
    index = index or os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    count = count or os.environ.get("PYTEST_XDIST_WORKER_COUNT", "")
    return int(index) if index.isdecimal() else 0, int(count) if count.isdecimal() else 1


def threads_per_worker() -> int | None:
    """A worker's share of the cores. None if it is alone, or if the user has set a number."""
    _, workers = own_share()
    if workers < 2 or "OMP_NUM_THREADS" in os.environ:
        return None
    return max(1, _cores() // workers)


def has_idle_core() -> bool:
    """Several processes that check side by side keep all the cores busy as it is."""
    return own_share()[1] == 1 and _cores() > 1


def describe_machine() -> str:
    """What, beside the GPU, must be alike for two times to be comparable."""
    (_, workers), threads = own_share(), os.environ.get("OMP_NUM_THREADS")
    facts = [_processor(), f"{platform.system()} {platform.machine()}", plural(_cores(), "core")]
    facts += [f"OMP_NUM_THREADS={threads}"] if threads else []
    return ", ".join(facts + ([f"{workers} workers"] if workers > 1 else []))


@cache
def hardware() -> str:
    """What must be alike for compiled code to be reused: it may use any of these instructions."""
    processor = _processor((*_PROCESSOR_NAME, "flags", "Features"))
    return " ".join([sys.platform, platform.machine(), *platform.libc_ver(), processor])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor(fields: tuple[str, ...] = _PROCESSOR_NAME) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    values = [line.partition(":")[2].strip() for line in lines if line.startswith(fields)]
    return " ".join(dict.fromkeys(values)) or platform.processor() or "unknown processor"


def worker_environment() -> dict[str, str]:
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TVM_NUM_THREADS")
    threads = threads_per_worker()
    # TVM would pin the threads of every worker to the same first cores.
    limits = {**dict.fromkeys(names, str(threads)), "TVM_BIND_THREADS": "0"} if threads else {}
    return {**limits, **os.environ}


def give_back_memory() -> None:
    """Return freed memory to the system. glibc does not reuse the holes of aligned tensors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector for work that makes objects by the million, such as an export.

    It would spend a quarter of the time walking them. An export's garbage also stays in the
    youngest generation, so the next collection frees the weights that it refers to.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Spare the garbage collector walking all that exists now, which is mostly torch.

    It has to end before the process does, or a file in a module's globals would not be flushed.
    """
    with contextlib.ExitStack() as undo:
        if not gc.get_freeze_count():  # or else somebody else sees to it
            gc.freeze()
            undo.callback(gc.unfreeze)
        yield
