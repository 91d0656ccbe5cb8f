"""Models that predict something for every position of an image."""

import torch
from torch import nn
from torch.nn import functional as F


class BoxDecoder(nn.Module):
    """An anchor-free detection head. Its one output has pixel boxes beside scores."""

    def __init__(self, stride=32, classes=3):
        super().__init__()
        self.stride = stride
        self.predict = nn.Conv2d(8, 4 + classes, 3, padding=1)

    def forward(self, features):
        raw = self.predict(features).permute(0, 2, 3, 1)
        rows, columns = (torch.arange(size, dtype=raw.dtype) for size in raw.shape[1:3])
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        centres = (raw[..., :2].sigmoid() + grid) * self.stride
        sizes = raw[..., 2:4].exp() * self.stride
        return torch.cat([centres, sizes, raw[..., 4:].sigmoid()], -1).flatten(1, 2)


class TopDetections(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = BoxDecoder()

    def forward(self, features):
        found = self.decoder(features)
        scores, labels = found[..., 4:].max(-1)
        scores, best = scores.topk(5)
        boxes = found[..., :4].gather(1, best[..., None].expand(-1, -1, 4))
        return {"boxes": boxes, "scores": scores, "labels": labels.gather(1, best)}


class ConfidentDetections(TopDetections):
    """As many rows as pass a threshold, so the output's shape depends on the data."""

    def forward(self, features):
        found = self.decoder(features)[0]
        return found[found[:, 4] > 0.5]


class DeepLab(nn.Module):
    """Dilated convolutions at several rates, and a resize to the input's size."""

    def __init__(self, width=6, classes=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 4, 1)
        self.rates = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=r, dilation=r) for r in (1, 2, 4)
        )
        self.head = nn.Conv2d(3 * width, classes, 1)

    def forward(self, image):
        x = self.stem(image).relu()
        logits = self.head(torch.cat([rate(x).relu() for rate in self.rates], 1))
        return F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=False)


class SuperResolution(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.PReLU(8),
            nn.Conv2d(8, 12, 3, padding=1),
            nn.PixelShuffle(2),
        )


class StyleTransfer(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.ReflectionPad2d(2),
            nn.Conv2d(3, 8, 5),
            nn.InstanceNorm2d(8, affine=True),
            nn.SiLU(),
            nn.GroupNorm(2, 8),
            nn.Conv2d(8, 3, 1),
            nn.Tanh(),
        )


class FlowWarp(nn.Module):
    """Moves an image along a predicted optical flow."""

    def __init__(self):
        super().__init__()
        self.flow = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, image):
        return F.grid_sample(
            image, self.flow(image).tanh().permute(0, 2, 3, 1), align_corners=False
        )
