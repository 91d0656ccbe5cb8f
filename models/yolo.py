"""A YOLOv3-style detector, with predictions at three strides."""

import torch
from torch import nn


def conv_block(inputs, outputs, kernel, stride=1):
    # Darknet halves a map by padding its top and left only.
    before = nn.ZeroPad2d((1, 0, 1, 0)) if stride == 2 else nn.Identity()
    padding = "valid" if stride == 2 else "same"
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(before, conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            conv_block(width, width // 2, 1), conv_block(width // 2, width, 3)
        )

    def forward(self, x):
        return x + self.body(x)


def stage(inputs, outputs):
    return nn.Sequential(conv_block(inputs, outputs, 3, stride=2), Residual(outputs))


class Head(nn.Module):
    def __init__(self, inputs, width, predictions):
        super().__init__()
        self.neck = conv_block(inputs, width, 1)
        self.predict = nn.Sequential(
            conv_block(width, 2 * width, 3), nn.Conv2d(2 * width, predictions, 1)
        )

    def forward(self, x):
        route = self.neck(x)
        return route, self.predict(route)


class Yolo(nn.Module):
    def __init__(self, classes=2, anchors=3):
        super().__init__()
        predictions = anchors * (5 + classes)
        self.to_stride8 = nn.Sequential(
            conv_block(3, 4, 3),
            conv_block(4, 8, 3, stride=2),
            conv_block(8, 8, 3, stride=2),
            stage(8, 16),
        )
        self.to_stride16 = stage(16, 24)
        self.to_stride32 = stage(24, 32)
        self.large = Head(32, 16, predictions)
        self.medium = Head(16 + 24, 12, predictions)
        self.small = Head(12 + 16, 8, predictions)
        self.up = nn.Upsample(scale_factor=2)

    def forward(self, image):
        stride8 = self.to_stride8(image)
        stride16 = self.to_stride16(stride8)
        route, large = self.large(self.to_stride32(stride16))
        route, medium = self.medium(torch.cat([self.up(route), stride16], 1))
        _, small = self.small(torch.cat([self.up(route), stride8], 1))
        return large, medium, small
