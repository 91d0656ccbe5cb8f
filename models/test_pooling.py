import pytest
import torch
from torch import nn

from models.pooling import PooledPair

pytestmark = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])


def check_pool(onnx_compat, pool, shape, exporter):
    axes = {0: "batch", len(shape) - 2: "rows", len(shape) - 1: "columns"}
    pair = (torch.randn(shape), torch.randn(shape))
    onnx_compat.check(PooledPair(pool), pair, dynamic_shapes=(axes, axes), exporter=exporter)


def test_pool2d(onnx_compat, exporter):
    check_pool(onnx_compat, nn.MaxPool2d(2), (2, 3, 8, 10), exporter)


def test_pool3d(onnx_compat, exporter):
    check_pool(onnx_compat, nn.MaxPool3d(2), (2, 3, 4, 8, 10), exporter)


@pytest.mark.onnx_gap(
    stage="validate",
    exporter="torchscript",
    match="has rank 4",
    reason="torchscript does not add the batch axis that ONNX's MaxPool needs",
)
def test_pool3d_on_4d(onnx_compat, exporter):
    check_pool(onnx_compat, nn.MaxPool3d(2), (2, 4, 8, 10), exporter)
