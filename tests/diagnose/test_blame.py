"""Whose fault it is, for each way that the other runtimes can vote."""

import pytest
import torch

from pytest_onnxcompat.backends.isolation.worker import Worker
from tests.diagnose.picky import Second, Third
from tests.fakes import Fake
from tests.harness import open_resources
from tests.helpers import TS


def off_by(kind, offset):
    return kind(offsets=(offset,))


@pytest.mark.parametrize(
    ("failing", "voters", "party", "evidence"),
    [
        (off_by(Fake, 1), [Second()], "backend", "a agrees with torch"),
        (off_by(Fake, 1), [off_by(Second, 1)], "exporter", "the same wrong result on a"),
        (off_by(Fake, 1), [off_by(Second, 2)], "unknown", "wrong too, but in another way"),
        (off_by(Fake, 1), [Fake(offsets=(1,), version="2")], "unknown", "no independent runtime"),
        (off_by(Fake, 1), [Second(), off_by(Third, 1)], "unknown", "b gives the same wrong"),
        (off_by(Fake, 1), [off_by(Second, 2), off_by(Third, 2)], "exporter", "with each other"),
        (off_by(Fake, 1), [off_by(Second, 2)] * 2, "unknown", "in another way"),
        (Fake("load"), [Second("load")], "unknown", "nothing else could load it"),
        (Fake("load"), [off_by(Second, 1)], "backend", "a can load the graph"),
    ],
)
def test_votes(check, monkeypatch, no_remedies, failing, voters, party, evidence):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._leave", lambda *_: None)
    with open_resources({"failing": failing}) as resources:
        witnesses = {n: Worker(voter, 60, name=n) for n, voter in zip("ab", voters, strict=False)}
        resources.pool.witnesses = witnesses
        options = {"exporter": TS, "backend": "failing", "resources": resources}
        found = check(torch.sin, torch.rand(3), auto_probes=False, **options).diagnosis
    assert found.blame == party
    assert evidence in found.evidence
    assert found.op_type == "Sin"  # the only node, whoever is to blame
