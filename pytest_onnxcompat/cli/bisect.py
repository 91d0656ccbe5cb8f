"""`bisect`: the two neighbouring releases of a package between which a command's result changes."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..core.environment import installed_version
from ..core.progress import show_progress
from ..core.result import Cell, Party
from ..core.text import excerpt, is_plain_name, one_line, plural, printable
from ..releases.folders import CannotInstall
from ..releases.overlay import overlay
from ..releases.pip import Pip, no_such_release
from ..releases.processes import running
from ..report.diff import Section, diff, diff_lines
from ..report.formats import REPORT_FOLDER
from ..report.json_report import read_report
from ..report.merge import gathered
from . import BadInput


@dataclass(frozen=True)
class Run:
    version: str
    passes: bool
    cells: Sequence[Cell] = ()  # where the command is one of ours
    last_words: str = ""

    def __str__(self) -> str:
        return f"{self.version} {'passes' if self.passes else 'fails'}"


def bisect(options: Namespace) -> int:
    package, pip = options.package, Pip(options.environments, show_progress)
    if not is_plain_name(package):
        raise BadInput(f"{package!r} is not the name of a package")
    if not shutil.which(options.command[0]):
        raise BadInput(f"there is no command {options.command[0]!r}")
    pip.folder()  # a bad one is one error, and not a skip for each release
    versions = _versions_between(package, options.old, options.new, pip)
    _say(f"{plural(len(versions), 'release')} of {package} from {versions[0]} to {versions[-1]}")
    old, new = search(versions, cache(partial(_run, package, options.command, pip)))
    if not old.passes and not new.passes:  # perhaps for a reason that has nothing to do with them
        print(
            f"with {new.version}, the command's output ends:", printable(new.last_words), sep="\n"
        )
    if old.cells and new.cells:
        print(*diff_lines({**diff(old.cells, new.cells), Section.VERSIONS: []}), sep="\n")
    if old.passes == new.passes:
        both = f"{package} {old.version} and {new.version}"
        raise BadInput(f"the command {'passes' if new.passes else 'fails'} with both {both}")
    if between := versions[versions.index(old.version) + 1 : versions.index(new.version)]:
        _say(f"the change may also have come with a skipped release: {', '.join(between)}")
    _say(f"{package} {old}, and {new}")
    return 0


def search(versions: Sequence[str], run: Callable[[str], Run | None]) -> tuple[Run, Run]:
    """The closest two whose results differ, or the two ends if theirs do not. None is a skip."""
    old = _outermost(versions, run)
    new = old and _outermost(versions[: versions.index(old.version) : -1], run)
    if not old or not new:
        raise BadInput("fewer than two of the releases that were tried gave a result")
    left = list(versions[versions.index(old.version) + 1 : versions.index(new.version)])
    while left and old.passes != new.passes:
        middle = len(left) // 2
        if (found := run(left[middle])) is None:
            del left[middle]
        elif found.passes == old.passes:
            old, left = found, left[middle + 1 :]
        else:
            new, left = found, left[:middle]
    return old, new


def _outermost(versions: Sequence[str], run: Callable[[str], Run | None]) -> Run | None:
    """The first that gives a result. The steps double, since a broken command gives none at all."""
    skipped, found, index = -1, None, 0
    while skipped < len(versions) - 1 and not (found := run(versions[index])):
        skipped, index = index, min(2 * index + 1, len(versions) - 1)
    while found and index - skipped > 1:  # the change may be among those that were stepped over
        middle = (skipped + index) // 2
        if nearer := run(versions[middle]):
            found, index = nearer, middle
        else:
            skipped = middle
    return found


def _versions_between(package: str, one: str, other: str, pip: Pip) -> list[str]:
    try:
        low, high = sorted(Version(Version(text).public) for text in (one, other))
    except InvalidVersion as error:
        raise BadInput(f"bisect takes two versions such as 1.18.1: {error}") from None
    if low == high:
        raise BadInput(f"{one} and {other} are the same release")
    try:
        listed = pip.versions(package)
    except CannotInstall as reason:
        raise BadInput(f"the releases of {package} cannot be listed: {reason}") from None
    has_previews = low.is_prerelease or high.is_prerelease
    listed = [text for text in listed if has_previews or not Version(text).is_prerelease]
    listed += filter(None, [installed_version(package)])
    known = sorted({Version(Version(text).public) for text in listed})
    for end in (low, high):
        if end not in known:
            raise BadInput(no_such_release(f"{package}=={end}", list(map(str, known))))
    return [str(version) for version in known if low <= version <= high]


def _run(package: str, command: Sequence[str], pip: Pip, version: str) -> Run | None:
    try:
        prepared = overlay(package, version, pip)
    except CannotInstall as reason:
        _say(f"{package} {version} is skipped: {reason}")
        return None
    with (
        tempfile.TemporaryDirectory(prefix="onnxcompat-") as reports,
        # Not a pipe, which a process that the command leaves behind would hold open.
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        show_progress(f"running the command with {package} {version}")
        with running(command, {**prepared.environment, REPORT_FOLDER: reports}, output) as process:
            status = process.wait()
        output.seek(0)
        done = subprocess.CompletedProcess(command, status, output.read())
        cells = gathered(c for path in Path(reports).glob("*.json") for c in read_report(path))
    if reason_to_skip := _why_it_says_nothing(done, cells):
        _say(f"{package} {version} is skipped: {reason_to_skip}")
        return None
    run = Run(version, done.returncode == 0, cells, excerpt(done.stdout, from_end=True))
    others = ", ".join(f"{name} {pinned}" for name, pinned in sorted(prepared.others.items()))
    _say(f"{package} {run}" + (f" (with {others})" if others else ""))
    return run


def _why_it_says_nothing(done: subprocess.CompletedProcess[str], cells: Sequence[Cell]) -> str:
    if done.returncode not in (0, 1):
        last = done.stdout.strip().rpartition("\n")[2]
        return f"the command exits with {done.returncode}" + (f": {last[:300]}" if last else "")
    red = [cell for cell in cells if cell.status.is_red]
    # Such as a runtime that does not start. The test's own failure may well be the one looked for.
    broken = [
        f for c in red for f in c.faults[:1] if not f.is_about_model and f.party is not Party.TEST
    ]
    return broken[0].message if red and len(broken) == len(red) else ""


def _say(line: str) -> None:
    print(one_line(line), flush=True)
