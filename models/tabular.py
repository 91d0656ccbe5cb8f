"""A recommender, a graph network, and two kinds of control flow."""

import torch
from torch import nn


class Recommender(nn.Module):
    """DLRM-style: embeddings and dense features meet in pairwise products."""

    def __init__(self, width=8):
        super().__init__()
        self.users, self.items = nn.Embedding(50, width), nn.Embedding(80, width)
        self.dense = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(9 + width, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())

    def forward(self, batch):
        dense = self.dense(batch["dense"])
        fields = torch.stack(
            [dense, self.users(batch["user"]), self.items(batch["history"]).mean(1)], 1
        )
        products = torch.einsum("bik,bjk->bij", fields, fields).flatten(1)
        return self.top(torch.cat([dense, products / 8], 1))


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(4, 4)

    def forward(self, nodes, edges):
        messages = self.message(nodes)[edges[0]]
        return nodes.scatter_add(0, edges[1, :, None].expand_as(messages), messages).tanh()


class EarlyExit(nn.Module):
    """Chooses a branch by the data, in a way that survives an export."""

    def __init__(self):
        super().__init__()
        self.cheap, self.costly = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return torch.cond(
            x.mean() > 0, lambda x: self.cheap(x), lambda x: self.costly(x).relu(), (x,)
        )


@torch.jit.script_if_tracing  # a trace would unroll the loop
def refine(x, steps, weight, bias):
    for _ in range(int(steps)):
        x = nn.functional.linear(x, weight, bias).tanh()
    return x


class Refiner(nn.Module):
    """Repeats a step as often as an input says."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x, steps):
        return refine(x, steps, self.step.weight, self.step.bias)
