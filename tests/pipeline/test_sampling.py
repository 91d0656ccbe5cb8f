"""Models that sample: a right graph passes with a star, and wrong noise is named."""

import random

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.compare import draws
from tests.fakes import Fake, WrongBesideNoise
from tests.harness import open_resources
from tests.helpers import TS, both_exporters, graph, module, verdict

X = torch.linspace(-1.5, 1.7, 8).reshape(2, 4).roll(3, 1)
BATCH = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}
PINNED = "compared with the same noise on both sides"
exporting = torch.onnx.is_in_onnx_export


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.compare.draws._MOST_PAIRS", 40)


def autoencoder(std=lambda log_var: (log_var / 2).exp(), activation=torch.relu):
    """The arguments take the place of the right functions in the export."""

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, -1)
        z = mean + torch.randn_like(mean) * (std(log_var) if exporting() else (log_var / 2).exp())
        return self.decoder((activation if exporting() else torch.relu)(z)), mean

    return module(forward, encoder=nn.Linear(4, 16), decoder=nn.Linear(8, 4))


@both_exporters
def test_every_kind_of_noise_is_pinned(check, exporter):
    def model(x):
        return (
            x + torch.randn(x.shape),
            torch.normal(x, x.sigmoid()),
            x * torch.rand(()),
            x * torch.empty_like(x).bernoulli_(0.3),
            F.dropout(x, 0.3),
            torch.multinomial(x.softmax(-1), 3, replacement=True),
        )

    cell = check(model, X, exporter=exporter, **BATCH)
    assert verdict(cell) == "pass"
    assert PINNED in cell.unchecked[-1]
    assert {"batch=1", "batch=5"} <= {result.probe for result in cell.outputs}


def test_only_the_random_output_of_an_autoencoder_has_a_star(check):
    cell = check(autoencoder(), X, exporter=TS)
    [star] = cell.unchecked
    assert verdict(cell) == "pass"
    assert star.startswith(f"output 'output_0' is random, and was {PINNED}")


def test_noise_that_is_passed_in_earns_no_star(check):
    cell = check(lambda x, noise: x + noise * x.exp(), (X, torch.randn(2, 4)), exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"std": torch.exp}, "the noise is wrongly scaled"),
        ({"std": lambda log_var: (log_var / 2).exp() * 1.01}, "its effect is 1.01 times"),
        ({"activation": lambda z: F.leaky_relu(z, 0.01)}, "they differ without any noise too"),
    ],
)
def test_a_fault_far_smaller_than_the_noise_is_found(check, fault, named):
    cell = check(autoencoder(**fault), X, exporter=TS, auto_probes=False)
    assert verdict(cell) == "fail compare mismatch"
    assert {fault.output for fault in cell.faults} == {"output_0"}
    assert named in cell.message


def shared_by_the_batch(x):
    return x + (torch.randn_like(x[:1]) if exporting() else torch.randn_like(x))


def drawn_once_for_all_steps(x):
    noise = torch.randn_like(x)
    for _ in range(9):
        x = x + (noise if exporting() else torch.randn_like(x))
    return x


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda x: x + torch.from_numpy(np.random.randn(4)).float(), "is frozen"),
        (lambda x: x * random.random(), "is frozen"),
        (lambda x: x + 0 if exporting() else F.dropout(x, 0.1), "is frozen"),
        (lambda x: x + torch.randint(0, 40 if exporting() else 7, x.shape), "wrongly scaled"),
        (lambda x: x + torch.randint(0, 7, x.shape) + 9 * exporting(), "wrong distribution"),
        (lambda x: (x + torch.randint(0, 7, x.shape)).to(float if exporting() else x), "dtype"),
        (shared_by_the_batch, "shares, reorders or negates its draws"),
        (drawn_once_for_all_steps, "wrongly scaled, or partly frozen"),
    ],
)
def test_wrong_noise_is_named(check, model, named):
    cell = check(model, X.repeat(8, 1), exporter=TS, auto_probes=False)
    assert verdict(cell) == "fail compare mismatch"
    assert named in cell.message


@pytest.mark.parametrize("gain", [1, 1.01])
def test_mirrored_noise_is_as_good_as_the_models_own(check, gain):
    def model(x):
        normal, uniform = torch.randn_like(x), torch.rand_like(x)
        if exporting():
            return x - gain * normal, x * (uniform > 0.7)
        return x + normal, x * (uniform < 0.3)

    cell = check(model, X, exporter=TS, auto_probes=False)
    assert verdict(cell) == ("pass" if gain == 1 else "fail compare mismatch")


