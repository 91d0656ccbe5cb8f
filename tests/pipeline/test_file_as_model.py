"""`check("model.onnx")`, and `check("deployed.onnx", onnx_model="new.onnx")`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.core.tolerance import Tolerance
from tests.harness import open_resources
from tests.helpers import graph, module, verdict
from tests.pieces.kernels import WrongAbove

RANDOM = np.random.default_rng(0)
TABLE, PLACES = (RANDOM.normal(size=(rows, 4)).astype("f") for rows in (1000, 40))
WEIGHT = RANDOM.normal(size=(4, 4)).astype("f")
ENCODER = """g (int64[batch,length] ids, int64[batch,length] keep) => (float[batch,length,4] y)
<int64 zero = {0}, int64 one = {1}, int64[1] middle = {1}, float fill = {-1e9}> {
    shape = Shape(ids)
    length = Gather(shape, one)
    positions = Range(zero, length, one)
    words = Gather(table, ids)
    places = Gather(position_table, positions)
    h = Add(words, places)
    turned = Transpose<perm=[0,2,1]>(h)
    scores = MatMul(h, turned)
    flags = Cast<to=9>(keep)
    keys = Unsqueeze(flags, middle)
    masked = Where(keys, scores, fill)
    shares = Softmax<axis=-1>(masked)
    mixed = MatMul(shares, h)
    y = Tanh(mixed)
}"""
NORMED = """g (float[n,4] x) => (float[n,4] y) <int64[1] last = {1}, float epsilon = {1e-8}> {
    h = MatMul(x, w)
    positive = Softplus(h)
    cut = LeakyRelu<alpha=0.0>(h)
    total = ReduceSum(positive, last)
    safe = Add(total, epsilon)
    y = Div(cut, safe)
}"""
NOISY = """g (float[n,4] x) => (float[n,4] y) <float scale = {0.5}> {
    noise = RandomNormalLike(x)
    scaled = Mul(noise, scale)
    y = Add(x, scaled)
}"""


@pytest.fixture
def save(tmp_path):
    def save(text, opset=20, **weights):
        weights = {"table": TABLE, "position_table": PLACES, "w": WEIGHT, **weights}
        model, path = graph(text, opset), tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
        read = {name for node in model.graph.node for name in node.input}
        for node in model.graph.node:
            node.name = f"to_{node.output[0]}"
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in weights.items() if name in read
        )
        onnx.save(model, path)
        return path

    return save


@pytest.fixture(scope="module")
def diagnosing():
    with open_resources(diagnose_seconds=60) as resources:
        yield resources


def goals(cell):
    return {goal.goal: goal.state for goal in cell.goals}


def probes(cell):
    return {output.probe for output in cell.outputs}


def test_inputs_are_read_from_the_graph(check, save):
    cell = check(save(ENCODER))
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert {"padded on the right", "length=40", "batch=1"} <= probes(cell)
    assert goals(cell)["'ids' at 999, an end of its table"] == "met"
    assert goals(cell)["negative values in 'ids'"] == "ruled out"
    assert "the expected outputs are those of the ONNX reference" in cell.notes


def zeroed(table, rows):
    return np.where(np.isin(np.arange(len(table)), rows)[:, None], 0, table).astype("f")


@pytest.mark.parametrize(
    ("change", "weights"),
    [
        (("", ""), {"table": zeroed(TABLE, range(2, 1000))}),
        (("", ""), {"table": zeroed(TABLE, [999])}),
        (("", ""), {"table": zeroed(TABLE, [617])}),
        (("", ""), {"table": np.concatenate([zeroed(TABLE, [617]), TABLE[:5]])}),
        (("", ""), {"position_table": zeroed(PLACES, [39])}),
        (("Where(keys, scores, fill)", "Where(keys, scores, scores)"), {}),
    ],
    ids=["most rows", "last row", "one row", "grown table", "last position", "mask"],
)
def test_change_that_the_example_hides_fails(check, save, change, weights):
    ids = np.array([[0, 1, 1, 0]])
    new = save(ENCODER.replace(*change), **weights)
    assert verdict(check(save(ENCODER), (ids,), onnx_model=new)) == "fail compare mismatch"


CLASSIFIER = """g (float[n,4] x) => (int64[n] y) <float half = {0.5}> {
    squashed = Tanh(x)
    scaled = Mul(squashed, half)
    scores = Gemm<beta=1.0>(scaled, w, bias)
    y = ArgMax<axis=1, keepdims=0>(scores)
}"""
BIAS = np.array([0, 0, 0, -20], "f")  # the last class wins on no probe


@pytest.mark.parametrize(
    ("change", "weights", "said"),
    [
        (("", ""), {"bias": BIAS * 2}, "'bias'"),
        (("", ""), {"w": WEIGHT * np.array([1, 1, 1, -1], "f")}, "'w'"),
        (("beta=1.0", "beta=2.0"), {}, "beta"),
        (("beta=1.0", "transA=0"), {"bias": BIAS * 2}, "'bias'"),
        (("", ""), {"w": WEIGHT[:, [0, 1, 2, 3, 3]], "bias": BIAS[[0, 1, 2, 3, 3]]}, "'w'"),
    ],
)
def test_edit_that_no_probe_shows_gets_a_star(check, save, change, weights, said):
    old = save(CLASSIFIER, bias=BIAS)
    new = save(CLASSIFIER.replace(*change), **{"bias": BIAS, **weights})
    cell = check(old, onnx_model=new)
    assert verdict(cell) == "pass"
    assert said in cell.unchecked[0]


def test_edited_list_of_classes_gets_a_star(check, save):
    text = CLASSIFIER.replace("y = ArgMax", "kept = Gather<axis=1>(scores, keep)\ny = ArgMax")
    text, weights = text.replace("(scores)", "(kept)"), {"w": WEIGHT[:, [0, 1, 2, 3, 0]]}
    weights["bias"] = np.array([0, 0, 0, -20, -20], "f")
    old, new = (save(text, keep=np.array([0, 1, 2, last]), **weights) for last in (3, 4))
    cell = check(old, onnx_model=new)
    assert (verdict(cell), "'keep'" in cell.unchecked[0]) == ("pass", True)


@pytest.mark.parametrize(("gain", "expected"), [(1, "pass"), (1.2, "fail compare mismatch")])
def test_float32_file_is_not_blamed_for_the_rounding_of_a_float16_one(check, save, gain, expected):
    halved = """g (float[n,4] x) => (float[n,4] y) {
        low = Cast<to=10>(x)
        h = MatMul(low, w)
        y = Cast<to=1>(h)
    }"""
    exact = save("g (float[n,4] x) => (float[n,4] y) {y = MatMul(x, w)}", w=WEIGHT * gain)
    assert verdict(check(save(halved, w=WEIGHT.astype("e")), onnx_model=exact)) == expected


@pytest.mark.parametrize(("clipped", "expected"), [("y", "fail compare mismatch"), ("z", "pass")])
def test_old_file_with_16_bits_still_gets_large_values(check, save, clipped, expected):
    head, limits = "g (float[2,8] x) => (float[2,8] y, float[2,8] z)", np.array([-20, 20], "f")
    old = save(f"{head} {{y = Neg(x) low = Cast<to=10>(x) h = Abs(low) z = Cast<to=1>(h)}}")
    y, z = ("cut" if name == clipped else "x" for name in "yz")
    body = f"cut = Clip(x, least, most) y = Neg({y}) z = Abs({z})"
    cell = check(old, onnx_model=save(f"{head} {{{body}}}", least=limits[0], most=limits[1]))
    assert verdict(cell) == expected, cell.message
    assert any("larger values" in star for star in cell.unchecked) == (clipped == "z")


@pytest.mark.parametrize(("last", "stars"), [("Clip(h, least, most)", 0), ("Relu(h)", 1)])
def test_edit_is_found_behind_the_casts_of_a_conversion(check, save, last, stars):
    head = "g (float[n,4] x) => (float[n,4] y)"
    values = {"w": WEIGHT / 9, "eps": np.float32(1e-12), "least": 0, "most": 60}
    body = "m = MatMul({}, w) h = Add(m, eps) {} = {}"
    old = f"{head} {{{body.format('x', 'y', 'Clip(h, least, most)')}}}"
    new = f"{head} {{low = Cast<to=10>(x) {body.format('low', 'z', last)} y = Cast<to=1>(z)}}"
    old, new = (
        save(text, **{name: np.array(value, dtype) for name, value in own.items()})
        for text, dtype, own in ((old, "f", values), (new, "e", values | {"eps": 1e-7}))
    )
    cell = check(old, onnx_model=new)
    assert (verdict(cell), ["was Clip" in s for s in cell.unchecked]) == ("pass", [True] * stars)


@pytest.mark.parametrize("is_old_halved", [False, True])
def test_float16_rounding_that_a_probe_magnifies_is_no_failure(check, save, is_old_halved):
    text = """g (float[n,2] x) => (float[n,2] y) {{
        low = Cast<to={}>(x)
        angle = MatMul(low, w)
        wave = Sin(angle)
        y = Cast<to=1>(wave)
    }}"""
    weights = np.array([[100.02, 0], [1, 2]])  # float16 rounds the first, which the example skips
    pair = [save(text.format(to), w=weights.astype(dtype)) for to, dtype in ((1, "f"), (10, "e"))]
    old, new = pair[::-1] if is_old_halved else pair
    cell = check(old, (np.array([[0, -1], [0, 0.5], [0, 1]], "f"),), onnx_model=new)
    assert (verdict(cell), any("float16" in star for star in cell.unchecked)) == ("pass", True)


def test_small_float16_fault_that_rounding_does_not_explain_fails(check, save):
    head = "g (float[2,n] x) => (float[2,n] y)"
    old = save(f"{head} {{y = Tanh(x)}}")
    body = "low = Cast<to=10>(x) bent = LeakyRelu<alpha=1.08>(low) z = Tanh(bent) y = Cast<to=1>(z)"
    cell = check(
        old,
        (np.linspace(0, 2, 6, dtype="f").reshape(2, 3),),
        onnx_model=save(f"{head} {{{body}}}"),
        ranges={"x": (-2, 2)},
    )
    assert verdict(cell) == "fail compare mismatch"


def test_masked_positions_may_be_the_answer(check, save):
    text = """g (float[n,t,4] x, int64[n,t] mask) => (float[n,t,4] y) {
        column = Unsqueeze(mask, last)
        is_known = Cast<to=9>(column)
        low = Cast<to=10>(x)
        filled = Where(is_known, low, token)
        y = Cast<to=1>(filled)
    }"""
    old, new = (save(text, last=np.array([2]), token=np.ones(4, "e") * n) for n in (1, 1.005))
    assert any("padding" in star for star in check(old, onnx_model=new).unchecked)
    example = (np.arange(32, dtype="f").reshape(2, 4, 4) / 9, np.array([[1] * 4, [1, 0, 1, 1]]))
    assert not any("padding" in star for star in check(old, example, onnx_model=new).unchecked)
    wrong = save(text, last=np.array([2]), token=np.ones(4, "e") * -5)
    assert verdict(check(old, example, onnx_model=wrong)) == "fail compare mismatch"


def test_edit_behind_a_unit_that_never_fired_gets_a_star(check, save):
    text = """g (float[n,4] x) => (float[n,4] y) {
        squashed = Tanh(x)
        h = Gemm(squashed, w, bias)
        fired = Relu(h)
        y = MatMul(fired, last)
    }"""
    old, new = (save(text, bias=BIAS, last=last) for last in (WEIGHT, zeroed(WEIGHT, [3])))
    cell = check(old, onnx_model=new)
    assert (verdict(cell), ["'last'" in star for star in cell.unchecked]) == ("pass", [True])


def test_same_arithmetic_in_other_words_is_no_edit(check, save):
    old = save(CLASSIFIER, bias=BIAS)
    divided = CLASSIFIER.replace("0.5", "2").replace("Mul", "Div")
    folded = CLASSIFIER.replace("Gemm<beta=1.0>(scaled", "Gemm<beta=1.0>(squashed")
    for new in (
        save(divided, bias=BIAS),
        save(folded, bias=BIAS, w=WEIGHT / 2),
        save(CLASSIFIER, bias=BIAS, w=np.nextafter(WEIGHT, 9)),
    ):
        cell = check(old, onnx_model=new)
        assert (verdict(cell), cell.unchecked) == ("pass", ())


@pytest.mark.parametrize("flag", [True, False])
def test_flag_is_tried_both_ways(check, save, flag):
    text = "g (float[n,4] x, bool on) => (float[n,4] y) {a = Abs(x) b = Neg(x) y = Where(on, a, b)}"
    wrong = text.replace("Where(on, a, b)", "Where(on, a, x)" if flag else "Where(on, x, b)")
    cell = check(save(text), kwargs={"on": np.array(flag)}, onnx_model=save(wrong))
    assert verdict(cell) == "fail compare mismatch"


def test_numbers_that_are_tested_for_zero_are_no_mask(check, save):
    text = """g (float[n,4] x) => (float[n,4] y) <float zero = {0}, float usual = {3}> {
        is_missing = Equal(x, zero)
        filled = Where(is_missing, usual, x)
        y = %s(filled)
    }"""
    assert verdict(check(save(text % "Abs"), onnx_model=save(text % "Relu"))).startswith("fail")


def test_table_in_a_local_function_is_seen(check, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 20, "own": 1]>
    g (int64[n] ids) => (float[n,4] y) {y = own.embed(table, ids)}
    <domain: "own", opset_import: ["": 20]> embed (rows, at) => (out) {out = Gather(rows, at)}"""
    paths = [tmp_path / "old.onnx", tmp_path / "new.onnx"]
    for path, table in zip(paths, (TABLE, zeroed(TABLE, [999])), strict=True):
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(numpy_helper.from_array(table, "table"))
        onnx.save(model, path)
    assert verdict(check(paths[0], onnx_model=paths[1])) == "fail compare mismatch"


