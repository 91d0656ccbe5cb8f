"""Two inputs of any size, combined and pooled."""

from torch import nn


class PooledPair(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, left, right):
        return self.pool(left + right)
