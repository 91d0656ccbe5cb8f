"""Small graphs of the kinds that optimum and onnxruntime-genai write, and caches of any layer."""

import copy

import onnx
import pytest
import torch
from onnx import compose, helper

from tests.generation.test_generation import (
    IDS,
    PADDED,
    PLAIN,
    TOKENS,
    generate,  # noqa: F401
    gpt2,
    t5,
)
from tests.helpers import TS, graph, module, verdict

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
SELF, CROSS = ([f"0.{side}.key", f"0.{side}.value"] for side in ("decoder", "encoder"))


def traced(path, forward, model, inputs, outputs):
    """Every axis but those of the heads and their widths is dynamic."""
    axes = {n: [0, 2] if x.dim() == 4 else [0, 1][: x.dim()] for n, x in inputs.items()}
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    wrapper = module(forward, model=model).eval()
    torch.onnx.export(wrapper, tuple(inputs.values()), path, dynamo=False, **names)
    return onnx.load(path)


def t5_decoder(self, ids, mask, states, *past):
    halves = [transformers.DynamicCache([past[i : i + 2]] if past else None) for i in (0, 2)]
    cache = transformers.EncoderDecoderCache(*halves)
    inputs = {"decoder_input_ids": ids, "attention_mask": mask, "encoder_outputs": (states,)}
    logits = self.model(**inputs, past_key_values=cache).logits
    own, cross = (half.layers[0] for half in halves)
    placeholders = [cross.keys[:0], cross.values[:0]]
    return logits, own.keys, own.values, *(placeholders if past else [cross.keys, cross.values])


def merged(step, prefill):
    """As optimum does it: one If, with a whole graph in each branch."""
    given = {value.name: value for value in (*prefill.graph.input, *step.graph.input)}
    branches = {}
    for name, model in (("then_branch", step), ("else_branch", prefill)):
        branches[name] = compose.add_prefix_graph(model.graph, name, rename_inputs=False)
        del branches[name].input[:]
    outputs = [
        helper.make_tensor_value_info(v.name, 1, [None] * len(v.type.tensor_type.shape.dim))
        for v in prefill.graph.output
    ]
    choice = helper.make_node("If", ["use_cache_branch"], [v.name for v in outputs], **branches)
    switch = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    whole = helper.make_graph([choice], "merged", [*given.values(), switch], outputs)
    return helper.make_model(whole, opset_imports=step.opset_import, ir_version=step.ir_version)


def test_both_branches_of_a_merged_decoder_are_checked(generate, tmp_path):  # noqa: F811
    model = t5(attn_implementation="eager").eval()
    other = copy.deepcopy(model)
    other.decoder.final_layer_norm.weight.data *= 1.1
    inputs = {
        "input_ids": IDS[:, :1].clone(),
        "encoder_attention_mask": torch.ones(2, 4).long(),
        "encoder_hidden_states": torch.randn(2, 4, 8),
    }
    past = {f"past_key_values.{name}": torch.randn(2, 2, 4, 4) for name in SELF + CROSS}
    outputs = ["logits", *(f"present.{name}" for name in SELF + CROSS)]
    (prefill, step), (bad_prefill, bad_step) = (
        [traced(tmp_path / "m", t5_decoder, m, x, outputs) for x in (inputs, inputs | past)]
        for m in (model, other)
    )
    cell = generate(model, PLAIN, 3, onnx_model=merged(step, prefill))
    assert (verdict(cell), cell.unchecked) == ("pass", ()), cell.message
    for wrong, probe in (
        (merged(step, bad_prefill), "example"),
        (merged(bad_step, prefill), "step=1"),
    ):
        assert generate(model, PLAIN, 3, onnx_model=wrong).faults[0].probe == probe


def gpt2_decoder(self, ids, mask, positions, keys, values):
    cache = transformers.DynamicCache([(keys, values)])
    inputs = {"attention_mask": mask, "position_ids": positions[None].expand_as(ids)}
    logits = self.model(ids, **inputs, past_key_values=cache).logits
    return logits, cache.layers[0].keys, cache.layers[0].values


@pytest.mark.parametrize(("sign", "probes"), [("Neg", []), ("Abs", ["only the last logits"])])
def test_positions_and_number_of_logits_are_worked_out(generate, tmp_path, sign, probes):  # noqa: F811
    model = gpt2()
    model.set_attn_implementation("eager")
    inputs = {"input_ids": IDS.clone(), "attention_mask": torch.ones(2, 7).long()}
    inputs["cache_position"] = torch.arange(3, 7)
    inputs |= {f"past_key_values.0.{name}": torch.randn(2, 2, 3, 4) for name in ("key", "value")}
    outputs = ["all", "present.0.key", "present.0.value"]
    decoder = traced(tmp_path / "m", gpt2_decoder, model, inputs, outputs)
    last = graph(f"""g (float[b,n,40] all, int64 num_logits_to_keep) => (float[b,k,40] logits) {{
        one = Constant<value=int64[1] {{1}}>()
        end = Constant<value=int64[1] {{9999}}>()
        count = Reshape(num_logits_to_keep, one)
        start = {sign}(count)
        logits = Slice(all, start, end, one)
    }}""")
    last.ir_version = decoder.ir_version
    decoder = compose.merge_models(decoder, last, [("all", "all")])
    cell = generate(model, PLAIN, 3, exporter=lambda model, args, kwargs, target: decoder)
    assert [fault.probe for fault in cell.faults] == probes, cell.message
    assert "only the last logits" in {output.probe for output in cell.outputs}


