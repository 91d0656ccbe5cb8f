"""A reused export must be, byte for byte, what exporting today's model would write."""

import contextlib
import inspect
import itertools
import random
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from pytest_onnxcompat.cache.disk import EngineCache, graph_digest
from pytest_onnxcompat.core.machine import gc_paused
from pytest_onnxcompat.core.result import StageError
from pytest_onnxcompat.export.graphs import write_graph
from pytest_onnxcompat.export.messages import quietly
from pytest_onnxcompat.export.reuse import NotReusable, cached, capture, patches, self_check
from pytest_onnxcompat.export.reuse import toolchain as toolchain_module
from pytest_onnxcompat.export.reuse.patches import check_not_customised
from pytest_onnxcompat.export.reuse.toolchain import toolchain
from pytest_onnxcompat.model.reference import Reference
from pytest_onnxcompat.model.request import ExportSettings, Request

X = torch.arange(12.0).reshape(3, 4).clone()  # a view would add a symbol for its base
SOURCE = """{padding}
import torch
from torch import nn

TABLE = torch.tensor({table})

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.{layer} = nn.Linear(4, 4)
        self.{layer}.weight.data[0, 0] = {weight}
        self.register_buffer("shift", torch.full((4,), {shift}), persistent=False)

    def forward(self, x):
        y = self.{layer}(x) + self.shift{gap}
        y = y.clamp(max={limit}) * TABLE
        if torch.onnx.is_in_onnx_export():
            y = y + {only_exported}
        return {mean}
"""
# All but the first three change the graph, and several leave eager torch's outputs as they are.
EDITS = {
    "padding": ["", "\n\n# moved"],
    "gap": ["", "\n"],
    "nothing": [0, 1],
    "table": [[1.0, 2, 3, 4], [1.0, 2, 3, 5]],
    "layer": ["first", "second"],
    "weight": [0.0, -0.0],
    "shift": [1.0, 2.0],
    "limit": [1e6, 1e7],
    "only_exported": [1, 2],
    "mean": ["y.mean(0)", "torch.stack(y.unbind(0)).mean(0)"],
    "columns": [None, Dim.AUTO],
    "opset": [None, 18],
    "optimize": [True, False],
}


@pytest.fixture
def cache(tmp_path):
    return EngineCache(tmp_path / "cache")


@pytest.fixture
def exported(tmp_path, cache):
    numbers = itertools.count()

    def exported(model, args=(X,), shapes=None, opset=None, cache=cache, **options):
        folder = tmp_path / f"export{next(numbers)}"
        folder.mkdir()
        settings = ExportSettings("dynamo", opset, options, cache=cache)
        reference = Reference(Request(model, args, None, shapes, settings), 0)
        return write_graph(reference, folder)

    return exported


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def test_seeded_edits_each_equal_the_users_own_export(tmp_path, exported):
    order = random.Random(0).sample(list(EDITS), len(EDITS))
    chosen = {name: values[0] for name, values in EDITS.items()}
    (own := tmp_path / "own" / "model.onnx").parent.mkdir()
    reused = set()
    for step, edit in enumerate([None, *order]):
        if edit:
            chosen[edit] = EDITS[edit][1]
        (source := tmp_path / f"net{step}.py").write_text(SOURCE.format(**chosen))
        build, shapes = (
            runpy.run_path(str(source))["Net"],
            {"x": {0: Dim.AUTO, 1: chosen["columns"]}},
        )
        options = {"optimize": chosen["optimize"], "input_names": ["x"], "output_names": ["y"]}
        written = exported(build(), (X,), shapes, chosen["opset"], **options)
        if not written.is_reused and edit not in (None, order[-1]):
            continue  # it is fresh, and the last step has all the edits in it
        with quietly(), gc_paused():
            options.update(dynamic_shapes=shapes, opset_version=chosen["opset"], verbose=False)
            torch.onnx.export(build().eval(), (X,), own, **options)
        assert files(written.path) == files(own), edit
        assert source.name.encode() in own.read_bytes()
        if written.is_reused:
            reused.add(edit)
    assert reused == {"padding", "gap", "nothing"}


