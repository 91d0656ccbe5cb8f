"""A marker for one probe covers that fault, wherever else it shows, and no other."""

import pytest

PRELUDE = """
    from tests.blind_spots import differs

    def wrong_where(is_wrong):
        def exported(x):
            batch, time = (torch.ones(n).sum() for n in x.shape)
            return x + is_wrong(batch, time, x)

        return differs(lambda x: x + 0, exported)

    def sized(onnx_compat, is_wrong, most=None):
        shapes = ({0: "batch", 1: torch.export.Dim("time", max=most)},)
        quick(onnx_compat, wrong_where(is_wrong), torch.rand(2, 4), dynamic_shapes=shapes)
"""
CASES = {
    "another axis": ("batch=1", "(b == 1) | (t == 23)", None, "time=23"),
    "another side": ("batch=1", "(b == 1) | (b > 100)", None, "batch=1025"),
    "apart from a far one": ("time=300", "(t == 300) | (t == 23)", 300, "time=23"),
    "values and sizes": ("larger values", "(x > 5) | (t == 23)", None, "time=23"),
    "after one of the sweep": ("time=23", "(t == 23) | (b == 7)", None, "batch=7"),
    "all larger sizes": ("time=9", "t > 4", None, None),
    "every other size": ("time=9", "(t > 4) & (t % 2 == 1)", None, None),
    "up to a far one": ("time=300", "t > 20", 300, None),
    "now and then": ("time=12", "t % 11 == 1 + 99 * (t < 2)", None, None),
}


@pytest.mark.parametrize("name", CASES)
def test_second_round_follows_a_known_fault(project, name):
    known, is_wrong, most, new = CASES[name]
    project.tests(f"""{PRELUDE}
    @pytest.mark.onnx_gap("ort", probe={known!r}, reason="known")
    def test_it(onnx_compat):
        sized(onnx_compat, lambda b, t, x: {is_wrong}, {most})
    """)
    cell = project.run().cells["test_it", "ort"]
    shown = [fault["probe"] for fault in cell["faults"]]
    assert (cell["status"], shown) == (("fail", [new]) if new else ("gap", [known]))


def test_baseline_records_each_fault_once(project):
    project.tests(f"""{PRELUDE}
    def test_it(onnx_compat):
        sized(onnx_compat, lambda b, t, x: (b == 1) | (t > 20))
    """)
    project.run("--onnx-baseline=base.json", "--onnx-baseline-update")
    cell = project.run("--onnx-baseline=base.json").cells["test_it", "ort"]
    assert (cell["status"], len(cell["faults"]), cell["warnings"]) == ("gap", 2, [])
