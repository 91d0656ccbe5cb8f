"""EAST, a scene-text detector: a score and a rotated box for each position."""

import math
from itertools import pairwise

import torch
from torch import nn


def conv_block(inputs, outputs, kernel=3):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class MergeStep(nn.Module):
    def __init__(self, coarse, fine):
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.mix = nn.Sequential(conv_block(coarse + fine, fine, 1), conv_block(fine, fine))

    def forward(self, coarse, fine):
        return self.mix(torch.cat([self.up(coarse), fine], 1))


class East(nn.Module):
    def __init__(self, width=4, scope=64):
        super().__init__()
        widths = [3, width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.features = nn.ModuleList(
            nn.Sequential(conv_block(before, after), conv_block(after, after), nn.MaxPool2d(2))
            for before, after in pairwise(widths)
        )
        self.merge = nn.ModuleList(MergeStep(widths[i + 1], widths[i]) for i in (4, 3, 2))
        self.score = nn.Conv2d(widths[2], 1, 1)
        self.distances = nn.Conv2d(widths[2], 4, 1)
        self.angle = nn.Conv2d(widths[2], 1, 1)
        self.scope = scope

    def forward(self, image):
        maps = [image]
        for stage in self.features:
            maps.append(stage(maps[-1]))
        merged = maps.pop()
        for step in self.merge:
            merged = step(merged, maps.pop())
        distances = self.distances(merged).sigmoid() * self.scope
        angle = (self.angle(merged).sigmoid() - 0.5) * math.pi
        return {"score": self.score(merged).sigmoid(), "geometry": torch.cat([distances, angle], 1)}
