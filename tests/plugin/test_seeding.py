"""Equal weights on every backend, and one export for all of them."""

import json

RECORDING = """
    import json, random, numpy

    def record(key, value):
        with open("seen.jsonl", "a") as file:
            print(json.dumps([key, value]), file=file)

    def draw():
        return [random.random(), numpy.random.rand(), torch.rand(1).item()]

    @pytest.fixture(scope="module")
    def shared():
        return draw()

    def test_plain(shared):
        torch.rand(5)

    @pytest.mark.parametrize("n", [1, 2])
    def test_a(onnx_compat, shared, n):
        first = draw()
        quick(onnx_compat, nn.Linear(3, 3))
        record(n, [shared, first, draw()])
"""


def draws(project, *args):
    assert project.run(*args).ret == 0
    file = project.path / "seen.jsonl"
    lines = set(file.read_text().splitlines())
    file.unlink()
    return sorted(map(json.loads, lines))


def test_draws_depend_on_test_and_seed_alone(project):
    project.backends(fake="Fake()")
    project.tests(RECORDING)
    [(_, one), (_, two)] = draws(project, "--onnx-backends=ort,fake")
    assert one[0] == two[0]
    assert all(a != b for a, b in zip(one[1], two[1], strict=True))
    assert draws(project, "--onnx-backends=fake", "-k", "2") == [[2, two]]
    [(_, reseeded)] = draws(project, "--onnx-seed=1", "-k", "2")
    assert all(a != b for a, b in zip(reseeded, two, strict=True))


def test_generators_are_put_back(project):
    project.tests("""
        import random, numpy

        def state():
            arrays = numpy.random.get_state()[1], torch.get_rng_state()
            return random.getstate(), [array.tolist() for array in arrays]

        before = []
        def test_before(): before.append(state())
        def test_a(onnx_compat): quick(onnx_compat, nn.Linear(3, 3))
        def test_after(): assert state() == before[0]
    """)
    project.run().assert_outcomes(passed=3)


def test_export_is_shared_only_where_nothing_differs(project):
    project.backends(fake="Fake()")
    project.tests("""
        import collections, itertools

        exports, counter = collections.Counter(), itertools.count(2)

        @pytest.fixture(autouse=True)
        def count_exports(request, monkeypatch):
            export = torch.onnx.export
            def counting(*args, **kwargs):
                exports[request.node.originalname] += 1
                return export(*args, **kwargs)
            monkeypatch.setattr(torch.onnx, "export", counting)

        def test_same(onnx_compat): quick(onnx_compat, nn.Linear(3, 3))

        @pytest.mark.onnx_gap(stage="export", reason="no such operator")
        def test_same_failure(onnx_compat): quick(onnx_compat, lambda x: torch.special.i0e(x))

        def test_other_code(onnx_compat):
            factor = next(counter)
            quick(onnx_compat, lambda x: x * factor)

        def test_other_weights(onnx_compat):
            model = nn.Embedding(4, 2)
            model.weight.data[3] = next(counter)  # a row that the example does not read
            quick(onnx_compat, model, (torch.tensor([0, 1]),))

        def test_other_options(onnx_compat): quick(onnx_compat, opset=14 + next(counter) % 2)

        def test_knows_backend(onnx_compat, onnx_backend): quick(onnx_compat)

        def test_count():
            assert exports.pop("test_same") == exports.pop("test_same_failure") == 1
            assert list(exports.values()) == [2, 2, 2, 2]
    """)
    project.run("--onnx-backends=ort,fake").assert_outcomes(passed=11, xfailed=2)


def test_exports_are_deleted_after_their_last_backend(project, monkeypatch):
    scratch = project.pytester.mkdir("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    project.tests("""
        from pathlib import Path
        def test_a(onnx_compat):
            quick(onnx_compat)
            assert list(Path("scratch").rglob("*.onnx"))
        def test_after(): assert not list(Path("scratch").rglob("*.onnx"))
    """)
    project.run().assert_outcomes(passed=2)


def test_two_checks_never_share_an_export(project):
    project.tests("""
        class Flatten(nn.Module):
            def forward(self, x):
                return x.reshape(len(x), -1) if self.bakes else x.flatten(1)

        def test_a(onnx_compat):
            for Flatten.bakes in (False, True):
                quick(onnx_compat, Flatten(), dynamic_shapes=({0: "n"},), name=str(Flatten.bakes))
    """)
    assert [cell["status"] for cell in project.run().cells.values()] == ["pass", "fail"]