def test_axis_keeps_todays_name(exported):
    for axis in ("batch", "rows", Dim("items"), Dim("items", max=9)):
        written = exported(nn.ReLU(), shapes=({0: axis},))
        [value] = onnx.load(written.path).graph.input
        assert value.type.tensor_type.shape.dim[0].dim_param == getattr(axis, "__name__", axis)
        assert not written.is_reused


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layer_does_not_depend_on_earlier_exports(exported, cache, kind):
    args = (torch.ones(3, 2, 4),)
    exported(kind(4, 5), args, cache=None)
    for folder in (None, cache):
        written = exported(kind(4, 6), args, ({0: "time"},), cache=folder)
        [sequence] = onnx.load(written.path).graph.input
        assert sequence.type.tensor_type.shape.dim[0].dim_param == "time"


def test_line_that_was_split_is_exported_again(exported):
    class Joined(nn.Module):
        def forward(self, x):
            return x.sin().cos()

    def forward(self, x):
        y = x.sin()
        return y.cos()

    exported(Joined())
    Joined.forward = forward
    written = exported(Joined())
    assert not written.is_reused
    assert b"y = x.sin()" in written.path.read_bytes()


def test_edit_inside_a_branch_is_seen(exported):
    class Branching(nn.Module):
        factor = 2

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * self.factor, (x,))

    first, again = exported(Branching()), exported(Branching())
    Branching.factor = 3
    assert (again.is_reused, exported(Branching()).is_reused) == (True, False)
    assert graph_digest(again.path) == graph_digest(first.path)  # torch numbers its own frames


def test_what_an_export_found_out_is_kept(exported):
    class Narrow(nn.Module):
        def forward(self, x):
            return (x + torch.ones(8, 4)[: x.shape[0]]).mean(1).sin() if x.shape[0] < 8 else x

    options = {"shapes": {"x": {0: "n"}}, "output_names": ["mean"]}
    first, again = exported(Narrow(), **options), exported(Narrow(), **options)
    assert first.limits.narrowed or first.limits.unchecked
    assert again == first._replace(path=again.path, is_reused=True)


def test_custom_translation_is_never_reused(exported):
    from onnxscript import opset18 as op

    def translation_to(name):
        return lambda x: getattr(op, name)(x)

    for name in ("Cos", "Tan"):
        table = {torch.ops.aten.relu.default: translation_to(name)}
        written = exported(nn.ReLU(), custom_translation_table=table)
        assert [node.op_type for node in onnx.load(written.path).graph.node] == [name]
        assert "custom_translation_table" in written.why_not_reusable


def test_operator_that_is_decomposed_by_the_users_code_is_never_reused(exported):
    class Custom(nn.Module):
        def forward(self, x):
            return torch.ops.reuse_test.wave(x)

    library, wave = torch.library.Library("reuse_test", "DEF"), [torch.sin]
    library.define("wave(Tensor x) -> Tensor")
    library.impl("wave", lambda x: wave[0](x), "CompositeImplicitAutograd")
    exported(Custom())
    wave[0] = torch.cos
    written = exported(Custom())
    assert [node.op_type for node in onnx.load(written.path).graph.node] == ["Cos"]
    assert "reuse_test.wave" in written.why_not_reusable


@pytest.mark.parametrize("through_a_function", [False, True])
def test_users_kernel_for_one_of_torchs_operators_prevents_reuse(exported, through_a_function):
    library = torch.library.Library("aten", "IMPL")
    try:
        if through_a_function:
            torch.library.impl("aten::hardshrink", "XLA", torch.sin, lib=library)
        else:
            library.impl("hardshrink", torch.sin, "XLA")
        assert "aten/hardshrink/XLA" in exported(nn.ReLU()).why_not_reusable
    finally:
        library._destroy()
    assert exported(nn.ReLU()).why_not_reusable is None


def is_customised():
    try:
        check_not_customised()
    except NotReusable:
        return True
    return False


