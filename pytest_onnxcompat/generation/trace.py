"""Traces the calls that a greedy `generate` makes, since only it knows what each model needs."""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core.attribution import own_code
from ..core.recording import Array
from ..core.result import mistake
from ..core.text import describe_error, some_of
from ..model.arguments.arrays import to_array
from ..model.arguments.caches import cache_tensors, check_transformers, is_cache, is_unshaped
from ..model.arguments.call import Tensors
from ..model.eager.randomness import generator_states
from ..model.eager.runs import Eager
from ..model.request import Request
from .decoder import running

_MOST_TOKENS = 4096  # each step's cache is kept on disk, so space grows with the square of this
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_DERIVED = {"cache_position", "decoder_position_ids", "logits_to_keep"}  # models can do without


@dataclass(frozen=True)
class GenerateTrace:
    calls: list[Tensors]  # the prefill, and then each step; without the cache
    encoder_inputs: Tensors
    last_logits: Array
    cache_shapes: Mapping[str, set[torch.Size]]  # all that each of the cache's tensors has had


def check_can_generate(model: Any, inputs: Any, tokens: Any) -> None:
    library = sys.modules.get("transformers")
    if not (library and isinstance(model, library.PreTrainedModel) and model.can_generate()):
        raise mistake(
            f"a {type(model).__name__} cannot generate. Load the model with AutoModelForCausalLM, "
            "AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq, or use check() with carry="
        )
    check_transformers()
    if not isinstance(inputs, Mapping) or not any(map(torch.is_tensor, inputs.values())):
        raise mistake(
            "inputs must be a dict of what generate() takes as keywords, such as a tokenizer "
            "gives with return_tensors='pt'"
        )
    if type(tokens) is not int or not 1 <= tokens <= _MOST_TOKENS:
        raise mistake(
            f"max_new_tokens must be a whole number from 1 to {_MOST_TOKENS}, not {tokens!r}"
        )
    if any(map(is_cache, inputs.values())):
        raise mistake("check_generation starts from an empty cache: leave yours out of the inputs")


def one_call(request: Request) -> Request:
    """The request for one plain call of the whole model on the prompt, without a cache."""
    model: Any = request.model
    inputs = {name: x for name, x in (request.kwargs or {}).items() if torch.is_tensor(x)}
    if model.config.is_encoder_decoder:
        first = next(iter(inputs.values()))
        inputs.setdefault("decoder_input_ids", first.new_zeros(len(first), 2, dtype=torch.long))
    return replace(request, kwargs={**inputs, "use_cache": False})


def trace_generate(eager: Eager, inputs: Mapping[str, Any], tokens: int) -> GenerateTrace:
    """Run `generate` and record its calls. An end-of-text token does not stop it early."""
    calls: list[Tensors] = []
    encoder_inputs: dict[str, torch.Tensor] = {}
    logits: list[torch.Tensor] = []
    shapes: dict[str, set[torch.Size]] = {}

    @own_code()
    def on_call(module: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        cache = next(filter(is_cache, kwargs.values()), None)
        call, is_fresh = _tensors(module, args, kwargs), cache is None or is_unshaped(cache)
        if is_fresh and shapes and not module.config.is_encoder_decoder:
            # Phi-3 starts again from the whole text once that is long. For a graph it is a step.
            by_token = call.keys() & {"input_ids", "position_ids"}
            call = {**call, **{name: call[name][:, -1:].clone() for name in by_token}}
        elif is_fresh:  # drop Whisper's language detection
            calls.clear()
        calls.append(call)

    @own_code()
    def on_result(module: Any, args: Any, result: Any) -> None:
        logits[:] = [result.logits[:, -1].clone()]
        for cache in filter(is_cache, result.values()):
            for name, tensor in cache_tensors(cache).items():
                shapes.setdefault(name, set()).add(tensor.shape)

    @own_code()
    def on_encoding(module: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        encoder_inputs.update(_tensors(module, args, kwargs))

    options = {**inputs, **_GREEDY, "max_new_tokens": tokens, "min_new_tokens": tokens}
    with contextlib.ExitStack() as hooks, running(eager) as model, _quietly():
        hooks.enter_context(model.register_forward_pre_hook(on_call, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(on_result))
        if model.config.is_encoder_decoder:
            encoder = model.get_encoder()
            hooks.enter_context(encoder.register_forward_pre_hook(on_encoding, with_kwargs=True))
        hooks.enter_context(eager.sparing_gpu({}))  # a prompt of ours may outrun the positions
        generators = generator_states()
        try:
            model.generate(**options, cache_implementation=None)
        except Exception as error:
            raise mistake(f"generate() fails in eager torch: {describe_error(error)}") from error
        eager.has_drawn |= generators != generator_states()
    if len(calls) < tokens:
        raise mistake(
            f"{type(model).__name__} does not generate by calling forward() with a cache, "
            "once for each token. Use check() with carry="
        )
    named = [_renamed(model, call) for call in calls]
    return GenerateTrace(named, encoder_inputs, to_array(logits[0]), shapes)


def _tensors(module: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensors:
    positional = dict(zip(inspect.signature(module.forward).parameters, args, strict=False))
    return {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in {**positional, **kwargs}.items()
        if torch.is_tensor(value) and name not in _DERIVED
    }


def _renamed(model: Any, call: Tensors) -> Tensors:
    """Rename a traced call's tensors to the parameters of `decoder_of`'s function."""
    names = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
    if model.config.is_encoder_decoder:
        names = {"decoder_input_ids": "input_ids", "attention_mask": "encoder_attention_mask"}
        ignored = (model.main_input_name, "position_ids")
        call = {name: tensor for name, tensor in call.items() if name not in ignored}
        if "decoder_attention_mask" in call and call["decoder_attention_mask"].all():
            del call["decoder_attention_mask"]
    if others := [name for name in call if name not in names]:
        raise mistake(
            f"check_generation cannot pass {some_of(others)} to the decoder. Leave that out of "
            "the inputs, or use check() with carry="
        )
    return {ours: call[theirs] for theirs, ours in names.items() if theirs in call}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers, which warns about the generation options that we override."""
    logging = sys.modules["transformers"].logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
