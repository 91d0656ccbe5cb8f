"""`profiles=`: which probes a backend gets."""

from dataclasses import dataclass

import pytest
import torch

from pytest_onnxcompat import OrtBackend
from tests.fakes import Fake
from tests.harness import open_resources, run_check
from tests.helpers import TS, verdict

PROFILE = {"input": [(2, 4), (9, 4), (77, 4)]}


@dataclass(frozen=True)
class Limited(Fake):
    """As TensorRT, it takes no other shapes."""

    profiles: tuple = (PROFILE,)

    @property
    def _profiles(self):
        return self.profiles

    def run(self, engine, feed):
        assert 2 <= len(feed["input"]) <= 77
        return super().run(engine, feed)


def cells(backend, model=None, names=("own",), **options):
    """That backend shares its probes with `ort`."""
    arguments = {"dynamic_shapes": ({0: "batch"},), "exporter": TS} | options
    call = model or torch.nn.Linear(4, 2), torch.randn(2, 4)
    backends = {"own": backend, "ort": OrtBackend()}
    with open_resources(backends, tuple(backends), diagnose_seconds=0) as resources:
        return [run_check(resources, "::test", name, *call, **arguments) for name in names]


def test_only_that_backend_keeps_within_them_and_gets_their_corners():
    own, other = cells(Limited(), names=("own", "ort"), probes=[torch.randn(78, 4)])
    assert [(verdict(cell), cell.unchecked) for cell in (own, other)] == [("pass", ())] * 2
    ours, theirs = ({result.probe for result in cell.outputs} for cell in (own, other))
    assert ours - theirs == {"input=77x4"}
    assert "batch=1" in theirs - ours
    states = [{goal.goal: goal.state for goal in cell.goals} for cell in (own, other)]
    assert [each["batch at 1, its least size"] for each in states] == ["ruled out", "met"]
    assert [each.get("the greatest shapes of the profile") for each in states] == ["met", None]


def test_fault_at_a_corner_is_found():
    [own] = cells(Limited(stage="run", batch=77))
    assert (verdict(own), own.faults[0].probe) == ("fail run error", "input=77x4")


def test_corner_that_the_model_rejects_is_a_star():
    def model(input):
        return input + torch.arange(70)[: input.shape[0], None]

    [own] = cells(Limited(), model)
    assert [star for star in own.unchecked if "(77, 4)" in star]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"input": [(3, 4), (4, 4), (5, 4)]}, "float32[2,4]"),
        ({"inptu": PROFILE["input"]}, "inptu"),
        ({"input": [(1, 4), (2, 4), (3, 5)]}, "(3, 5)"),
        ({"input": [(1,), (2,), (3,)]}, "(1,)"),
    ],
)
def test_profile_that_does_not_fit_is_the_tests_mistake(profile, words):
    [own] = cells(Limited(profiles=(profile,)), auto_probes=False)
    assert (own.status, own.faults[0].is_excusable) == ("fail", False)
    assert words in own.message


def test_profile_that_varies_a_static_graph_is_starred():
    [cell] = cells(Limited(), dynamic_shapes=None)
    assert (verdict(cell), ["float32[2,4]" in star for star in cell.unchecked]) == ("pass", [True])
    [cell] = cells(Limited(profiles=({"input": [(2, 4)] * 3},)), dynamic_shapes=None)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_profile_for_another_graph_is_noted():
    [own] = cells(Limited(profiles=({"ids": [(1,), (2,), (3,)]}, PROFILE)), auto_probes=False)
    assert verdict(own) == "pass"
    assert [note for note in own.notes if "ids" in note]
