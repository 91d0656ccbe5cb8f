"""Trying likely changes, until one passes and none is left that would give up much less."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from ...core.result import Diagnosis, Fault, Remedy, Stage, Status, largest_error
from ..failed_check import torch_operators_behind
from ..runner import OutOfTime
from .change import Change, Cost, Kind
from .float32 import find_nodes_to_keep
from .likely import likely_changes
from .prices import price_of
from .screen import Screen
from .trials import Trial, Trials

_MOST_TRIALS, _MOST_STEPS = 10, 3
_MOST_ADDED = 2  # further changes that are tried with one that has moved the failure on
_REPEATABLE = {Kind.AXES, Kind.DECOMPOSITION, Kind.INLINE}
_ONLY_ALONE = {Kind.KEEP, Kind.QUANTISE}
_NEW_GRAPH = {Kind.EXPORTER, Kind.DECOMPOSITION}  # each of these would undo the other


class Search:
    """`remedies` and `best` hold the answer so far, whenever the work is broken off."""

    def __init__(self, trials: Trials, screen: Screen) -> None:
        self.remedies: list[Remedy] = []
        self.best: Trial | None = None
        self.notes: list[str] = []
        self.untried: list[Change] = []  # for want of time
        self._trials, self._screen, self._least_cost = trials, screen, math.inf
        self._waiting: list[tuple[Change, Fault]] = []  # each with the fault that it is for
        # The longest that the check has taken, with any change or none, in seconds.
        own = sum(trials.failed.cell.seconds.values())
        self._longest = max(own, trials.retry.seconds if trials.retry else 0)

    def run(self, found: Diagnosis, suspects: Sequence[str]) -> None:
        trials = self._trials
        likely = likely_changes(trials, trials.original, found, suspects)
        self._waiting = [(change, trials.failed.fault) for change in likely]
        while self._waiting and self._least_cost > Cost.SOME:
            if len(self.remedies) + len(self.notes) >= _MOST_TRIALS:
                return
            (change, fault), started = self._waiting.pop(0), time.monotonic()
            try:
                if change.cost < self._least_cost:
                    self._try(change, fault, found)
            except OutOfTime:
                self.untried.append(change)
            self._longest = max(self._longest, time.monotonic() - started)
            self._tell_apart()
            trials.clear_out(but=self.best)

    def seconds_needed(self) -> tuple[int, int]:
        """To try one change, with room to spare, and to try as many as a search ever does."""
        each = math.ceil(2 * self._longest)
        return each, _MOST_TRIALS * each

    def _try(self, change: Change, fault: Fault, found: Diagnosis) -> None:
        if change.kinds == [Kind.KEEP]:
            trial = find_nodes_to_keep(self._trials, found.layers)
        else:
            trial = self._screen.failure(change) or self._trials.run(change)
        if trial is None:
            self.remedies.append(Remedy(change.what, works=False, what=change.what))
        elif trial.works:
            self._accept(trial)
        elif trial.obstacle:
            self.notes.append(f"could not try to {change.what}: {trial.obstacle}")
        else:
            first, now = self._trials.failed.fault, trial.compared.faults[0]
            later = now.stage if _phase(now) > _phase(first) else None
            self.remedies.append(replace(self._remedy(trial), fails_later_at=later))
            self._follow_up(trial, fault)

    def _remedy(self, trial: Trial) -> Remedy:
        remedy = Remedy(self._trials.text(trial.change), trial.works, what=trial.change.what)
        return replace(remedy, has_code=bool(trial.change.script), tried_only_on=trial.only_on)

    def _accept(self, trial: Trial) -> None:
        price, cost = price_of(trial, self._trials)
        if is_best := cost < self._least_cost:
            self.best, self._least_cost = trial, cost
            self.remedies = [replace(remedy, is_best=False) for remedy in self.remedies]
        code = trial.change.script
        remedy = replace(self._remedy(trial), price=price, is_best=is_best, code=code)
        is_only_built, error = trial.cell.status is Status.BUILT, largest_error(trial.compared)
        self.remedies.append(replace(remedy, is_only_built=is_only_built, error=error))

    def _tell_apart(self) -> None:
        """Two changes can have the same words, such as fixing one axis and fixing them all."""
        working = {remedy.what for remedy in self.remedies if remedy.works}
        for index, remedy in enumerate(self.remedies):
            if remedy.what in working and not remedy.works:
                what = f"{remedy.what}, but with {remedy.change.splitlines()[-1]}"
                self.remedies[index] = replace(remedy, what=what)

    def _follow_up(self, trial: Trial, before: Fault) -> None:
        """Add a second change to one that has only moved the failure on."""
        base, kinds = trial.change, set(trial.change.kinds)
        if len(base.steps) == _MOST_STEPS or not trial.cell.faults or kinds & _ONLY_ALONE:
            return
        fault = trial.cell.faults[0]
        types = [] if fault.node else fault.operators
        suspects = torch_operators_behind(trial.prepared, fault.node, types)
        if trial.only_on:  # what else may be changed depends on the whole graph's axes
            trial = replace(trial, prepared=self._trials.original.prepared)
        ruled_out = {
            *_ONLY_ALONE,
            *(kinds - _REPEATABLE),
            *(_NEW_GRAPH - kinds if kinds & _NEW_GRAPH else ()),
        }
        likely = likely_changes(self._trials, trial, Diagnosis(), suspects)
        added = [(base + new, fault) for new in likely if new.kinds[0] not in ruled_out]
        # An operator may be written in terms of another that is refused too.
        again = [pair for pair in added if pair[0].kinds[-1] is base.kinds[-1]]
        axes = [pair for pair in added if pair[0].kinds[-1] in (Kind.INFERRED, Kind.AXES)]
        added = [*again, *(pair for pair in added if pair not in again)]
        progress, is_new = _phase(fault) - _phase(before), _gist(fault) != _gist(before)
        # A new graph may hold only for some sizes, and an axis may have to be narrower still.
        if axes and (progress > 0 or base.kinds[-1] in _REPEATABLE):
            self._waiting[:0] = axes
        elif fault.stage.order >= Stage.RUN.order:
            return  # what is wrong with those values would take a diagnosis of its own
        elif progress > 0 or (is_new and kinds == {Kind.INLINE}):  # which costs no export
            self._waiting[:0] = added[:_MOST_ADDED]
        # The other exporter refuses in its own words, which is no progress.
        elif not progress and Kind.EXPORTER not in kinds:
            self._waiting += added[:_MOST_ADDED] if is_new and not base.steps[1:] else again


def _phase(fault: Fault) -> int:
    """Backends differ in what they do as they load and as they compile."""
    return {Stage.COMPILE: Stage.LOAD, Stage.COMPARE: Stage.RUN}.get(fault.stage, fault.stage).order


def _gist(fault: Fault) -> tuple[str | None, str]:
    return fault.operator, re.sub(r"\d+|'.*?'", "", fault.message.partition("\n")[0])
