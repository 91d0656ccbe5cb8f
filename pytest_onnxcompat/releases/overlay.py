"""The user's environment with one package at another release, without changing that environment.

The release goes into a folder that stands first on PYTHONPATH. So it reaches every command that
runs on this interpreter, also through a script such as `pytest`, which names the interpreter.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..core.text import one_line
from .environments import undeclared_needs
from .folders import CannotInstall, made_once
from .pip import Pip

_IMPORT_SECONDS = 300
# What may change along with a release that breaks it. Any other package may be the user's private
# one, under whose name the index has a stranger's: pip does not record where a wheel came from.
_COMPANIONS = {"ml-dtypes", "onnx", "onnx-ir", "onnxscript", "scipy", "torchaudio", "torchvision"}


@dataclass(frozen=True)
class Overlay:
    others: Mapping[str, str]  # the versions of the other packages that had to change with it
    environment: Mapping[str, str]  # the variables to run a command with


def overlay(package: str, version: str, pip: Pip) -> Overlay:
    """Raises CannotInstall, also for a release that installs but cannot be imported."""
    changes = _consistent_changes(f"{package}=={version}", pip)
    if not changes:  # it is the installed release
        return Overlay({}, os.environ)
    own = changes.pop(canonicalize_name(package), version)
    pins = [f"{name}=={pinned}" for name, pinned in [(package, own), *sorted(changes.items())]]

    def make(folder: Path) -> None:
        pip.install(pins, folder / "packages", "--no-deps")

    packages = made_once(pip.folder(), [*pins, "for bisect"], make, pip.report) / "packages"
    environment = dict(os.environ)
    for variable, folder in (("PYTHONPATH", packages), ("PATH", packages / "bin")):
        before = environment.get(variable)
        environment[variable] = os.pathsep.join(filter(None, [str(folder), before]))
    _check_import(package, packages, environment)
    return Overlay(changes, environment)


def _consistent_changes(requirement: str, pip: Pip) -> dict[str, str]:
    """What `pip install` would change, and with it the companions that this change would break.

    pip does not look after those. An old runtime may bring NumPy 1, say, and the command would then
    fail because the installed ml_dtypes needs NumPy 2.
    """
    asked = [requirement, *undeclared_needs(requirement)]
    changes = _changes(asked, pip)
    while broken := (_broken_by(changes) & _COMPANIONS) - {*asked}:
        asked += sorted(broken)
        try:
            changes = _changes(asked, pip)
        except CannotInstall:  # none of their releases fits, but the command may not need them
            break
    if left := _broken_by(changes):
        pip.report(
            f"not replaced, though in conflict with {requirement}: {', '.join(sorted(left))}"
        )
    return changes


def _changes(requirements: Sequence[str], pip: Pip) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        options = ["--dry-run", f"--report={report}", "--prefer-binary"]
        pip.run(*options, *requirements)
        planned = [entry["metadata"] for entry in json.loads(report.read_bytes())["install"]]
    return {canonicalize_name(entry["name"]): entry["version"] for entry in planned}


def _broken_by(changes: Mapping[str, str]) -> set[str]:
    """Without the packages from a folder or an address, such as the user's build of one."""
    return {
        name
        for installed in metadata.distributions()
        if any(_excludes(text, changes) for text in installed.requires or ())
        if (name := canonicalize_name(installed.name)) not in (*changes, "pytest-onnxcompat")
        if not installed.read_text("direct_url.json")
    }


def _excludes(text: str, changes: Mapping[str, str]) -> bool:
    try:
        needed = Requirement(text)
    except InvalidRequirement:
        return False
    version = changes.get(canonicalize_name(needed.name))
    if version is None or needed.specifier.contains(version, prereleases=True):
        return False
    return not needed.marker or needed.marker.evaluate({"extra": ""})


def _check_import(package: str, packages: Path, environment: Mapping[str, str]) -> None:
    """A failed import would end the command with status 1, as if its check had failed."""
    files = [
        f for d in metadata.distributions(name=package, path=[str(packages)]) for f in d.files or ()
    ]
    modules = {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}
    modules |= {file.stem for file in files if len(file.parts) == 1 and file.suffix == ".py"}
    named = canonicalize_name(package).replace("-", "_")
    # Of several, such as torch and torchgen, the one with the package's name. Any other is a guess.
    if named not in modules and len(modules) != 1:
        return
    command = [sys.executable, "-P", "-c", "import sys; __import__(sys.argv[1])"]
    command.append(named if named in modules else modules.pop())
    try:
        done = subprocess.run(
            command,
            env=environment,
            input="",
            capture_output=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CannotInstall("importing it does not end") from None
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise CannotInstall(f"it cannot be imported: {one_line(last)}")
