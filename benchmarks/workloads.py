"""The models that the benchmarks convert, each as a module, its arguments and any probes."""

import torch
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.norm = nn.Linear(width, 3 * width), nn.LayerNorm(width)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.norm(x + (query @ key.transpose(1, 2) / 4).softmax(-1) @ value)


def small(number):
    """In turn a three-layer CNN, a perceptron, an attention layer and a small decoder."""
    torch.manual_seed(number)
    width = 8 + 2 * (number // 4 % 5)
    if number % 4 == 0:
        layers = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(width, width, 3)]
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 4, 1)]
        return nn.Sequential(*layers), (torch.randn(2, 3, 16, 16),)
    if number % 4 == 1:
        layers = [nn.Linear(12, width), nn.GELU(), nn.Linear(width, width), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(width, 3), nn.Softmax(-1)), (torch.randn(4, 12),)
    if number % 4 == 2:
        return Attention(width), (torch.randn(2, 6, width),)
    layers = [nn.ConvTranspose2d(4, width, 2, 2), nn.LeakyReLU(), nn.Upsample(scale_factor=2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 3), nn.Sigmoid()), (torch.randn(1, 4, 6, 6),)


class Positional(nn.Module):
    """A transformers model as a plain module, so that every tool can call it alike."""

    def __init__(self, name, *parameters, output="pooler_output"):
        from transformers import AutoModel

        super().__init__()
        self.net, self.names, self.output = AutoModel.from_pretrained(name), parameters, output

    def forward(self, *tensors):
        return self.net(**dict(zip(self.names, tensors, strict=True)))[self.output]


def sentences():
    torch.manual_seed(0)
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    return torch.randint(1000, 20000, (2, 16)), mask.long()


def minilm():
    return Positional(MINILM, "input_ids", "attention_mask"), sentences()


def resnet50():
    torch.manual_seed(0)
    return Positional("microsoft/resnet-50", "pixel_values"), (torch.randn(1, 3, 224, 224),)


def distilbert():
    name, names = "distilbert/distilbert-base-uncased", ("input_ids", "attention_mask")
    return Positional(name, *names, output="last_hidden_state"), sentences()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.gru = nn.Conv1d(8, 32, 3), nn.GRU(32, 32, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4), nn.Softplus())

    def forward(self, x):
        return self.head(self.gru(self.filter(x).relu().transpose(1, 2))[0].mean(1))


def recurrent():
    torch.manual_seed(0)
    return Recurrent(), (torch.randn(2, 8, 20),)


def heavy():
    """500 MB of weights."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3536, 3536) for _ in range(10))), (torch.randn(1, 3536),)


class Outer(nn.Module):
    def forward(self, x):
        return x[:, None] * x


class Faulty(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.onnx.is_in_onnx_export()


def wide():
    """One output of 200 MB."""
    torch.manual_seed(0)
    return Outer(), (torch.randn(7071),)


def elementwise():
    """One input and one output of 200 MB."""
    torch.manual_seed(0)
    return nn.ReLU(), (torch.randn(7071, 7071),)


def probed():
    """With 200 probes, whose outputs have 1 MB each."""
    torch.manual_seed(0)
    return Outer(), (torch.randn(500),), *((torch.randn(500),) for _ in range(200))


def probed_elementwise():
    """With 200 probes, whose inputs and outputs have 1 MB each."""
    torch.manual_seed(0)
    return nn.ReLU(), *((torch.randn(500, 500),) for _ in range(201))


def faulty():
    """50 MB of weights, in a graph that is wrong on every backend."""
    torch.manual_seed(0)
    return Faulty(3536, 3536), (torch.randn(1, 3536),)


def builders(name):
    """`name` is that of a function above, or the number of small models."""
    if name.isdecimal():
        return [lambda number=number: small(number) for number in range(int(name))]
    return [globals()[name]]
