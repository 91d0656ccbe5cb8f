import pytest
import torch

from models.tagger import ListTagger, Tagger


@pytest.mark.onnx_gap(
    "tvm",
    stage="load",
    match="LSTM",
    affects="apache-tvm<0.28",
    reason="Relax has no LSTM importer",
)
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_tagger(onnx_compat, exporter):
    tokens, adjacency = torch.randint(100, (4, 7)), torch.ones(4, 4).tril()
    turns = {"tokens": {0: "turns"}, "adjacency": {0: "turns", 1: "turns"}}
    onnx_compat.check(Tagger(16), (tokens, adjacency), dynamic_shapes=turns, exporter=exporter)


@pytest.mark.onnx_gap(
    stage="validate",
    match="input 'tokens' was lost",
    reason="a trace cannot follow tolist(), so the graph has no inputs",
)
def test_list_tagger(onnx_compat):
    onnx_compat.check(ListTagger(16), (torch.randint(100, (4, 7)),), exporter="torchscript")