@pytest.mark.parametrize("shares", [(True, True), (True, False), (False, True), (False, False)])
def test_outputs_must_share_their_draws_as_the_models_do(check, monkeypatch, shares):
    monkeypatch.setattr("pytest_onnxcompat.compare.draws._MOST_PAIRS", 128)

    def model(x):
        noise = torch.randn_like(x)
        return x + noise, x - (noise if shares[exporting()] else torch.randn_like(x))

    cell = check(model, X, exporter=TS, auto_probes=False)
    assert ("wrong dependence" in cell.message) == (shares[0] != shares[1])
    assert (verdict(cell) == "pass") == (shares[0] == shares[1])


@pytest.mark.parametrize("p", [0.5, 0.45])
def test_a_wrong_generator_fails_where_it_matters(check, p):
    """onnxruntime's Bernoulli gives 1 with a probability of 1 - p."""
    own = graph("g (float[2] p) => (float[2] y) { y = Bernoulli(p) }")
    cell = check(torch.bernoulli, torch.tensor([p, 1 - p]), onnx_model=own, auto_probes=False)
    session = onnxruntime.InferenceSession(own.SerializeToString())
    is_inverted = not session.run(None, {"p": np.ones(2, np.float32)})[0].any()
    assert ("the runtime's Bernoulli is wrong" in cell.message) == (is_inverted and p != 0.5)
    assert (verdict(cell) == "pass") == (not is_inverted or p == 0.5)


@pytest.mark.parametrize("before", [lambda x: x, torch.tanh])
def test_dropout_that_the_runtime_removes_is_found_behind_other_noise(check, before):
    def dropped(x):
        return F.dropout(before(x), 0.3) * 2

    is_removed = "is frozen" in check(dropped, X, exporter=TS, auto_probes=False).message
    cell = check(lambda x: dropped(x) + torch.randn_like(x), X, exporter=TS, auto_probes=False)
    assert ("the runtime's Dropout is wrong" in cell.message) == is_removed


def test_dropout_spares_no_other_output(check):
    def model(x):
        return F.dropout(x, 0.3), x + torch.randint(0, 7, x.shape) + 9 * exporting()

    cell = check(model, X, exporter=TS, auto_probes=False)
    assert [fault.output for fault in cell.faults] == ["output_1"]


@pytest.mark.parametrize("gain", [2, 2.01])
def test_other_outputs_are_compared_beside_noise_that_cannot_be_pinned(check, gain):
    def model(x):
        return x * (gain if exporting() else 2), x + torch.randint(0, 7, x.shape)

    cell = check(model, X, exporter=TS)
    assert {fault.output for fault in cell.faults} == (set() if gain == 2 else {"output_0"})
    assert "'output_1' is random, and was compared only in distribution" in cell.unchecked[-1]


@pytest.mark.parametrize("gain", [1, 2])
def test_pinning_hides_no_fault_of_the_real_graph(check, monkeypatch, gain):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._remedy", lambda *_: None)

    def model(x):
        return x * 2, x + torch.randn_like(x) * (gain if exporting() else 1)

    with open_resources({"ort": OrtBackend(), "own": WrongBesideNoise()}) as resources:
        cell = check(model, X, exporter=TS, backend="own", resources=resources)
    assert verdict(cell) == "fail compare mismatch"
    assert {fault.output for fault in cell.faults} == {"output_0", f"output_{gain - 1}"}
    [result] = (r for r in cell.outputs if (r.name, r.probe) == ("output_0", "example"))
    assert result.max_abs_error == pytest.approx(100)
    assert cell.diagnosis.blame == "backend"


def test_pinning_hides_no_output_that_the_real_graph_loses(check):
    def model(x):
        return x * 2, x + torch.randn_like(x)

    backends = {"ort": OrtBackend(), "own": WrongBesideNoise(loses_it_at=5)}
    with open_resources(backends, diagnose_seconds=0) as resources:
        cell = check(model, X, exporter=TS, backend="own", resources=resources, **BATCH)
    assert [fault.probe for fault in cell.faults] == ["batch=5"]


def test_an_error_on_one_probe_leaves_no_random_output_unchecked(check):
    def model(x):
        return x + torch.randn_like(x) + (9.0 if exporting() else 0.0)

    backends = {"ort": OrtBackend(), "own": Fake("run", batch=5)}
    with open_resources(backends, diagnose_seconds=0) as resources:
        cell = check(model, X, exporter=TS, backend="own", resources=resources, **BATCH)
    found = [(fault.stage, fault.probe) for fault in cell.faults]
    assert (found.count(("run", "batch=5")), ("compare", "example") in found) == (1, True)


