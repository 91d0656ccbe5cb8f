"""Image classifiers: residual, mobile and modern convolutional networks, and a ViT."""

import torch
from torch import nn
from torch.nn import functional as F

from models.transformer import Block


def conv_norm(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(
            conv_norm(width, 2 * width, 3, 2), nn.ReLU(), conv_norm(2 * width, 2 * width, 3)
        )
        self.shortcut = conv_norm(width, 2 * width, 1, 2)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, image):
        x = self.stem(image)
        return self.head(
            F.adaptive_avg_pool2d((self.body(x) + self.shortcut(x)).relu(), 1).flatten(1)
        )


class MobileNet(nn.Module):
    """An inverted residual with squeeze-and-excitation and hard activations."""

    def __init__(self, width=8):
        super().__init__()
        wide = 3 * width
        self.stem = nn.Sequential(conv_norm(3, width, 3, 2), nn.Hardswish())
        self.expand = nn.Sequential(
            conv_norm(width, wide, 1), nn.ReLU6(), conv_norm(wide, wide, 5, groups=wide)
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide, 1), nn.Hardsigmoid()
        )
        self.project = conv_norm(wide, width, 1)
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        x = self.stem(image)
        wide = self.expand(x)
        return self.head((x + self.project(wide * self.gate(wide))).mean((2, 3)))


class ConvNext(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.channels = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        x = self.patches(image)
        x = x + self.channels(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(x.mean((2, 3)))


class Vit(nn.Module):
    def __init__(self, width=16, patches=16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, patches + 1, width))
        self.block = Block(width)
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.block(x)[:, 0])
