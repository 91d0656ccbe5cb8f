"""Making probes at other sizes, what those cost, and the ones near the example's size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...backends.profiles import Profile, corners
from ...compare.outputs import is_float
from ...core.recording import Array, Arrays, Case, Origin
from ...graph.axes import Axis
from ..domains.kinds import Causal, Draw, Mask
from ..goals import NO_CANDIDATE, SPENT, Refusal, Why
from ..observe.observation import DecisionPoint, Kind, OtherSide
from ..search import Search, Trial
from .axis_groups import AxisGroup, layout_of
from .decisions import open_points

AFFORDABLE = 3e7  # elements made by one call: about a ResNet-50's, and seconds on a slow backend
FAR_PROBES = 3  # the most for one axis in the first round, not counting its maximum
# Further groups move in crowds. A probe for each of them would take quadratic time.
_ALONE = 16
Moved = Mapping[AxisGroup, int]


class Cost(NamedTuple):
    work: float  # the elements that a call makes
    operators: float
    largest: float  # the most that one operator makes


class SizeProbes:
    def __init__(self, search: Search, axes: Sequence[Axis]) -> None:
        masks = {n for n, domain in search.domains.items() if isinstance(domain, Mask | Causal)}
        self.search, self.layout = search, layout_of(axes, search.recording, masks)
        #: For each group that the model let grow, the groups that move when it does.
        self.moving_with: dict[AxisGroup, Sequence[AxisGroup]] = {}
        #: For each group, the probes in which nothing but its own movers changed, by its size.
        self.along: dict[AxisGroup, dict[int, Trial]] = {g: {} for g in self.layout.free}
        self.refusals: dict[tuple[AxisGroup, int], Refusal] = {}
        #: The goals that no probe has reached so far, each with its axes and the reason.
        self.missed: dict[str, tuple[AxisGroup, Refusal]] = {}
        self.table_ends: dict[AxisGroup, int] = {}
        self._stuck: dict[AxisGroup, Refusal] = {}  # why it did not grow
        self._made: dict[str, Trial | Refusal] = {}  # by the probe's name
        self._others: dict[str, Moved | None] = {}  # with which each was last tried

    def probe_near(self) -> None:
        """Probe a larger size and the least: alone, or else with the groups of the same size."""
        alone, rest = self.layout.free[:_ALONE], self.layout.free[_ALONE:]
        for group in alone:
            self._probe_near([group])
        self.search.renew_calls()
        for most in dict.fromkeys(group.most for group in rest):
            self._probe_near([group for group in rest if group.most == most], is_limited=True)
        for group in rest:
            if not self.has_moved(group):
                self._probe_near([group], is_limited=True)

    def _probe_near(self, crowd: Sequence[AxisGroup], *, is_limited: bool = False) -> None:
        group, search = crowd[0], self.search
        if is_limited and not search.has_calls_left:
            self._stuck[group] = SPENT
            return
        alike = [other for other in self.layout.free if other.n == group.n]
        sizes = self._near_sizes(group)
        for moving in [crowd, alike] if len(alike) > 1 else [crowd]:
            tries = (self.probe(group, n, moving=moving) for n in sizes)
            if larger := next(filter(None, tries), None):
                self.moving_with[group] = moving
                least = max(member.least for member in moving) if moving is alike else group.least
                # Put the smaller first: it is quicker to diagnose.
                if self.probe(group, least) and search.trials[-2] is larger:
                    search.trials[-2:] = search.trials[-1], larger
                return
        self.probe(group, group.least, moving=crowd)
        self._stuck[group] = max((self.refusal(group, n) for n in sizes), default=NO_CANDIDATE)

    def probe(
        self,
        group: AxisGroup,
        n: int,
        special: str = "",
        goal: str | None = None,
        *,
        moving: Sequence[AxisGroup] = (),
        others: Moved | None = None,
    ) -> Trial | None:
        """The probe with the group at this size, and `others` at theirs."""
        moving = moving or self.moving_with[group]
        moved = {member: _following(member, group, n) for member in moving}
        name = _name(moved)
        # A size that was refused gets one more chance beside other sizes of the other axes.
        is_new = bool(others) and others != self._others.get(name)
        if name not in self._made or (is_new and not isinstance(self._made[name], Trial)):
            sizes = self.layout.sizes({**moved, **(others or {})})
            if sizes is None or n == group.n:
                return None
            text = f"{group.label} is {n}, {special or f'and {group.n} in the example'}"
            origin = Origin(text, is_wide=bool(special), resizes=True, goal=goal)
            with self.search.vouching():
                trial = self.search.first_of(name, origin, self._attempts(name, sizes))
            self._made[name], self._others[name] = trial or self.search.refusal, others
        made = self._made[name]
        for member, size in moved.items():
            if isinstance(made, Refusal):
                self.refusals[member, size] = made
            elif not others:
                self.along[member][size] = made
        return made if isinstance(made, Trial) else None

    def at_corners(self, profiles: Sequence[Profile]) -> Iterator[Case]:
        """Probes at the corners that no other has. Only a backend with that profile gets them."""
        search, example = self.search, self.search.example
        ours = {theirs: own for own, theirs in search.recording.inputs.items()}
        for corner in corners([p for p in profiles if p.keys() <= ours.keys()]).values():
            shapes = {ours[name]: shape for name, shape in corner.items()}
            if any(len(shape) != example[name].ndim for name, shape in shapes.items()) or any(
                all(trial.case.inputs[name].shape == shape for name, shape in shapes.items())
                for trial in search.trials
            ):
                continue
            sizes = {(n, axis): size for n in shapes for axis, size in enumerate(shapes[n])}
            moved = {at: n for at, n in sizes.items() if n != example[at[0]].shape[at[1]]}
            name = ",".join(f"{n}={'x'.join(map(str, shape))}" for n, shape in corner.items())
            special = f"the shapes {name}, a corner of the backend's profiles"
            origin = Origin(special, is_wide=False, resizes=True, is_corner=True)
            with search.vouching():
                trial = search.first_of(name, origin, self._attempts(name, moved))
            yield from [trial.case] if trial else ()

    def unsteady(self, group: AxisGroup, n: int) -> Trial | None:
        """What was tried at this size, if it was refused only for being slightly unsteady."""
        moved = {member: _following(member, group, n) for member in self.moving_with[group]}
        return self.search.unsteady.get(_name(moved))

    def probe_apart(self, group: AxisGroup) -> None:
        """In a crowd that always moves together, one size could stand in for another unseen."""
        moving = self.moving_with[group]
        apart = {g: n for at, g in enumerate(moving) if g.allows(n := g.n + 1 + at % 13)}
        if self.layout.free.index(group) >= _ALONE and len(apart) > 1:
            self._probe_at(apart, "axes that differ in size", None)

    def probe_jointly(self) -> None:
        """Probe branches that no axis changes alone, such as `if min(height, width) > 64`."""
        search, kept = self.search, 0
        for point, trial in open_points(search, Kind.SIZE).items():
            if kept >= FAR_PROBES * search.effort or not search.has_calls_left:
                break
            choices = self._joint_choices(point, trial)
            is_open = choices and point in open_points(search, Kind.SIZE)
            if is_open and search.other_side(point, trial) is not OtherSide.RAISES:
                special = f"the branch at {point.source} goes the other way"
                kept += any(self._probe_at(moved, special, (point, trial)) for moved in choices)

    def settle(self, axes: Sequence[Axis]) -> Iterator[str]:
        """Settle the goal that each axis varies at all. Yields notes on those that need not."""
        goals, is_on = self.search.goals, self.search.is_on
        for axis in (axis for axis in axes if not axis.is_understood):
            goals.miss(
                str(axis),
                f"{axis} was not probed: this release of torch hides the range of its Dim from "
                "this pytest-onnxcompat. Upgrade that, or give other sizes in probes=",
            )
        for group in self.layout.free:
            goal, star, stuck = str(group), f"{group} was not probed", self.stuck(group)
            if self.has_moved(group):
                goals.meet(f"{group.label} at another size than the example's")
            elif group.least == group.most:
                goals.rule_out(goal, "its range has only one size")
            elif not is_on:
                goals.miss(goal, f"{star}: auto_probes is off, and no probe changes it")
            elif stuck.why > Why.REJECTED:
                goals.miss(goal, star, stuck)
            # Dim.AUTO does not claim that an axis varies, even if the graph leaves it dynamic.
            elif all(axis.may_be_fixed for axis in group.axes):
                goals.rule_out(goal, stuck.reason)
                yield f"{star}, since the model takes no other size"
            else:
                why = "the model rejects the other sizes that were tried"
                goals.miss(goal, f"{star}: {why}. Give an input of another size in probes=")

    def allows(self, group: AxisGroup, n: int) -> bool:
        return group.allows(n) and n <= self.table_ends.get(group, n)

    def visited(self, group: AxisGroup) -> set[int]:
        return {n for trial in self.search.trials if (n := group.n_in(trial.tensors)) is not None}

    def has_moved(self, group: AxisGroup) -> bool:
        return len(self.visited(group)) > 1

    def stuck(self, group: AxisGroup) -> Refusal:
        return self._stuck.get(group, NO_CANDIDATE)

    def refusal(self, group: AxisGroup, n: int) -> Refusal:
        return self.refusals.get((group, n)) or self.stuck(group)

    def cost(self, group: AxisGroup, n: int) -> Cost:
        """Extrapolates each operator's work from two sizes, as a power of the size."""
        size, larger = max(self.along[group].items())
        before, after = self.search.usual.work, larger.seen.work
        operators = len(after) * (n / size if len(before) != len(after) else 1)
        if len(before) != len(after) or not after:
            before, after = [sum(before)], [sum(after)]
        work = [sum(tensor.size for tensor in larger.tensors.values()) * n / size]
        for old, new in zip(before, after, strict=True):
            is_known = old and new and group.n
            power = math.log(new / old) / math.log(size / group.n) if is_known else 1
            # Round the power up, since growth from an offset, as with a cache, looks slow at first.
            work.append(new * (n / size) ** min(max(math.ceil(power - 0.2), power > 0), 4))
        # Where the number of operators grows, their work is known only as a sum.
        return Cost(
            sum(work), operators, max(work) / (1 if after is larger.seen.work else operators or 1)
        )

    def _joint_choices(self, point: DecisionPoint, trial: Trial) -> list[dict[AxisGroup, int]]:
        """Sizes past the threshold: for the axes of the compared size, then for all but batch."""
        decision = trial.seen.decisions[point]
        now = {group: group.n_in(trial.tensors) or group.n for group in self.moving_with}
        if decision.margin is None or decision.against is None or not abs(decision.against) < 1e6:
            return []
        own, side = decision.margin + decision.against, 1 if decision.margin <= 0 else -1
        past = int(decision.against) + (0 if decision.is_equality and decision.margin else side)
        alike = [group for group, n in now.items() if n == own]
        behind = [g for g, n in now.items() if (past - n) * side > 0 and g.axes[0].index]
        choices = []
        for moving in [alike, alike + behind] if alike else ():
            sizes = {**now, **dict.fromkeys(moving, past)}
            moved = {group: n for group, n in sizes.items() if n != group.n}
            growth = math.prod(max(1, n / max(1, group.n)) for group, n in moved.items())
            # The work of attention grows with the square of the length.
            work = sum(self.search.usual.work) * growth**2
            if len(moved) > 1 and work <= AFFORDABLE * self.search.effort and moved not in choices:
                choices.append(moved)
        return choices

    def _probe_at(
        self, moved: Moved, special: str, to_change: tuple[DecisionPoint, Trial] | None
    ) -> bool:
        """Keep a probe of these sizes. With `to_change`, only if it decides that otherwise."""
        name, sizes = _name(moved), self.layout.sizes(moved)
        origin = Origin(f"at {name}, {special}", resizes=True)
        for tensors in self._attempts(name, sizes) if sizes and name not in self._made else ():
            if seen := self.search.observe(tensors):
                if to_change:
                    point, before = to_change[0], to_change[1].seen.decisions[to_change[0]]
                    if seen.decisions.get(point, before).outcome == before.outcome:
                        return False
                return self.search.keep(name, origin, tensors, seen) is not None
        return False

    def _attempts(self, label: str, sizes: Mapping[tuple[str, int], int]) -> Iterator[Arrays]:
        search = self.search
        moved = {search.example[name].shape[axis]: new for (name, axis), new in sizes.items()}
        # Lengths and ids follow an axis that is as long as their bound. That may be chance, so the
        # last attempt lets nothing follow.
        for number, following in enumerate((moved, moved, {})):
            tensors: dict[str, Array | None] = {}
            for name, draw in search.draws(label, attempt=number).items():
                domain = search.domains[name]
                shape = tuple(sizes.get((name, axis), n) for axis, n in enumerate(draw.shape))
                if shape == draw.shape and not is_float(domain.example) and number == 2:
                    tensors[name] = domain.example
                elif not math.prod(shape):
                    tensors[name] = np.zeros(shape, domain.example.dtype)
                else:
                    tensors[name] = domain.like_example(Draw(shape, draw.generator, following))
            made = {name: tensor for name, tensor in tensors.items() if tensor is not None}
            if len(made) == len(tensors):
                yield made

    def _near_sizes(self, group: AxisGroup) -> list[int]:
        """Best first: odd and far from the example, then those that strides and limits allow."""
        n = group.n
        limits = [group.most] if group.most is not None and group.most < 2 * n + 3 else []
        sizes = dict.fromkeys([2 * n + 1, 2 * n + 3, 2 * n, *limits, n + 2, n + 1, 3 * n, n - 1])
        # A size that another axis has would hide a mix-up of the two.
        given = self.search.given
        seen = {size for case in given for array in case.inputs.values() for size in array.shape}
        return sorted((size for size in sizes if size > 1), key=lambda c: (c < n, c in seen))


def _following(member: AxisGroup, leader: AxisGroup, n: int) -> int:
    """The size of a group that moves with a leader of size n: to the same end, or as far."""
    if member.n == leader.n or n == leader.most:
        return n
    shifted = member.least if n == leader.least else member.n + n - leader.n
    return max(member.least, min(shifted, member.most or shifted))


def _name(moved: Moved) -> str:
    names = [f"{group.label}={n}" for group, n in moved.items()]
    return ",".join(names) if len(names) <= 4 * _ALONE else f"{names[0]} and {len(names) - 1} more"
