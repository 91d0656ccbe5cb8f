"""Command-line options, their ini keys, and the markers' help."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from ..backends import BACKENDS_HELP
from ..core.settings import Settings, diagnose_seconds, positive_seconds

_DEFAULTS = Settings()
# For each placeholder in an option's help: the type of its ini key, and how argparse reads it.
_KINDS: dict[str | None, tuple[Any, dict[str, Any]]] = {
    None: ("bool", {"action": "store_true"}),
    "N": ("int", {"type": int}),
    "FACTOR": ("float", {"type": float}),
    "SECONDS": ("float", {"type": float}),
    "NAMES": ("args", {}),
    "NUMBERS": ("args", {}),
}
_REPEATED: tuple[Any, dict[str, Any]] = ("linelist", {"action": "append"})
MARKERS = [
    "onnx_gap(*backends, reason, stage=None, cause=None, match=None, affects=None, strict=True, "
    "name=None, exporter=None, opset=None, probe=None, output=None, transform=None): "
    "declare a known failure, which must keep failing in this way.",
    "onnx_tolerance(*backends, rtol=None, atol=None, min_cosine=None, output=None, axis=None, "
    "min_agreement=None, metric=None, at_least=None, transform=None): "
    "compare with this tolerance instead of the default one.",
    "onnx_options(*backends, **options): give these backends other options for this test.",
    "onnx_skip(*backends, reason): do not run on these backends.",
]


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxcompat", "ONNX compatibility")

    def add(name: str, placeholder: str | None, text: str, repeats: bool = False) -> None:
        kind, parsing = _REPEATED if repeats else _KINDS.get(placeholder, ("string", {}))
        shown = {"metavar": placeholder} if placeholder else {}
        group.addoption(_flag(name), help=text, default=None, **shown, **parsing)
        parser.addini(f"onnx_{name}", text, type=kind, default=None)

    add("backends", "NAMES", BACKENDS_HELP)
    add("require", "NAMES", "add these backends, and fail unless each really ran a model")
    add("exporters", "NAMES", "export with each of these: dynamo (default), torchscript, your own")
    add("opsets", "NUMBERS", "export at each of these opsets, such as 18,20")
    add("transforms", "NAMES", "check after each of these: none, fp16, int8, slim, ir9, your own")
    add("strict", None, "fail a pass*, and an error or a metric that is worse than the baseline's")
    add("benchmark", None, "time each backend on the example input, and eager torch too")
    add("effort", "FACTOR", "multiplies the work spent on finding further inputs (default: 1)")
    add("seed", "N", "seed for random weights and generated inputs (default: 0)")
    add("timeout", "SECONDS", f"limit for each backend stage (default: {_DEFAULTS.timeout})")
    add("export_timeout", "SECONDS", f"limit for each export (default: {_DEFAULTS.export_timeout})")
    add("report", "PATH", "write a .json, .md or .html report; may be repeated", repeats=True)
    add("record", "DIR", "save graphs, inputs and expected outputs for `onnxcompat replay`")
    add("save", "DIR", "write the graph of each row that passes, with a manifest")
    add("baseline", "PATH", "a file of known results: only a change from them fails the run")
    add("baseline_update", None, "write this run's results to the --onnx-baseline file")
    add("diagnose", "auto|off|SECONDS", "time to find each failure's cause and remedy (auto: 60+)")
    add("artifacts", "DIR", "where failed checks leave their files (default: onnx-artifacts)")
    add("environments", "DIR", "where to install releases like ort==1.17.3 (default: user cache)")
    add("cache", "DIR|off", "where exports and engines are kept (default: in pytest's cache)")


def read_settings(config: pytest.Config) -> Settings:
    try:
        return _settings(config)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def _settings(config: pytest.Config) -> Settings:
    required = _words(config, "require")
    opsets = _words(config, "opsets")
    if wrong := [opset for opset in opsets if not opset.isdecimal() or not int(opset)]:
        raise ValueError(f"--onnx-opsets takes numbers such as 18,20, not {wrong[0]!r}")
    artifacts, baseline = _optional_path(config, "artifacts"), _optional_path(config, "baseline")
    updates_baseline = bool(_value(config, "baseline_update"))
    if updates_baseline and not baseline:
        raise ValueError("--onnx-baseline-update needs --onnx-baseline=PATH")
    backends = _words(config, "backends")
    if not backends and config.getoption("onnx_backends") is not None:
        raise ValueError("--onnx-backends names no backend")
    return Settings(
        backends=tuple(dict.fromkeys((backends or _DEFAULTS.backends) + required)),
        required=required,
        environments=_optional_path(config, "environments"),
        exporters=_words(config, "exporters"),
        opsets=tuple(dict.fromkeys(map(int, opsets))),
        transforms=_words(config, "transforms"),
        seed=_value(config, "seed") or 0,
        timeout=_positive(config, "timeout", _DEFAULTS.timeout),
        export_timeout=_positive(config, "export_timeout", _DEFAULTS.export_timeout),
        reports=tuple(_path(config, "report", text) for text in _value(config, "report") or ()),
        baseline=baseline,
        updates_baseline=updates_baseline,
        diagnose_seconds=diagnose_seconds("--onnx-diagnose", _value(config, "diagnose") or "auto"),
        artifacts=artifacts or config.invocation_params.dir / _DEFAULTS.artifacts,
        wants_artifacts=bool(artifacts),
        is_strict=bool(_value(config, "strict")),
        measures_latency=bool(_value(config, "benchmark")),
        record=_optional_path(config, "record"),
        save=_optional_path(config, "save"),
        effort=_positive(config, "effort", _DEFAULTS.effort),
        dashes=_flag(""),
    )


def _flag(name: str) -> str:
    return f"--onnx-{name.replace('_', '-')}"


def _positive(config: pytest.Config, name: str, default: float) -> float:
    number = _value(config, name)
    return default if number is None else positive_seconds(_flag(name), number)


def cache_folder(config: pytest.Config) -> Path | None:
    """Call this only once a test needs the cache, since it creates pytest's cache folder."""
    if text := _value(config, "cache"):
        return None if text == "off" else _path(config, "cache", text)
    try:
        return config.cache.mkdir("onnxcompat-engines") if hasattr(config, "cache") else None
    except OSError:  # a read-only checkout
        return None


def _value(config: pytest.Config, name: str) -> Any:
    given = config.getoption(f"onnx_{name}")
    try:
        return config.getini(f"onnx_{name}") if given is None else given
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"onnx_{name}: {error}") from None


def _words(config: pytest.Config, name: str) -> tuple[str, ...]:
    value = _value(config, name)
    text = value if isinstance(value, str) else " ".join(map(str, value or ()))
    return tuple(dict.fromkeys(text.replace(",", " ").split()))


def _optional_path(config: pytest.Config, name: str) -> Path | None:
    return _path(config, name, text) if (text := _value(config, name)) else None


def _path(config: pytest.Config, name: str, text: str) -> Path:
    """A path is relative to where pytest was started, or to the ini file if it comes from there."""
    is_from_ini = config.getoption(f"onnx_{name}") is None
    base = config.inipath.parent if is_from_ini and config.inipath else config.invocation_params.dir
    return base / Path(text).expanduser()
