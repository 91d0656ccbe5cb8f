"""What a row's folder says about itself.

recordings/
  INDEX                        the folders, the rootdir, and the tests that must still run
  shared-weights/              those that several graphs have
  test_net-3f09c1d27ab4/
    manifest.json
    model.onnx
    9b1d….weights              a large tensor, named by its SHA-256
    test_data_set_0/input_0.pb, output_0.pb
    float64/0/output_0.pb
    pieces/model.onnx, inputs_0.pb, expected_0.pb, allowed_0.pb
    untransformed/, before/    further graphs, each laid out alike
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.recording import Arrays, Graph, Recording
from ..core.result import Fault, Runtime, Stage
from ..core.row import Row
from ..verdict.markers import Marker

FORMAT = 1
MANIFEST, MODEL, SHARED = "manifest.json", "model.onnx", "shared-weights"
WEIGHTS = re.compile(r"[0-9a-f]{64}\.weights")


@dataclass(frozen=True)
class Answers:
    """What the comparison would ask the torch model, stored because a replay has no model."""

    is_random: bool = False
    in_float64: Mapping[str, Arrays] = field(default_factory=dict)  # by case


@dataclass(frozen=True, kw_only=True)
class Check:
    """The state of one check after the stages that need torch, and before any backend ran."""

    recording: Recording | None = None
    answers: tuple[Answers, ...] = ()  # one for each of `recording.parts`
    exporter: str | None = None
    opset: int | None = None
    weights: str | None = None
    export_reused: bool = False
    transform: str | None = None
    output_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    reached: Stage = Stage.REFERENCE
    # If the check ended before it had a recording: why, and its graph if it had one.
    faults: tuple[Fault, ...] = ()
    skipped: str | None = None
    graph: Graph | None = None


@dataclass(frozen=True)
class Manifest:
    row: Row
    item: Row  # the test with the run's exporter, opset and transform, which may make many checks
    seed: int
    packages: Mapping[str, str]  # their versions on the machine that exported
    position: int = 0  # among the item's rows
    rows: int = 1  # how many rows the item has
    backend: str | None = None  # set for a test with `onnx_backend`: the one that the row is for
    markers: tuple[Marker, ...] = ()
    check: Check | None = None
    # The backend that passed the check as it was recorded, with its release. It can settle blame.
    passed_on: Mapping[str, Runtime] = field(default_factory=dict)
    # How the test failed or was skipped outside any check. Set only on the item's own row.
    faults: tuple[Fault, ...] = ()
    skipped: str | None = None
    has_crashed: bool = False
    has_finished: bool = False  # whether the test ran to its end, and so made all its checks
    files: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 of each, by its path
