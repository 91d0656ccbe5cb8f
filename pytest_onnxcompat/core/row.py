"""A row of the matrix, and the key that reports and baselines store it under."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from .result import EXPORTERS, Cell

_CALL = "check()"  # stands in place of a file
_STORED = (
    r"(?P<test>.*?)(?P<opening>[\[-])(?=\w)(?P<exporter>{exporters})?"
    r"(?:-?opset(?P<opset>\d+))?\](?:::(?P<name>.*))?"
)


@dataclass(frozen=True)
class Row:
    test: str  # the node id without our parameters, or the path of a bare graph
    exporter: str | None = None  # this and the opset only where the run lists them
    opset: int | None = None
    name: str | None = None  # the check's
    transform: str | None = None  # where the run lists it

    @staticmethod
    def of(cell: Cell) -> Row:
        return Row.from_key(cell.model, cell.name, cell.transform, cell.exporter)

    @staticmethod
    def of_call(model: str) -> Row:
        """For `pytest_onnxcompat.check`, which has a model but no test."""
        return Row(f"{_CALL}::{model}")

    @staticmethod
    def from_key(
        key: str, name: str | None = None, transform: str | None = None, exporter: str | None = None
    ) -> Row:
        """For a row that was stored. A name that is not given may be left as part of the test."""
        # A transform or an exporter can have any name, so it has to be known to be recognised.
        pattern = rf"(.*)([\[-]){re.escape(transform or '')}\](::.*)?"
        if transform and (listed := re.fullmatch(pattern, key, re.DOTALL)):
            rest = listed[1] + ("]" if listed[2] == "-" else "") + (listed[3] or "")
            return replace(Row.from_key(rest, name, exporter=exporter), transform=transform)
        stem = key.removesuffix(f"::{name}") if name else key
        exporters = "|".join(map(re.escape, filter(None, [exporter, *EXPORTERS])))
        found = re.fullmatch(_STORED.format(exporters=exporters), stem, re.DOTALL)
        if not found:
            return Row(stem, name=name)
        test = found["test"] + ("]" if found["opening"] == "-" else "")
        opset = int(found["opset"]) if found["opset"] else None
        name = "::".join(filter(None, [found["name"], name])) or None
        return Row(test, found["exporter"], opset, name)

    @property
    def variant(self) -> str:
        opset = f"opset{self.opset}" if self.opset else None
        return "-".join(filter(None, [self.exporter, opset, self.transform]))

    @property
    def key(self) -> str:
        key, ours = self.test, self.variant
        if ours:
            key = f"{key[:-1]}-{ours}]" if key.endswith("]") else f"{key}[{ours}]"
        return f"{key}::{self.name}" if self.name else key

    @property
    def plain_key(self) -> str:
        """The key in a run that lists no exporters, opsets or transforms."""
        return Row(self.test, name=self.name).key

    @property
    def file(self) -> str:
        return self.test.partition("::")[0]

    @property
    def label(self) -> str:
        return self.key.partition("::")[2] or self.key

    @property
    def has_model(self) -> bool:
        """False for a bare graph."""
        return self.file != self.test

    @property
    def is_from_test(self) -> bool:
        return self.has_model and self.file != _CALL
