"""`check_generation`, and transformers' caches."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.generation import parts
from tests.fakes import Hiccup
from tests.harness import open_resources, run_check
from tests.helpers import module, verdict

transformers = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.tensor([[5, 9, 13, 22], [0, 31, 7, 17]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
PLAIN = {"input_ids": IDS[:1]}


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS, **sizes)).eval()


def mistral(window):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": window}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, **heads}
    torch.manual_seed(0)
    config = transformers.MistralConfig(**TOKENS, **sizes, initializer_range=0.3)
    return transformers.MistralForCausalLM(config).eval()


def t5(**options):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes, **options)
    return transformers.T5ForConditionalGeneration(config)


class Decoder(nn.Module):
    """As somebody's own pipeline would have it, with names of its own."""

    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, ids, mask, positions, keys, values):
        cache = transformers.DynamicCache([(keys, values)])
        mask, positions = self.change(mask, positions)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, cache=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def own_decoder(model, heads, change=lambda mask, positions: (mask, positions)):
    keys = torch.randn(2, 2, heads, 3, 4)
    args = (IDS.clone(), torch.ones(2, 7).long(), IDS * 0 + 3, keys[0].clone(), keys[1].clone())
    text, cached = {0: "batch", 1: "new"}, {0: "batch", 2: "past"}
    shapes = (text, {0: "batch", 1: "all"}, text, cached, cached)
    return torch.onnx.export(Decoder(model, change).eval(), args, dynamic_shapes=shapes)


@pytest.fixture
def generate(resources, request):
    def generate(*args, **options):
        try:
            return run_check(
                resources, request.node.nodeid, "ort", *args, generates=True, **options
            )
        finally:
            resources.exports.release(request.node.nodeid)

    return generate


def test_encoder_feeds_the_decoder(generate):
    cell = generate(t5(attn_implementation="eager"), PLAIN, 4)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert [(metric.name, metric.value) for metric in cell.metrics] == [("tokens", 1)]
    assert {"example", "step=1", "step=3"} <= {output.probe for output in cell.outputs}
    assert {output.name for output in cell.outputs} == {"logits"}


def test_error_of_the_decoder_is_not_put_down_to_the_encoder(request):
    with open_resources({"own": Hiccup(nth=4)}, ("own",), diagnose_seconds=0) as own:
        model = t5(attn_implementation="eager")
        cell = run_check(own, request.node.nodeid, "own", model, PLAIN, 8, generates=True)
    assert verdict(cell) == "fail run error"
    assert cell.faults[0].probe.startswith("step=")


def test_mask_fill_that_float16_cuts_touches_only_the_padding(generate):
    cell = generate(gpt2(), PADDED, 4, transform="fp16", exporter="torchscript")
    assert verdict(cell) == "pass", cell.message


@pytest.mark.parametrize("gain", [1, 1.05])
def test_decoder_that_draws_random_numbers(generate, gain):
    def noisy(module, args, result):
        return result + torch.randn_like(result) * (gain if torch.onnx.is_in_onnx_export() else 1)

    model = gpt2()
    model.transformer.wte.register_forward_hook(noisy)
    cell = generate(model, PLAIN, 3, exporter="torchscript")
    assert verdict(cell) == ("pass" if gain == 1 else "fail compare mismatch"), cell.message
    assert ["same fixed noise" in star for star in cell.unchecked] == [True]


@pytest.mark.parametrize(
    ("gain", "output", "fails"), [(1.3, None, False), (1.3, "present.*", True), (-1, None, True)]
)
def test_cosine_for_the_logits_holds_the_cache_only_loosely(generate, gain, output, fails):
    def scale_keys(module, args, result):
        """The queries make up for it, so only the cache differs."""
        gains = torch.tensor([1 / gain] * 8 + [gain] * 8 + [1.0] * 8)
        return result * gains if torch.onnx.is_in_onnx_export() else result

    model, tolerances = gpt2(), [Tolerance(min_cosine=0.99, output=output)]
    model.transformer.h[0].attn.c_attn.register_forward_hook(scale_keys)
    cell = generate(model, PLAIN, 3, exporter="torchscript", tolerances=tolerances)
    assert ("present.0.key" in {fault.output for fault in cell.faults}) == fails