def without(table, key):
    return mock.patch.dict(table, {k: v for k, v in table.items() if k != key}, clear=True)


@contextlib.contextmanager
def assigned(function, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, name, value)
        yield


def exporter_patches():
    import onnxscript.rewriter
    from onnxscript.function_libs.torch_lib.registration import default_registry
    from onnxscript.optimizer import _constant_folding as folding
    from torch.onnx._internal.exporter._torchlib import _torchlib_registry

    def mine(*args):
        pass

    table, shrink = torch._decomp.decomposition_table, torch.ops.aten.hardshrink.default
    rules, where = onnxscript.rewriter._DEFAULT_REWRITE_RULES, torch.where
    [relu], [sine] = (default_registry[f"aten::{name}"].overloads for name in ("relu", "sin"))
    optimise = onnxscript.optimizer.optimize_ir
    return {
        "method": mock.patch.object(torch.onnx.ONNXProgram, "optimize", mine),
        "mock": mock.patch("onnxscript.optimizer.optimize_ir"),
        "decomposition": mock.patch.dict(table, {shrink: mine}),
        "dropped decomposition": without(table, shrink),
        "what it calls": mock.patch("torch.where", lambda *args: where(*args)),
        "torch's for torch's": mock.patch("torch.where", torch.lerp),
        "translation": mock.patch.object(relu, "func", mine),
        "another's translation": mock.patch.object(relu, "func", sine.func),
        "torch's translation": mock.patch.object(
            _torchlib_registry._registry[0], "onnx_function", mine
        ),
        "dropped rule": mock.patch("onnxscript.rewriter._DEFAULT_REWRITE_RULES", rules[1:]),
        "dropped folding": without(folding.registry.op_evaluators, ("", "Cast")),
        "limit": mock.patch.object(folding, "DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT", 1),
        "code": assigned(optimise, "__code__", mine.__code__),
        "defaults": assigned(optimise, "__defaults__", (0,)),
        "keyword default": mock.patch.dict(optimise.__kwdefaults__, inline=False),
        "default opset": mock.patch("torch.onnx._constants.ONNX_DEFAULT_OPSET", 19),
        "function mode": torch.device("cpu"),
        "private helper": mock.patch("torch._higher_order_ops.utils.unique_graph_id", mine),
        "setting": torch._dynamo.config.patch(specialize_float=True),
        "no gradients": torch.no_grad(),
        "environment": mock.patch.dict("os.environ", TORCHLIB_SOME_SWITCH="1"),
    }


def test_patched_exporter_is_told_from_the_original(exported):
    exported(nn.ReLU())
    original = toolchain()
    for name, patch in exporter_patches().items():
        with patch:
            assert is_customised() or toolchain() != original, name
        assert not is_customised(), name
    assert exported(nn.ReLU()).is_reused


def test_what_the_exporter_changes_by_itself_is_no_patch(exported, monkeypatch):
    from onnxscript import rewriter

    exported(nn.ReLU())
    with patches.noting_own_changes():
        monkeypatch.setattr(rewriter, "FILLED_AT_FIRST_USE", [1], raising=False)
    assert exported(nn.ReLU()).is_reused
    rewriter.FILLED_AT_FIRST_USE.append(2)
    assert not exported(nn.ReLU()).is_reused


def test_workaround_that_is_taken_out_is_missed(exported):
    class Shifted(nn.Module):
        def forward(self, x):
            return x.sin() + 1e-9

    def operators():
        return [node.op_type for node in onnx.load(exported(Shifted()).path).graph.node]

    from onnxscript import rewriter

    with mock.patch.object(
        rewriter, "_DEFAULT_REWRITE_RULES", rewriter._DEFAULT_REWRITE_RULES[-1:]
    ):
        assert operators() == ["Sin", "Add"]
    assert operators() == ["Sin"]


def test_edited_patch_that_only_a_decomposition_calls_is_seen(exported):
    def operators(where):
        with mock.patch("torch.where", where):
            return {node.op_type for node in onnx.load(exported(nn.Hardshrink()).path).graph.node}

    assert "Sin" in operators(lambda _, zero, x: x.sin())
    assert "Cos" in operators(lambda _, zero, x: x.cos())


