import pytest

TEST = "def test_a(onnx_compat): quick(onnx_compat)"


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_class_in_a_nested_conftest(project, mode):
    project.pytester.makepyfile(**{
        "deep/er/conftest": """
            from pytest_onnxcompat import Backend

            class Reference(Backend):
                distributions = ("onnx",)

                def load(self, path):
                    from onnx.reference import ReferenceEvaluator
                    return ReferenceEvaluator(str(path))

                def run(self, engine, feed):
                    return engine.run(None, feed)

            def pytest_onnx_backends(config):
                return {"reference": Reference()}
        """
    })  # fmt: skip
    project.tests(TEST, name="deep/er/test_models")
    cell = project.run("--onnx-backends=reference", f"--import-mode={mode}").cells[
        "test_a", "reference"
    ]
    assert (cell["status"], cell["runtime"]) == ("pass", "onnx")


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ({"x": "Fake"}, "must be an instance of Backend"),
        ({"x y": "Fake()"}, "cannot name a backend"),
        ({"x": "Fake(lambda: 1)"}, "cannot be sent to its worker process"),
        ({"x": "OrtBackend(optimization='al')"}, "did you mean 'all'?"),
    ],
)
def test_bad_registration(project, backends, message):
    project.backends(**backends)
    project.tests(TEST)
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.text


def test_registered_names_replace_the_built_in_ones(project):
    project.pytester.makeconftest("""
        import torch
        from tests.fakes import Fake

        def export(model, args, kwargs, target):
            torch.onnx.export(torch.nn.Tanh(), args, target, dynamo=False)

        def pytest_onnx_backends(): return {"ort": Fake()}
        def pytest_onnx_exporters(): return {"dynamo": export}
        def pytest_onnx_transforms(): return {"fp16": lambda source, target, feeds: 1 / 0}
    """)
    project.tests("""
        def test_same(onnx_compat): onnx_compat.check(nn.Tanh(), (X,))
        def test_other(onnx_compat): onnx_compat.check(nn.ReLU(), (X,), exporter="dynamo")
        def test_opset(onnx_compat): onnx_compat.check(nn.Tanh(), (X,), opset=18)
        def test_half(onnx_compat): quick(onnx_compat, transform="fp16")
    """)
    result = project.run()
    assert {cell["runtime"] for cell in result.cells.values()} == {"fake-runtime"}
    assert {test: status for (test, _), status in result.statuses.items()} == {
        "test_same": "pass",
        "test_other": "fail compare",
        "test_opset": "fail reference",
        "test_half": "fail transform",
    }


def test_no_remedy_names_a_built_in_that_was_replaced(project):
    project.pytester.makeconftest("def pytest_onnx_exporters(): return {'dynamo': print}")
    project.tests("def test_a(onnx_compat): quick(onnx_compat, torch.special.bessel_j0)")
    [cell] = project.run("--onnx-diagnose=auto").cells.values()
    assert cell["stage"] == "export"
    assert not [remedy for remedy in cell["remedies"] if '"dynamo"' in remedy["change"]]


def test_two_plugins_with_one_name(project):
    project.backends(fake="Fake()")
    (project.path / "other_plugin.py").write_text((project.path / "conftest.py").read_text())
    project.pytester.syspathinsert()
    project.tests(TEST)
    result = project.run("-p", "other_plugin")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "'fake' is already registered by other_plugin" in result.text
