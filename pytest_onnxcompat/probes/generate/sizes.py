"""Probes at other sizes: near the example's, at a declared maximum, and past each threshold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...core.recording import Origin
from ...model.arguments.call import Tensors
from ...model.eager.limits import ALWAYS_ALLOWED
from ..domains.kinds import Draw, Mask
from ..observe.observation import DecisionPoint, Kind
from ..search import Search, Trial
from .axis_groups import AxisGroup, Layout
from .decisions import open_points
from .forcing import OtherSide, other_side

_AFFORDABLE = 3e7  # elements made by one call: about a ResNet-50's, and seconds on a slow backend
_FAR_PROBES = 3  # the most for one axis, not counting its maximum


@dataclass
class SizeProbes:
    search: Search
    layout: Layout
    # For each group that eager torch let grow: that probe, and the groups that had to grow with it.
    _larger: dict[AxisGroup, Trial] = field(default_factory=dict)
    _moving_with: dict[AxisGroup, Sequence[AxisGroup]] = field(default_factory=dict)

    def probe_near(self, group: AxisGroup) -> bool:
        """Probe a larger size and the least: alone, or else with the groups of the same size."""
        alike = [other for other in self.layout.free if other.n == group.n]
        for moving in [[group], alike] if len(alike) > 1 else [[group]]:
            tries = (self._probe(moving, n) for n in self._near_sizes(group))
            if larger := next(filter(None, tries), None):
                self._larger[group], self._moving_with[group] = larger, moving
                if self._probe(moving, max(member.least for member in moving)):
                    trials = self.search.trials
                    if trials[-2] is larger:  # put the smaller first: it is quicker to diagnose
                        trials[-2:] = trials[-1], larger
                return True
        return self._probe([group], group.least) is not None

    def probe_far(self, group: AxisGroup) -> None:
        if group not in self._larger:
            return
        for n, special, must_be_said in self._far_sizes(group):
            if n in self.visited(group):
                continue
            if not self._is_affordable(group, n):
                reached = max(self.visited(group))
                if must_be_said:
                    self.search.unchecked.append(
                        f"{group} was probed up to {reached}. {n}, {special}, would take too "
                        "long: give it in probes= if you need it"
                    )
                continue
            # A stride or a window may forbid the size itself, so try multiples of 2, 8 and 32 too.
            step = 1 if n != group.most else -1
            nearby = dict.fromkeys(-(-n * step // unit) * unit * step for unit in (1, 2, 8, 32))
            tries = (self._probe(self._moving_with[group], size, special) for size in nearby)
            next(filter(None, tries), None)

    def probe_jointly(self) -> None:
        """Probe branches that no axis changes alone, such as `if min(height, width) > 64`."""
        search, kept = self.search, 0
        for point, trial in open_points(search, Kind.SIZE).items():
            if kept == _FAR_PROBES or not search.has_calls_left:
                break
            choices = self._joint_choices(point, trial)
            is_open = choices and point in open_points(search, Kind.SIZE)
            if is_open and other_side(search, point, trial) is not OtherSide.RAISES:
                kept += any(self._takes(point, trial, moved) for moved in choices)

    def visited(self, group: AxisGroup) -> set[int]:
        return {n for trial in self.search.trials if (n := group.n_in(trial.tensors)) is not None}

    def _probe(self, moving: Sequence[AxisGroup], n: int, special: str = "") -> Trial | None:
        name = ",".join(f"{member.label}={n}" for member in moving)
        if known := next((t for t in self.search.trials if t.case.name == name), None):
            return known
        sizes = self.layout.sizes(dict.fromkeys(moving, n))
        if sizes is None or n == moving[0].n:
            return None
        text = f"{moving[0].label} is {n}, {special or f'and {moving[0].n} in the example'}"
        origin = Origin(text, is_wide=bool(special), resizes=True)
        return self.search.first_of(name, origin, self._attempts(name, sizes))

    def _joint_choices(self, point: DecisionPoint, trial: Trial) -> list[dict[AxisGroup, int]]:
        """Sizes past the threshold: for the axes of the compared size, then for all but batch."""
        decision = trial.seen.decisions[point]
        now = {group: group.n_in(trial.tensors) or group.n for group in self._larger}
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
            is_affordable = sum(self.search.usual.work) * growth**2 <= _AFFORDABLE
            if len(moved) > 1 and is_affordable and moved not in choices:
                choices.append(moved)
        return choices

    def _takes(self, point: DecisionPoint, trial: Trial, moved: Mapping[AxisGroup, int]) -> bool:
        """Keep a probe of these sizes if it decides otherwise than the trial did."""
        name = ",".join(f"{group.label}={n}" for group, n in moved.items())
        origin = Origin(f"at {name}, the branch at {point.source} goes the other way", resizes=True)
        sizes, before = self.layout.sizes(moved), trial.seen.decisions[point]
        for tensors in self._attempts(name, sizes) if sizes else ():
            if seen := self.search.observe(tensors):
                is_other = seen.decisions.get(point, before).outcome != before.outcome
                return is_other and self.search.keep(name, origin, tensors, seen) is not None
        return False

    def _attempts(self, label: str, sizes: Mapping[tuple[str, int], int]) -> Iterator[Tensors]:
        search = self.search
        moved = {search.example[name].shape[axis]: new for (name, axis), new in sizes.items()}
        # Lengths and ids follow an axis that is as long as their bound. That may be chance, so the
        # last attempt lets nothing follow.
        for number, following in enumerate((moved, moved, {})):
            tensors: dict[str, torch.Tensor | None] = {}
            for name, draw in search.draws(label, attempt=number).items():
                domain = search.domains[name]
                shape = tuple(sizes.get((name, axis), n) for axis, n in enumerate(draw.shape))
                is_float = domain.example.is_floating_point()
                if shape == draw.shape and not is_float and number == 2:
                    tensors[name] = domain.example
                elif not math.prod(shape):
                    tensors[name] = domain.example.new_zeros(shape)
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
        given = self.search.reference.given
        seen = {size for case in given for array in case.inputs.values() for size in array.shape}
        return sorted((size for size in sizes if size > 1), key=lambda c: (c < n, c in seen))

    def _far_sizes(self, group: AxisGroup) -> list[tuple[int, str, bool]]:
        """Sizes, each with what is special about it and whether skipping it earns a star."""
        search, found = self.search, {}
        for axis in group.axes:
            if (most := search.recording.graph.narrowed.get((axis.input, axis.index))) is not None:
                beyond = (most - axis.offset) // axis.factor + 1
                found[beyond] = f"past the {most} that the exporter limited it to", True
        for kind in (Kind.SIZE, Kind.BRANCH, Kind.LIMIT):
            for point, trial in open_points(search, kind).items():
                n = self._crossing(group, point)
                if n is None or n in found or not group.allows(n) or len(found) >= _FAR_PROBES:
                    continue
                if kind is Kind.LIMIT:
                    found[n] = f"past a limit at {point.source}", False
                elif (other_way := other_side(search, point, trial)) is not OtherSide.RAISES:
                    # Where dynamo bakes in such a branch it narrows the range, as handled above.
                    must_be_said = not search.is_dynamo and other_way is OtherSide.DIFFERS
                    found[n] = (
                        f"where the branch at {point.source} goes the other way",
                        must_be_said,
                    )
        for divisor in sorted(search.usual.divisors)[:_FAR_PROBES]:
            rests = {n % divisor == 0 for n in self.visited(group)}
            if len(rests) == 1 and divisor <= 8 * group.n:
                n = (group.n // divisor + 1) * divisor + rests.pop()
                found.setdefault(n, (f"and the model divides a size by {divisor}", False))
        if group.most is not None:
            found[group.most] = "its declared maximum", True
        return [(n, *found[n]) for n in sorted(found) if group.allows(n)]

    def _crossing(self, group: AxisGroup, point: DecisionPoint) -> int | None:
        """The first size past the point's threshold, extrapolated from its margins at two sizes."""
        example, larger = self.search.trials[0], self._larger[group]
        first, second = (trial.seen.decisions.get(point) for trial in (example, larger))
        if not (point.source and first and second) or first.margin is None or second.margin is None:
            return None
        # The margin must follow from the size. Among values, only positions and masks do.
        domains = [self.search.domains[name] for name in first.inputs]
        is_by_size = all(
            isinstance(d, Mask) or getattr(d, "is_consecutive", False) for d in domains
        )
        if first.margin == second.margin or not is_by_size:
            return None
        step = (group.n_in(larger.tensors) or 0) - group.n
        root = group.n - first.margin * step / (second.margin - first.margin)
        if not math.isfinite(root):
            return None
        if first.is_equality:
            return round(root)
        return math.floor(root) + 1 if root >= group.n else math.ceil(root) - 1

    def _is_affordable(self, group: AxisGroup, n: int) -> bool:
        """Extrapolates each operator's work from two sizes, as a power of the size."""
        larger = self._larger[group]
        size = group.n_in(larger.tensors) or 1
        before, after = self.search.usual.work, larger.seen.work
        if len(before) != len(after) or not after:
            before, after = [sum(before)], [sum(after)]
        elements = sum(tensor.numel() for tensor in larger.tensors.values())
        work = elements * n / size
        for old, new in zip(before, after, strict=True):
            is_known = old and new and group.n
            power = math.log(new / old) / math.log(size / group.n) if is_known else 1
            # Round the power up, since growth from an offset, as with a cache, looks slow at first.
            work += new * (n / size) ** min(max(math.ceil(power - 0.2), power > 0), 4)
        steps = len(larger.seen.work) * (n / size if len(before) == 1 else 1)
        return n <= size or (work <= _AFFORDABLE and steps <= ALWAYS_ALLOWED.operators)