def test_graph_that_takes_strings(check, save):
    text = """g (string[n] words) => (float[n] y) {
        numbers = Cast<to=1>(words)
        y = Tanh(numbers)
    }"""
    words = np.array(["1.5", "-2"], object)
    assert verdict(check(save(text), (words,), onnx_model=save(text))) == "pass"
    assert check(save(text), (words,), onnx_model=save(text.replace("Tanh", "Neg"))).faults


def test_piece_that_differs_is_reached(check, save):
    old = "g (float[2,4] x) => (float[2,4] y) {h = MatMul(x, w) s = Softplus(h) y = MatMul(s, w)}"
    naive = "e = Exp(h) one = Constant<value=float {1}>() t = Add(e, one) s = Log(t)"
    x = np.full((2, 4), 1e-2, "f") * RANDOM.normal(size=(2, 4)).astype("f")
    cell = check(save(old), x, onnx_model=save(old.replace("s = Softplus(h)", naive)))
    assert (verdict(cell), cell.faults[0].probe) == ("fail compare mismatch", "near overflow")


def test_backends_kernel_is_compared_piece_by_piece(check, save):
    text = "g (float[2,4] x) => (float[2,4] y) {h = MatMul(x, w) s = Softsign(h) y = MatMul(s, w)}"
    x = RANDOM.normal(size=(2, 4)).astype("f")
    with open_resources({"wrong": WrongAbove()}, ("wrong",), diagnose_seconds=0) as resources:
        cell = check(save(text), x, backend="wrong", resources=resources)
    assert verdict(cell) == "fail compare mismatch"


