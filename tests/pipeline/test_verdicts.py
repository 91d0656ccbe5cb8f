"""Second opinions, ties and postprocessing, on real conversions."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.model.eager.runs import without_tf32
from tests.helpers import TS, graph, module, needs_tvm, verdict


def test_noisy_eager_is_no_false_alarm(check):
    model = nn.LayerNorm(8)
    cell = check(model, torch.randint(-4, 5, (2, 8)) + 16384.0, auto_probes=False)
    assert verdict(cell) == "pass"
    assert "by rounding alone" in cell.notes[0]
    assert (model.weight.dtype, torch.get_default_dtype()) == (torch.float32, torch.float32)


def planted(model, error):
    """The graph's result is off by this error."""

    def forward(self, x):
        return self.model(x) + (error if torch.onnx.is_in_onnx_export() else 0)

    return module(forward, model=model)


def off_by(check, model, x, error, **options):
    return check(planted(model, error), x, exporter=TS, **{"auto_probes": False, **options})


def cancelling(x):
    return (x + 3000) - 3000


def test_eager_torch_that_is_exact_by_luck_is_no_false_alarm(check):
    x = torch.tensor([0.5, -0.25, 1.5, 0.75])  # which are not rounded beside 3000, as others are
    cell = off_by(check, cancelling, x, 2.5e-4)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert verdict(off_by(check, cancelling, x, 5e-3)) == "fail compare mismatch"
    assert verdict(off_by(check, torch.tanh, x, 2.5e-4)) == "fail compare mismatch"


def test_fault_that_a_noisy_row_may_hide_gives_a_star(check):
    def forward(x):
        return (x + offsets) - offsets

    x, offsets = torch.randn(1, 64), torch.tensor([[3000.0] + [100.0] * 63])
    cell = off_by(check, forward, x, (torch.arange(64) == 5) * 1e-4 * (1.2 + x.abs()))
    assert (verdict(cell), "rounding may hide a fault" in cell.unchecked[0]) == ("pass", True)


def test_output_that_is_only_noise_gives_a_star(check):
    def forward(x):
        return x.sum(-1) - x.flip(-1).cumsum(-1)[:, -1], x.tanh()

    x = torch.randn(6, 100)
    cell = check(forward, x, exporter=TS)
    assert verdict(cell) == "pass"
    assert "rounding may hide a fault in 'output_0'" in cell.unchecked[0]
    assert not any("output_1" in star for star in cell.unchecked)
    assert verdict(off_by(check, lambda x: forward(x)[0], x, 1e-3)) == "fail compare mismatch"


def test_dependence_on_the_dtype_is_no_noise(check):
    cell = off_by(check, lambda x: x + 1e6 * torch.finfo(x.dtype).eps, torch.randn(8), 0.01)
    assert verdict(cell) == "fail compare mismatch"


def test_one_of_a_few_logits_may_be_small_by_chance_but_a_score_is_not(check):
    x, error = torch.tensor([[2.0, -3, 1e-3, 1, 4]]), torch.tensor([0, 0, 1e-4, 0, 0])
    assert verdict(off_by(check, lambda x: x * 1, x, error, probes=[x.roll(1)])) == "pass"
    assert verdict(off_by(check, lambda x: x * 1, x, error, probes=[-x])) == "fail compare mismatch"


def test_noisy_backend_is_not_forgiven(check):
    cell = check(lambda x: x.expand(2048, 2048).sum(), torch.full((2048,), 0.1))
    assert verdict(cell) == "fail compare mismatch"


def test_tiny_outputs_are_still_checked(check):
    model = module(lambda self, x: self.pool(x) * 1e-21, pool=nn.AvgPool2d(2, divisor_override=1))
    assert verdict(check(model, torch.randn(1, 1, 4, 4))) == "fail compare mismatch"


def test_tie_is_recognised_and_postprocess_resolves_it(check):
    model = module(lambda self, scores: scores.topk(3))
    scores = torch.tensor([[1.0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1]])
    cell = check(model, scores, exporter=TS)
    star = cell.unchecked[0]
    assert verdict(cell) == "pass"
    assert all(words in star for words in ("'indices'", "their scores tie", "postprocess="))

    def picked(outputs, inputs):
        assert inputs[0] is inputs["scores"] is inputs.args[0]
        return inputs["scores"].gather(1, outputs.indices)

    cell = check(model, scores, exporter=TS, postprocess=picked)
    assert (verdict(cell), [star for star in cell.unchecked if "tie" in star]) == ("pass", [])


def detector(gain, fault=0.0):
    """With a tiny gain it is like an untrained one, whose signal dies before its head."""

    def forward(self, x):
        scores = (self.head(x) * self.gain).sigmoid()[:, 0]
        best = scores.topk(40)
        return x[best.indices] + fault * torch.onnx.is_in_onnx_export(), best.values

    return module(forward, head=nn.Linear(4, 1), gain=nn.Parameter(torch.full((1,), gain)))


def test_ties_in_an_untrained_detector_give_a_star(check):
    boxes = torch.randn(300, 4)
    cell = check(detector(1e-12), boxes, exporter=TS, auto_probes=False)
    assert verdict(cell) == "pass"
    assert any("scores tie in topk at " in s and "redraw_weights=True" in s for s in cell.unchecked)
    assert verdict(check(detector(1e-12), boxes, exporter=TS, redraw_weights=True)) == "pass"


