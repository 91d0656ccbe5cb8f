"""Calling pip, with the user's own configuration of indexes, proxies and certificates."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..core.progress import got_to, ticking
from ..core.text import natural_order, one_line
from .folders import CannotInstall, made_once, python_in, users_cache
from .processes import running

_NO_CANDIDATE = re.compile(r"satisfies the requirement (\S+).* \(from versions: (.*)\)")
# An index that answers 404 has been reached, and merely lacks the package.
_UNREACHABLE = re.compile(r"Could not fetch URL (http\S+): (?!404)([^:\n]*)")
_CONFLICT = re.compile(r"The conflict is caused by:\n((?:.+\n)+)")
# The user's configuration says where packages come from. It must not change which of them are
# installed or where, nor hide the lines that are read here.
_OFF = "USER DRY_RUN NO_DEPS UPGRADE FORCE_REINSTALL IGNORE_INSTALLED REQUIRE_VIRTUALENV QUIET"
_SETTINGS = {
    **{f"PIP_{name}": "0" for name in _OFF.split()},
    **{f"PIP_{name}": "1" for name in ("NO_INPUT", "DISABLE_PIP_VERSION_CHECK", "NO_COLOR")},
}


@dataclass(frozen=True)
class Pip:
    root: Path | None = None  # the folder of environments, where it is not the default one
    report: Callable[[str], None] = lambda _: None

    def folder(self) -> Path:
        """Raises CannotInstall if it can hold neither an environment nor an entry of PYTHONPATH."""
        folder = self.root or users_cache() / "environments"
        if os.pathsep in str(folder):
            raise CannotInstall(
                f"the folder of environments must have no '{os.pathsep}' in its path, "
                f"unlike {folder}"
            )
        return folder

    def install(self, requirements: Sequence[str], target: Path, *options: str) -> None:
        """Into a folder that does not exist yet, and never anywhere else."""
        # By way of another folder, since the pip of a run that is killed goes on writing.
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as scratch:
            staged = Path(scratch, "packages")
            quick = ["--no-compile", "--no-warn-conflicts"]
            self.run(f"--target={staged}", *quick, *options, *requirements)
            if not any(staged.glob("*-info")):
                raise CannotInstall("pip reports success, but has installed nothing")
            shutil.move(staged, target)

    def versions(self, package: str) -> list[str]:
        """All that the index has for this Python. Raises CannotInstall if there are none.

        `pip index` leaves out the yanked ones, and a broken release is often yanked. They are
        listed only in the refusal of a version that cannot exist.
        """
        output, log = self._call(["--dry-run", f"{package}<0.dev0"], PIP_CONSTRAINT=os.devnull)
        lists = ", ".join(re.findall(r"(?:from|yanked) versions: ([^)\n]*)", output))
        if not (found := [text for text in lists.split(", ") if text[:1].isdigit()]):
            raise CannotInstall(_reason(output, log or "").replace("<0.dev0", ""))
        return found

    def run(self, *arguments: str) -> None:
        """`pip install`. Raises CannotInstall with the reason in one line."""
        output, log = self._call(arguments)
        if log is not None:
            raise CannotInstall(_reason(output, log))

    def _call(self, arguments: Sequence[str], **settings: str) -> tuple[str, str | None]:
        """What `pip install` printed, and its log if it failed."""
        lines, python = [], self._python()
        target = [f"--python={sys.executable}"] if python != sys.executable else []
        with ticking("pip"), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            log = Path(scratch, "log")  # only there does pip say that an index did not answer
            # These overrule any place that the user's configuration names.
            nowhere = ["--target=", "--prefix=", f"--root={log.anchor}"]
            command = [python, "-u", "-P", "-m", "pip", f"--log={log}", *target, "install"]
            environment = {**os.environ, **_SETTINGS, **settings, "TMPDIR": scratch}
            with running([*command, *nowhere, *arguments], environment, subprocess.PIPE) as process:
                for line in process.stdout or ():
                    lines.append(line)
                    if line.strip():
                        got_to(line.strip()[:200])
                if not process.wait():
                    return "".join(lines), None
            return "".join(lines), log.read_text("utf-8", "replace") if log.exists() else ""

    def _python(self) -> str:
        """This interpreter, unless it has no pip, as in an environment that uv has made."""
        if find_spec("pip"):
            return sys.executable

        def make(folder: Path) -> None:
            try:
                venv.create(folder, with_pip=True, symlinks=os.name != "nt")
            except (subprocess.CalledProcessError, SystemExit):
                raise CannotInstall("this Python has neither pip nor ensurepip") from None

        return str(python_in(made_once(self.folder(), ["pip"], make, self.report)))


def _reason(output: str, log: str) -> str:
    errors = re.findall(r"^(?:ERROR|error): (.*)", output, re.MULTILINE)
    last = one_line(errors[-1] if errors else output.strip().rpartition("\n")[2])
    missing = _NO_CANDIDATE.search(output)
    if "No matching distribution" in output and (trouble := _UNREACHABLE.search(log)):
        return f"the download failed, since pip cannot read {trouble[1]} ({trouble[2]})"
    if conflict := _CONFLICT.search(output):
        return f"pip finds a conflict: {'; '.join(map(one_line, conflict[1].splitlines()))}"
    if not missing:
        return f"pip says: {last}"
    return no_such_release(missing[1], missing[2].split(", "))


def no_such_release(requirement: str, offered: Sequence[str]) -> str:
    python = f"Python {sys.version_info.major}.{sys.version_info.minor} on this platform"
    finals = [version for version in offered if re.fullmatch(r"[\d.]+(\.post\d+)?", version)]
    wanted = re.split("[=<>]", requirement)[-1]
    place = (ranked := sorted([*finals, wanted], key=natural_order)).index(wanted)
    nearest = [*ranked[:place][-1:], *ranked[place + 1 :][:1]]
    choice = f"nearest to it: {', '.join(nearest)}" if nearest else "nor any other release of it"
    return f"pip's index has no {requirement} for {python} ({choice})"
