"""VGG-16: thirteen convolutions and three linear layers, with fewer channels."""

from torch import nn


class Vgg16(nn.Module):
    def __init__(self, width=4, classes=10):
        super().__init__()
        layers, channels = [], 3
        for factor, convolutions in ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3)):
            for _ in range(convolutions):
                layers += [nn.Conv2d(channels, factor * width, 3, padding=1), nn.ReLU(inplace=True)]
                channels = factor * width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.classifier = nn.Sequential(
            nn.Linear(4 * channels, 64),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Linear(64, 64),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Linear(64, classes),
        )

    def forward(self, image):
        return self.classifier(self.pool(self.features(image)).flatten(1))
