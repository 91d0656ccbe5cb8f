"""A model's decoder as a function of tensors, under the names that deployments use."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ..core.attribution import call_users
from ..core.result import mistake
from ..graph.binding import BRANCH, KEPT_LOGITS
from ..model.arguments.arrays import output_leaves
from ..model.arguments.caches import carriable, emptied, is_cache
from ..model.arguments.call import Tensors
from ..model.eager.runs import Eager, cloned

CACHE, STATES = "past_key_values", "encoder_hidden_states"
ECHOED_STATES = "encoder_last_hidden_state"
SPELLINGS = {
    "input_ids": ("decoder_input_ids",),
    "encoder_attention_mask": ("attention_mask",),
    STATES: ("encoder_outputs.last_hidden_state", "encoder_outputs"),
}


def decoder_of(model: Any, returned: Collection[str], kept_logits: int = 0) -> Callable[..., Any]:
    """The decoder as a function that returns the logits, and whatever else `returned` names.

    That may be "decoder" or "encoder" for those caches, and `ECHOED_STATES` for the encoder's
    result. `kept_logits` is the number of tokens, from the end, that have logits, or 0 for all.
    """

    def decoder(
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        encoder_attention_mask: Any = None,
        encoder_hidden_states: Any = None,
        past_key_values: Any = None,
        **controls: Any,
    ) -> dict[str, Any]:
        if not controls.get(BRANCH, True):  # a merged decoder's prefill ignores its cache
            past_key_values = None
        given = (input_ids, attention_mask, position_ids, encoder_attention_mask)
        result = _forward(model, *given, encoder_hidden_states, past_key_values)
        kept = next((int(controls[name]) for name in KEPT_LOGITS if name in controls), kept_logits)
        outputs = {"logits": result.logits[:, -kept:] if kept else result.logits}
        for name, (_, tensor) in output_leaves(_cache_in(result)).items():
            if ("encoder" if ".encoder." in name else "decoder") in returned:
                outputs[name] = tensor
        if ECHOED_STATES in returned:
            outputs[ECHOED_STATES] = encoder_hidden_states
        return outputs

    return decoder


def encoder_of(model: Any) -> Callable[..., Any]:
    encoder = model.get_encoder()

    def encode(**inputs: Any) -> dict[str, Any]:
        return {"last_hidden_state": encoder(**inputs)[0]}

    return encode


def with_eager_caches(
    eager: Eager, calls: Sequence[Tensors], is_merged: bool = False
) -> list[dict[str, Any]]:
    """Each call with the cache that eager torch has by then. The first gets one of length 0."""
    caches: list[Any] = []
    for call in calls[:-1] or calls:
        before = cloned(caches[-1]) if caches else None
        with running(eager) as model:
            result = call_users(_forward, model, **call, past_key_values=before, last_only=True)
        caches.append(_cache_in(result))
    caches.insert(0, emptied(caches[0], has_encoder_side=is_merged))
    return [{**call, CACHE: cache} for call, cache in zip(calls, caches, strict=False)]


@contextlib.contextmanager
def running(eager: Eager) -> Iterator[Any]:
    with eager.prepared(), eager.inference({}):
        yield eager.model


def _cache_in(result: Any) -> Any:
    if (cache := next(filter(is_cache, result.values()), None)) is None:
        raise mistake("the model returns no cache. Check single calls of it with check()")
    return cache


def _forward(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    position_ids: Any = None,
    encoder_attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    past_key_values: Any = None,
    *,
    last_only: bool = False,
) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    if model.config.is_encoder_decoder:
        given = {
            "decoder_input_ids": input_ids,
            "attention_mask": encoder_attention_mask,
            "encoder_outputs": BaseModelOutput(encoder_hidden_states),
        }
    parameters = inspect.signature(model.forward).parameters
    if last_only and "logits_to_keep" in parameters:
        given["logits_to_keep"] = 1
    # Some models and releases of transformers have another name for this parameter.
    keyword = next((name for name in ("cache", "cache_params") if name in parameters), CACHE)
    given[keyword] = _new_cache(model) if past_key_values is None else past_key_values
    given = {name: value for name, value in given.items() if value is not None}
    return model(**given, use_cache=True, return_dict=True)


def _new_cache(model: Any) -> Any:
    """One that keeps every token, and leaves a sliding window to the mask."""
    from transformers import DynamicCache, EncoderDecoderCache

    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())
    # `generate` asks the same private method. Such a model makes a cache of its own class.
    if not model._supports_default_dynamic_cache():
        return None
    return carriable(DynamicCache(config=model.config))
