"""Real weights, loaded by name from Hugging Face."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    WhisperForConditionalGeneration,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A conversion can break without a sound.", "Test it."]


LOSES_SHAPE = pytest.mark.onnx_gap(
    "tvm",
    stage="load",
    match="Reshape expects the input tensor to have known shape",
    affects="apache-tvm<0.28",
    reason="Relax's Range invents a length, which then broadcasts with no other",
)


@pytest.mark.parametrize("shapes", ["fixed", pytest.param("dynamic", marks=LOSES_SHAPE)])
def test_minilm(onnx_compat, shapes):
    batch = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    axes = {name: {0: "batch", 1: "length"} for name in batch} if shapes == "dynamic" else None
    onnx_compat.check(AutoModel.from_pretrained(MINILM), kwargs=batch, dynamic_shapes=axes)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_classifier(onnx_compat, name):
    model = AutoModelForImageClassification.from_pretrained(name)
    onnx_compat.check(model, (torch.rand(1, 3, 224, 224) * 2 - 1,))


def test_distilgpt2(onnx_compat):
    name = "distilbert/distilgpt2"
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name)
    onnx_compat.check(model, kwargs={**batch, "use_cache": False})


def test_whisper(onnx_compat):
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = {
        "input_features": torch.rand(1, 80, 3000) * 2 - 1,
        "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]),
        "use_cache": False,
    }
    onnx_compat.check(model, kwargs=inputs)
