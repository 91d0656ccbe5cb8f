"""Real weights in float16 and int8, on sentences."""

import itertools

import pytest
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    T5EncoderModel,
)

THINGS = ["The film", "Our hotel", "This soup", "Her new book", "The concert"]
VERDICTS = ["was a delight", "is dreadful", "went on for ever", "beat all my hopes", "is fine"]
ENDINGS = [".", ", I suppose.", ", and everybody around me said the same."]
SENTENCES = [f"{a} {b}{c}" for a, b, c in itertools.product(THINGS, VERDICTS, ENDINGS)]
precisions = pytest.mark.parametrize("transform", ["fp16", "int8"])
too_slow = pytest.mark.onnx_skip("tvm", reason="untuned, TVM takes up to minutes for each batch")


def batches(name):
    """Of one shape, which every backend takes."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": 20, "return_token_type_ids": False}
    for start in range(0, len(SENTENCES), 15):
        yield dict(tokenizer(SENTENCES[start : start + 15], return_tensors="pt", **options))


class Embedder(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return nn.functional.normalize((states * attention_mask[..., None]).sum(1))


@too_slow
def test_embedding_of_one_sentence(onnx_compat):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    data = [{n: x[row, None] for n, x in b.items()} for b in batches(name) for row in range(15)]
    onnx_compat.check(Embedder(name), kwargs=data[0], data=data, transform="fp16")


@precisions
@too_slow
@pytest.mark.onnx_tolerance(transform="int8", min_agreement=0.9)
def test_sentiment(onnx_compat, transform):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, data = AutoModelForSequenceClassification.from_pretrained(name), batches(name)
    onnx_compat.check(model, kwargs=next(data), data=data, transform=transform)


@precisions
@too_slow
@pytest.mark.onnx_tolerance(transform="int8", min_cosine=0.9, axis=-1)
def test_embeddings(onnx_compat, transform):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    data = batches(name)
    onnx_compat.check(Embedder(name), kwargs=next(data), data=data, transform=transform)


def t5_encoder():
    name = "google-t5/t5-small"
    inputs = {key: value[:2] for key, value in next(batches(name)).items()}
    return {
        "model": T5EncoderModel.from_pretrained(name, attn_implementation="eager"),
        "kwargs": inputs,
    }


@pytest.mark.onnx_gap(
    stage="transform", match="float16 overflow: Pow", reason="T5's norms square values above 256"
)
def test_t5_encoder_in_float16(onnx_compat):
    onnx_compat.check(**t5_encoder(), transform="fp16")


@pytest.mark.onnx_gap(
    "tvm",
    stage="compare",
    output="last_hidden_state",
    affects="apache-tvm<0.28",
    reason="TVM keeps the sums of a float16 MatMul in float16",
)
def test_t5_encoder_with_its_norms_in_float32(onnx_compat):
    onnx_compat.check(**t5_encoder(), transform={"fp16": {"keep": ["*layer_norm"]}})
