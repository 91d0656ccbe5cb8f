"""A virtual environment that holds one release of a runtime, and nothing of the user's."""

from __future__ import annotations

import os
import re
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from .folders import CannotInstall, made_once, python_in
from .pip import Pip


def interpreter_with(requirements: Sequence[str], pip: Pip) -> Path:
    """The first requirement is the runtime. Raises CannotInstall."""
    requirements = [*requirements, *undeclared_needs(requirements[0])]

    def make(folder: Path) -> None:
        venv.create(folder, symlinks=os.name != "nt")
        bases = {"base": str(folder), "platbase": str(folder)}
        (packages := Path(sysconfig.get_path("purelib", "venv", bases))).rmdir()
        pip.install(requirements, packages, "--prefer-binary")

    try:
        return python_in(made_once(pip.folder(), requirements, make, pip.report))
    except CannotInstall as reason:
        raise CannotInstall(f"{requirements[0]} cannot be installed: {reason}") from None


def undeclared_needs(requirement: str) -> list[str]:
    """onnxruntime before 1.19 cannot be imported beside NumPy 2, and most of it does not say so."""
    found = re.match(r"onnxruntime\b.*==1\.(\d+)", requirement)
    return ["numpy<2"] if found and int(found[1]) < 19 else []
