"""Sharing the cores among xdist's workers, each of which would otherwise take them all."""

from __future__ import annotations

import os


def threads_per_worker() -> int | None:
    """None where there is nothing to share, or where the user has decided."""
    workers = os.environ.get("PYTEST_XDIST_WORKER_COUNT", "")
    if not workers.isdecimal() or int(workers) < 2 or "OMP_NUM_THREADS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(workers))


def worker_environment() -> dict[str, str]:
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TVM_NUM_THREADS")
    threads = threads_per_worker()
    # TVM would pin the threads of every worker to the same first cores.
    limits = {**dict.fromkeys(names, str(threads)), "TVM_BIND_THREADS": "0"} if threads else {}
    return {**limits, **os.environ}