@pytest.mark.slow
def test_transformers_model_is_reused_by_another_process(project):
    """The second never imports the translator, and the key must not depend on that."""
    pytest.importorskip("transformers")
    project.tests("""
        import sys
        from transformers.models.bert.modeling_bert import BertConfig, BertIntermediate

        @pytest.mark.parametrize("width", [4, 5])
        def test_layer(onnx_compat, width):
            model = BertIntermediate(BertConfig(hidden_size=3, intermediate_size=width))
            cell = onnx_compat.check(model, (X,), auto_probes=False)
            assert cell.export_reused != ("onnxscript" in sys.modules)
    """)
    for is_reused in (False, True):
        result = project.run(subprocess=True)
        result.assert_outcomes(passed=2)
        assert [cell["export_reused"] for cell in result.cells.values()] == [is_reused] * 2


@pytest.mark.slow
def test_diagnosis_does_not_keep_later_tests_from_being_reused(project):
    project.tests("""
        def test_fails(onnx_compat):
            onnx_compat.check(torch.nn.LogSigmoid(), X - 50, auto_probes=False)

        def test_passes(onnx_compat):
            onnx_compat.check(torch.nn.ReLU(), X, auto_probes=False)
    """)
    for is_reused in (False, True):
        cells = project.run("--onnx-diagnose=60", subprocess=True).cells.values()
        assert [cell["export_reused"] for cell in cells] == [is_reused] * 2
        assert any(cell["remedies"] for cell in cells)


# The private names that reuse needs, as docs/architecture.md counts them.
NEEDED = ["CAPTURE_STRATEGIES", "set_onnx_exporting_flag", "_decomp", "_refs"]
NEEDED += ["_impls", "_dispatch_dump", "_len_torch_dispatch_stack"]
# These only say what need not be watched. If one is moved, more is watched than is necessary.
EXEMPTED = {"_dynamo", "_inductor", "_native", "_vendor", "torchscript_exporter"}
EXEMPTED |= {"_matcher", "_target_pattern", "_pt_onnx_signature"}


@pytest.mark.slow
def test_pieces_do_not_keep_later_tests_from_being_reused(project):
    project.tests("""
        @pytest.mark.parametrize("layer", [torch.nn.GELU, torch.nn.Tanh])
        def test_it(onnx_compat, layer):
            onnx_compat.check(layer(), torch.linspace(-2, 2, 9))
    """)
    runs = [project.run(subprocess=True) for _ in range(2)]
    reused = [[cell["export_reused"] for cell in run.cells.values()] for run in runs]
    assert reused == [[False, False], [True, True]]


def test_no_other_private_name_is_used():
    source = "".join(file.read_text() for file in Path(cached.__file__).parent.glob("*.py"))
    # An import counts as the name that it brings, and a dotted name as its last part.
    imported = re.findall(r"from torch\S*\._\S+ import (\w+)", source)
    rest = re.sub(r"from \S+ import|self\.\w+", "", source)
    dotted = re.findall(r'\w\._[a-zA-Z][\w.]*\w|"_[a-z]\w*', rest)
    names = {name.lstrip('"').rpartition(".")[2] for name in dotted}
    assert {*imported, *names} - {"_operator"} == {*NEEDED, *EXEMPTED}  # that one is Python's


