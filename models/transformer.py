"""A BERT-style encoder, and a decoder with rotary positions and a key-value cache."""

import torch
from torch import nn
from torch.nn import functional as F


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width, heads=2):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, bias=0):
        query, key, value = (split_heads(part, self.heads) for part in self.qkv(x).chunk(3, -1))
        weights = (query @ key.transpose(2, 3) * key.shape[-1] ** -0.5 + bias).softmax(-1)
        x = self.norm1(x + self.out((weights @ value).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.words, self.positions = nn.Embedding(100, width), nn.Embedding(64, width)
        self.block = Block(width)
        self.pooler = nn.Linear(width, width)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        x = self.block(x, (1 - attention_mask[:, None, None].to(x.dtype)) * -1e4)
        return {"last_hidden_state": x, "pooler_output": self.pooler(x[:, 0]).tanh()}


class CachedDecoder(nn.Module):
    """One step of generation: takes the keys and values so far, and returns them extended."""

    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads = heads
        self.words, self.norm = nn.Embedding(100, width), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.logits = nn.Linear(width, 3 * width), nn.Linear(width, 100)
        self.register_buffer("frequencies", 100 ** -torch.linspace(0, 1, width // heads // 2))

    def forward(self, token, position, keys, values):
        x = self.words(token)
        query, key, value = (
            split_heads(p, self.heads) for p in self.qkv(self.norm(x)).chunk(3, -1)
        )
        angles = position[:, None, :, None] * self.frequencies
        keys = torch.cat([keys, rotated(key, angles)], 2)
        values = torch.cat([values, value], 2)
        attended = F.scaled_dot_product_attention(rotated(query, angles), keys, values)
        logits = self.logits(x + F.silu(attended.transpose(1, 2).flatten(2)))
        return {"logits": logits, "new_keys": keys, "new_values": values}


def rotated(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
