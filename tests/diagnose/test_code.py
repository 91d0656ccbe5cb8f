"""The code of each kind of remedy, in a process that cannot import this package."""

import builtins
import pickle
import re
import subprocess
import symtable
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_onnxcompat.core.source import standalone
from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.diagnose.remedies import export_source, of_graph, of_model
from pytest_onnxcompat.diagnose.remedies.code import IMPORTS
from pytest_onnxcompat.graph.writing import save_model
from pytest_onnxcompat.report.account import account
from pytest_onnxcompat.transforms import builtin
from tests.helpers import TS, graph, needs_tvm

pytestmark = pytest.mark.usefixtures("no_reproducer")
X = torch.linspace(-1, 1, 6).reshape(2, 3)
OF_EXPORT = [
    *("no_optimiser", "decomposition", "other_exporter", "no_gradients", "plain_attention"),
    *("float32", "opset", "narrower_axes", "batched_experts", "fixed_sizes", "static_quantisation"),
    *("float64", "no_limits"),
]
OF_GRAPH = ["nodes_in_float32", "nodes_in_float32", "ir_version", "inlining", "folding", "slim"]
PRODUCTION = """
import pickle, runpy, sys
from pathlib import Path

sys.modules["pytest_onnxcompat"] = None
for folder in sorted(Path().glob("job*")):
    code, path = runpy.run_path(str(folder / "remedy.py")), str(folder / "source.onnx")
    call, feed = pickle.loads((folder / "inputs").read_bytes())
    if "export" in code:
        code["export"](*pickle.loads(call), path)
    if "transform" in code:
        code["transform"](path, path := str(folder / "target.onnx"), iter([feed]))
    if "load" in code:
        (folder / "outputs").write_bytes(pickle.dumps(code["load"](path, feed)(feed)))
    (folder / "result").write_text(path)
"""


def best_of(cell):
    [best] = [remedy for remedy in cell.remedies if remedy.is_best] or pytest.fail(account(cell))
    assert best.code, account(cell)
    return best