@pytest.mark.parametrize("name", NEEDED)
def test_private_name_that_torch_has_moved_turns_reuse_off(exported, monkeypatch, name):
    """Only we miss the name, since torch would have changed its own uses of it."""
    for module in (capture, patches):
        moved = Path(module.__file__).read_text().replace(name, f"{name}_moved")
        exec(moved, namespace := {"__name__": module.__name__, "__package__": module.__package__})
        for user in (cached, toolchain_module):
            for function in {"capture", "check_not_customised", "exporters_state"} & {*vars(user)}:
                monkeypatch.setattr(user, function, namespace.get(function, vars(user)[function]))
    library = torch.library.Library("aten", "IMPL")
    try:
        if name == "_dispatch_dump":  # which is only asked about such a kernel
            library.impl("hardshrink", torch.sin, "XLA")
        written = exported(nn.ReLU())
    finally:
        library._destroy()
    assert f"{name}_moved" in written.why_not_reusable
    assert [node.op_type for node in onnx.load(written.path).graph.node] == ["Relu"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """That of a user whose installation has not been checked yet."""
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    return home


def test_torch_that_captures_otherwise_is_found_out(exported, monkeypatch, home):
    def plain_capture(model, args, options):  # which the model can tell from the exporter's
        shapes = {**options["dynamic_shapes"], "x": {0: Dim.AUTO}}
        return torch.export.export(model, args, options["kwargs"], dynamic_shapes=shapes)

    monkeypatch.setattr(self_check, "capture", plain_capture)
    monkeypatch.setattr(
        self_check, "_are_both_ways_alike", self_check._are_both_ways_alike.__wrapped__
    )
    written = exported(nn.ReLU())
    assert "capturing and translating apart" in written.why_not_reusable
    assert onnx.load(written.path).graph.node
    assert not [*home.iterdir()]


def test_installation_is_checked_once_for_all_projects(tmp_path, monkeypatch, home):
    monkeypatch.setattr(self_check, "_are_both_ways_alike", compare := mock.Mock())
    for project in ("one", "another"):
        self_check.check_installation(EngineCache(tmp_path / project))
    shutil.rmtree(home)  # as on a runner that has restored only the project's cache
    self_check.check_installation(EngineCache(tmp_path / "another"))
    assert compare.call_count == 1
    assert not home.exists()
    monkeypatch.setattr(self_check, "installation", lambda: "another torch")
    self_check.check_installation(EngineCache(tmp_path / "another"))
    assert compare.call_count == 2


@pytest.mark.filterwarnings("error")
def test_home_that_cannot_be_written_to_does_no_harm(cache, monkeypatch, home):
    monkeypatch.setattr(self_check, "_are_both_ways_alike", lambda: True)
    (home / ".cache").touch()
    self_check.check_installation(cache)
    monkeypatch.setattr(Path, "expanduser", mock.Mock(side_effect=RuntimeError("no home")))
    self_check.check_installation(cache)
    assert len([*cache.folder.iterdir()]) == 1


def test_summary_says_why_reuse_is_off(project):
    project.tests("""
        def test_net(onnx_compat):
            onnx_compat.check(nn.ReLU(), (X,), auto_probes=False, export_options={"report": False})
    """)
    assert "1 export cannot be reused: export_options has 'report'" in project.run().text


def test_damaged_entry_is_replaced(exported, cache):
    model = nn.Linear(4, 999)
    first = exported(model)
    entry = max(cache.folder.glob("*.engine"), key=lambda path: path.stat().st_size)
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    second, third = exported(model), exported(model)
    assert (second.is_reused, third.is_reused) == (False, True)
    assert files(first.path) == files(second.path) == files(third.path)


def test_failure_reads_the_same_with_a_cache(exported, cache):
    def faults(cache):
        with pytest.raises(StageError) as error:
            exported(lambda x: x if x.sum() > 0 else -x, cache=cache)
        return error.value.faults

    assert faults(cache) == faults(None)
    assert len([*cache.folder.glob("*.engine")]) == 1  # that of the self-check


@pytest.fixture
def translations():
    """One entry for each export that no remembered failure has ended."""
    calls, export = [], cached._reuse_or_translate

    def counted(*args):
        calls.append(args)
        return export(*args)

    with mock.patch.object(cached, "_reuse_or_translate", counted):
        yield calls


def faults_of(exported, model, **options):
    with pytest.raises(StageError) as error:
        exported(model, **options)
    return error.value.faults


def test_failed_translation_is_remembered_for_the_same_program_and_lines(exported, translations):
    class Model(nn.Module):
        def forward(self, x):
            return x.digamma()

    def forward(self, x):
        return x.digamma()

    model = Model()
    first = faults_of(exported, model)
    assert first == faults_of(exported, model) == faults_of(exported, model, cache=None)
    assert ("digamma" in first[0].operator, len(translations)) == (True, 1)
    Model.forward = forward
    assert faults_of(exported, model)[0].source != first[0].source
    assert faults_of(exported, model, opset=18)
    assert len(translations) == 3


@pytest.mark.parametrize("trouble", [Path(__file__, "none").read_text, lambda: 1 / 0])
def test_passing_trouble_is_not_remembered(exported, trouble):
    def interrupt(frame, event, _):  # as a signal's handler might, deep inside the translation
        if frame.f_code.co_name == "_handle_call_function_node_with_lowering":
            trouble()

    exported(nn.Tanh())  # for the self-check
    tracer = sys.gettrace()
    sys.settrace(interrupt)
    try:
        assert faults_of(exported, nn.ReLU())
    finally:
        sys.settrace(tracer)
    assert exported(nn.ReLU()).path.exists()


def test_wrapped_compile_keeps_reuse_unless_the_translation_calls_it(exported):
    def wrapper(*args, compile=torch.compile, **kwargs):  # as lightning leaves one
        return compile(*args, **kwargs)

    def compiling(*args, translate=cached._reuse_or_translate):
        def call(*own):
            torch.compile(abs, disable=True)
            return args[4](*own)

        return translate(*args[:4], call, *args[5:])

    with mock.patch("torch.compile", wrapper):
        assert [exported(nn.ReLU()).is_reused for _ in range(2)] == [False, True]
        assert torch.compile is wrapper
        with mock.patch.object(cached, "_reuse_or_translate", compiling):
            _, second = exported(nn.Tanh()), exported(nn.Tanh())
    assert not second.is_reused
    assert {"torch.compile", __name__} <= set(second.why_not_reusable.split())


def test_patch_that_prevents_reuse_is_named(exported):
    with mock.patch("torch.where", lambda *args, where=torch.where: where(*args)):
        assert {"torch.where", __name__} <= set(exported(nn.ReLU()).why_not_reusable.split())


def test_unwritable_cache_only_warns(tmp_path, exported, cache):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="could not write"):
        written = exported(nn.ReLU(), cache=replace(cache, folder=tmp_path / "file" / "cache"))
    assert onnx.load(written.path).graph.node


