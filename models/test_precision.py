import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from models.classifiers import ResNet
from models.transformer import Block
from models.weights import lifelike


def test_float16_resnet(onnx_compat):
    onnx_compat.check(lifelike(ResNet()).half(), (torch.randn(1, 3, 32, 32).half(),))


@pytest.mark.onnx_gap(
    "ort",
    stage="compare",
    affects="onnxruntime<1.18",
    reason="a session gives -inf from its second run on",
)
def test_float16_attention(onnx_compat):
    onnx_compat.check(Block(16).half(), (torch.randn(2, 5, 16).half(),))


@pytest.mark.parametrize("transform", ["fp16", "int8"])
@pytest.mark.onnx_tolerance(transform="int8", min_cosine=0.995, axis=-1)
@pytest.mark.onnx_gap(
    "ort",
    stage="load",
    match="IR version 10",
    affects="onnxruntime<1.18",
    reason="a check with its own transform does not get the run's ir9",
)
def test_shipped_resnet(onnx_compat, transform):
    images = (torch.randn(2, 3, 32, 32) for _ in range(5))
    onnx_compat.check(lifelike(ResNet()), next(images), data=images, transform=transform)


@pytest.mark.onnx_tolerance(min_cosine=0.999)
@pytest.mark.onnx_gap(
    "trt",
    stage="load",
    match="DynamicQuantizeLinear",
    reason="TensorRT takes only static quantisation",
)
def test_int8_perceptron(onnx_compat, onnx_export, tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    args, quantised = (torch.randn(4, 32),), tmp_path / "int8.onnx"
    quantize_dynamic(
        onnx_export(model, args, exporter="torchscript").path, quantised, reduce_range=True
    )
    onnx_compat.check(model, args, onnx_model=quantised)