@pytest.mark.parametrize(
    ("change", "weights", "node", "said"),
    [
        (("", ""), {"w": WEIGHT + np.eye(4, dtype="f")}, "to_h", "weight 'w' has changed: 4 of 16"),
        (("Softplus", "Exp"), {}, "to_positive", "has Softplus"),
        (("alpha=0.0", "alpha=0.5"), {}, "to_cut", "alpha is 0.5, and 0.0"),
        (("1e-8", "0.25"), {}, "to_safe", "'epsilon' is 0.25, and 1e-08"),
    ],
)
def test_diagnosis_says_what_changed(check, save, diagnosing, change, weights, node, said):
    new = save(NORMED.replace(*change), **weights)
    found = check(save(NORMED), onnx_model=new, resources=diagnosing).diagnosis
    assert (found.blame, found.node) == ("file", node)
    assert said in " ".join(found.notes)
    assert "torch" not in " ".join([found.evidence, *found.notes])


@pytest.mark.parametrize(
    ("change", "opset", "status"),
    [
        (("x", "z"), 20, "fail validate error"),
        (("[n,4]", "[2,4]"), 20, "fail validate error"),
        (("", ""), 21, "fail validate error"),
        (("", ""), 19, "pass"),
    ],
)
def test_interfaces_are_compared(check, save, change, opset, status):
    cell = check(save(NORMED), onnx_model=save(NORMED.replace(*change), opset), auto_probes=False)
    assert verdict(cell) == status
    assert bool(cell.warnings) == (status == "pass")