def test_a_synthesiser_whose_length_is_random(check):
    def speak(x):
        durations = (x[0].tanh() + torch.randn_like(x[0]) / 2).exp().ceil().long()
        frames = x[1].repeat_interleave(durations)
        return frames + 0.1 * torch.randn_like(frames)

    cell = check(speak, X, exporter=TS)
    assert verdict(cell) == "pass"
    assert PINNED in cell.unchecked[-1]


@pytest.mark.parametrize("gain", [0.1, 0.11])
def test_diffusion_steps_carry_their_noise(check, gain):
    def step(x):
        return 0.9 * x.tanh() + (gain if exporting() else 0.1) * torch.randn_like(x)

    cell = check(step, X, exporter=TS, carry={"x": "output"}, steps=5, auto_probes=False)
    assert verdict(cell) == ("pass" if gain == 0.1 else "fail compare mismatch")


@pytest.mark.parametrize("options", [{"transform": "fp16"}, {"postprocess": lambda y, _: y[0] * 2}])
def test_with_a_transform_or_a_postprocess(check, options):
    cell = check(autoencoder(), X, exporter=TS, auto_probes=False, **options)
    assert verdict(cell) == "pass"
    assert PINNED in cell.unchecked[-1]


@pytest.mark.parametrize(("scale", "opset"), [(0.5, 20), (0.5, 11), (0.5, 9), (2.0, 20), (2.0, 9)])
def test_a_graph_of_ones_own(check, scale, opset):
    own = graph(
        f"""g (float[2, 4] x) => (float[2, 4] y) {{
            noise = RandomNormal<shape = [2, 4], mean = 1.0, scale = {scale}>()
            y = Add(x, noise)
        }}""",
        opset,
    )
    cell = check(lambda x: x + 1 + torch.randn_like(x) / 2, X, onnx_model=own, auto_probes=False)
    assert verdict(cell) == ("pass" if scale == 0.5 else "fail compare mismatch")
    assert ("wrongly scaled" in cell.message) == (scale != 0.5)
    assert (PINNED in cell.unchecked[-1]) == (opset > 9)  # the copy needs Range


def test_noise_inside_a_branch_is_pinned(check):
    own = graph(
        """g (float[2, 4] x) => (float[2, 4] y) {
            yes = Constant<value = bool {1}>()
            y = If(yes) <
                then_branch = a () => (float[2, 4] z) { n = RandomUniformLike(x) z = Add(x, n) },
                else_branch = b () => (float[2, 4] z) { z = Identity(x) }
            >
        }"""
    )
    cell = check(lambda x: x + torch.rand_like(x), X, onnx_model=own, auto_probes=False)
    assert verdict(cell) == "pass"
    assert PINNED in cell.unchecked[-1]


def test_a_model_that_seeds_itself_is_not_random(check):
    def model(x):
        return x + torch.tensor(np.random.RandomState(0).randn(4)).float()

    cell = check(model, X, exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_blame(check, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._remedy", lambda *_: None)

    def diagnosis(model):
        return check(model, X, exporter=TS, auto_probes=False, resources=resources).diagnosis

    with open_resources() as resources:
        frozen = diagnosis(lambda x: x * random.random())
        scaled = diagnosis(lambda x: x + torch.randn_like(x) * (2 if exporting() else 3))
    assert frozen.blame == "exporter"
    assert "with pinned noise" in scaled.notes[0]
    assert (scaled.blame, scaled.op_type) == ("exporter", "Mul")


@pytest.mark.parametrize("kind", ["normal", "cauchy", "rare", "lengths"])
def test_draws_from_one_distribution_are_never_told_apart(kind):
    rng = np.random.default_rng(0)
    draw = {
        "normal": lambda: rng.normal(size=3),
        "cauchy": lambda: rng.standard_cauchy(70),
        "rare": lambda: rng.random(2) < 0.02,
        "lengths": lambda: rng.normal(size=rng.integers(0, 9)),
    }[kind]
    summary = draws.summarised(iter([{"y": draw()} for _ in range(2000)]))["y"]
    for _ in range(100):
        one, other = np.split(rng.permutation(summary)[: 2 * draws.FEWEST_PAIRS + 40], 2)
        assert draws.difference("y", one, other, is_rough=False) is None
        assert draws.dependence({"y": one}, {"y": other}) is None
