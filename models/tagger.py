"""A dialogue tagger: the sentiment and the act of each utterance in a conversation."""

import torch
from torch import nn
from torch.nn import functional as F


class GraphAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)
        self.sender = nn.Linear(width, 1, bias=False)
        self.receiver = nn.Linear(width, 1, bias=False)

    def forward(self, nodes, adjacency):
        nodes = self.project(nodes)
        scores = F.leaky_relu(self.sender(nodes) + self.receiver(nodes).transpose(0, 1), 0.2)
        return F.elu(scores.masked_fill(adjacency == 0, -1e9).softmax(-1) @ nodes)


class Tagger(nn.Module):
    def __init__(self, hidden, vocabulary=100):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.lstm = nn.LSTM(hidden, hidden // 2, batch_first=True, bidirectional=True)
        self.attention = GraphAttention(hidden)
        self.sentiment = nn.Linear(hidden, 3)
        self.act = nn.Linear(hidden, 5)

    def forward(self, tokens, adjacency):
        """`tokens` is [utterances, words]; `adjacency` says which utterances hear each other."""
        words, _ = self.lstm(self.embedding(tokens))
        utterances = words.amax(1)
        utterances = utterances + self.attention(utterances, adjacency)
        return {"sentiment": self.sentiment(utterances), "act": self.act(utterances)}


class ListTagger(nn.Module):
    """Pads its input in Python, as training code often does. A trace cannot follow that."""

    def __init__(self, hidden, length=10):
        super().__init__()
        self.tagger = Tagger(hidden)
        self.length = length

    def forward(self, tokens):
        rows = [row + [0] * (self.length - len(row)) for row in tokens.tolist()]
        return self.tagger(torch.tensor(rows), torch.ones(len(rows), len(rows)).tril())
