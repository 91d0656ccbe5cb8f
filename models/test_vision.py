import torch

from models.east import East
from models.unet import ResidualUNet
from models.vgg import Vgg16
from models.weights import lifelike
from models.yolo import Yolo

BATCH = ({0: "batch"},)


def test_east(onnx_compat):
    onnx_compat.check(lifelike(East()), (torch.randn(1, 3, 64, 96),))


def test_yolo(onnx_compat):
    onnx_compat.check(lifelike(Yolo()), (torch.rand(1, 3, 64, 64),))


def test_vgg16(onnx_compat):
    onnx_compat.check(lifelike(Vgg16()), (torch.randn(2, 3, 64, 64),), dynamic_shapes=BATCH)


def test_unet(onnx_compat):
    onnx_compat.check(lifelike(ResidualUNet()), (torch.randn(2, 3, 16, 16),), dynamic_shapes=BATCH)
