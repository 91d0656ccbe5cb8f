import pytest
import torch

from models.classifiers import ConvNext, MobileNet, ResNet, Vit
from models.dense import (
    BoxDecoder,
    ConfidentDetections,
    DeepLab,
    FlowWarp,
    StyleTransfer,
    SuperResolution,
    TopDetections,
)
from models.east import East
from models.marks import BATCH, fixed_and_dynamic
from models.unet import ResidualUNet
from models.vgg import Vgg16
from models.weights import lifelike
from models.yolo import Yolo


def test_east(onnx_compat):
    onnx_compat.check(lifelike(East()), (torch.randn(1, 3, 64, 96),))


def test_yolo(onnx_compat):
    onnx_compat.check(lifelike(Yolo()), (torch.rand(1, 3, 64, 64),))


def test_vgg16(onnx_compat):
    onnx_compat.check(lifelike(Vgg16()), (torch.randn(2, 3, 64, 64),), dynamic_shapes=(BATCH,))


def test_unet(onnx_compat):
    onnx_compat.check(
        lifelike(ResidualUNet()), (torch.randn(2, 3, 16, 16),), dynamic_shapes=(BATCH,)
    )


@fixed_and_dynamic(({0: "batch", 2: "height", 3: "width"},))
def test_resnet(onnx_compat, shapes):
    onnx_compat.check(lifelike(ResNet()), (torch.randn(2, 3, 32, 40),), dynamic_shapes=shapes)


def test_mobilenet(onnx_compat):
    onnx_compat.check(lifelike(MobileNet()), (torch.randn(2, 3, 16, 16),), dynamic_shapes=(BATCH,))


def test_convnext(onnx_compat):
    onnx_compat.check(lifelike(ConvNext()), (torch.randn(1, 3, 32, 32),))


@fixed_and_dynamic((BATCH,))
def test_vit(onnx_compat, shapes):
    onnx_compat.check(Vit(), (torch.randn(2, 3, 32, 32),), dynamic_shapes=shapes)


NARROW_INDICES = pytest.mark.onnx_gap(
    "openvino",
    stage="compile",
    match="GatherElements",
    affects="openvino<2026.6",
    reason="OpenVINO wants GatherElements' indices as wide as its data",
)


@pytest.mark.parametrize("head", [BoxDecoder, pytest.param(TopDetections, marks=NARROW_INDICES)])
def test_detection(onnx_compat, head):
    onnx_compat.check(head(), (torch.randn(2, 8, 5, 6),))


@pytest.mark.onnx_gap(
    "trt",
    stage="load",
    match="NonZero",
    affects="tensorrt-rtx",
    reason="RTX has no NonZero, which boolean indexing needs",
)
def test_thresholded_detection(onnx_compat):
    onnx_compat.check(ConfidentDetections(), (torch.randn(1, 8, 5, 6),))


@fixed_and_dynamic(
    ({2: "height", 3: "width"},),
    pytest.mark.onnx_gap(
        "tvm",
        stage="load",
        match="cannot import Resize",
        affects="apache-tvm<0.28",
        reason="Relax cannot resize to a symbolic size",
    ),
)
def test_deeplab(onnx_compat, shapes):
    onnx_compat.check(lifelike(DeepLab()), (torch.randn(1, 3, 22, 30),), dynamic_shapes=shapes)


@pytest.mark.parametrize("model", [SuperResolution, StyleTransfer, FlowWarp])
def test_image(onnx_compat, model):
    onnx_compat.check(model(), (torch.randn(1, 3, 10, 12),))