def test_files_with_nothing_in_common_get_one_message(check, save):
    other = save("g (float[3] a) => (float[3] b) {b = Neg(a)}")
    [fault] = check(save(ENCODER), onnx_model=other).faults
    assert "no input or output in common" in fault.message


def test_scaled_sound_is_no_mask(check, save):
    text = """g (float[n,4] x) => (float[n,4] y) <float full = {32768}> {
        loud = Mul(x, full)
        y = %s(loud)
    }"""
    # They are alike on zeros and ones, which are all that a mask has.
    assert verdict(check(save(text % "Abs"), onnx_model=save(text % "Relu"))).startswith("fail")


def test_noise_is_pinned(check, save):
    path = save(NOISY)
    for cell in (check(path), check(path, onnx_model=path)):
        assert verdict(cell) == "pass"
        assert ["is random" in star for star in cell.unchecked] == [True]
        assert not [goal for goal in goals(cell) if "table" in goal]  # as that of the noise is
    assert verdict(check(path, onnx_model=save(NOISY.replace("0.5", "0.51")))).startswith("fail")


@pytest.mark.parametrize(("more", "status"), [("", "skip"), (", float[2,4] h", "pass")])
def test_random_output_without_a_reference_is_named(tmp_path, save, more, status):
    path = save(f"""g (float[2,4] x) => (float[2,4] y{more}) {{
        h = Relu(x)
        noise = RandomNormalLike(x)
        y = Add(h, noise)
    }}""")
    x, given = WEIGHT[:2], [tmp_path / name for name in ("in.npz", "out.npz", "report.json")]
    np.savez(given[0], x=x)
    np.savez(given[1], y=x + 1000, **({"h": x.clip(0)} if more else {}))
    options = zip(("inputs", "outputs", "report"), given, strict=True)
    main(["check", str(path), "--reference=ort", *(f"--{k}={file}" for k, file in options)])
    [cell] = json.loads(given[2].read_text())["cells"]
    assert cell["status"] == status
    assert "'y' was not compared" in json.dumps(cell)


