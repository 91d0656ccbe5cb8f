"""The first piece that differs is named, and no bystander before or after it."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_onnxcompat.diagnose.locate import Locator
from pytest_onnxcompat.diagnose.runner import Runner
from tests.helpers import TS, both_exporters, graph, module

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_remedies")]
X = torch.linspace(-2, 2, 32).reshape(1, 2, 4, 4)


def when_exported(right, wrong):
    """Stands in for a faulty exporter."""

    def function(x):
        is_exporting = torch.jit.is_tracing() or torch.compiler.is_exporting()
        return (wrong if is_exporting else right)(x)

    return function


def half_turn(x):
    return torch.atan2(x - x, -x.abs() - 1)


STEPS = {
    "constant": half_turn,
    "wrong constant that torch also had": when_exported(
        lambda x: (x > 99).logical_not().float() + (x - x),
        lambda x: (x - x) * (x < 99).float(),
    ),
    "mask": when_exported(lambda x: (x < 99).float(), lambda x: 1 - (x < 99).float()),
    "clamp that changes nothing": when_exported(lambda x: x.clamp(-99), lambda x: x.clamp(0.1)),
    "other branch": when_exported(
        lambda x: torch.where(x < 99, x.sin(), x.cos()),
        lambda x: torch.where(x > 99, x.sin(), x.cos()),
    ),
}


def layer(function):
    return module(lambda self, x: function(x))


def between_convolutions(step):
    first, last = (nn.Conv2d(2, 2, 3, padding=1) for _ in range(2))
    return nn.Sequential(first, layer(step), last, nn.Tanh()).eval()


def exported(model, exporter, folder):
    torch.onnx.export(model, (X,), folder / "m.onnx", dynamo=exporter != TS, verbose=False)
    return onnx.load(folder / "m.onnx")


@pytest.fixture
def diagnose(check, monkeypatch):
    # These say nothing about the place, and take most of the time.
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._leave", lambda *_: None)

    def diagnose(model, **options):
        found = check(model, X, auto_probes=False, **options).diagnosis
        assert found.blame == "exporter"
        assert not any("broke off" in note for note in found.notes)
        return found

    return diagnose


@both_exporters
@pytest.mark.parametrize("step", STEPS)
def test_layer_after_a_wrong_step_is_not_blamed(diagnose, exporter, step):
    assert diagnose(between_convolutions(STEPS[step]), exporter=exporter).module == "1"


@both_exporters
def test_next_line_of_the_same_module_is_not_blamed(diagnose, exporter):
    def forward(self, x):
        angle = half_turn(x)
        return F.conv2d(angle, self.weight)

    found = diagnose(
        module(forward, weight=nn.Parameter(torch.rand(2, 2, 1, 1))), exporter=exporter
    )
    assert found.op_type != "Conv"
    assert found.notes == ("the graph first differs from eager torch at its call of atan2",)
    assert found.source.endswith(f":{half_turn.__code__.co_firstlineno + 1}")


@both_exporters
@pytest.mark.parametrize(
    "constant",
    [lambda x: x - x + 1, lambda x: torch.arange(32.0).reshape(1, 2, 4, 4).cos() * 2],
    ids=["computed", "folded"],
)
def test_wrong_layer_after_a_right_constant_is_blamed(diagnose, exporter, constant):
    wrong = when_exported(lambda pair: torch.add(*pair), lambda pair: torch.sub(*pair))
    model = module(
        lambda self, x: self.last(self.wrong((x.sin(), self.constant(x)))),
        constant=layer(constant),
        wrong=layer(wrong),
        last=nn.Tanh(),
    )
    assert diagnose(model, exporter=exporter).module == "wrong"


def anonymous(proto):
    for node in proto.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
    return proto


@pytest.mark.parametrize("after", [nn.Conv2d(2, 2, 1), nn.Linear(4, 4)], ids=["conv", "linear"])
@pytest.mark.parametrize("step", STEPS)
def test_graph_without_modules_names_no_innocent_one(diagnose, tmp_path, step, after):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), layer(STEPS[step]), after).eval()
    found = diagnose(model, onnx_model=anonymous(exported(model, TS, tmp_path)))
    assert found.module in ("1", None)


def test_graph_without_modules_still_names_a_plain_fault(diagnose, tmp_path):
    model = between_convolutions(when_exported(torch.sin, torch.cos))
    assert diagnose(model, onnx_model=anonymous(exported(model, TS, tmp_path))).module == "1"


def doubling_then_adding(forward):
    return module(forward, twice=layer(lambda x: x * 2), wrong=layer(lambda x: x + x))


def test_step_that_the_graph_makes_up_for_is_not_blamed(diagnose):
    def forward(self, x):
        doubled = self.twice(x)
        return doubled.mul(2).sin(), self.wrong(doubled)

    rescaled = graph("""g (float[1,2,4,4] x) => (float[1,2,4,4] a, float[1,2,4,4] b)
        <float eight = {8}, float half = {0.5}, float five = {5}> {
        ["/twice/Mul"] d = Mul(x, eight) ["/Mul"] h = Mul(d, half) ["/Sin"] a = Sin(h)
        ["/wrong/Mul"] b = Mul(x, five)
    }""")
    assert diagnose(doubling_then_adding(forward), onnx_model=rescaled).module == "wrong"


def test_later_call_of_a_module_is_not_taken_for_the_one_that_was_fused(diagnose):
    model = doubling_then_adding(lambda self, x: self.twice(self.wrong(self.twice(x))))
    fused = graph("""g (float[1,2,4,4] x) => (float[1,2,4,4] y)
        <float two = {2}, float five = {5}> {
        ["/wrong/Mul"] w = Mul(x, five) ["/twice/Mul"] y = Mul(w, two)
    }""")
    assert diagnose(model, onnx_model=fused).module == "wrong"


def test_budget_that_runs_out_while_locating_ends_the_diagnosis(diagnose, monkeypatch):
    def late(*arguments):
        monkeypatch.setattr(Runner, "seconds_left", 0)
        return Locator(*arguments)

    monkeypatch.setattr("pytest_onnxcompat.diagnose.investigate.Locator", late)
    found = diagnose(between_convolutions(half_turn), exporter=TS)
    assert found.module is None
    assert "ran out of time" in found.notes[0]


@pytest.mark.parametrize(
    "function", [torch.sin, lambda x: x + 0.01], ids=["converging", "drifting"]
)
def test_wrong_link_of_a_long_chain_takes_few_builds(diagnose, monkeypatch, function):
    links = [layer(function) for _ in range(200)]
    links[100] = layer(when_exported(function, lambda x: function(x) + x.cos()))
    builds, run = [], Runner.side_by_side
    monkeypatch.setattr(Runner, "side_by_side", lambda *a: builds.append(1) or run(*a))
    assert diagnose(nn.Sequential(*links), exporter=TS).module == "100"
    assert len(builds) < 10


def test_small_fault_is_named_and_not_the_operator_that_magnifies_it(diagnose):
    def norm(epsilon):
        return lambda x: x * ((x * x).mean(-1, keepdim=True) + epsilon).rsqrt()

    model = nn.Sequential(
        nn.Linear(4, 4), layer(when_exported(norm(2e-5), norm(0))), layer(lambda x: (x * 99).sin())
    )
    assert diagnose(model, exporter=TS).module == "1"


@both_exporters
def test_cast_that_rounds_is_named_and_not_the_activation_after_it(diagnose, exporter):
    rounded = layer(when_exported(lambda x: x, lambda x: x.half().float()))
    model = nn.Sequential(nn.Linear(4, 4), rounded, nn.Tanh(), nn.Linear(4, 4), nn.LayerNorm(4))
    found = diagnose(model, exporter=exporter)
    assert (found.module, found.op_type) == ("1", "Cast")


def test_quantised_table_is_measured_after_it_is_dequantised(check):
    def dynamic(source, target, feeds):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(source, target, reduce_range=True)

    table = nn.Embedding(50, 8)
    model = module(lambda s, ids: s.last(s.table(ids).tanh()), table=table, last=nn.Linear(8, 2))
    cell = check(model, torch.randint(50, (2, 4)), exporter=TS, transform=dynamic)
    errors = {each.op_type: each.error for each in cell.diagnosis.layers}
    assert 0 < errors["Gather"] < 0.05


def test_lost_part_of_a_split_is_not_blamed_on_what_it_goes_through(check, diagnose):
    def forward(self, x):
        parts = [x[:60]] if torch.onnx.is_in_onnx_export() else torch.split(x, 60)
        return torch.cat([self.act(part) for part in parts])

    model, probes = module(forward, act=nn.ReLU()), [(torch.randn(70),)]
    options = {"dynamic_shapes": ({0: "n"},), "exporter": TS, "auto_probes": False}
    found = check(model, torch.randn(9), probes=probes, **options).diagnosis
    assert (found.module, found.op_type) == ("", None)
    assert found.source.endswith(f":{forward.__code__.co_firstlineno + 1}")


def test_missing_output_has_no_operator(diagnose):
    results = when_exported(lambda y: (y, y.sin()), lambda y: y)
    first = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    found = diagnose(module(lambda self, x: results(self.first(x)), first=first), exporter=TS)
    assert (found.op_type, found.module) == (None, None)


def unrolled(x):
    total = x.new_zeros(x.shape[0], 4)
    for step in range(int(x.shape[1]) // 2):
        total = total + x[:, step].sin()
    return total / x.shape[1]


def test_bystander_of_an_unrolled_loop_is_not_named(check, diagnose):
    options = {"dynamic_shapes": ({1: "n"},), "probes": [(torch.randn(2, 7, 4),)], "exporter": TS}
    found = check(unrolled, torch.randn(2, 3, 4), auto_probes=False, **options).diagnosis
    assert (found.blame, found.op_type) == ("exporter", None)
    assert found.source.endswith(f":{unrolled.__code__.co_firstlineno + 3}")


def test_cast_beside_a_wrong_shift_is_not_named(check, diagnose):
    args = torch.tensor([-7, 9, -100]).int(), torch.tensor([1, 2, 33]).int()
    found = check(lambda x, n: (x >> n) + 1, args, auto_probes=False, exporter=TS).diagnosis
    assert (found.blame, found.op_type) == ("exporter", None)
    assert "at its call of __rshift__" in found.notes[0]
