"""Which architectures are checked, and the one rule of each library that makes them small.

Nothing here names an architecture, and nothing depends on whether one converts.
"""

import hashlib
import inspect
import re
import warnings

import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

COUNTS = {"transformers": 75, "timm": 30}
MOST_PARAMETERS, MOST_OPERATIONS = 30e6, 10e9
VOCABULARY, LAYERS, HEADS, TOKENS = 512, 2, 2, 7

# A setting whose name matches is lowered to the number, wherever in a configuration it stands.
DEPTH = r"(.*_)?(n_layer|layers|depths?)(_per_.*)?"
HEAD_COUNT = r"(.*_)?(n_head|heads)"
WIDTH = r"hidden_size|d_model|n_embd|embed_dim|dim"
CEILINGS = {
    DEPTH: LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate|ffn|mlp|ffn_hidden)_(size|dim).*|d_ff|d_inner|n_inner|.*lora_rank": 64,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|.*top_?k(_experts)?": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
}


class LeftOut(Exception):
    """The rule gives no small model that eager torch can run, so there is nothing to check."""


def by_hash(names):
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def candidates(library):
    """transformers' model types, or timm's families, in the order in which they are taken."""
    names = MODEL_MAPPING_NAMES if library == "transformers" else timm.list_modules()
    return [f"{library}/{name}" for name in by_hash(names)]


def build(name):
    """The arguments of `check` for a name such as `transformers/bert` or `timm/starnet`."""
    library, _, kind = name.partition("/")
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            make, calls = _of_transformers(kind) if library == "transformers" else _of_timm(kind)
            if _parameters(make) > MOST_PARAMETERS:
                raise LeftOut("too many parameters")
            model = make().eval()
            inputs = _first_that_runs(model, calls(model))
    except LeftOut:
        raise
    except Exception as error:
        raise LeftOut(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    text = {0: "batch", 1: "length"}
    shapes = {key: {0: "batch"} if x.is_floating_point() else text for key, x in inputs.items()}
    return {"model": model, "kwargs": inputs, "dynamic_shapes": shapes, "redraw_weights": True}


def _parameters(make):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in make().parameters())


def _first_that_runs(model, calls):
    problem = LeftOut("it takes neither text, an image nor a waveform")
    for inputs in calls:
        try:
            with FlopCounterMode(display=False) as counter:
                model(**inputs)
        except Exception as error:
            problem = error
            continue
        if counter.get_total_flops() > MOST_OPERATIONS:
            raise LeftOut("too many operations")
        return inputs
    raise problem


def _of_timm(family):
    """The smallest of the family's first four models, without its repeated blocks."""

    def maker(name):
        return lambda: _without_repeats(timm.create_model(name, num_classes=10))

    def calls(model):
        first = next(iter(inspect.signature(model.forward).parameters))
        return [{first: torch.rand(2, *model.pretrained_cfg["input_size"])}]

    names = by_hash(timm.list_models(module=family))[:4]
    return min(map(maker, names), key=_parameters), calls


def _without_repeats(model):
    """In a list of blocks, one goes if an earlier one has weights of the same names and shapes."""
    for blocks in list(model.modules()):
        if isinstance(blocks, torch.nn.Sequential | torch.nn.ModuleList):
            shapes = [[(n, p.shape) for n, p in block.named_parameters()] for block in blocks]
            for index in reversed(range(len(blocks))):
                if len(shapes[index]) > 2 and shapes[index] in shapes[:index]:
                    del blocks[index]
    return model


def _of_transformers(model_type):
    """Its default configuration, with two layers, two full-sized heads, and small tables."""
    config = transformers.AutoConfig.for_model(model_type)
    _shrink(config)
    return lambda: transformers.AutoModel.from_config(config, dtype=torch.float32), _calls


def _shrink(config):
    settings = dict(vars(config))
    numbers = {key: value for key, value in settings.items() if type(value) is int}
    depths = {n for key, n in numbers.items() if re.fullmatch(DEPTH, key) and n > LAYERS}
    heads = max((n for key, n in numbers.items() if re.fullmatch(HEAD_COUNT, key)), default=0)
    heads = getattr(config, "num_attention_heads", heads)
    has_heads = type(heads) is int and heads > HEADS
    for key, value in settings.items():
        ceiling = next((n for rule, n in CEILINGS.items() if re.fullmatch(rule, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif key == "use_cache":
            value = False
        elif isinstance(value, list | tuple) and len(value) in depths:  # an entry for each layer
            value = [value[0], value[-1]]
        elif key == "depths" and value:
            value = [min(depth, LAYERS) for depth in value]
        elif key not in numbers:
            continue
        elif ceiling:
            value = min(value, ceiling)
        elif re.fullmatch(r".*(token_id|token_index|_index)", key) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 64
        elif has_heads and re.fullmatch(HEAD_COUNT, key):
            value = max(1, value * HEADS // heads)
        elif has_heads and re.fullmatch(WIDTH, key):
            value = value // heads * HEADS
        vars(config)[key] = value


def _calls(model):
    """Text with an image, then each alone, and then a waveform, as far as the model takes them."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    size = (size, size) if isinstance(size, int) else size
    tokens = torch.randint(3, 20, (2, TOKENS))
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    text |= {"decoder_input_ids": tokens.flip(1)} if config.is_encoder_decoder else {}
    image = {}
    if "pixel_values" in takes:
        image = {"pixel_values": torch.rand(2, getattr(vision, "num_channels", 3), *size)}
    sounds = [{"input_values": torch.randn(shape)} for shape in [(2, 4000), (2, 1, 4000)]]
    calls = [text | image, text, image, *sounds]
    return [call for call in calls if call and call.keys() <= takes.keys()]
