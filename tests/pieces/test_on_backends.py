"""A runtime's own kernel may be the faulty one."""

import json

import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.cli import main
from tests.fakes import NeedsTokens, NoPieces
from tests.harness import open_resources
from tests.helpers import TS, module, needs_tvm, verdict
from tests.pieces.kernels import WrongAbove

BACKENDS = {
    "wrong": WrongAbove(),
    "refusing": WrongAbove(on_sin="refusal"),
    "crashing": WrongAbove(on_sin="crash"),
}
SUITE = """
    from tests.pieces.test_on_backends import with_softsign

    @pytest.mark.filterwarnings("ignore")
    def test_kernel(onnx_compat, tmp_path):
        onnx_compat.check(**with_softsign(lambda softsign, x: softsign(x), tmp_path))

    def test_exporter(onnx_compat):
        first = nn.Linear(3, 8)
        onnx_compat.check(lambda x: torch.logaddexp(*first(x).chunk(2, -1)), torch.rand(2, 3))
"""


def with_softsign(function, tmp_path):
    """The arguments of a check whose graph has ONNX's own Softsign, which torch does not write."""

    def model_with(activation):
        return module(lambda s, x: function(activation, s.first(x)), first=first).eval()

    first, x = nn.Linear(8, 8), torch.rand(2, 8)
    torch.onnx.export(model_with(torch.atan), (x,), tmp_path / "m.onnx", dynamo=False)
    proto = onnx.load(tmp_path / "m.onnx")
    next(node for node in proto.graph.node if node.op_type == "Atan").op_type = "Softsign"
    return {"model": model_with(nn.functional.softsign), "args": x, "onnx_model": proto}


@pytest.fixture(scope="module")
def resources():
    with open_resources(BACKENDS, selected=(*BACKENDS,), diagnose_seconds=0) as resources:
        yield resources


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", BACKENDS)
def test_faulty_kernel_is_reached_whatever_becomes_of_other_pieces(check, tmp_path, backend):
    arguments = with_softsign(lambda softsign, x: (softsign(x), x.tanh().sin()), tmp_path)
    cell = check(**arguments, backend=backend)
    assert (verdict(cell), cell.faults[0].probe) == ("fail compare mismatch", "past a limit")


@pytest.mark.parametrize("backend", ["refusing", "crashing"])
def test_piece_that_cannot_run_only_lowers_the_coverage(check, backend):
    model = module(lambda s, x: s.first(x).sin().exp(), first=nn.Linear(8, 8))
    cell = check(model, torch.rand(2, 8) / 99, backend=backend, exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert "pieces that cover 2 of the graph's 3 computing nodes" in [g.goal for g in cell.goals]


def test_piece_that_differs_keeps_its_star_where_it_cannot_run(check):
    def forward(self, x):
        y, epsilon = self.first(x), 0.0 if torch.onnx.is_in_onnx_export() else 1e-8
        return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + epsilon)

    model, x = module(forward, first=nn.Linear(4, 64)), torch.randn(2, 4)
    with open_resources({"ort": OrtBackend(), "own": NoPieces()}, diagnose_seconds=0) as both:
        cells = [check(model, x, backend=b, resources=both, exporter=TS) for b in ("ort", "own")]
    assert [["rsqrt" in star for star in cell.unchecked] for cell in cells] == [[True], [True]]


def test_error_on_an_empty_row_is_starred(check):
    def attend(x, mask):
        return (x @ x.mT).masked_fill(mask[:, None] == 0, -1e9).softmax(-1) @ x

    args = (torch.randn(2, 5, 4), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
    with open_resources({"ort": OrtBackend(), "own": NeedsTokens()}, diagnose_seconds=0) as both:
        cells = [check(attend, args, backend=b, resources=both) for b in ("ort", "own")]
    assert [["an empty sequence" in star for star in c.unchecked] for c in cells] == [[], [True]]


@needs_tvm
def test_clip_of_tvm_swallows_a_missing_value(check):
    def forward(self, row):
        x = self.first(row).clamp(-10, 10)
        return torch.where(x.isnan(), 0.0, x)

    model, x = module(forward, first=nn.Linear(6, 6)), torch.randn(4, 6)
    with open_resources(selected=("ort", "tvm"), diagnose_seconds=0) as real:
        cells = [check(model, x, backend=b, resources=real, exporter=TS) for b in ("ort", "tvm")]
    assert list(map(verdict, cells)) == ["pass", "fail compare mismatch"]


def test_replay_compares_the_pieces_too(project):
    project.tests(SUITE)
    project.pytester.makeconftest(
        "from tests.pieces.kernels import WrongAbove\n"
        "def pytest_onnx_backends():\n    return {'wrong': WrongAbove()}"
    )
    assert project.run("--onnx-record=rec").statuses == {
        ("test_kernel", "ort"): "pass",
        ("test_exporter", "ort"): "fail compare",
    }
    options = ["--backends-from=conftest.py", "--backends=wrong", "--diagnose=off"]
    main(["replay", "rec", *options, "--report=replay.json"])
    cells = json.loads((project.path / "replay.json").read_text())["cells"]
    exporter, kernel = sorted(cells, key=lambda cell: cell["model"])
    assert [fault["probe"] for fault in exporter["faults"]] == ["near overflow"]
    assert kernel["status"] == "pass"
    assert ["edge values for" in star for star in kernel["unchecked"]] == [True]
