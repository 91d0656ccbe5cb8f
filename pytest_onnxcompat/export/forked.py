"""An export that nobody asked for, in a copy of this process, so that a crash costs nothing."""

from __future__ import annotations

import faulthandler
import importlib
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from ..core.exhaustion import NO_MEMORY, exhausted
from ..core.result import Cause, Fault, Stage, StageError
from ..core.text import describe_error
from ..core.time_limit import TimeIsUp, time_limit
from .exporters import Written
from .messages import quietly
from .reuse.patches import noting_own_changes


def export_apart(export: Callable[[], Written], seconds: float) -> Written:
    """A fork has the model as it is, with no pickling. CUDA does not survive one."""
    overdue = StageError(Fault(Stage.EXPORT, Cause.TIMEOUT, "the trial export took too long"))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or torch.cuda.is_initialized():
        try:
            with quietly(), time_limit(seconds):
                return export()
        except TimeIsUp:
            raise overdue from None
    with quietly(), noting_own_changes():  # once here, or each fork would take seconds over these
        for module in ("torch._dynamo", "onnxscript.function_libs.torch_lib.ops"):
            importlib.import_module(module)
    context = multiprocessing.get_context("fork")
    results, sending = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(export, seconds, sending))
    with results, sending, warnings.catch_warnings(action="ignore"):  # about forking with threads
        child.start()
        sending.close()
        try:
            result: Written | StageError = results.recv()
        except EOFError:
            child.join()
            crash = StageError(Fault(Stage.EXPORT, Cause.CRASH, "the trial export crashed"))
            killed = StageError(exhausted(Stage.EXPORT, NO_MEMORY, "the trial export was killed"))
            ends: dict[int | None, StageError] = {-signal.SIGALRM: overdue, -signal.SIGKILL: killed}
            result = ends.get(child.exitcode, crash)
        finally:
            child.kill()
            child.join()
    if isinstance(result, StageError):
        raise result
    return result


def _in_child(export: Callable[[], Written], seconds: float, sending: Connection) -> None:
    # Unhandled, this signal ends a hang in native code too, and even if the parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))
    faulthandler.disable()
    for descriptor in (1, 2):  # torchscript prints its whole graph from C++ when it fails
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    # Once the parent has asked for a GPU, CUDA cannot start here, and dynamo starts it only to save
    # its generator. The model does not need it, or the parent would have started it.
    torch.cuda.is_available = lambda: False
    try:
        with quietly():
            sending.send(export())
    except StageError as error:
        sending.send(StageError(*error.faults))
    except BaseException as error:  # the exporter's own are all StageErrors, so this one is ours
        ours = Fault(Stage.EXPORT, Cause.ERROR, describe_error(error), is_about_model=False)
        sending.send(StageError(ours))
