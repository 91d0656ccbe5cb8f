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

import numpy as np
import onnx.parser

from ..backends.gpu import NoGpu, visible_gpus
from ..backends.isolation.worker import Worker
from ..backends.ort import OrtBackend
from ..backends.pool import WorkerPool
from ..core.environment import installed_version
from ..core.result import Cause, Fault, Stage
from ..core.settings import Settings
from ..core.text import describe_error, one_line
from ..execute.witnesses import Attempt, attempt, runtime_if_any
from ..graph.model import read_graph
from .selection import known_backends

_SAFE_OPSET = 13
_FEED = {"x": np.array([1, -2], np.float32)}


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
    pool = WorkerPool(known_backends(options.backends_from), Settings(backends=("all",)))
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(pool):
        for worker in pool.selected.values():
            worker.launch()
        exporter, opset = _exporter(Path(scratch))
        findings = [exporter, _gpus()]
        findings += [
            _backend(name, worker, Path(scratch), opset) for name, worker in pool.workers.items()
        ]
    for finding in findings:
        print(*finding.lines(), sep="\n")
    return int(any(finding.problems for finding in findings))


def _exporter(folder: Path) -> tuple[_Finding, int | None]:
    if missing := [name for name in ("torch", "onnxscript") if not find_spec(name)]:
        remedy = f"only pytest needs one: pip install {' '.join(missing)}"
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
    opset = read_graph(folder / "relu.onnx").opset
    finding.facts.append(f"exports opset {opset} by default")
    return finding, opset


def _gpus() -> _Finding:
    try:
        return _Finding("GPU:", [str(gpu) for gpu in visible_gpus()])
    except NoGpu as reason:
        return _Finding(f"GPU: none ({reason})")


def _backend(name: str, worker: Worker, folder: Path, exported: int | None) -> _Finding:
    backend = worker.backend
    if not backend.is_installed():
        return _Finding(f"{name}: not installed", [f"to install it: {backend.install_hint}"])
    finding = _Finding(
        f"{name}:", problems=overlapping_builds() if isinstance(backend, OrtBackend) else []
    )
    if runtime := runtime_if_any(worker):
        finding.subject += f" {runtime.distribution} {runtime.version}"
    tried = _square(worker, folder, _SAFE_OPSET)
    if tried.fault:
        finding.problems.append(f"{tried.obstacle}. To install it afresh: {backend.install_hint}")
        return finding
    if not tried.has_succeeded:
        finding.facts.append(f"not usable here: {tried.obstacle}")
        return finding
    finding.facts.append(
        f"builds a tiny model, but cannot run it: {tried.skipped}"
        if tried.skipped
        else "runs a tiny model correctly"
    )
    finding.facts += _limits(worker, folder)
    known = onnx.defs.onnx_opset_version()
    opsets = range(known + 1, _SAFE_OPSET, -1)
    newest = next((o for o in opsets if _square(worker, folder, o).has_succeeded), _SAFE_OPSET)
    taken = "any opset without checking it" if newest > known else f"opsets up to {newest}"
    finding.facts.append(
        f"takes {taken}" + (f"; the exporter writes {exported}" if exported else "")
    )
    if exported and newest < exported:
        finding.problems.append(
            f"it is too old for the exporter: upgrade it, or use --onnx-opsets={newest}"
        )
    return finding


def _limits(worker: Worker, folder: Path) -> list[str]:
    """What nearly every model needs, and some GPUs are refused."""
    text = "product (float[2,2] x) => (float[2,2] y) {y = MatMul(x, x)}"
    path, feed = _saved(text, _SAFE_OPSET, folder / "product.onnx"), {"x": np.eye(2, dtype="f4")}
    tried = attempt(worker, path, [feed], until=Stage.COMPILE)
    return [] if tried.has_succeeded else [f"takes no float32 matrix product: {tried.obstacle}"]


def overlapping_builds() -> list[str]:
    builds = [name for name in OrtBackend.distributions if installed_version(name)]
    if len(builds) < 2:
        return []
    return [
        f"{' and '.join(builds)} are installed over each other, and share one folder: "
        f"pip uninstall -y {' '.join(builds)} && pip install {builds[0]}"
    ]


def _saved(graph: str, opset: int, path: Path) -> Path:
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)
    return path


def _square(worker: Worker, folder: Path, opset: int) -> Attempt:
    text = "tiny (float[2] x) => (float[2] y) {y = Mul(x, x)}"
    tried = attempt(worker, _saved(text, opset, folder / f"tiny{opset}.onnx"), [_FEED])
    if tried.outputs and (result := tried.outputs[0].tolist()) != [1, 4]:
        return Attempt(
            fault=Fault(Stage.COMPARE, Cause.MISMATCH, f"it squares [1, -2] to {result}")
        )
    return tried
