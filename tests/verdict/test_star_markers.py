"""A star's printed marker, pasted as a user would, which moves the lines that stars name."""

import re

TESTS = """
    {markers}
    def test_a(onnx_compat):
        def model(x):
            if x.isnan().any():
                x = x * 2
            x = x + 1
            if x.isnan().any():
                x = x * 3
            return x
        quick(onnx_compat, model)
"""


def test_each_marker_covers_its_own_branch_after_the_lines_have_moved(project):
    project.tests(TESTS.format(markers=""))
    project.run("--onnx-strict", "--onnx-baseline=b.json", "--onnx-baseline-update")
    printed = "\n".join(project.run("--onnx-strict").outlines)
    first, second = dict.fromkeys(re.findall(r"@pytest.mark.onnx_gap.*", printed))
    project.tests(TESTS.format(markers=f"\n    {first}"))
    [cell] = project.run("--onnx-strict").cells.values()
    assert (cell["status"], len(cell["faults"])) == ("fail", 1)
    project.tests(TESTS.format(markers=f"{first}\n    {second}"))
    project.run("--onnx-strict").assert_outcomes(xfailed=1)
    project.run().assert_outcomes(passed=1)
    project.tests(TESTS.format(markers="\n\n    pass"))
    project.run("--onnx-strict", "--onnx-baseline=b.json").assert_outcomes(xfailed=1)