def test_padding_does_not_count_towards_a_cosine(check, save):
    spoilt = """z = Tanh(mixed)
        last = Constant<value=int64[1] {2}>()
        rows = Unsqueeze(flags, last)
        wrong = Neg(z)
        y = Where(rows, z, wrong)"""
    old, new = save(ENCODER), save(ENCODER.replace("y = Tanh(mixed)", spoilt))
    rough = [Tolerance(min_cosine=0.99, axis=-1)]
    assert verdict(check(old, onnx_model=new, tolerances=rough)) == "pass"
    assert verdict(check(old, onnx_model=new)) == "fail compare mismatch"


def test_both_sides_of_a_branch_are_compared(check, save):
    text = """g (float[4] x) => (float[4] y) <float limit = {500}> {
        most = ReduceMax<keepdims=0>(x)
        is_large = Greater(most, limit)
        y = If(is_large) <
            then_branch = a () => (float[4] p) {p = Neg(x)},
            else_branch = b () => (float[4] q) {q = Abs(x)}>
    }"""
    cell = check(save(text), onnx_model=save(text.replace("Neg", "Identity")))
    assert (verdict(cell), cell.faults[0].probe) == ("fail compare mismatch", "other branch")


def test_input_that_decides_sizes_keeps_its_range(check, save):
    text = """g (float n) => (float[m] y) <float zero = {0}, float step = {1e-3}> {
        y = Range(zero, n, step)
    }"""
    path = save(text)
    assert any("'n' beyond" in star for star in check(path, onnx_model=path).unchecked)
    assert check(path, onnx_model=path, ranges={"n": (0.5, 2)}).unchecked == ()


