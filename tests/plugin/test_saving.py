"""`--onnx-save`, in pytest, in a replay and from a script."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.core.files import BadFile, sha256
from pytest_onnxcompat.saving.graphs import write_copy
from pytest_onnxcompat.saving.place import Place
from pytest_onnxcompat.saving.run import SavingRun

SAVE = "--onnx-save=dist"
HEAD = """
    def fast(onnx_compat, *args, **options):
        quick(onnx_compat, *args, auto_probes=False, **options)
"""
MIXED = """
    @pytest.mark.onnx_skip("broken", reason="not deployed there")
    def test_half(onnx_compat): fast(onnx_compat, nn.Linear(3, 2), transform="fp16")

    @pytest.mark.onnx_skip("broken", reason="not deployed there")
    def test_redrawn(onnx_compat): fast(onnx_compat, nn.Linear(3, 2), redraw_weights=True)

    @pytest.mark.onnx_gap("broken", reason="known")
    def test_known(onnx_compat): fast(onnx_compat)

    @pytest.mark.onnx_gap("broken", reason="known")
    def test_assertion(onnx_compat):
        fast(onnx_compat, name="passes")
        assert False

    def test_unexpected(onnx_compat): fast(onnx_compat)
"""


def manifests(root="dist"):
    found = {
        path.parent: json.loads(path.read_text()) for path in Path(root).glob("*/manifest.json")
    }
    return {m["row"].partition("::")[2]: {**m, "folder": folder} for folder, m in found.items()}


def current(root="dist"):
    return {row for row, manifest in manifests(root).items() if manifest["current"]}


def contents(root="dist"):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.mark.parametrize("workers", ["-n0", pytest.param("-n2", marks=pytest.mark.slow)])
def test_only_what_passed_is_saved_and_a_replay_agrees(project, workers):
    project.backends(broken="Fake('load')")
    project.tests(HEAD + MIXED)
    backends = "backends=ort,broken"
    result = project.run(SAVE, f"--onnx-{backends}", "--onnx-record=rec", workers)
    main(
        [
            "replay",
            "rec",
            f"--{backends}",
            "--backends-from=conftest.py",
            "--diagnose=off",
            "--save=again",
        ]
    )
    for root in ("dist", "again"):
        saved = manifests(root)
        assert set(saved) == current(root) == {"test_half", "test_known"}
        assert len(list(Path(root).iterdir())) == 2
        statuses = {name: r["status"] for name, r in saved["test_known"]["backends"].items()}
        assert statuses == {"ort": "pass", "broken": "gap"}
        file = saved["test_half"]["folder"] / "model.onnx"
        assert saved["test_half"]["files"] == {"model.onnx": sha256(file)}
        assert saved["test_half"]["interface"] == result.cells["test_half", "ort"]["interface"]
        assert {w.data_type for w in onnx.load(file).graph.initializer} == {
            onnx.TensorProto.FLOAT16
        }
    assert "test_assertion::passes: its test failed" in result.text


def test_earlier_graphs_and_the_users_files(project):
    names = ("unselected", "fails", "early", "edited", "renamed")
    source = "".join(f"    def test_{n}(onnx_compat): fast(onnx_compat, name='a')\n" for n in names)
    source += "    def test_redrawn(onnx_compat): fast(onnx_compat, nn.Linear(3, 2))\n"
    project.tests(HEAD + source)
    assert project.run(SAVE).ret == 0
    folders = {row.partition("::")[0]: m["folder"] for row, m in manifests().items()}
    (folders["test_fails"] / "notes.txt").write_text("mine")
    (folders["test_edited"] / "model.onnx").write_text("mine")
    shutil.copytree(folders["test_early"], "dist/release")
    stay = contents("dist/release") | contents(folders["test_unselected"])
    stay |= {path: text for path, text in contents().items() if text == b"mine"}

    source = source.replace(
        "fails(onnx_compat): fast(onnx_compat",
        "fails(onnx_compat): fast(onnx_compat, lambda x: 1 / 0",
    )
    source = source.replace("early(onnx_compat):", "early(onnx_compat): 1 / 0;")
    source = source.replace("2))", "2), redraw_weights=True)").replace("renamed", "new")
    project.tests(HEAD + source)
    result = project.run(SAVE, "-k", "not unselected")
    assert "were redrawn" in result.text
    assert stay.items() <= contents().items()
    Path("dist/release").rename("release")
    assert current() == {"test_unselected::a", "test_renamed::a", "test_new::a"}
    assert len(list(Path("dist").rglob("model.onnx"))) == 4

    assert project.run(SAVE, "-k", "edited").ret == 1
    (folders["test_edited"] / "model.onnx").unlink()
    project.run(SAVE)
    assert current() == {"test_unselected::a", "test_edited::a", "test_new::a"}

    project.tests("    import nothing_of_the_kind")
    project.run(SAVE)
    assert list(contents()) == [folders["test_fails"] / "notes.txt"]


def test_projects_that_share_the_folder_remove_only_their_own(project):
    def save(package, test, *options):
        (project.path / package).mkdir(exist_ok=True)
        (project.path / package / "pytest.ini").touch()
        source = f"    def test_{test}(onnx_compat): fast(onnx_compat)"
        project.tests(HEAD + source, name=f"{package}/test_models")
        assert project.run(package, SAVE, *options).ret == 0
        return current()

    save("vision", "detector", "--onnx-record=rec")
    assert main(["replay", "rec", "--save=dist"]) == 0
    assert save("speech", "encoder") == {"test_detector", "test_encoder"}
    assert save("speech", "decoder") == {"test_detector", "test_decoder"}
    assert save("vision", "tracker") == {"test_tracker", "test_decoder"}


@pytest.mark.parametrize(
    ("marker", "between"),
    [("@pytest.mark.skip", ""), ("", "pytest.skip('not today')"), ("", "pytest.xfail('not yet')")],
)
def test_skipped_test_keeps_the_graphs_of_its_named_checks(project, marker, between):
    source = """
    {}
    def test_two(onnx_compat):
        fast(onnx_compat, name="encoder")
        {}
        fast(onnx_compat, name="decoder")
    """
    for filling in (("", ""), (marker, between)):
        project.tests(HEAD + source.format(*filling))
        assert project.run(SAVE, "--onnx-record=rec").ret == 0
        main(["replay", "rec", "--save=replayed"])
    for root in ("dist", "replayed"):
        assert len(list(Path(root).rglob("model.onnx"))) == 2
        assert not all(manifest["current"] for manifest in manifests(root).values())


def test_machine_that_only_builds_keeps_the_graph_that_another_passed(project):
    project.tests(HEAD + "    def test_one(onnx_compat): fast(onnx_compat)")
    for fake in ("Fake()", "Fake(cannot_run='no GPU')"):
        project.backends(fake=fake)
        assert project.run(SAVE, "--onnx-backends=fake").ret == 0
    assert (len(list(Path("dist").rglob("model.onnx"))), current()) == (1, set())


def test_replay_that_cannot_judge_a_row_keeps_its_graph_and_meets_no_requirement(project):
    project.tests(
        HEAD
        + """
    @pytest.mark.onnx_tolerance(output="output_0", metric=lambda *_: 1, at_least=1)
    def test_own(onnx_compat): fast(onnx_compat, lambda x: (x * 2, x * 3))
    """
    )
    assert project.run(SAVE, "--onnx-record=rec").ret == 0
    assert main(["replay", "rec", "--save=dist", "--require=ort"]) == 1
    assert (len(list(Path("dist").rglob("model.onnx"))), current()) == (1, set())


def test_interrupted_run_leaves_nothing_current_that_it_selected(project):
    source = """
    @pytest.mark.parametrize("n", range(3))
    def test_net(onnx_compat, n, request):
        if request.node.name == "{}":
            raise KeyboardInterrupt
        fast(onnx_compat)
    """
    project.backends(fake="Fake()")
    project.tests(HEAD + source.format(""))
    project.run(SAVE)
    project.run(SAVE, "--collect-only")
    assert project.run(SAVE, "--onnx-require=nothing").ret == pytest.ExitCode.USAGE_ERROR
    assert len(current()) == 3
    project.tests(HEAD + source.format("test_net[1-fake]"))
    with pytest.raises(KeyboardInterrupt):
        project.run(SAVE, "--onnx-backends=ort,fake")
    assert (current(), len(manifests())) == ({"test_net[0]"}, 3)
    Path("test_models.py").unlink()
    project.tests("def test_other(): pass", "test_other")
    project.run(SAVE)
    assert contents() == {}


def test_second_run_is_refused_and_leftovers_are_cleared(tmp_path):
    (tmp_path / ".onnxcompat-saving/of-a-killed-run").mkdir(parents=True)
    first = SavingRun(tmp_path)
    with pytest.raises(BadFile, match="another run"):
        SavingRun(tmp_path)
    first.close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("renames", range(2))
def test_saving_that_is_cut_short_is_not_current_and_is_made_up_for(tmp_path, monkeypatch, renames):
    place, rename, done = Place(tmp_path / "row/manifest.json"), Path.rename, []

    def fill(text):
        for name in ("weights", "graph"):
            (tmp_path / name).write_text(text)
        files = {name: sha256(tmp_path / name) for name in ("weights", "graph")}
        place.fill({"row": "r", "test": "t", "items": [], "files": files}, tmp_path)

    def failing(path, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(path, target))

    fill("old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "rename", failing)
        fill("new")
    assert not place.read()["current"]
    assert not (tmp_path / "row/graph").exists()
    fill("newer")
    assert place.read()["current"]


def test_copy_has_its_weights_and_no_stack(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]>'
        "g (float[300] x) => (float[300] y) { t = Add(x, a) y = Mul(t, b) }"
    )
    for name, value in (("a", 1), ("b", 3)):
        weight = onnx.numpy_helper.from_array(np.full(300, value, "float32"), name)
        model.graph.initializer.append(weight)
    first, second = model.graph.node
    first.doc_string, second.doc_string = "/home/me/net.py(3): forward", "my own words"
    first.metadata_props.add(key="trace", value='File "/home/me/net.py", line 3, in forward')
    (source := tmp_path / "source").mkdir()
    onnx.save(model, source / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    _, graph = write_copy(source / "m.onnx", tmp_path / "model.onnx")
    shutil.rmtree(source)
    assert b"/home" not in graph.read_bytes()
    assert b"my own words" in graph.read_bytes()
    [y] = onnxruntime.InferenceSession(graph).run(None, {"x": np.ones(300, "float32")})
    assert (y == 6).all()


def test_recording_that_may_have_redrawn_weights_saves_nothing(tmp_path, capsys):
    sample = Path(__file__).parents[1] / "released/recording-1"
    assert main(["replay", str(sample), "-k", "test_probes", f"--save={tmp_path}"]) == 0
    assert "record it again" in " ".join(capsys.readouterr().out.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_generation_saves_all_its_graphs_and_never_the_pinned_copy(project):
    pytest.importorskip("transformers")
    project.tests("""
        from tests.generation.test_generation import PLAIN, gpt2, t5

        def test_t5(onnx_compat):
            onnx_compat.check_generation(t5(attn_implementation="eager"), PLAIN, 3)

        def test_noisy(onnx_compat):
            model = gpt2()
            model.transformer.wte.register_forward_hook(lambda _, x, y: y + torch.randn_like(y))
            onnx_compat.check_generation(model, PLAIN, 3, exporter="torchscript")
    """)
    assert project.run(SAVE, "--onnx-record=rec").ret == 0
    assert main(["replay", "rec", "--save=again"]) == 0
    for root in ("dist", "again"):
        noisy, t5 = (manifests(root)[row] for row in ("test_noisy", "test_t5"))
        operators = {node.op_type for node in onnx.load(noisy["folder"] / "model.onnx").graph.node}
        assert "RandomNormalLike" in operators
        assert noisy["backends"]["ort"]["stars"]
        graphs = {path.stem: path for path in t5["folder"].glob("*.onnx")}
        assert set(graphs) == {*t5["interface"]["earlier"], "decode"} > {"encoder"}
        for path in graphs.values():
            onnxruntime.InferenceSession(path)
            assert b".py" not in path.read_bytes()