def test_second_run_says_so_and_diagnoses_todays_line(project):
    source = """
        class Net(nn.Module):
            def forward(self, x):
                y = x.relu()
                return y + 1 if torch.onnx.is_in_onnx_export() else y + 2

        def test_net(onnx_compat):
            onnx_compat.check(Net(), (X,), auto_probes=False)
    """

    def run(padding, *options):
        project.tests(padding + source)
        result = project.run("--onnx-diagnose=auto", *options)
        return result.cells["test_net", "ort"], result.text

    first, _ = run("")
    again, text = run("\n" * 5)
    fresh, fresh_text = run("\n" * 5, "--onnx-cache=off")
    assert [cell["export_reused"] for cell in (first, again, fresh)] == [False, True, False]
    assert again["status"] == "fail"
    assert first["diagnosis"] != again["diagnosis"] == fresh["diagnosis"]
    assert "1 export reused from the cache" in text
    assert "reused from" not in fresh_text


def test_later_exports_do_not_parse_onnxscript_again(exported):
    from onnxscript import TracedOnnxFunction

    own = TracedOnnxFunction.function_ir
    first = exported(nn.GELU(), cache=None)
    with mock.patch("inspect.getclosurevars", wraps=inspect.getclosurevars) as parsing:
        again = exported(nn.GELU(), cache=None)
        assert not parsing.called
        with quietly():
            torch.onnx.export(nn.GELU().eval(), (X,))
        assert parsing.call_count > 100  # or onnxscript has been mended, and ours can go
    assert files(again.path) == files(first.path)
    assert TracedOnnxFunction.function_ir is own
