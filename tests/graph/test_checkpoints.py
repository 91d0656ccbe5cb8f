import json
import os

import pytest
import torch
from torch import nn

from pytest_onnxcompat.core.result import StageError
from pytest_onnxcompat.graph.model import read_model
from tests.helpers import jit


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def legacy(protocol):
    options = {"_use_new_zipfile_serialization": False, "pickle_protocol": protocol}
    return lambda path: torch.save(MakesAFolder(path.with_name("unpickled")), path, **options)


def safetensors(path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def exported(path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (lambda p: torch.save(MakesAFolder(p.with_name("unpickled")), p), "a torch checkpoint"),
        (legacy(2), "a torch checkpoint"),
        (legacy(4), "a torch checkpoint"),
        (safetensors, "a safetensors checkpoint"),
        (lambda p: jit("trace")(nn.ReLU(), torch.ones(2)).save(p), "a TorchScript archive"),
        (exported, "a torch.export archive"),
    ],
)
def test_checkpoint_is_called_that_and_is_not_run(tmp_path, save, kind):
    save(tmp_path / "model.onnx")
    with pytest.raises(StageError, match=f"model.onnx is {kind}, not an ONNX model") as caught:
        read_model(tmp_path / "model.onnx")
    assert not caught.value.faults[0].is_excusable
    assert not (tmp_path / "unpickled").exists()
