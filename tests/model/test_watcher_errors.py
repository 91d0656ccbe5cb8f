"""A bug in code of ours that runs inside the model's call is never put down to the model."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.model.eager import hooks
from pytest_onnxcompat.probes.observe import observer
from pytest_onnxcompat.report.account import account
from tests.blind_spots import differs
from tests.harness import open_resources
from tests.helpers import TS, module, verdict

X = torch.rand(2, 3, generator=torch.Generator().manual_seed(0))
OURS = "pytest_onnxcompat"


def bug(*args, **kwargs):
    raise KeyError("planted")


class Broken(dict):
    get = __contains__ = bug


def plain(self, x):
    n = x.shape[0]
    return self.layer(x).tanh() * (1 if n // 2 >= 0 and n and int(n) else 2)


def forgiving(self, x):
    try:
        return plain(self, x)
    except BaseException:
        return x


def said(cell):
    return " ".join([cell.message, *cell.unchecked])


@pytest.mark.parametrize("forward", [plain, forgiving])
@pytest.mark.parametrize(
    "place",
    [
        "model.eager.limits.elements_to_make",  # the dispatch mode that counts
        "probes.observe.observer.Observer.on_operator",
        "probes.observe.observer.Observer.start",
        "probes.observe.python_reads.PythonReads._size",  # the function mode
        "probes.observe.numbers.column_of",  # a size that is compared
        "probes.observe.numbers.Decision",  # a size that is divided
        "probes.observe.numbers.Reporter.guess_limits",
        "model.eager.perturbation.Perturber.on_operator",
        "hooks on modules",
    ],
)
def test_bug_in_the_searchs_watchers_earns_a_star(check, monkeypatch, forward, place):
    if place == "hooks on modules":
        monkeypatch.setattr(
            f"{OURS}.probes.observe.observer.tracking_modules",
            lambda _, *rest: hooks.tracking_modules(Broken(), *rest),
        )
    else:
        monkeypatch.setattr(f"{OURS}.{place}", bug)
    cell = check(module(forward, layer=nn.Linear(3, 3)), X, exporter=TS)
    assert verdict(cell) == "pass"
    assert "own code failed while it watched the model (KeyError: 'planted')" in said(cell)
    assert not any(words in said(cell) for words in ("rejects", "the model fails", "rounding"))


@pytest.mark.parametrize("caught", [(), KeyError], ids=["plain", "forgiving"])
def test_probe_that_a_bug_hides_is_not_dropped_in_silence(check, monkeypatch, caught):
    """Only the branch that the export has lost runs the operator on which our watcher fails."""

    def model(x):
        try:
            return x.floor() if x.max() > 1 else x + 1
        except caught:
            return x + 1

    assert verdict(check(model, X, exporter=TS)) == "fail compare mismatch"
    hazard_of = observer.hazard_of
    monkeypatch.setattr(
        observer,
        "hazard_of",
        lambda name, *rest: (bug if name == "floor" else hazard_of)(name, *rest),
    )
    cell = check(model, X, exporter=TS)
    assert verdict(cell) == "pass"
    assert "'planted'" in said(cell)
    assert "rejects" not in said(cell)


def test_error_of_the_models_own_is_still_the_models(check):
    def model(x):
        attempts = (lambda: x @ x.new_ones(7, 7), lambda: x + "a", lambda: x.shape[0] // 0)
        for attempt in () if torch.jit.is_tracing() else attempts:
            with pytest.raises((RuntimeError, TypeError, ZeroDivisionError)):
                attempt()
        return x.tanh()

    cell = check(model, X, exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def noisy(self, x):
    try:
        return x + torch.randn_like(x)
    except KeyError:
        return x


@pytest.mark.parametrize(
    ("place", "forward", "options"),
    [
        ("model.eager.limits._is_counted", plain, {}),  # the trace function
        ("model.eager.limits._is_counted", forgiving, {}),
        ("model.eager.noise._values", noisy, {}),
        ("model.weights.math.inf", forgiving, {"redraw_weights": True}),  # in its forward hook
    ],
)
def test_bug_in_any_other_watcher_fails_as_ours(check, monkeypatch, place, forward, options):
    if place.endswith("inf"):
        monkeypatch.setattr(f"{OURS}.model.weights.math", type("Math", (), {"sqrt": abs}))
    else:
        monkeypatch.setattr(f"{OURS}.{place}", bug)
    with pytest.raises((KeyError, AttributeError), match=r"planted|'inf'"):
        check(module(forward, layer=nn.Linear(3, 3)), X, exporter=TS, **options)


def test_cell_names_the_plugin_and_no_gap_covers_it(project, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(f"{OURS}.generation.trace._tensors", bug)
    monkeypatch.setattr(f"{OURS}.model.eager.noise._values", bug)
    project.tests("""
        from tests.generation.test_generation import PLAIN, gpt2

        pytestmark = pytest.mark.onnx_gap(reason="anything", strict=False)

        def test_generation(onnx_compat): onnx_compat.check_generation(gpt2(), PLAIN, 2)
        def test_noise(onnx_compat): quick(onnx_compat, torch.randn_like)
    """)
    result = project.run()
    result.assert_outcomes(failed=2)
    result.stdout.re_match_lines(["test_generation +FAIL plugin", "test_noise +FAIL plugin"])
    assert {cell["message"] for cell in result.cells.values()} == {"KeyError: 'planted'"}


def test_bug_while_a_failure_is_explained_leaves_its_verdict(check, monkeypatch):
    monkeypatch.setattr(f"{OURS}.model.eager.trace._Tracer._add", bug)
    monkeypatch.setattr(f"{OURS}.model.ties._TieBreaker.on_operator", bug)
    model = differs(torch.sin, torch.cos)
    with open_resources() as resources:
        cell = check(model, X, exporter=TS, auto_probes=False, resources=resources)
    assert verdict(cell) == "fail compare mismatch"
    assert "'planted'" in account(cell)