def test_export_that_fails_names_its_graph(generate):
    cell = generate(t5(), PLAIN, 2)
    assert (verdict(cell), "in the encoder graph" in cell.message) == ("fail export error", True)


def test_position_off_by_one_is_caught_at_its_step(generate):
    model = gpt2()
    graph = own_decoder(model, 2, lambda mask, at: (mask, at + (at > 9).long()))
    assert verdict(generate(model, PADDED, 7, onnx_model=graph)) == "pass"
    cell = generate(model, PADDED, 9, onnx_model=graph)
    assert (cell.faults[0].probe, "wrong by itself" in cell.message) == ("step=7", True)


def test_decoder_that_ignores_padding_is_caught_without_padded_inputs(generate):
    model = gpt2()
    graph = own_decoder(model, 2, lambda mask, at: (mask.clamp(min=1), at))
    cell = generate(model, PLAIN, 3, onnx_model=graph)
    assert cell.faults[0].probe == "prefill of a padded batch"


def test_decoder_that_ignores_the_sliding_window(generate):
    graph = own_decoder(mistral(None), 1)
    assert generate(mistral(6), PLAIN, 8, onnx_model=graph).faults[0].probe == "step=3"
    far = generate(mistral(50), PLAIN, 3, onnx_model=graph)
    past = {"past the sliding window", "prefill past the sliding window"}
    assert {fault.probe for fault in far.faults} == past
    huge = generate(mistral(5000), PLAIN, 3, onnx_model=graph)
    assert (verdict(huge), "window of 5000" in huge.unchecked[0]) == ("pass", True)


def llama(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "initializer_range": 0.3}
    config = transformers.LlamaConfig(**TOKENS, **sizes, **heads, **options)
    return transformers.LlamaForCausalLM(config).eval()


def test_trace_that_never_rescales_its_positions(generate):
    def cell_for(tokens):
        rope = {"rope_type": "dynamic", "factor": 4.0}
        model = llama(max_position_embeddings=tokens, rope_scaling=rope)
        return generate(model, PLAIN, 3, exporter="torchscript")

    assert "past the unscaled positions" in {fault.probe for fault in cell_for(32).faults}
    far = cell_for(5000)
    assert (verdict(far), ["5000" in star for star in far.unchecked]) == ("pass", [True])


def test_decoder_without_a_cache_that_ignores_the_sliding_window(generate, monkeypatch):
    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits

    whole = module(forward, model=mistral(None)).eval()
    graph = torch.onnx.export(whole, (IDS,), dynamic_shapes=({0: "batch", 1: "length"},))
    cell = generate(mistral(50), PLAIN, 3, onnx_model=graph)
    assert {fault.probe for fault in cell.faults} == {"prefill past the sliding window"}
    monkeypatch.setattr(parts, "_MOST_LOGITS", 1000)
    cell = generate(mistral(50), PLAIN, 3, onnx_model=graph)
    assert (verdict(cell), any("no prefill" in star for star in cell.unchecked)) == ("pass", True)


@pytest.mark.parametrize("length", [4, 40])
def test_right_window_passes_from_either_side(generate, length):
    cell = generate(mistral(20), {"input_ids": torch.arange(length)[None] % 37 + 3}, 3)
    assert verdict(cell) == "pass", cell.message


def test_prompt_beyond_the_window_is_probed_within_it(generate):
    def drop_first_of_few(mask, positions):
        return mask * ((torch.arange(mask.shape[1]) > 0) | (positions.max() > 9)), positions

    long = {"input_ids": torch.arange(3, 40).repeat(2)[None]}
    graph = own_decoder(mistral(12), 1, drop_first_of_few)
    cell = generate(mistral(12), long, 3, onnx_model=graph)
    assert "within the sliding window" in {fault.probe for fault in cell.faults}


