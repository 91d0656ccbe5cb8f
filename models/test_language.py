import pytest
import torch
from torch import nn

from models.marks import fixed_and_dynamic
from models.transformer import Bert, CachedDecoder

TEXT = {0: "batch", 1: "length"}


@fixed_and_dynamic(
    (TEXT, TEXT),
    pytest.mark.onnx_gap(
        "tvm",
        stage="compile",
        match=r"(?s)cannot emit.*R\.add",
        affects="apache-tvm<0.28",
        reason="Relax's Range invents a length, which then broadcasts with no other",
    ),
)
def test_bert(onnx_compat, shapes):
    mask = (torch.arange(6) < torch.tensor([[6], [4]])).long()
    onnx_compat.check(Bert(), (torch.randint(100, (2, 6)), mask), dynamic_shapes=shapes)


@fixed_and_dynamic((None, None, {2: "past"}, {2: "past"}))
def test_cached_decoder(onnx_compat, shapes):
    keys, values = torch.randn(2, 1, 2, 5, 8)
    step = (torch.tensor([[17]]), torch.tensor([[5]]), keys, values)
    onnx_compat.check(CachedDecoder(), step, dynamic_shapes=shapes)


def test_stock_encoder_layer(onnx_compat):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    onnx_compat.check(layer, (torch.randn(2, 5, 16),), {"src_key_padding_mask": padding})
