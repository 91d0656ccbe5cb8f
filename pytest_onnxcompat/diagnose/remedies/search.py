"""Trying likely changes, until one passes and none is left that would give up much less."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace

from ...core.result import Fault, Remedy, Stage, Status, largest_error
from ...report.figures import deciding_metric
from ..failed_check import Clues, torch_operators_behind
from ..runner import OutOfTime
from . import of_graph
from .change import Change, Cost, Odds, Trial
from .code import pasted_lines, remedy_py
from .float32 import find_nodes_to_keep
from .prices import price_of
from .trials import Trials

_MOST_TRIALS, _MOST_STEPS = 10, 3
_MOST_ADDED = 2  # further changes that are tried with one that has moved the failure on


class Search:
    """`remedies` and `best` hold the answer so far, whenever the work is broken off."""

    def __init__(self, trials: Trials) -> None:
        self.remedies: list[Remedy] = []
        self.best: Trial | None = None
        self.notes: list[str] = []
        self.untried: list[Change] = []  # for want of time
        self._trials, self._least_cost = trials, math.inf
        self._offered: list[Change] = []  # for the check's own failure
        self._waiting: list[tuple[Change, Fault]] = []  # each with the fault that it is for
        self._mended_last: list[str] = []
        self._followed: dict[int, Change] = {}  # those that failed, by their place in `remedies`
        # The longest that the check has taken, with any change or none, in seconds.
        own = sum(trials.failed.cell.seconds.values())
        self._longest = max(own, trials.retry.seconds if trials.retry else 0)

    def run(self, clues: Clues) -> None:
        trials, failed = self._trials, self._trials.failed
        original, fault = replace(trials.original, clues=clues), failed.fault
        operator = fault.operator or clues.found.op_type
        alike = failed.cell.backend, original.failure, fault.about, operator
        self._mended_last = failed.mended.get(alike, [])
        self._offered = self._likely(original)
        self._waiting = [(change, fault) for change in self._offered]
        while self._waiting and len(self.remedies) + len(self.notes) < _MOST_TRIALS:
            (change, fault), started = self._waiting.pop(0), time.monotonic()
            try:
                if self._is_wanted(change, change.cost):
                    self._try(change, fault, clues)
            except OutOfTime:
                self.untried.append(change)
            self._longest = max(self._longest, time.monotonic() - started)
            self._tell_apart()
            trials.clear_out(but=self.best)
        if self.best:
            failed.mended[alike] = [step.what for step in self.best.change.steps]

    def seconds_needed(self) -> tuple[int, int]:
        """To try one change, with room to spare, and to try all that this search has come to."""
        each, tried = math.ceil(2 * self._longest), len(self.remedies) + len(self.notes)
        return each, each * min(tried + len(self.untried) + _MOST_ADDED, _MOST_TRIALS)

    def _likely(self, trial: Trial) -> list[Change]:
        """A known cure first, then what mended the last such failure, then by their odds."""
        trials, changes = self._trials, list[Change]()
        offered = [*trials.retry.changes(trial)] if trials.retry else []
        offered += of_graph.CATALOGUE.changes(trials, trial)
        for change in sorted(offered, key=lambda change: change.odds or 0):
            names = [change.keywords.get("exporter", "").strip('"'), *change.transforms]
            is_new = change not in changes and trial.change.goes_with(change)
            if is_new and all(map(trials.is_built_in, names)):
                changes.append(change)
        last = self._mended_last
        return sorted(changes, key=lambda c: (c.odds is not Odds.KNOWN, c.what not in last))

    def _is_wanted(self, change: Change, cost: Cost) -> bool:
        if change.odds is Odds.KNOWN:  # of several forms of a cure, the milder come later
            return cost <= self._least_cost
        return max(cost, Cost.SOME) < self._least_cost

    def _try(self, change: Change, fault: Fault, clues: Clues) -> None:
        if change.keep is not None:
            trial = find_nodes_to_keep(self._trials, clues.found.layers)
        else:
            with self._trials.time_for_a_change():
                trial = self._trials.run(change)
        if trial is None:
            self.remedies.append(Remedy(change.what, False, what=change.what, kinds=change.kinds))
        elif trial.works:
            self._accept(trial)
        elif not (trial.compared.faults and trial.fault.is_excusable):  # as if a library is missing
            self.notes.append(f"could not try to {change.what}: {_headline(trial)}")
        else:
            is_later = _phase(trial.fault) > _phase(self._trials.failed.fault)
            later = trial.fault.stage if is_later else None
            self._followed[len(self.remedies)] = trial.change
            self.remedies.append(replace(self._remedy(trial), fails_later_at=later))
            self._follow_up(trial, fault)

    def _remedy(self, trial: Trial) -> Remedy:
        change = trial.change
        remedy = Remedy(pasted_lines(change, self._trials), trial.works, what=change.what)
        has_code = change.captures or not {"fold", "inline"}.isdisjoint(change.transforms)
        return replace(remedy, has_code=has_code, kinds=change.kinds)

    def _accept(self, trial: Trial) -> None:
        price, cost = price_of(trial, self._trials)
        code = remedy_py(trial, self._export_source(trial), self._trials)
        if is_best := self._is_wanted(trial.change, cost):
            self.best, self._least_cost = trial, cost
            halves = [at for at, first in self._followed.items() if trial.change.extends(first)]
            self.remedies = [
                replace(remedy, is_best=False, leads_to_best=at in halves)
                for at, remedy in enumerate(self.remedies)
            ]
        remedy = replace(self._remedy(trial), price=price, is_best=is_best, code=code)
        remedy = replace(remedy, is_only_built=trial.cell.status is Status.BUILT)
        error, metric = largest_error(trial.compared), deciding_metric(trial.compared.metrics)
        self.remedies.append(replace(remedy, error=error, metric=metric))

    def _export_source(self, trial: Trial) -> str:
        """Where keywords made the trial's graph, remedy.py has yet to show that it can do so."""
        change, retry, last = trial.change, self._trials.retry, trial.parts[-1]
        if not (retry and change.needs_export):
            return ""
        if retry.can_write(change) and not change.captures:
            by_code, why = replace(change, repeats=(last.untransformed or last).graph), "no time"
            with contextlib.suppress(OutOfTime), self._trials.runner.untimed():
                if (again := self._trials.run(by_code, like=trial)).works:
                    return retry.source(by_code)
                why = _headline(again)
            self.notes.append(f"remedy.py has no `export` to {change.what}: ours failed ({why})")
        return retry.source(change)

    def _tell_apart(self) -> None:
        """Two changes can have the same words, such as fixing one axis and fixing them all."""
        working = {remedy.what for remedy in self.remedies if remedy.works}
        for index, remedy in enumerate(self.remedies):
            if remedy.what in working and not remedy.works:
                what = f"{remedy.what}, but with {remedy.change.splitlines()[-1]}"
                self.remedies[index] = replace(remedy, what=what)

    def _follow_up(self, trial: Trial, before: Fault) -> None:
        """A change that only leads to another failure gets a further change, for that one."""
        base, fault = trial.change, trial.fault
        if len(base.steps) == _MOST_STEPS or _facts(fault) == _facts(before):
            return
        types = [] if fault.node else fault.operators
        clues = Clues(suspects=torch_operators_behind(trial.prepared, fault.node, types))
        likely = self._likely(replace(trial, clues=clues))
        aimed = [c for c in likely if c.odds == Odds.GOOD and c not in self._offered]
        progress = _phase(fault) - _phase(before)
        if fault.stage.order >= Stage.RUN.order:  # any more would take a diagnosis of its own
            likely = aimed = [change for change in aimed if change.axes is not None]
        # A mere guess that fails in other words, as the other exporter does, is no progress.
        if progress < 0 or (not progress and (base.odds or 0) >= Odds.POOR):
            likely = aimed
        soon = likely if progress > 0 else aimed
        chosen = [*soon, *(change for change in likely if change not in soon)][:_MOST_ADDED]
        self._waiting[:0] = [(base + new, fault) for new in chosen if new in soon]
        self._waiting += [(base + new, fault) for new in chosen if new not in soon]


def _phase(fault: Fault) -> int:
    """Backends differ in what they do as they load and as they compile."""
    return {Stage.COMPILE: Stage.LOAD, Stage.COMPARE: Stage.RUN}.get(fault.stage, fault.stage).order


def _facts(fault: Fault) -> object:
    """What tells one failure from another."""
    place = fault.operator, fault.source, fault.probe
    return _phase(fault), fault.about, fault.gist[:1], fault.static_axes, place


def _headline(trial: Trial) -> str:
    return trial.compared.message.partition("\n")[0]