def test_model_that_starts_again_on_long_text_is_followed(generate):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.Phi3Config(
        **TOKENS,
        **sizes,
        num_attention_heads=1,
        initializer_range=0.3,
        original_max_position_embeddings=6,
        max_position_embeddings=48,
        rope_scaling={"rope_type": "longrope", **factors},
    )
    cell = generate(transformers.Phi3ForCausalLM(config).eval(), PLAIN, 6)
    assert verdict(cell) == "pass", cell.message
    assert any("generate() gets other logits" in star for star in cell.unchecked)


def scaled_beyond(tokens, factor=2):
    def scale_long_text(module, args, kwargs, result):
        if (mask := kwargs.get("attention_mask")) is not None and mask.shape[1] > tokens:
            if factor is None:
                raise ValueError("the text is too long")
            result.last_hidden_state = result[0] * factor

    model = llama()
    model.model.register_forward_hook(scale_long_text, with_kwargs=True)
    return model


def test_length_that_the_exporter_has_limited_is_starred(generate):
    cell = generate(scaled_beyond(32), PLAIN, 3)
    assert (verdict(cell), any("limited" in star for star in cell.unchecked)) == ("pass", True)


def test_traced_branch_beyond_the_last_step_is_starred_until_it_is_reached(generate):
    cell = generate(scaled_beyond(32), PLAIN, 3, exporter="torchscript")
    assert (verdict(cell), ["32" in star for star in cell.unchecked]) == ("pass", [True])
    reached = generate(scaled_beyond(32), PLAIN, 32, exporter="torchscript")
    assert reached.faults[0].probe == "step=29"


def test_branch_that_the_prompt_is_past_already_is_starred(generate):
    long = {"input_ids": torch.arange(3, 40)[None]}
    cell = generate(scaled_beyond(24), long, 3, exporter="torchscript")
    assert (verdict(cell), any("24" in star for star in cell.unchecked)) == ("pass", True)


@pytest.mark.parametrize(("tokens", "factor"), [(0, 2), (32, None), (10_000, 2)])
def test_branch_that_no_legal_text_takes_needs_no_star(generate, tokens, factor):
    cell = generate(scaled_beyond(tokens, factor), PADDED, 3, exporter="torchscript")
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_decoder_without_a_cache_or_positions(generate):
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = gpt2()

        def forward(self, input_ids):
            return self.model(input_ids, use_cache=False).logits

    whole = Whole().eval()
    graph = torch.onnx.export(whole, (IDS,), dynamic_shapes=({0: "batch", 1: "length"},))
    cell = generate(whole.model, PLAIN, 4, onnx_model=graph)
    assert (verdict(cell), "no batch with padding" in cell.unchecked[0]) == ("pass", True)
    assert verdict(generate(whole.model, PADDED, 4, onnx_model=graph)) == "fail compare mismatch"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": nn.Linear(2, 2)}, "a Linear cannot generate. Load the model with AutoModel"),
        ({"inputs": IDS}, "inputs must be a dict"),
        ({"inputs": {**PLAIN, "colour": 1}}, "generate() fails in eager torch"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_new_tokens": 10**6}, "from 1 to 4096"),
        ({"onnx_model": {"decoder": "m.onnx"}}, "did you mean 'decode'"),
    ],
)
def test_mistakes(generate, arguments, words):
    cell = generate(**{"model": gpt2(), "inputs": PLAIN, **arguments})
    assert (verdict(cell), words in cell.message) == ("fail reference error", True), cell.message


def test_returned_cache_has_the_names_of_deployments(check):
    cell = check(gpt2(), kwargs=PADDED)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert {output.name for output in cell.outputs} == {
        "logits",
        "present.0.key",
        "present.0.value",
    }


@pytest.mark.parametrize("is_static", [False, True])
def test_new_cache_is_carried_and_left_as_it_was(check, is_static):
    model = mistral(None)
    cache = transformers.StaticCache(model.config, 9) if is_static else transformers.DynamicCache()
    args = (IDS[:, 1:2], None if is_static else torch.ones(2, 1).long(), None, cache)
    cell = check(model, args, carry={"past_key_values": "present"}, steps=5)
    assert verdict(cell) == "pass", cell.message
    assert "step=5" in {output.probe for output in cell.outputs}
    assert cache.get_seq_length() == 0