@pytest.fixture
def production(check, tmp_path):
    """`add` fails a check, and `run` then gives each remedy's graph, by its code alone."""
    folders = []

    class Production:
        def add(self, model, x, backend="ort", kwargs=None, **options):
            (folder := tmp_path / f"job{len(folders)}").mkdir()
            call = cloudpickle.dumps((model, (x,), kwargs or {}))
            options = {"auto_probes": False, "name": folder.name, **options}
            cell = check(model, (x,), kwargs=kwargs, backend=backend, **options)
            (folder / "remedy.py").write_text(best_of(cell).code)
            if "onnx_model" in options:
                onnx.save(options["onnx_model"], folder / "source.onnx")
            elif "def export(" not in best_of(cell).code:
                axes = {"x": {0: "n"}} if "dynamic_shapes" in options else None
                names = {"input_names": ["input"], "dynamic_axes": axes and {"input": axes["x"]}}
                torch.onnx.export(model, (x,), folder / "source.onnx", dynamo=False, **names)
            feed = feed_for(f"{cell.diagnosis.artifacts}/mended.onnx", x)
            (folder / "inputs").write_bytes(pickle.dumps((call, feed)))
            folders.append((folder, cell))
            return best_of(cell)

        def run(self):
            done = subprocess.run(
                [sys.executable, "-c", PRODUCTION], cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            return [(tmp_path / (f / "result").read_text(), cell) for f, cell in folders]

    return Production()


def interface_and_operators(path):
    model = onnx.load(path)
    inputs = [(value.name, value.type) for value in model.graph.input]
    operators = sorted(node.op_type for node in model.graph.node)
    return inputs, operators, model.ir_version, model.opset_import[0].version


def feed_for(path, x):
    [info] = onnx.load(path).graph.input
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    return {info.name: x.float().numpy().astype(dtype)}


def assert_same_as_the_graphs_that_passed(results):
    for path, cell in results:
        mended = f"{cell.diagnosis.artifacts}/mended.onnx"
        assert interface_and_operators(path) == interface_and_operators(mended), cell.model
        _, feed = pickle.loads(path.with_name("inputs").read_bytes())
        outputs = (onnxruntime.InferenceSession(p).run(None, feed)[0] for p in (path, mended))
        np.testing.assert_array_equal(*outputs, cell.model)


def test_every_kind_is_tested_here():
    kinds = {offer.__name__ for of in (of_model, of_graph) for offer, *_ in of.CATALOGUE.kinds}
    assert kinds == {*OF_EXPORT, *OF_GRAPH, "backend_options"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_changes_to_the_export(production, only):
    class Attending(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.config = type("Config", (), {"_attn_implementation": "sdpa"})()

        def set_attn_implementation(self, name):
            self.config._attn_implementation = name

        def forward(self, x, scale=1):
            if torch.jit.is_tracing() and self.config._attn_implementation != "eager":
                raise ValueError("no")
            return super().forward(x) * scale

    class Experts(Attending):
        num_experts = 2

        def set_experts_implementation(self, name):
            self.config._experts_implementation, self.config._attn_implementation = name, "eager"

    def chunked(x):
        padded = x.shape[0] + (32 - x.shape[0] % 32) % 32
        return x.sin() if padded == 32 else x.cos()

    quantised = graph("""g (float[2,3] x) => (float[2,3] y) <float[3,3] w = {1,0,0, 0,1,0, 0,0,1}> {
        q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) y = MatMul(d, w)
    }""")
    same, cosine = nn.Linear(3, 3, bias=False), [Tolerance(min_cosine=0.99)]
    nn.init.eye_(same.weight)

    linear, dynamic = nn.Linear(3, 2), {"dynamic_shapes": ({0: "n"},)}

    def without_gradients(x):
        if torch.is_grad_enabled():
            raise ValueError("no")
        return linear(x)

    def only_traced(x):
        if torch.compiler.is_exporting():
            raise ValueError("no")
        return linear(x)

    remedies = [
        production.add(lambda x: (x.relu() + 1e-8).log(), X, **dynamic),
        production.add(nn.Sequential(nn.Dropout(), nn.LogSigmoid()), X * 50, **dynamic),
        production.add(only_traced, X, **dynamic),
        production.add(without_gradients, X, exporter=TS),
        production.add(Attending(), X, kwargs={"scale": 2}, exporter=TS),
        production.add(nn.Linear(3, 2).bfloat16(), X.bfloat16(), exporter=TS),
        production.add(nn.GELU(), X, "picky", exporter=TS),
        production.add(
            nn.Linear(3, 2), X, dynamic_shapes=({0: "n", 1: "width"},), auto_probes=True
        ),
        production.add(Experts(), X, exporter=TS),
    ]
    only("fixed_sizes static_quantisation float64 narrower_axes no_limits")
    remedies += [
        production.add(nn.Tanh(), X, "works", exporter=TS, **dynamic),
        production.add(same, X, "picky", onnx_model=quantised, tolerances=cosine),
        production.add(lambda x: x.expand(2000, -1).sum(), torch.full([2000], 0.3), exporter=TS),
        production.add(chunked, X[0], auto_probes=True, **dynamic),
    ]
    assert [remedy.kinds[-1] for remedy in remedies] == OF_EXPORT
    assert_same_as_the_graphs_that_passed(production.run())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_changes_to_the_graph(production, only):
    class Norm(nn.Module):
        def forward(self, input):
            return input / (input * 500).square().mean().sqrt()

    layers = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    with torch.no_grad():  # one huge feature takes the whole range of the last layer's input
        layers[1].bias[0], layers[2].weight[:, 0] = 1000, 0
    cosine = {"tolerances": [Tolerance(min_cosine=0.999)], "exporter": TS}
    ranged = (
        """<float z = {0}, float n = {3}, float o = {1}> { r = Range(z, n, o) y = Add(x, r) }"""
    )

    def given(body, rows=2):
        return {"onnx_model": graph(f"g (float[{rows},3] x) => (float[{rows},3] y) {body}")}

    remedies = [
        production.add(layers, X, transform="int8", **cosine),
        production.add(Norm(), X, transform=["slim", "fp16"], exporter=TS),
        production.add(torch.neg, X, "ir9", transform="slim", **given("{ y = Neg(x) }")),
        production.add(F.mish, X, "picky", **given("{ y = Mish(x) }", "n")),
        production.add(lambda x: x + torch.arange(3), X, "picky", **given(ranged)),
    ]
    only("slim")
    remedies.append(production.add(lambda x: x + torch.arange(3), X, "picky", **given(ranged)))
    assert [remedy.kinds[0] for remedy in remedies] == OF_GRAPH
    assert not any("import torch" in remedy.code for remedy in remedies)
    results = production.run()
    assert_same_as_the_graphs_that_passed(results)
    assert "passes on ort (cosine 0.99" in account(results[0][1])


@needs_tvm
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_option_of_the_backend(production):
    class Neighbours(nn.Module):
        def forward(self, input):
            return (input[1:] + input[:-1]).relu()

    options = {"dynamic_shapes": ({0: "n"},), "exporter": TS}
    best = production.add(Neighbours(), X[1], "tvm", **options)
    [(path, cell)] = production.run()
    assert (cell.remedies[0], best.kinds) == (best, ("backend_options",))
    [output] = pickle.loads(path.with_name("outputs").read_bytes())
    np.testing.assert_allclose(output, Neighbours()(X[1]))


def test_export_that_does_not_pass_is_not_given_out(check, only, monkeypatch):
    only("opset")
    monkeypatch.setattr(export_source, "_options", lambda *_: [("dynamo", False)])
    cell = check(nn.GELU(), X, exporter=TS, backend="picky", auto_probes=False)
    [remedy] = cell.remedies
    assert (remedy.change, remedy.works, remedy.code) == ("opset=18", True, None)
    assert "there is no Gelu" in cell.diagnosis.notes[-1]


def test_change_to_the_model_goes_around_an_exporter_of_the_users_own(check):
    def own(model, args, kwargs, target):
        torch.onnx.export(model, args, target, dynamo=False)

    model, names = nn.Linear(3, 2).bfloat16(), {}
    exec(best_of(check(model, X.bfloat16(), exporter=own, auto_probes=False)).code, names)
    assert ("export" in names, model.weight.dtype) == (False, torch.bfloat16)
    with names["changed"](model):
        assert model.weight.dtype == torch.float32


def test_source_has_each_name_once_and_lacks_none():
    names = [name for line in IMPORTS.splitlines() for name in line.partition("import ")[2].split()]
    text = standalone(f"{IMPORTS}EVERYTHING = [{', '.join(n.strip(',') for n in names)}]")
    tables = [symtable.symtable(text, "remedy.py", "exec")]
    for table in tables:
        tables += table.get_children()
    used = {s.get_name() for table in tables for s in table.get_symbols() if s.is_global()}
    defined = re.findall(r"(?m)^(?:def |class )?(\w+)(?:\(| =)", text)
    assert used <= {*tables[0].get_identifiers(), *dir(builtins), "__name__"}
    assert (len(defined), re.findall(r"from (?:\.|pytest)", text)) == (len({*defined}), [])


@pytest.mark.parametrize("name", ["fp16", "int8", "slim", "ir9", "fold", "inlined"])
def test_transform_leaves_the_other_files_of_its_folder_alone(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    feed, options = {"x": np.ones((1, 1024), "float32")}, {"inlined": [["Mish"]]}.get(name, [])
    (mine := tmp_path / "float32.onnx").write_text("mine")
    for value, target in [(3, "1.onnx"), (1, "1.onnx"), (2, "2.onnx")]:
        model = graph("g (float[1,1024] x) => (float[1,512] y) { y = MatMul(x, w) }")
        weight = np.full((1024, 512), value / 1024, "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        source = save_model(model, Path("source.onnx"))
        getattr(builtin, name)(source, Path(target), [feed], *options)
    for value in (1, 2):
        [output] = onnxruntime.InferenceSession(f"{value}.onnx").run(None, feed)
        np.testing.assert_allclose(output, value, rtol=0.02)
    assert mine.read_text() == "mine"