def test_input_named_after_another_parameter_does_not_get_the_positions(generate):  # noqa: F811
    text = """g (int64[b,n] input_ids, int64[b,n] attention_mask, int64[b,n] token_type_ids)
        => (float[b,n] logits) { logits = Cast<to=1>(input_ids) }"""
    cell = generate(gpt2(), PLAIN, 2, onnx_model=graph(text))
    assert "the graph takes 'token_type_ids' int64[b,n], which the example" in cell.message


NORM = """g (float[2,4] x) => (float[2,4] y) <float[4] w = {{1, 1, 1, 1}}, {inner}> {{
    one = Constant<value=float[1] {{1}}>()
    same = Mul(x, {factor})
    y = {operator}<axis=-1, epsilon=0.00001>(same, w)
}}"""


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({}, "pass", "has no operator 'SimplifiedLayerNormalization'"),
        ({"inner": "float one"}, "pass", "a type that the graph states is wrong"),
        ({"operator": "NobodysNormalization"}, "fail load error", "left to each backend"),
        ({"factor": "nowhere"}, "fail validate error", "nowhere"),
    ],
)
def test_unknown_operator_is_left_to_the_backend(check, changes, expected, words):
    usual = {"inner": "float[1] one", "factor": "one", "operator": "SimplifiedLayerNormalization"}
    own = graph(NORM.format(**usual | changes))
    cell = check(torch.nn.RMSNorm(4, 1e-5), torch.randn(2, 4), onnx_model=own, auto_probes=False)
    assert (verdict(cell), words in " ".join([cell.message, *cell.notes])) == (expected, True)


def mamba():
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "state_size": 2, "initializer_range": 0.3}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**TOKENS, **sizes)).eval()


def test_recurrent_state_is_carried_through_a_generation(generate):  # noqa: F811
    cell = generate(mamba(), {"input_ids": IDS[:1, :2]}, 3)
    assert verdict(cell) == "pass", cell.message
    [star] = cell.unchecked  # in particular, the steps give the logits that `generate` gets
    assert "exported for 2 tokens only" in star


def test_recurrent_state_is_taken_apart_and_left_as_it_was(check):
    model = mamba()
    cache = transformers.DynamicCache(config=model.config)
    options = {"carry": {"cache": "present"}, "steps": 3, "auto_probes": False}
    cell = check(model, {"input_ids": IDS[:, 1:2], "cache": cache}, **options)
    assert verdict(cell) == "pass", cell.message
    names = {output.name for output in cell.outputs if output.probe == "step=3"}
    assert {"present.0.conv_states", "present.0.recurrent_states"} <= names
    assert not cache.has_previous_state()


def test_old_transformers_is_named(check, monkeypatch):
    model = gpt2()
    monkeypatch.setattr("transformers.__version__", "4.53.3")
    cell = check(model, PLAIN, exporter=TS)
    assert (cell.faults[0].party, "transformers 4.56 or later" in cell.message) == ("test", True)


def without_mask(self, ids, positions, keys, values):
    cache = transformers.DynamicCache([(keys, values)])
    mask = torch.ones_like(torch.cat([keys[:, 0, :, 0], ids], 1))
    inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
    return self.model(ids, **inputs).logits, cache.layers[0].keys, cache.layers[0].values


def test_positions_are_not_taken_for_a_mask(generate, tmp_path):  # noqa: F811
    """transformers' exporter leaves the mask out if the prompt has no padding."""
    model = gpt2()
    model.set_attn_implementation("eager")
    inputs = {"input_ids": IDS.clone(), "position_ids": IDS * 0 + 3}
    inputs |= {f"past_key_values.0.{name}": torch.randn(2, 2, 3, 4) for name in ("key", "value")}
    outputs = ["logits", "present.0.key", "present.0.value"]
    decoder = traced(tmp_path / "m", without_mask, model, inputs, outputs)
    cell = generate(model, PLAIN, 3, onnx_model=decoder)
    assert verdict(cell) == "pass", cell.message
    [star] = cell.unchecked
    assert "takes no 'attention_mask'" in star
    assert verdict(generate(model, PADDED, 3, onnx_model=decoder)) == "fail compare mismatch"


def test_encoder_without_a_mask_gets_no_padding(generate, tmp_path):  # noqa: F811
    model = t5(attn_implementation="eager").eval()

    def encode(self, ids):
        return self.model.encoder(ids)[0]

    def decode(self, ids, states):
        given = {"decoder_input_ids": ids, "encoder_outputs": (states,), "use_cache": False}
        return self.model(**given).logits

    inputs = {"input_ids": IDS.clone(), "encoder_hidden_states": torch.randn(2, 4, 8)}
    graphs = {
        "encoder": traced(tmp_path / "m", encode, model, {"input_ids": IDS}, ["last_hidden_state"]),
        "decode": traced(tmp_path / "m", decode, model, inputs, ["logits"]),
    }
    cell = generate(model, PLAIN, 3, onnx_model=graphs)
    assert verdict(cell) == "pass", cell.message
    assert "takes no 'attention_mask'" in cell.unchecked[0]
