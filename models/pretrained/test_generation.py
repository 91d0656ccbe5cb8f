"""Real weights, generating."""

import numpy as np
import pytest
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

PROMPTS = ["translate English to German: A conversion can break without a sound.", "Test it."]


def tvm_refuses(match, reason):
    return pytest.mark.onnx_gap(
        "tvm", stage="load", match=match, affects="apache-tvm<0.28", reason=reason
    )


@tvm_refuses(
    "Reshape expects the input data to be a Tensor", "Relax's Reshape refuses a scalar size"
)
def test_distilgpt2(onnx_compat):
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    onnx_compat.check_generation(AutoModelForCausalLM.from_pretrained(name), inputs)


@tvm_refuses("Reshape expects the input tensor to have known shape", "Relax loses a shape")
def test_t5(onnx_compat):
    name = "google-t5/t5-small"
    inputs = AutoTokenizer.from_pretrained(name)(PROMPTS, padding=True, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    onnx_compat.check_generation(model, inputs)


@tvm_refuses("cannot handle ShapeExpr", "Relax's Tile takes no symbolic size")
def test_whisper(onnx_compat):
    name, chirp = "openai/whisper-tiny", np.sin(np.arange(32000) ** 2 / 2e5)
    inputs = AutoProcessor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    onnx_compat.check_generation(AutoModelForSpeechSeq2Seq.from_pretrained(name), inputs)
