import pytest
import torch

from models.marks import BATCH, fixed_and_dynamic
from models.tabular import EarlyExit, MessagePassing, Recommender, Refiner
from models.weights import lifelike


@fixed_and_dynamic(({"dense": BATCH, "user": BATCH, "history": BATCH},))
def test_recommender(onnx_compat, shapes):
    batch = {
        "dense": torch.randn(3, 5),
        "user": torch.randint(50, (3,)),
        "history": torch.randint(80, (3, 4)),
    }
    onnx_compat.check(lifelike(Recommender()), (batch,), dynamic_shapes=shapes)


@pytest.mark.onnx_gap(
    "trt",
    stage="load",
    match="ScatterElements.*reduction",
    affects="tensorrt-rtx",
    reason="RTX has no scatter with a reduction",
)
def test_message_passing(onnx_compat):
    onnx_compat.check(MessagePassing(), (torch.randn(6, 4), torch.randint(6, (2, 14))))


def test_early_exit(onnx_compat):
    x = torch.rand(2, 4)
    onnx_compat.check(EarlyExit(), (x,), probes=[(-x,)])


@pytest.mark.onnx_gap(
    "tvm",
    stage="load",
    match="Loop",
    affects="apache-tvm<0.28",
    reason="Relax has no Loop importer",
)
def test_scripted_loop(onnx_compat):
    onnx_compat.check(
        Refiner(),
        (torch.randn(2, 4), torch.tensor(3)),
        probes=[{"steps": torch.tensor(1)}],
        exporter="torchscript",
    )
