import torch
from torch import nn

from tests.helpers import TS, both_exporters


class Head(nn.Module):
    def forward(self, x):
        return x.topk(2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"best": nn.Sequential(nn.ReLU(), Head())})

    def forward(self, x):
        return self.heads["best"](x), x.nonzero()


@both_exporters
def test_node_table(onnx_export, exporter):
    exported = onnx_export(
        Net(), torch.ones(3, 5), dynamic_shapes=({0: "batch"},), exporter=exporter
    )
    nodes = {node.op_type: node for node in exported.nodes}
    assert str(nodes["Relu"].outputs[0]) == "float32[batch,5]"
    top = nodes["TopK"]
    assert [(output.dtype, output.shape[1]) for output in top.outputs] == [
        ("float32", 2),
        ("int64", 2),
    ]
    assert (top.module, top.module_class) == ("heads.best.1", "Head")
    line = f"tests/graph/test_nodes.py:{Head.forward.__code__.co_firstlineno + 1}"
    assert top.source == (line if exporter == "dynamo" else None)
    assert not any(node.has_unknown_shapes for node in exported.nodes)
    if exporter == TS:  # no inference can know this one
        assert nodes["NonZero"].outputs[0].shape == (2, 15)
