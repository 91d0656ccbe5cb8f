"""Language models of today's architectures, with two small layers and drawn weights."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.mark.onnx_gap(
    "tvm",
    stage="load",
    match="Reshape expects the input data to be a Tensor",
    affects="apache-tvm<0.28",
    reason="Relax's Reshape refuses a scalar size, even a constant one",
)
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_generation(onnx_compat, architecture):
    config = transformers.AutoConfig.for_model(architecture, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    inputs = {"input_ids": torch.randint(3, 64, (2, 5)), "attention_mask": mask}
    onnx_compat.check_generation(model, inputs, max_new_tokens=8)
