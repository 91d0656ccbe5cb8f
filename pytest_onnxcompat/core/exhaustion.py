"""Telling the machine's troubles from a model's: no gap or baseline may cover a full disk."""

from __future__ import annotations

import errno
import os

from .result import Cause, Fault, Party, Stage
from .text import describe_error

NO_MEMORY = "there is not enough memory"
NO_GPU_MEMORY = "there is not enough memory on the GPU"
FILE_TOO_LARGE = "a file has reached the size limit"
_BY_NUMBER = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: FILE_TOO_LARGE,
    errno.ENOMEM: NO_MEMORY,
    errno.EMFILE: "too many files are open",
    errno.ENFILE: "too many files are open",
}
# Native libraries pass on no error number, only the system's words or their allocator's.
_BY_WORDS = {
    ": outofmemory": NO_GPU_MEMORY,  # TensorRT, after an error code
    "cuda error: 2.": NO_GPU_MEMORY,  # Polygraphy, which gives only CUDA's number
    "cudaerrormemoryallocation": NO_GPU_MEMORY,  # CUDA's name for that number
    "_status_alloc_failed": NO_GPU_MEMORY,  # cuBLAS and cuDNN
    **{os.strerror(number).lower(): phrase for number, phrase in _BY_NUMBER.items()},
    " requested and ": "the disk is full, or " + FILE_TOO_LARGE,  # NumPy, after a short write
    "bad_alloc": NO_MEMORY,  # C++
    "bad allocation": NO_MEMORY,  # C++ on Windows
    "can't allocate memory": NO_MEMORY,  # torch
    "failed to allocate memory": NO_MEMORY,  # onnxruntime
    "out of memory": NO_MEMORY,  # LLVM and CUDA
    "arena alloc failed": NO_MEMORY,  # protobuf
    "memory allocation still failed": NO_MEMORY,  # OpenBLAS
    "failed to map segment": NO_MEMORY,  # the dynamic loader
    "memoryerror": NO_MEMORY,  # Python's own, in a log or inside another error
    "can't start new thread": "no more threads can be started",
}


def exhausted(stage: Stage, shortage: str, details: str) -> Fault:
    message = f"{shortage}\n{details}"
    return Fault(stage, Cause.ERROR, message, about=Party.MACHINE, is_about_model=False)


def machine_fault(error: BaseException, stage: Stage) -> Fault | None:
    shortage = exhaustion(error)
    return exhausted(stage, shortage, describe_error(error, lines=3)) if shortage else None


def exhaustion(error: BaseException) -> str | None:
    """What the machine ran out of, if that is behind an error or behind one that led to it."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        if isinstance(link, MemoryError):
            return NO_MEMORY
        # An OSError goes by its number, since its text may hold any file's name.
        number = link.errno if isinstance(link, OSError) else None
        if phrase := _BY_NUMBER.get(number) if number else exhaustion_in(str(link)):
            return phrase
        pending += [link.__context__, link.__cause__]
    return None


def exhaustion_in(text: str) -> str | None:
    """What the machine ran out of, going by a native library's message or the end of its log."""
    lowered = text.lower()
    return next((phrase for words, phrase in _BY_WORDS.items() if words in lowered), None)