def test_transform_with_data_from_a_loader(check, save):
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 4)), 4)
    rough = [Tolerance(min_cosine=0.9)]
    cell = check(save(NORMED), transform="int8", data=data, tolerances=rough)
    assert (verdict(cell), cell.transform) == ("pass", "int8")
    assert 0.9 < cell.metrics[0].value < 1


def test_keywords_and_forms_of_a_graph(check, save):
    proto = onnx.load(save(NORMED))
    wrong = onnx.load(save(NORMED.replace("alpha=0.0", "alpha=0.5")))
    options = {"kwargs": {"x": torch.randn(3, 4)}, "probes": [np.ones((7, 4), "f")]}
    cell = check(onnx_ir.from_proto(proto), dynamic_axes={"x": {0: "rows"}}, **options)
    assert {"example", "probes[0]", "rows=1"} <= probes(cell)
    positive = {"postprocess": lambda y, inputs: y.clip(0), "auto_probes": False}
    assert verdict(check(proto, onnx_model=wrong, **positive, **options)) == "pass"
    assert verdict(check(proto, onnx_model=wrong, **options)) == "fail compare mismatch"


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"kwargs": {"z": 1}}, "'z'"),
        ({"args": np.ones((2, 4))}, "float64"),
        ({"args": (1, 2)}, "2 inputs"),
        ({"exporter": "dynamo"}, "exporter="),
        ({"outputs": ["z"]}, "'z'"),
        ({"dynamic_axes": {"x": [1]}}, "fixed"),
        ({"onnx_model": "missing.onnx"}, "missing.onnx"),
    ],
)
def test_mistake_is_named(check, save, keywords, said):
    cell = check(save(NORMED), **keywords)
    assert (cell.status, cell.faults[0].party) == ("fail", "test")
    assert said in cell.message


def test_the_two_exporters_agree(check, tmp_path):
    layers = {"words": nn.Embedding(50, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 3)}
    model = module(
        lambda s, x: s.head(nn.functional.gelu(s.norm(s.words(x)))).softmax(-1), **layers
    )
    paths = [tmp_path / "dynamo.onnx", tmp_path / "torchscript.onnx"]
    for path in paths:
        names = {"input_names": ["x"], "output_names": ["y"], "opset_version": 18}
        example = (torch.tensor([[1, 2, 3], [4, 5, 6]]),)
        torch.onnx.export(model.eval(), example, path, dynamo=path is paths[0], **names)
    cell = check(paths[0], onnx_model=paths[1])
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert any(goal.startswith("edge values") for goal in goals(cell))


@pytest.mark.slow
def test_fronts_import_no_torch(save, tmp_path):
    code = f"""
import sys, pytest_onnxcompat
matrix = pytest_onnxcompat.check({str(save(NORMED))!r})
matrix.save("kept.onnx")
assert matrix.ok and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_replay_does_not_compare_a_runtime_with_itself(project, save):
    from pytest_onnxcompat.cli import main

    project.tests(f"def test_file(onnx_compat):\n    onnx_compat.check({str(save(NORMED))!r})")
    project.pytester.makeconftest(
        "from tests.fakes import Fake\ndef pytest_onnx_backends():\n    return {'other': Fake()}"
    )
    project.run("--onnx-record=rec", "--onnx-backends=other")
    assert main(["replay", "rec", "--report=replay.json"]) == 0
    assert "those of the ONNX reference" in (project.path / "replay.json").read_text()
