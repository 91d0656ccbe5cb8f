"""Holding a backend's outputs against one case of a recording."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from glob import escape
from itertools import islice

from ..core.exhaustion import machine_fault
from ..core.outcome import Outcome
from ..core.recording import Array, Arrays, Case, LiveModel, Precision, Recording, type_of
from ..core.result import Cause, Fault, Stage, Symptom, TensorInfo
from ..core.text import describe_error
from ..core.tolerance import Tolerance, tolerance_for
from .chance import without_chance_errors
from .metrics import UNRELATED
from .outputs import Comparison, compare_outputs, factor_for, is_float
from .pair import Pair
from .probes import (
    blanked,
    is_coarse_rounding,
    is_near_miss,
    is_unsteady_and_far,
    is_within_leeway,
    scaled_up,
    with_room,
    without_absolute_noise,
    without_undecided,
)
from .scorecard import Scorecard

_NOTHING_TO_COMPARE = "it ran, but there is nothing to compare with. Give --inputs and --outputs"
_OTHER_CASES = 8  # that are asked whether a small value is always small


@dataclass(frozen=True)
class Comparer:
    recording: Recording
    live: LiveModel | None = None
    tolerances: Sequence[Tolerance] = ()

    @property
    def parts(self) -> list[Comparer]:
        """One for each graph, in the order that they run."""
        if (before := self.recording.before) is None:
            return [self]
        return [*replace(self, recording=before, live=self.live and self.live.before).parts, self]

    def reservations(self, set_aside: Comparison | None) -> Outcome:
        """Why there is no verdict, if there is none. `set_aside` is a comparison not binding."""
        is_complete = all(case.outputs for case in self.recording.cases)
        return Outcome(skipped=None if is_complete else _NOTHING_TO_COMPARE)

    def compare(
        self, case: Case, outputs: Sequence[Array], scorecard: Scorecard | None = None
    ) -> Comparison:
        """Takes the outputs in the graph's order."""
        live = self.live
        actual: Arrays = self.recording.named(outputs) if case.outputs else {}
        try:
            if live and case.postprocessed is not None:
                actual = live.postprocessed(case, actual)
        except Exception as error:
            message = f"postprocess fails on the backend's outputs: {describe_error(error)}"
            fault = Fault(Stage.COMPARE, Cause.ERROR, message, case.name)
            return Comparison(faults=(machine_fault(error, Stage.COMPARE) or fault,))
        case = replace(case, outputs=dict(case.outputs))  # read once, if it is on disk
        if self.recording.left_out:
            actual, case = _without(self.recording.left_out, actual, case)
        tolerances, example = self._tolerances_for(case), self.recording.cases[0]
        if case.origin:
            actual = without_absolute_noise(actual, case, example)
        elif case.undecided:
            actual = without_undecided(actual, case)
        if is_wide := bool(case.origin and case.origin.is_wide):
            tolerances = scaled_up(tolerances, case, example)
        if case.origin and case.origin.goal:
            tolerances = with_room(tolerances)
        uncounted = scorecard.add(case, actual) if scorecard else ()
        precisions = {name: self.recording.precision_of(name) for name in case.compared}
        types = {n: str(p) for n, p in precisions.items() if p and p is not Precision.QUANTISED}
        compare = partial(
            compare_outputs,
            expected=blanked(case.compared, case, tolerances),
            probe=case.name,
            tolerances=tolerances,
            in_float64=lambda: live.in_float64(case) if live else {},
            types=types,
        )
        found = compare(blanked(actual, case, tolerances))
        if cleared := dict(self._without_chance(found.faults, case, actual, types)):
            found = compare(blanked({**actual, **cleared}, case, tolerances))
        sizes: dict[str | None, float | None] = {r.name: r.max_scaled_error for r in found.results}
        faults = [replace(fault, size=sizes.get(fault.output)) for fault in found.faults]
        faults = [fault for fault in faults if not is_within_leeway(fault, case, found.results)]
        is_undecided = bool(found.faults) or is_unsteady_and_far(case, found.only_rounding)
        found = replace(found, is_undecided=is_undecided and not faults)
        faults = [live.explained(fault, case, actual) if live else fault for fault in faults]
        if case.name == example.name:  # it takes many runs of the model, so once is enough
            faults = [self._with_rounding(fault, case, actual, types) for fault in faults]
        stars = {fault: self._star_for(fault, case, actual, types) for fault in faults}
        doubts = {**found.doubts, **{f.output or "": star for f, star in stars.items() if star}}
        if scorecard:
            scorecard.add_doubts(doubts)
        results = (
            replace(r, is_wide=is_wide, is_uncounted=r.name in uncounted) for r in found.results
        )
        faults = [fault for fault in faults if not stars[fault]]
        return replace(found, results=tuple(results), faults=tuple(faults), doubts=doubts)

    def _tolerances_for(self, case: Case) -> Sequence[Tolerance]:
        """A cosine that names no output is for a generation's logits. A cache is less exact."""
        own = []
        for name in filter(self.recording.is_beside_logits, case.compared):
            tolerance = tolerance_for(name, self.tolerances)
            if tolerance and tolerance.min_cosine and not tolerance.output:
                least = min(tolerance.min_cosine, UNRELATED)
                own.append(replace(tolerance, output=escape(name), min_cosine=least))
        return [*own, *self.tolerances]

    def _with_rounding(
        self, fault: Fault, case: Case, actual: Arrays, types: Mapping[str, str]
    ) -> Fault:
        """Says so if a failure is no more than the rounding of 16-bit floats."""
        name = fault.output or ""
        if not (name in types and self.live and self._is_by_default(fault, case)):
            return fault
        pair = Pair(actual[name], case.compared[name])
        if not is_coarse_rounding(pair, types[name], self.live.scatters(case, name)):
            return fault
        return fault.with_line(
            f"the model magnifies rounding so much that {types[name]} may be this far off",
            hint="keep more of the graph in float32, or judge it by a metric with onnx_tolerance",
        )

    def _star_for(
        self, fault: Fault, case: Case, actual: Arrays, types: Mapping[str, str]
    ) -> str | None:
        """What the cell says in place of this fault, if a right graph may have it too."""
        name, origin = fault.output or "", case.origin
        # A wide probe was admitted as free of ties that may go either way.
        if fault.symptom is Symptom.TIES and not (origin and origin.is_wide):
            why = fault.message.splitlines()[-1]
            return f"ties keep '{name}' from being checked on {case.name}: {why}, and {fault.hint}"
        if not (origin and name in types):
            return None
        expected = case.compared[name]
        is_near = self._is_by_default(fault, case) and is_near_miss(fault, expected, types[name])
        if not self.recording.graph.precision and (is_near or origin.leaves_range):
            return (
                f"the files differ in '{name}' on the probe '{case.name}'. That did not fail, "
                f"since {self.recording.model_file} has {types[name]}, and is no sure reference "
                "there. If such inputs occur, give one in probes="
            )
        if not (is_near and self.live):
            return None
        scatters = self.live.scatters(case, name)
        if not is_coarse_rounding(Pair(actual[name], expected), types[name], scatters):
            return None
        return (
            f"{types[name]} puts '{name}' beyond the tolerance on the probe '{case.name}' "
            f"({fault.size:.0e}), where the model magnifies rounding that much. If such inputs "
            "occur, give one in probes="
        )

    def _is_by_default(self, fault: Fault, case: Case) -> bool:
        """Whether it is about floats that are beyond the default tolerance."""
        if fault.output is None or fault.about or fault.symptom:
            return False
        expected = case.compared[fault.output]
        return is_float(expected) and tolerance_for(fault.output, self.tolerances) is None

    def _without_chance(
        self, faults: Sequence[Fault], case: Case, actual: Arrays, types: Mapping[str, str]
    ) -> Iterator[tuple[str, Array]]:
        """Failing outputs over again, where other cases show that their values are not small."""
        near = (c for c in self.recording.cases if not (c.origin and c.origin.is_wide))
        others = [other.compared for other in islice(near, _OTHER_CASES)] if faults else []
        for name in (fault.output or "" for fault in faults if self._is_by_default(fault, case)):
            expected, usual = case.compared[name], (o[name] for o in others if name in o)
            pair, factor = Pair(actual[name], expected), factor_for(expected, types.get(name))
            if (cleared := without_chance_errors(pair, factor, usual)) is not None:
                yield name, cleared.reshape(expected.shape)

    def compare_types(self, parsed: Sequence[TensorInfo]) -> list[Fault]:
        """As much of the comparison as can be done without running."""
        example, faults = self.recording.cases[0], []
        names = {theirs: ours for ours, theirs in self.recording.outputs.items()}
        for info in parsed if example.postprocessed is None else ():
            if (name := names.get(info.name)) is None or name not in example.outputs:
                continue
            expected = type_of(name, example.outputs[name])
            is_cast = self.recording.output_casts.get(name) == (info.dtype, expected.dtype)
            if wrong := _difference(info, example.outputs[name], is_cast):
                problem = f"wrong {wrong} of '{name}': parsed as {info}, expected {expected}"
                faults.append(
                    Fault(Stage.COMPARE, Cause.MISMATCH, problem, example.name, name, about=wrong)
                )
        return faults


