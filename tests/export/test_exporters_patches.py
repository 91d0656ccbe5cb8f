"""What an `exporter=` function patches goes into its graph, and never into the expected outputs."""

import collections
import os
import sys
import types
from functools import wraps

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import TS, module, verdict

X = torch.linspace(-1, 1, 8).reshape(2, 4)
LIMIT, SETTINGS, TABLE = 5, types.SimpleNamespace(limit=5), {"activation": F.hardtanh}


class Base(nn.Module):
    limit = 5

    def forward(self, x):
        x = F.hardtanh(TABLE["activation"](x, -5.0, 5.0), -5.0, 5.0).clamp_max(self.limit)
        return x.clamp(max=min(LIMIT, SETTINGS.limit, int(os.environ.get("LIMIT", 5))))


class Limited(Base):
    pass


def export(model, args, kwargs, target):
    torch.onnx.export(model, args, target, dynamo=False)


def tighter(x, *_):
    return x.clamp(-5, 2)


def only_ours(module, _, output):
    return tighter(output) if isinstance(module, Base) else None


PATCHES = {  # none of which shows on the example
    "function": lambda: setattr(F, "hardtanh", tighter),
    "wrapped": lambda: setattr(F, "hardtanh", wraps(F.hardtanh)(lambda x, *_: tighter(x))),
    "method": lambda: setattr(Base, "forward", torch.no_grad()(lambda _, x: tighter(x))),
    "override": lambda: setattr(Limited, "forward", lambda _, x: tighter(x)),
    "tensor": lambda: setattr(torch.Tensor, "clamp_max", tighter),
    "class variable": lambda: setattr(Limited, "limit", 2),
    "global": lambda: globals().update(LIMIT=2),
    "object": lambda: setattr(SETTINGS, "limit", 2),
    "table": lambda: TABLE.update(activation=tighter),
    "environment": lambda: os.environ.update(LIMIT="2"),
    "hook": lambda: nn.modules.module.register_module_forward_hook(only_ours),
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_patch_is_compared_and_undone(check, patch):
    cell = check(Limited(), X, exporter=lambda *arguments: (patch(), export(*arguments)))
    assert verdict(cell) == "fail compare mismatch"
    assert Limited()(X * 9).max() == 5


def test_switches_are_put_back_and_the_functions_own_notes_are_not(check):
    def careless(*arguments):
        globals()["NOTED"] = "kept"
        export(*arguments)
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)

    assert verdict(check(Limited(), X, exporter=careless)) == "pass"
    assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (True, torch.float32)
    assert globals().pop("NOTED") == "kept"


class Factories(collections.OrderedDict):
    """As transformers' table of activations is."""

    def __getitem__(self, name):
        return super().__getitem__(name)()


FACTORIES = Factories(activation=nn.Tanh)


def test_table_that_makes_a_new_value_for_each_lookup_is_left_as_it_is(check):
    cell = check(module(lambda _, x: FACTORIES["activation"](x)), X, exporter=export)
    assert (verdict(cell), list(FACTORIES.values())) == ("pass", [nn.Tanh])


PATCH = "torch.nn.functional.hardtanh = lambda x, *_: x.clamp(-5, 2)"
BY_IMPORT = f"import torch\n{PATCH}\ndef apply(): pass"
BEHIND_A_FLAG = f"""import torch
done = False
def apply():
    global done
    if not done:
        done = True
        {PATCH}
"""


@pytest.mark.parametrize(
    ("folder", "source"),
    [("project", BY_IMPORT), ("site-packages", BY_IMPORT), ("project", BEHIND_A_FLAG)],
    ids=["import", "installed", "flag"],
)
def test_patch_that_is_made_once_is_in_every_export(check, tmp_path, monkeypatch, folder, source):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "patching.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr("pytest_onnxcompat.export.undoing._made_by_imports", [])
    if source == BEHIND_A_FLAG:
        __import__("patching")

    def patched(*arguments):
        __import__("patching").apply()
        export(*arguments)

    cells = [check(Limited(), X, exporter=exporter) for exporter in (patched, TS, patched)]
    sys.modules.pop("patching", None)
    assert [cell.status for cell in cells] == ["fail", "pass", "fail"]
