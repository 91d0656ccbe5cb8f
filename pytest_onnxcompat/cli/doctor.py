"""`doctor`: what works on this machine, found by trying it."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx.parser

from ..backends import trial
from ..backends.builtin import is_pinned
from ..backends.gpu import NoGpu, visible_gpus
from ..backends.isolation.worker import Worker
from ..backends.ort import OrtBackend
from ..backends.pool import WorkerPool
from ..core.environment import installed_version
from ..core.progress import show_progress, ticking
from ..core.result import BackendUnavailable, Stage, StageError
from ..core.settings import Settings
from ..core.text import describe_error, one_line
from ..execute.witnesses import attempt
from ..graph.model import opset_of, read_model
from .selection import backend_names, known_backends


class _Versions(NamedTuple):
    opset: int
    ir: int


_SAFE = _Versions(trial.OPSET, trial.IR_VERSION)


@dataclass
class _Finding:
    subject: str
    facts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.subject
        yield from (f"  {one_line(fact)}" for fact in self.facts)
        yield from (f"  PROBLEM: {one_line(problem)}" for problem in self.problems)


def doctor(options: Namespace) -> int:
    known = known_backends(options.backends_from)
    names = tuple(known) if options.backends is None else backend_names(options.backends, known)
    pool = WorkerPool(known, Settings(backends=names, environments=options.environments))
    with ticking("doctor"), tempfile.TemporaryDirectory() as scratch, contextlib.closing(pool):
        for worker in pool.selected.values():
            worker.launch(show_progress)
        exporter, exported = _exporter(Path(scratch))
        findings = [exporter, *_overlapping_builds(), _gpus()]
        findings += [_backend(pool.workers[name], Path(scratch), exported) for name in names]
    for finding in findings:
        print(*finding.lines(), sep="\n")
    return int(any(finding.problems for finding in findings))


def _exporter(folder: Path) -> tuple[_Finding, _Versions | None]:
    if missing := [name for name in ("torch", "onnxscript") if not find_spec(name)]:
        remedy = f"only tests need one, and this command does not: pip install {' '.join(missing)}"
        return _Finding("exporter: not installed", [remedy]), None
    versions = (f"{name} {installed_version(name)}" for name in ("torch", "onnx", "onnxscript"))
    finding = _Finding(f"exporter: {', '.join(versions)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            from ..export.exporters import export_something
        export_something(folder / "relu.onnx")
    except Exception as error:
        remedy = "pip install --upgrade torch onnx onnxscript"
        finding.problems.append(f"a tiny export fails ({describe_error(error, lines=1)}): {remedy}")
        return finding, None
    model = read_model(folder / "relu.onnx")
    exported = _Versions(opset_of(model) or 0, model.ir_version)
    finding.facts.append(f"exports opset {exported.opset} and IR version {exported.ir} by default")
    return finding, exported


def _overlapping_builds() -> Iterator[_Finding]:
    builds = [name for name in OrtBackend.distributions if installed_version(name)]
    if builds[1:]:
        problem = (
            f"{' and '.join(builds)} are installed over each other, and share one folder: "
            f"pip uninstall -y {' '.join(builds)} && pip install {builds[0]}"
        )
        yield _Finding("packages:", problems=[problem])


def _gpus() -> _Finding:
    try:
        return _Finding("GPU:", [str(gpu) for gpu in visible_gpus()])
    except NoGpu as reason:
        return _Finding(f"GPU: none ({reason})")


def _backend(worker: Worker, folder: Path, exported: _Versions | None) -> _Finding:
    name, backend = worker.name, worker.backend
    if not backend.is_installed():
        return _Finding(f"{name}: not installed", [f"to install it: {backend.install_hint}"])
    finding = _Finding(f"{name}:")
    try:
        runtime = worker.runtime()
        finding.subject += f" {runtime.distribution} {runtime.version}"
        _square(worker)
    except BackendUnavailable as reason:
        finding.facts.append(f"not usable here: {reason}")
        return finding
    except StageError as error:
        remedy = "" if is_pinned(backend) else f". To install it afresh: {backend.install_hint}"
        finding.problems.append(f"{error}{remedy}")
        return finding
    finding.facts.append(
        f"builds a tiny model, but cannot run it: {runtime.cannot_run}"
        if runtime.cannot_run
        else "runs a tiny model correctly"
    )
    finding.facts += _limits(worker, folder)
    _add_versions(finding, worker, exported)
    return finding


def _add_versions(finding: _Finding, worker: Worker, exported: _Versions | None) -> None:
    known = _Versions(onnx.defs.onnx_opset_version(), onnx.IR_VERSION)
    opset = _newest(worker, "opset", known.opset)
    ir = _newest(worker, "ir", known.ir)
    for index, (what, newest) in enumerate((("opset", opset), ("IR version", ir))):
        is_open = newest > known[index]
        taken = f"any {what} without checking it" if is_open else f"{what}s up to {newest}"
        written = f"; the exporter writes {exported[index]}" if exported else ""
        finding.facts.append(f"takes {taken}{written}")
    too_old = "it is too old for the exporter: upgrade it"
    if exported and opset < exported.opset:
        finding.problems.append(f"{too_old}, or run pytest with --onnx-opsets={opset}")
    if exported and ir < exported.ir:
        way = "--onnx-transforms=ir9" if ir == 9 else "--onnx-exporters=torchscript"
        finding.problems.append(f"{too_old}, or try pytest with {way}")


def _newest(worker: Worker, version: str, newest_known: int) -> int:
    """The newest that the backend takes. One beyond the known shows a runtime that never looks."""
    safe: int = getattr(_SAFE, version)
    for number in range(newest_known + 1, safe, -1):
        with contextlib.suppress(BackendUnavailable, StageError):
            _square(worker, _SAFE._replace(**{version: number}))
            return number
    return safe


def _square(worker: Worker, versions: _Versions = _SAFE) -> None:
    model = trial.square_model(*versions)
    worker.call(Stage.RUN, worker.timeout, model, method="trial")


def _limits(worker: Worker, folder: Path) -> list[str]:
    """What nearly every model needs, and some GPUs are refused."""
    header = f'<ir_version: {_SAFE.ir}, opset_import: ["": {_SAFE.opset}]>'
    text = "product (float[2,2] x) => (float[2,2] y) {y = MatMul(x, x)}"
    onnx.save(onnx.parser.parse_model(f"{header} {text}"), path := folder / "product.onnx")
    tried = attempt(worker, path, [{"x": np.eye(2, dtype="f4")}], until=Stage.COMPILE)
    return [] if tried.has_succeeded else [f"takes no float32 matrix product: {tried.obstacle}"]
