"""Known gaps: failures that a marker says to expect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.environment import involved_version
from ..core.outcome import Outcome
from ..core.result import Cause, Fault, Runtime, Stage
from ..core.text import name_matches, transform_matches

if TYPE_CHECKING:
    from packaging.requirements import Requirement


@dataclass(frozen=True)
class Gap:
    reason: str
    stage: Stage | None = None
    cause: Cause | None = None
    match: str | None = None
    affects: tuple[Requirement, ...] = ()
    strict: bool = True
    name: str | None = None
    exporter: str | None = None
    opset: int | None = None
    probe: str | None = None
    output: str | None = None
    transform: str | None = None

    def is_for(self, name: str | None, outcome: Outcome) -> bool:
        return (
            (self.name is None or name_matches(name, self.name))
            and self.exporter in (None, outcome.exporter)
            and self.opset in (None, outcome.opset)
            and transform_matches(outcome.transform, self.transform)
        )

    @property
    def packages(self) -> list[str]:
        from packaging.utils import canonicalize_name

        return [canonicalize_name(requirement.name) for requirement in self.affects]

    def unmet_requirement(
        self, runtime: Runtime | None, rivals: Sequence[str], recorded: Mapping[str, str]
    ) -> str | None:
        """Why the gap's `affects=` does not apply here, or None if it does.

        `rivals` are the distributions that can provide this backend, of which only one is in use.
        `recorded` has the versions on the machine that exported, in a replay.
        """
        from packaging.utils import canonicalize_name

        for requirement in self.affects:
            if requirement.marker and not requirement.marker.evaluate():
                return f"it affects {requirement}, which does not describe this machine"
            name = canonicalize_name(requirement.name)
            if runtime and name == canonicalize_name(runtime.distribution):
                version: str | None = runtime.version
            elif runtime and name in map(canonicalize_name, rivals):
                return f"it affects {requirement}, and {runtime.distribution} is in use"
            else:
                version = involved_version(name, recorded)
            if version is None:
                return f"it affects {requirement}, which is not installed"
            if not requirement.specifier.contains(version, prereleases=True):
                return f"it affects {requirement}, and this is {version}"
        return None

    def covers(self, fault: Fault) -> bool:
        return fault.is_excusable and not any(self.differences(fault))

    def differences(self, fault: Fault) -> Iterator[str]:
        if self.stage not in (None, fault.stage):
            yield f"it expects stage {self.stage}, not {fault.stage}"
        if self.cause is None and fault.cause.is_fatal:
            yield f'a {fault.cause} is covered only by cause="{fault.cause}"'
        elif self.cause not in (None, fault.cause):
            yield f"it expects cause {self.cause}, not {fault.cause}"
        if self.match is not None and not re.search(self.match, fault.message):
            yield f"the message does not match {self.match!r}"
        for kind, wanted, actual in (
            ("probe", self.probe, fault.probe),
            ("output", self.output, fault.output),
        ):
            if wanted is not None and not name_matches(actual, wanted):
                yield f"it is for {kind} '{wanted}'" + (f", not '{actual}'" if actual else " only")
