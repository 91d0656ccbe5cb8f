"""A replay is held against pytest itself, on backends that the recording run never saw."""

import json
from xml.etree import ElementTree

import pytest

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.core import environment

pytestmark = pytest.mark.slow
SUITE = """
    import numpy as np

    def wrong_at_export(x):
        return x + float(torch.onnx.is_in_onnx_export())

    def test_plain(onnx_compat):
        quick(onnx_compat, nn.Linear(3, 2), dynamic_shapes=({0: "batch"},), probes=[(X[:1],)])

    @pytest.mark.onnx_tolerance("o?f", rtol=np.float64(0), atol=1)
    def test_tolerance(onnx_compat):
        quick(onnx_compat, data=[(X + n,) for n in range(3)])

    @pytest.mark.onnx_tolerance("off", rtol=0, atol=1, output="typo")
    def test_mistaken_tolerance(onnx_compat): quick(onnx_compat)

    @pytest.mark.onnx_gap("off", reason="known", affects="fake-runtime<2", match="wrong val")
    @pytest.mark.onnx_gap("newer", reason="mended", affects="fake-runtime<2")
    def test_gap(onnx_compat): quick(onnx_compat)

    @pytest.mark.onnx_gap(reason="torch's", stage="export", affects="torch>=2")
    def test_no_export(onnx_compat): quick(onnx_compat, lambda x: torch.linalg.svdvals(x))

    def test_wrong_export(onnx_compat): quick(onnx_compat, wrong_at_export)

    def test_rounding(onnx_compat):
        x = torch.randint(-4, 5, (2, 8), generator=torch.Generator().manual_seed(0)) + 16384.0
        quick(onnx_compat, nn.LayerNorm(8), (x,), auto_probes=False)

    def test_random(onnx_compat):
        gain = lambda: 2 if torch.onnx.is_in_onnx_export() else 3
        quick(onnx_compat, lambda x: x + torch.randn_like(x) * gain(), auto_probes=False)

    def test_half(onnx_compat): quick(onnx_compat, nn.Linear(3, 2), transform="fp16")

    def test_overflow(onnx_compat): quick(onnx_compat, lambda x: x * 6e4 * 9, transform="fp16")

    @pytest.mark.onnx_tolerance(rtol=0, atol=0.6)
    def test_state(onnx_compat):
        quick(onnx_compat, lambda x, h: x + h, (X, X), carry={"h": "output"}, steps=3)

    def test_star(onnx_compat): quick(onnx_compat, lambda x: x * 0 + 1)

    @pytest.mark.onnx_skip("ort", reason="not there")
    def test_skipped_where_recorded(onnx_compat): quick(onnx_compat, name="a")

    @pytest.mark.onnx_skip(reason="nowhere")
    def test_never_run(onnx_compat): raise SystemExit

    @pytest.mark.skip(reason="by pytest")
    def test_skipped(onnx_compat): pass

    def test_model_raises(onnx_compat): quick(onnx_compat, lambda x: 1 / 0)

    def test_body_raises(onnx_compat):
        quick(onnx_compat, lambda x: x > 2)
        raise KeyError("later")

    def test_no_check(onnx_compat): pass
"""
FIELDS = (
    *("status", "stage", "cause", "message", "reasons", "notes", "unchecked", "metrics"),
    *("outputs", "exporter", "opset", "seed", "name", "transform", "runtime", "cannot_run"),
)


def essence(result):
    return {key: {name: cell[name] for name in FIELDS} for key, cell in result.cells.items()}


def junit(path):
    return {
        (case.get("classname"), case.get("name")): [
            (part.tag, part.get("type"), [p.attrib for p in part]) for part in case
        ]
        for case in ElementTree.parse(path).iter("testcase")
    }


@pytest.fixture
def without_torch(monkeypatch):
    """As far as versions go. `tox -e no-torch` has the real thing."""
    real = environment.installed_version

    def forget():
        monkeypatch.setattr(
            environment, "installed_version", lambda n: None if n == "torch" else real(n)
        )

    return forget