def blamed_on_randomness(fault: Fault) -> Fault:
    return fault.with_line(
        "the model is random: it draws numbers even in eval mode",
        hint="pass the noise in as an input, or look for F.dropout without training=",
    )


def _without(names: Sequence[str], actual: Arrays, case: Case) -> tuple[Arrays, Case]:
    """Leaves out these outputs, unless their type or their number of axes is wrong."""
    sides = {n: (actual[n], case.compared[n]) for n in names if n in actual and n in case.compared}
    fitting = {n for n, (a, b) in sides.items() if (a.dtype, a.ndim) == (b.dtype, b.ndim)}

    def rest(arrays: Arrays) -> Arrays:
        return {name: array for name, array in arrays.items() if name not in fitting}

    outputs, undecided = rest(case.compared), rest(case.undecided)
    return rest(actual), replace(case, outputs=outputs, postprocessed=None, undecided=undecided)


def _difference(parsed: TensorInfo, expected: Array, is_cast: bool) -> str | None:
    sizes = expected.shape if parsed.shape is None else parsed.shape
    if len(sizes) != expected.ndim or any(
        size not in (None, wanted) for size, wanted in zip(sizes, expected.shape, strict=True)
    ):
        return "shape"
    return "dtype" if parsed.dtype != expected.dtype.name and not is_cast else None
