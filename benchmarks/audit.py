"""The float16 audit's time, over that of one export, with all of a check's probes.

python -m benchmarks.audit
"""

import time
from unittest import mock

import torch
from transformers import AutoModel, AutoModelForImageClassification, AutoTokenizer, T5EncoderModel

from pytest_onnxcompat.pipeline import preparation
from tests.harness import open_resources, run_check

SENTENCES = ["A conversion can break without a sound.", "Test it."]


def text(name):
    return dict(AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt"))


def workloads():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    yield "MiniLM", AutoModel.from_pretrained(name), text(name)
    name = "google-t5/t5-small"
    yield "t5-small", T5EncoderModel.from_pretrained(name, attn_implementation="eager"), text(name)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    yield "ResNet-50", model, {"pixel_values": torch.rand(1, 3, 224, 224)}


def main():
    audit, spent = preparation.run_audit, []

    def timed(*arguments):
        started = time.perf_counter()
        found = audit(*arguments)
        spent.append(time.perf_counter() - started)
        return found

    with (
        open_resources(diagnose_seconds=0) as resources,
        mock.patch.object(preparation, "run_audit", timed),
    ):
        # A process's first export pays for imports, which would flatter the audit.
        run_check(resources, "warm", "ort", torch.nn.Linear(2, 2), torch.rand(2), transform="fp16")
        for name, model, inputs in workloads():
            cell = run_check(resources, name, "ort", model, kwargs=inputs, transform="fp16")
            print(f"{name}: {spent[-1] / cell.seconds['export']:.2f} of an export ({cell.status})")


if __name__ == "__main__":
    main()