def test_replay_gives_what_pytest_gives(project, replay, without_torch):
    project.tests(SUITE)
    project.backends(
        off="Fake(offsets=(0.5,))",
        newer="Fake(version='2')",
        builds="Fake(cannot_run='no GPU')",
        absent="Fake(installed=False)",
    )
    backends = "ort,off,newer,builds,absent"
    live = project.run(f"--onnx-backends={backends}", "--onnx-seed=3", "--junitxml=live.xml")
    (project.path / "report.json").rename("live.json")
    project.run("--onnx-record=rec", "--onnx-seed=3")
    without_torch()
    replayed = replay("rec", f"--backends={backends}", "--junitxml=replay.xml")

    for result in (live, replayed):  # skipped for two reasons, of which each gives another
        assert result.cells.pop(("test_skipped", "absent"))["status"] == "skip"
    assert essence(replayed) == essence(live)
    assert junit("replay.xml") == junit("live.xml")
    assert replayed.ret == 1
    assert set(live.statuses.values()) >= {
        *("pass", "built", "skip", "gap export", "gap compare"),
        *("fail compare", "fail reference", "fail transform"),
    }
    assert "by rounding alone" in live.cells["test_rounding", "ort"]["notes"][0]
    assert "0.667 times the model's" in replayed.cells["test_random", "ort"]["message"]
    assert "only by drift" in live.cells["test_state", "off"]["message"]
    assert main(["merge", "live.json", "replay.json", "-o", "both.json"]) == 0
    assert len(json.loads((project.path / "both.json").read_text())["cells"]) == len(live.statuses)
    strict = replay("rec", "-k", "test_star", "--strict")
    assert strict.statuses == {("test_star", "ort"): "fail compare"}


def test_generation(project, replay):
    pytest.importorskip("transformers")
    project.tests("""
        from transformers import T5Config, T5ForConditionalGeneration

        def test_t5(onnx_compat):
            sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
            config = T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
            tokens = torch.tensor([[3, 4, 5], [6, 7, 8]])
            inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
            model = T5ForConditionalGeneration(config)
            onnx_compat.check_generation(model, inputs, max_new_tokens=3, exporter="torchscript")
    """)
    project.backends(off="Fake(offsets=(0.5,))")
    live = project.run("--onnx-record=rec", "--onnx-backends=ort,off")
    assert live.statuses == {("test_t5", "ort"): "pass", ("test_t5", "off"): "fail compare"}
    assert essence(replay("rec", "--backends=ort,off")) == essence(live)


def test_what_needs_code_is_no_pass(project, replay):
    project.tests("""
        from scores import closeness

        def test_post(onnx_compat): quick(onnx_compat, postprocess=lambda y, _: y.argmax())

        @pytest.mark.onnx_gap("off", reason="known", stage="compare")
        @pytest.mark.onnx_tolerance(metric=closeness, at_least=-0.1)
        def test_metric(onnx_compat): quick(onnx_compat)

        @pytest.mark.onnx_tolerance(metric=lambda a, e: 0, at_least=1, output="output_1")
        def test_partly(onnx_compat): quick(onnx_compat, lambda x: (x + 1, x + 2))

        def test_own(onnx_export, onnx_backend):
            onnx_backend.load(onnx_export(torch.sin, (X,), exporter="torchscript"))(X)

        def test_aware(onnx_compat, onnx_backend): quick(onnx_compat)
    """)
    project.pytester.makepyfile(
        scores="def closeness(a, e): return -abs(a[0] - e[0]).max()\ndef metric(a, e): return 1"
    )
    project.backends(off="Fake(offsets=(0.5,))", broken="Fake('run')")
    project.run("--onnx-record=rec")
    result = replay("rec", "--backends=ort,off,broken")
    rows = ["test_post", "test_metric", "test_partly", "test_own", "test_aware"]
    assert [[result.statuses[row, name] for name in ("ort", "off", "broken")] for row in rows] == [
        ["skip", "skip", "fail run"],
        ["skip", "skip", "fail run"],
        ["skip", "fail compare", "fail run"],
        ["skip", "skip", "skip"],
        ["pass", "skip", "skip"],
    ]
    said = {key: cell["message"] for key, cell in result.cells.items()}
    assert "postprocess" in said["test_post", "ort"]
    assert "outputs agree" in said["test_post", "ort"]
    assert "outputs differ" in said["test_post", "off"]
    assert "--metric=FILE.py:closeness" in said["test_metric", "ort"]
    assert "own assertions" in said["test_own", "ort"]
    assert "not recorded for this one" in said["test_aware", "off"]
    assert not result.cells["test_metric", "ort"]["metrics"]
    assert replay("rec", "-ktest_post", "-ktest_metric", "--require=ort").ret == 1

    metrics = ["--metric=scores.py:closeness", "--metric=scores.py:metric"]
    given = replay("rec", "--backends=ort,off", *metrics).statuses
    assert [given["test_metric", "ort"], given["test_metric", "off"]] == ["pass", "gap compare"]
    assert given["test_partly", "ort"] == "skip"  # a lambda is not the function of that name
