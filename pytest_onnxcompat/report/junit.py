"""Cells in JUnit XML: as properties of pytest's test cases, or as a replay's whole file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ..core.result import Cell, Status, largest_error, worst
from ..core.text import one_line, printable
from .account import accounts
from .figures import speed_up

PARTIAL = "onnx_partial"  # a property of the suite


def to_junit(items: Mapping[str, Sequence[Cell]], partial: str | None = None) -> str:
    """`items` has the cells by node id. Names and outcomes follow pytest's own JUnit report."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="onnxcompat")
    suite.extend(_test_case(node_id, cells) for node_id, cells in items.items() if cells)
    seconds = sum(float(case.attrib["time"]) for case in suite)
    counts = {"tests": "*", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    suite.set("time", f"{seconds:.3f}")
    if partial:
        suite.insert(0, Element("properties"))
        SubElement(suite[0], "property", name=PARTIAL, value=printable(partial))
    return f'<?xml version="1.0" encoding="utf-8"?>{tostring(root, "unicode")}\n'


def _test_case(node_id: str, cells: Sequence[Cell]) -> Element:
    address, bracket, parameters = printable(node_id).partition("[")
    file, *names = address.split("::")
    *owners, name = file.removesuffix(".py").replace("/", "."), *names
    seconds = sum(sum(cell.seconds.values()) for cell in cells)
    case = Element("testcase", classname=".".join(owners), name=name + bracket + parameters)
    case.set("time", f"{seconds:.3f}")
    listed = SubElement(case, "properties")
    for key, value in properties(cells):
        SubElement(listed, "property", name=key, value=value)
    cell = worst(cells)
    if cell.status.is_red:
        text = printable(accounts(cells))
        SubElement(case, "failure", message=text.partition("\n")[0]).text = text
    elif cell.status is Status.GAP:
        SubElement(case, "skipped", type="pytest.xfail", message=one_line("; ".join(cell.reasons)))
    elif cell.status in (Status.BUILT, Status.SKIP):
        SubElement(case, "skipped", type="pytest.skip", message=one_line(cell.message))
    return case


def properties(cells: Sequence[Cell]) -> Iterator[tuple[str, str]]:
    for cell in cells:
        facts = {
            "backend": cell.backend,
            "runtime": cell.runtime and f"{cell.runtime} {cell.runtime_version}",
            "status": cell.status,
            "stage": cell.stage,
            "cause": cell.cause,
            "operator": cell.diagnosis.op_type if cell.diagnosis else cell.operator,
            "blame": cell.diagnosis and cell.diagnosis.blame,
            "reason": "; ".join(cell.reasons) or None,
            "unchecked": "; ".join(cell.unchecked) or None,
            "warnings": "; ".join(cell.warnings) or None,
            "max_scaled_error": largest_error(cell),
            "transform": cell.transform,
            **dict(_measurements(cell)),
        }
        check = f"[{cell.name}]" if cell.name else ""
        for key, value in facts.items():
            if value is not None:
                yield printable(f"onnx_{key}{check}"), printable(str(value))


def _measurements(cell: Cell) -> Iterator[tuple[str, float | None]]:
    for metric in cell.metrics:
        subject = f"{metric.name}:{metric.output}" if metric.output else metric.name
        yield f"metric_{subject}", metric.value
        yield f"limit_{subject}", metric.limit
    if latency := cell.latency:
        yield "latency_median", latency.median
        yield "latency_p95", latency.p95
        yield "latency_eager", latency.eager
        yield "speed_up", speed_up(latency)
