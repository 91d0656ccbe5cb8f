"""On a large model, a change is first tried on the blamed module or the reduced graph."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.export import graphs
from pytest_onnxcompat.report.account import account
from tests.helpers import TS, module

pytestmark = pytest.mark.usefixtures("no_reproducer")
OPTIONS = {"args": torch.linspace(-1, 1, 6).reshape(2, 3), "exporter": TS, "auto_probes": False}


@pytest.fixture
def exported(monkeypatch):
    """The model of each export, the check's own included."""
    models, write = [], graphs.write_graph

    def noted(reference, folder):
        models.append(reference.request.model)
        return write(reference, folder)

    monkeypatch.setattr("pytest_onnxcompat.pipeline.prepare.write_graph", noted)
    return models


def large(function, layers=100):
    odd = module(lambda self, x: function(x))
    return nn.Sequential(odd, *(nn.LeakyReLU(0.999) for _ in range(layers)))


def tried(cell):
    return [(remedy.change, remedy.works, remedy.tried_only_on) for remedy in cell.remedies]


def test_hopeless_changes_cost_no_export_of_the_whole(check, only, exported):
    only("OPSET FOLD")
    cell = check(model := large(torch.sin), **OPTIONS, opset=18, backend="picky")
    on_module, on_graph = ("opset=20", False, "the module '0'"), "the reduced graph"
    assert tried(cell) == [on_module, ("transform=fold", False, on_graph)]
    assert exported == [model, model[0], model[0]]
    assert "in vain:   tried only on the module '0': opset=20\n" in account(cell)
    assert "           tried only on the reduced graph: fold constants\n" in account(cell)


def test_small_model_is_not_screened(check, only):
    only("OPSET")
    cell = check(large(torch.sin, layers=9), **OPTIONS, opset=18, backend="picky")
    assert tried(cell) == [("opset=20", False, None)]


def test_change_that_passes_on_the_module_must_pass_on_the_whole(check, mend, only):
    only("OPSET")
    cell, _ = mend("picky", model=large(nn.functional.gelu), **OPTIONS)
    assert tried(cell) == [("opset=18", True, None)]
    model = large(nn.functional.gelu).append(module(lambda self, x: x.sin()))
    assert tried(check(model, **OPTIONS, backend="picky")) == [("opset=18", False, None)]


def test_module_that_does_not_show_the_fault_rules_nothing_out(mend, only):
    only("OPSET FIXED")
    shapes = ({0: "n"},)
    cell, _ = mend("works", model=large(torch.tanh), **OPTIONS, opset=18, dynamic_shapes=shapes)
    assert tried(cell) == [("opset=20", False, None), ("dynamic_shapes=None", True, None)]


def test_error_that_shrinks_in_the_module_may_vanish_in_the_whole(mend, only):
    only("FOLD OPSET")
    model = large(torch.sin).append(module(lambda self, x: x / 5000 + 1))
    cell, _ = mend("overshoots", model=model, **OPTIONS, opset=18)
    assert tried(cell) == [("transform=fold", False, "the reduced graph"), ("opset=20", True, None)]