def test_one_tie_does_not_excuse_a_wrong_detector(check):
    model, boxes = detector(1.0, fault=0.1), torch.randn(300, 4)
    with torch.no_grad():
        model.head.weight.copy_(torch.eye(1, 4))
    boxes[:4, 0] = 5
    cell = check(model, boxes, exporter=TS, auto_probes=False)
    assert verdict(cell) == "fail compare mismatch"
    assert "tie" not in cell.message


def test_argmax_must_take_the_first_of_equal_inputs(check):
    own = graph("g (float[4] x) => (int64 y) { y = ArgMax<keepdims=0, select_last_index=1>(x) }")
    x = torch.tensor([1.0, 2, 2, 0])
    cell = check(lambda x: x.argmax(), x, onnx_model=own, auto_probes=False)
    assert verdict(cell) == "fail compare mismatch"


def test_wrong_index_is_no_tie(check):
    model = module(lambda self, x: (x if torch.onnx.is_in_onnx_export() else -x).argmax(1))
    cell = check(model, torch.randn(4, 5), exporter=TS)
    assert verdict(cell) == "fail compare mismatch"
    assert "tie" not in cell.message


def test_weak_output_is_starred(check):
    cell = check(lambda x: {"dead": (-x.abs()).relu(), "live": x * 2}, torch.randn(4), exporter=TS)
    assert cell.unchecked == ("output 'dead' is constant (0), so a match proves little",)


def test_export_error_is_cut_to_its_cause_and_line(check):
    def forward(self, x):
        return x / 255 if x.max() > 1 else x

    cell = check(module(forward), torch.rand(3))
    assert verdict(cell) == "fail export error"
    assert "data-dependent" in cell.message
    assert cell.message.endswith(f"test_verdicts.py:{forward.__code__.co_firstlineno + 1}")
    assert len(cell.message.splitlines()) < 6
    assert "\x1b" not in cell.message


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (torch.relu, [torch.tensor([-1, torch.nan])], "fail compare mismatch"),
        (torch.div, [torch.randn(3), torch.randn(3)], "pass"),
        (
            torch.remainder,
            [torch.tensor([n], dtype=torch.int32) for n in (-(2**31), -1)],
            "fail run crash",
        ),
    ],
    ids=["relu hides NaN", "healthy", "SIGFPE"],
)
@needs_tvm
def test_real_faults_of_tvm(check, function, args, expected):
    assert verdict(check(function, tuple(args), backend="tvm")) == expected


def test_tf32_is_off_for_the_reference_and_then_restored():
    convolutions = torch.backends.cudnn.conv
    with without_tf32():
        assert convolutions.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32


def test_slight_noise_is_not_rounding_but_unused_noise_is_harmless(check):
    def dithered(x):
        return x + 0 if torch.onnx.is_in_onnx_export() else x + 2e-3 * torch.randn_like(x)

    assert "the model is random" in check(dithered, torch.randn(64), exporter=TS).message
    model = module(lambda self, x: (torch.rand(()), self.norm(x))[1], norm=nn.LayerNorm(8))
    cell = check(model, torch.randint(-4, 5, (2, 8)) + 16384.0, auto_probes=False)
    assert verdict(cell) == "pass"


def test_postprocess_may_return_text_and_lists(check):
    def decode(scores, inputs):
        return {"labels": ["abc"[k] for k in scores.argmax(1)], "sizes": scores.abs().tolist()}

    options = {"args": torch.randn(4, 3), "exporter": TS, "postprocess": decode}
    healthy = check(torch.tanh, **options)
    assert (verdict(healthy), {output.name for output in healthy.outputs}) == (
        "pass",
        {"labels", "sizes"},
    )
    flipped = check(lambda x: -x if torch.onnx.is_in_onnx_export() else x, **options)
    assert {fault.output for fault in flipped.faults} == {"labels"}


def test_operator_without_a_translation_is_named_with_its_line(check):
    def forward(self, x):
        return torch.special.airy_ai(x + 1)

    cell = check(module(forward), torch.rand(3))
    assert (verdict(cell), cell.operator) == ("fail export error", "aten.special_airy_ai")
    assert cell.message.endswith(f"test_verdicts.py:{forward.__code__.co_firstlineno + 1}")


def test_dynamic_size_beside_none_is_an_output(check):
    cell = check(lambda x: (x * 2, x.shape[0], None), torch.rand(3, 2), dynamic_shapes=({0: "n"},))
    assert verdict(cell) == "pass"
    assert ("output_1", "n=1") in {(result.name, result.probe) for result in cell.outputs}


def test_size_at_which_only_postprocess_fails_is_left_unchecked(check):
    def sorted_rows(outputs, inputs):
        return outputs.squeeze().sort(1).values  # a batch of one has no second axis left

    options = {"dynamic_shapes": ({0: "n"},), "exporter": "torchscript"}
    cell = check(torch.tanh, torch.randn(3, 4), postprocess=sorted_rows, **options)
    assert (verdict(cell), ["postprocess" in star for star in cell.unchecked]) == ("pass", [True])
