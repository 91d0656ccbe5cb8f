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

from ..core.progress import Progress
from ..core.text import natural_order, one_line
from .folders import CannotInstall, default_root, made_once, python_in

_NO_CANDIDATE = re.compile(r"satisfies the requirement (\S+).* \(from versions: (.*)\)")
# An index that answers 404 has been reached, and merely lacks the package.
_UNREACHABLE = re.compile(r"Could not fetch URL (http\S+): (?!404)([^:\n]*)")
_CONFLICT = re.compile(r"The conflict is caused by:\n((?:.+\n)+)")


@dataclass(frozen=True)
class Pip:
    root: Path | None = None  # the folder of environments, where it is not the default one
    report: Callable[[str], None] = lambda _: None

    def install(self, requirements: Sequence[str], target: Path, *options: str) -> None:
        """Into a folder that does not exist yet, and never anywhere else."""
        # By way of another folder, since the pip of a run that is killed goes on writing.
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as scratch:
            staged = Path(scratch, "packages")
            # The options overrule any place that the user's configuration names.
            place = [f"--target={staged}", "--no-user", "--prefix="]
            quick = ["--no-compile", "--no-warn-conflicts"]
            self.run("install", *place, *quick, *options, *requirements)
            shutil.move(staged, target)

    def run(self, *arguments: str) -> str:
        """Returns what pip printed. Raises CannotInstall with the reason in one line."""
        progress, lines = Progress(self.report, "pip"), []
        # The user's `quiet` would hide the lines that are read here.
        settings = {"PIP_QUIET": "0", "PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        python = self._python()
        target = [f"--python={sys.executable}"] if python != sys.executable else []
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            subprocess.Popen(
                [python, "-u", "-P", "-m", "pip", f"--log={scratch}/log", *target, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **settings, "TMPDIR": scratch},
                errors="replace",
            ) as process,
        ):
            try:
                for line in process.stdout or ():
                    lines.append(line)
                    if line.strip():
                        progress.show(line[:200])
            except BaseException:
                process.kill()
                raise
            if process.wait():
                log = Path(scratch, "log")  # only there does pip say that an index did not answer
                details = log.read_text("utf-8", "replace") if log.exists() else ""
                raise CannotInstall(_reason("".join(lines), details))
        return "".join(lines)

    def _python(self) -> str:
        """This interpreter, unless it has no pip, as in an environment that uv has made."""
        if find_spec("pip"):
            return sys.executable

        def make(folder: Path) -> None:
            try:
                venv.create(folder, with_pip=True, symlinks=os.name != "nt")
            except (subprocess.CalledProcessError, SystemExit):
                raise CannotInstall("this Python has neither pip nor ensurepip") from None

        return str(python_in(made_once(self.root or default_root(), ["pip"], make, self.report)))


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
