"""Probes at other sizes: near the example's, at a declared maximum, and past each threshold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.recording import Origin
from ...model.arguments.call import Tensors
from ..domains.kinds import Draw, Mask
from ..observe.observation import Fork, Kind
from ..observe.observer import MOST_STEPS
from ..search import Search, Trial
from .axis_groups import Group, Layout
from .decisions import open_forks
from .forcing import Detour, detour

_AFFORDABLE = 3e7  # elements made by one call: about a ResNet-50's, and seconds on a slow backend
_FAR_PROBES = 3  # for one axis, beside its maximum


@dataclass
class SizeProbes:
    search: Search
    layout: Layout
    _larger: dict[Group, Trial] = field(default_factory=dict)
    _company: dict[Group, Sequence[Group]] = field(default_factory=dict)

    def probe_near(self, group: Group) -> bool:
        """The least size and a larger one, alone or else with the groups of the same size."""
        alike = [other for other in self.layout.free if other.n == group.n]
        for moving in [[group], alike] if len(alike) > 1 else [[group]]:
            tries = (self._probe(moving, n) for n in self._near_sizes(group))
            if larger := next(filter(None, tries), None):
                self._larger[group], self._company[group] = larger, moving
                if self._probe(moving, max(member.least for member in moving)):
                    trials = self.search.trials
                    if trials[-2] is larger:  # the smaller is the quicker to diagnose
                        trials[-2:] = trials[-1], larger
                return True
        return self._probe([group], group.least) is not None

    def probe_far(self, group: Group) -> None:
        if group not in self._larger:
            return
        for n, special, is_owed in list(self._far_sizes(group)):
            if n in self._visited(group):
                continue
            if not self._is_affordable(group, n):
                reached = max(self._visited(group))
                if is_owed:
                    self.search.unchecked.append(
                        f"{group} was probed up to {reached}. {n}, {special}, would take too "
                        "long: give it in probes= if you need it"
                    )
                continue
            # A stride or a window may forbid the size itself.
            step = 1 if n != group.most else -1
            nearby = dict.fromkeys(-(-n * step // unit) * unit * step for unit in (1, 2, 8, 32))
            tries = (self._probe(self._company[group], size, special) for size in nearby)
            next(filter(None, tries), None)

    def probe_jointly(self) -> None:
        """Branches that no axis takes alone, such as on `min(height, width)`."""
        search, kept = self.search, 0
        for fork, trial in open_forks(search, Kind.SIZE).items():
            if kept == _FAR_PROBES or not search.has_calls_left:
                break
            choices = self._joint_choices(fork, trial)
            is_open = choices and fork in open_forks(search, Kind.SIZE)
            if is_open and detour(search, fork, trial) is not Detour.REFUSAL:
                kept += any(self._takes(fork, trial, moved) for moved in choices)

    def was_varied(self, group: Group) -> bool:
        return len(self._visited(group)) > 1

    def _probe(self, moving: Sequence[Group], n: int, special: str = "") -> Trial | None:
        name = ",".join(f"{member.label}={n}" for member in moving)
        if known := next((t for t in self.search.trials if t.case.name == name), None):
            return known
        sizes = self.layout.sizes(dict.fromkeys(moving, n))
        if sizes is None or n == moving[0].n:
            return None
        text = f"{moving[0].label} is {n}, {special or f'and {moving[0].n} in the example'}"
        origin = Origin(text, is_wide=bool(special), resizes=True)
        return self.search.first_of(name, origin, self._attempts(name, sizes))

    def _joint_choices(self, fork: Fork, trial: Trial) -> list[dict[Group, int]]:
        """The axes of the size that was compared go past the threshold, and then all but batch."""
        reading, now = trial.seen.readings[fork], self._sizes_of(trial)
        if reading.margin is None or reading.against is None or not abs(reading.against) < 1e6:
            return []
        own, side = reading.margin + reading.against, 1 if reading.margin <= 0 else -1
        past = int(reading.against) + (0 if reading.is_equality and reading.margin else side)
        alike = [group for group, n in now.items() if n == own]
        behind = [g for g, n in now.items() if (past - n) * side > 0 and g.axes[0].index]
        choices = []
        for moving in [alike, alike + behind] if alike else ():
            sizes = {**now, **dict.fromkeys(moving, past)}
            moved = {group: n for group, n in sizes.items() if n != group.n}
            growth = math.prod(max(1, n / max(1, group.n)) for group, n in moved.items())
            # Attention takes the square of it.
            is_affordable = self.search.work * growth**2 <= _AFFORDABLE
            if len(moved) > 1 and is_affordable and moved not in choices:
                choices.append(moved)
        return choices

    def _takes(self, fork: Fork, trial: Trial, moved: Mapping[Group, int]) -> bool:
        """Keep a probe of these sizes if it passes the fork otherwise than the trial did."""
        name = ",".join(f"{group.label}={n}" for group, n in moved.items())
        origin = Origin(f"at {name}, the branch at {fork.source} goes the other way", resizes=True)
        sizes, before = self.layout.sizes(moved), trial.seen.readings[fork]
        for tensors in self._attempts(name, sizes) if sizes else ():
            if seen := self.search.observe(tensors):
                is_other = seen.readings.get(fork, before).outcome != before.outcome
                return is_other and self.search.keep(name, origin, tensors, seen) is not None
        return False

    def _sizes_of(self, trial: Trial) -> dict[Group, int]:
        return {group: self._n_of(group, trial) or group.n for group in self._larger}

    def _attempts(self, label: str, sizes: Mapping[tuple[str, int], int]) -> Iterator[Tensors]:
        search = self.search
        moved = {search.example[name].shape[axis]: new for (name, axis), new in sizes.items()}
        # A table may be as long as an axis by chance, and then its ids must not follow that.
        for number, following in enumerate((moved, moved, {})):
            tensors = {}
            for name, draw in (
                search.draws(label, number) if number else search.draws(label)
            ).items():
                domain = search.domains[name]
                shape = tuple(sizes.get((name, axis), n) for axis, n in enumerate(draw.shape))
                is_float = domain.example.is_floating_point()
                if shape == draw.shape and not is_float and number == 2:
                    tensors[name] = domain.example
                elif not math.prod(shape):
                    tensors[name] = domain.example.new_zeros(shape)
                elif (
                    new := domain.like_example(Draw(shape, draw.generator, following))
                ) is not None:
                    tensors[name] = new
            if len(tensors) == len(search.example):
                yield tensors

    def _near_sizes(self, group: Group) -> list[int]:
        """Best first: odd and far from the example, then those that strides and limits allow."""
        n = group.n
        limits = [group.most] if group.most is not None and group.most < 2 * n + 3 else []
        sizes = dict.fromkeys([2 * n + 1, 2 * n + 3, 2 * n, *limits, n + 2, n + 1, 3 * n, n - 1])
        # A size that another axis has would hide a mix-up of the two.
        given = self.search.reference.given
        seen = {size for case in given for array in case.inputs.values() for size in array.shape}
        return sorted((size for size in sizes if size > 1), key=lambda c: (c < n, c in seen))

    def _far_sizes(self, group: Group) -> Iterator[tuple[int, str, bool]]:
        """Each with what is special about it, and whether leaving it out must be said."""
        search, found = self.search, {}
        for axis in group.axes:
            if (most := search.recording.graph.narrowed.get((axis.input, axis.index))) is not None:
                beyond = (most - axis.offset) // axis.factor + 1
                found[beyond] = f"past the {most} that the exporter limited it to", True
        is_dynamo = getattr(search.reference.request.settings, "exporter", None) == "dynamo"
        for kind in (Kind.SIZE, Kind.BRANCH, Kind.LIMIT):
            for fork, trial in open_forks(search, kind).items():
                n = self._crossing(group, fork)
                if n is None or n in found or not group.allows(n) or len(found) >= _FAR_PROBES:
                    continue
                if kind is Kind.LIMIT:
                    found[n] = f"past a limit at {fork.source}", False
                elif (other_way := detour(search, fork, trial)) is not Detour.REFUSAL:
                    # Dynamo does not keep a branch on a size without narrowing the range.
                    is_owed = not is_dynamo and other_way is Detour.OTHER
                    found[n] = f"where the branch at {fork.source} goes the other way", is_owed
        for divisor in sorted(search.trials[0].seen.divisors)[:_FAR_PROBES]:
            rests = {n % divisor == 0 for n in self._visited(group)}
            if len(rests) == 1 and divisor <= 8 * group.n:
                n = (group.n // divisor + 1) * divisor + rests.pop()
                found.setdefault(n, (f"and the model divides a size by {divisor}", False))
        if group.most is not None:
            found[group.most] = "its declared maximum", True
        yield from ((n, *found[n]) for n in sorted(found) if group.allows(n))

    def _crossing(self, group: Group, fork: Fork) -> int | None:
        """The first size past the fork's threshold, going by its margins at two sizes."""
        example, larger = self.search.trials[0], self._larger[group]
        first, second = (trial.seen.readings.get(fork) for trial in (example, larger))
        if not (fork.source and first and second) or first.margin is None or second.margin is None:
            return None
        # Of all values, only positions and masks say no more than the size does.
        domains = [self.search.domains[name] for name in first.inputs]
        is_by_size = all(isinstance(d, Mask) or getattr(d, "is_run", False) for d in domains)
        if first.margin == second.margin or not is_by_size:
            return None
        step = (self._n_of(group, larger) or 0) - group.n
        root = group.n - first.margin * step / (second.margin - first.margin)
        if not math.isfinite(root):
            return None
        if first.is_equality:
            return round(root)
        return math.floor(root) + 1 if root >= group.n else math.ceil(root) - 1

    def _visited(self, group: Group) -> set[int]:
        return {n for trial in self.search.trials if (n := self._n_of(group, trial)) is not None}

    def _n_of(self, group: Group, trial: Trial) -> int | None:
        return group.n_in({name: tensor.shape for name, tensor in trial.tensors.items()})

    def _is_affordable(self, group: Group, n: int) -> bool:
        """Each operator's work is carried on as the power of the size that it has followed."""
        larger = self._larger[group]
        size = self._n_of(group, larger) or 1
        before, after = self.search.trials[0].seen.work, larger.seen.work
        if len(before) != len(after) or not after:
            before, after = [sum(before)], [sum(after)]
        elements = sum(tensor.numel() for tensor in larger.tensors.values())
        work = elements * n / size
        for old, new in zip(before, after, strict=True):
            is_known = old and new and group.n
            power = math.log(new / old) / math.log(size / group.n) if is_known else 1
            # Growth from an offset, as with a cache, is slow at first.
            work += new * (n / size) ** min(max(math.ceil(power - 0.2), power > 0), 4)
        steps = len(larger.seen.work) * (n / size if len(before) == 1 else 1)
        return n <= size or (work <= _AFFORDABLE and steps <= MOST_STEPS)
