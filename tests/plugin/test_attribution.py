"""Whose failure it is, where it is not the conversion's."""

from tests.helpers import both_exporters

ANY_GAP = 'pytestmark = pytest.mark.onnx_gap(reason="anything", strict=False)'
UPDATE = ("--onnx-baseline=b.json", "--onnx-baseline-update")


def shown(result):
    """The words of each cell in the terminal's matrix."""
    rows = (line.split(maxsplit=1) for line in result.outlines if line.startswith("test_"))
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[1].startswith("FAIL")}


def test_each_exception_is_put_down_to_its_owner(project):
    project.tests(f"""
        {ANY_GAP}

        @pytest.fixture
        def bug(monkeypatch):
            monkeypatch.setattr("pytest_onnxcompat.execute.backend.misfit", None)

        def test_assert(onnx_export, onnx_backend):
            run = onnx_backend.load(onnx_export(torch.neg, X, exporter="torchscript"))
            assert run(X).equal(X), "out of memory"

        def test_argument(onnx_compat): quick(onnx_compat, opset="new")
        def test_model(onnx_compat): quick(onnx_compat, torch.mm, (X, X))
        def test_postprocess(onnx_compat): quick(onnx_compat, postprocess=lambda _, x: x["y"])
        def test_memory(onnx_compat): quick(onnx_compat, lambda x: x.new_empty(1 << 58))
        def test_bug(onnx_compat, bug): quick(onnx_compat, name="a")

        def test_bug_in_load(onnx_export, onnx_backend, bug):
            onnx_backend.load(onnx_export(torch.neg, X, exporter="torchscript"))
    """)
    result = project.run(*UPDATE)
    assert shown(result) == {
        "test_assert": "FAIL test",
        "test_argument": "FAIL test",
        "test_model": "FAIL reference",
        "test_postprocess": "FAIL reference",
        "test_memory": "FAIL machine",
        "test_bug::a": "FAIL plugin",
        "test_bug_in_load": "FAIL plugin",
    }
    assert "test_argument on ort 1" in result.text
    assert "the test's own code failed" in result.text
    assert "test_" not in (project.path / "b.json").read_text()


@both_exporters
def test_export_that_meets_the_file_size_limit_is_not_recorded(project, exporter):
    project.tests(f"""
        import resource
        {ANY_GAP}

        def test_a(onnx_compat):
            before = resource.getrlimit(resource.RLIMIT_FSIZE)
            export = torch.onnx.export

            def limited(*args, **options):
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, before[1]))
                try:
                    return export(*args, **options)
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, before)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.onnx, "export", limited)
                quick(onnx_compat, nn.Linear(3, 1 << 19), exporter={exporter!r})
    """)
    result = project.run(*UPDATE)
    assert (result.ret, shown(result)) == (1, {"test_a": "FAIL machine"})
    assert "a file has reached the size limit" in result.cells["test_a", "ort"]["message"]
    assert "test_a" not in (project.path / "b.json").read_text()


def test_model_that_is_loaded_and_never_called_has_not_run(project):
    project.backends(refuses="Fake('compile')")
    project.tests("""
        import contextlib

        def test_loads(onnx_export, onnx_backend):
            with contextlib.suppress(Exception):
                onnx_backend.load(onnx_export(torch.neg, X, exporter="torchscript"))

        def test_call_is_refused(onnx_export, onnx_backend):
            with pytest.raises(Exception):
                onnx_backend.load(onnx_export(torch.neg, X, exporter="torchscript"))(X.T)

        def test_nothing(onnx_backend): pass
    """)
    result = project.run("--onnx-backends=refuses", "--onnx-require=ort")
    assert result.statuses == {
        ("test_loads", "ort"): "built",
        ("test_loads", "refuses"): "skip",
        ("test_call_is_refused", "ort"): "built",
        ("test_call_is_refused", "refuses"): "skip",
        ("test_nothing", "ort"): "skip",
        ("test_nothing", "refuses"): "skip",
    }
    assert result.ret == 1
    assert "ort is required, but ran and compared nothing" in result.text
    assert "2 models built, not run or compared (the test got no output" in result.text
