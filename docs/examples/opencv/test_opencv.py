import torch
from torch import nn


def test_cnn(onnx_compat):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    onnx_compat.check(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: "batch"},))
