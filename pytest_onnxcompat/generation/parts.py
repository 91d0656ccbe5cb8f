"""From one generation to a request for each of its graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ..core.attribution import call_users
from ..core.recording import Graph
from ..core.result import EXAMPLE, mistake
from ..core.text import some_of
from ..model.arguments.caches import cache_tensors, without_encoder_side
from ..model.arguments.call import Tensors
from ..model.eager.runs import Eager
from ..model.part import Part
from ..model.request import Request
from . import prompts
from .decoder import CACHE, SPELLINGS, STATES, decoder_of, driven, eager_of, encoder_of, running
from .layout import Layout, layout_of
from .script import Script, listen

PARTS = ("encoder", "prefill", "decode")
_LONGEST_WINDOW = 4096  # a prompt of which eager torch has to go through once
_Calls = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Generation:
    request: Request  # of the whole model, with what `generate` takes as its keywords
    tokens: int
    seed: int
    graphs: Mapping[str, Graph] = field(default_factory=dict)  # the user's own, by part

    def requests(self) -> Iterator[Request]:
        layout, own = self._layout, self.graphs
        needs_prefill = "encoder" in layout.takes or (layout.takes and self._is_too_long)
        if "encoder" in own and not self._has_encoder:
            raise mistake(f"onnx_model has an encoder, but {type(self._model).__name__} has none")
        if self._has_encoder and (not own or "encoder" in own):
            yield self._encoder()
        if "prefill" in own or (needs_prefill and not own):
            yield self._prefill()
        if not (needs_prefill or "prefill" in own):
            yield self._decode(first=0)
        elif self._calls[1:]:
            yield self._decode(first=1)
        elif own:
            raise mistake("max_new_tokens=1 is the prefill alone, and never reaches this decoder")

    def _encoder(self) -> Request:
        inputs = self._script.encoder_inputs
        shapes = {
            name: {0: "batch", **({} if tensor.is_floating_point() else {1: "encoder_length"})}
            for name, tensor in inputs.items()
        }
        probes = {"encoder of another batch": self._other.encoder_inputs}
        part = Part("encoder", "encoder", probes=probes, exported_from=next(iter(probes), None))
        return self._request("encoder", encoder_of(self._model), inputs, shapes, part)

    def _prefill(self) -> Request:
        graph = self.graphs.get("prefill")
        layout = (
            layout_of(graph) if graph else Layout(frozenset(), frozenset({"decoder", "encoder"}))
        )
        calls = {EXAMPLE: self._driven[0], **dict(list(self._probes.items())[:1])}
        calls = {name: _with_caches(call, layout) for name, call in calls.items()}
        example = calls.pop(EXAMPLE)
        part = Part("prefill", probes=calls, exported_from=next(iter(calls), None))
        part = replace(part, handed=_handed(example, first=0))
        decoder = decoder_of(self._model, layout.gives)
        return self._request("prefill", decoder, example, self._shapes(example), part)

    def _decode(self, first: int) -> Request:
        layout, calls = self._layout, self._calls
        probes = {n: _with_caches(c, layout) for n, c in list(self._probes.items())[first:]}
        example, steps = _with_caches(self._driven[first], layout), calls[first + 1 :]
        if not layout.takes:  # each step is the whole text over again
            steps = [_joined(calls[: end + 1]) for end in range(1, len(calls))]
            probes = dict(list(probes.items())[:1])
        names = cache_tensors(example[CACHE]) if CACHE in example else ()
        carry = {f"{CACHE}.{n}": f"present.{n}" for n in names if ".encoder." not in n}
        if carry and "decoder" not in layout.gives:
            raise mistake("the decoder takes a cache but returns none, so it cannot generate")
        part = Part(
            "decode" if first or self._has_encoder else None,
            f"step={first}" if first else EXAMPLE,
            first,
            probes,
            exported_from=next((name for name in probes if "continued" in name), None),
            handed=_handed(example, first),
            last_logits=self._script.last_logits,
            notes=tuple(self._notes()),
            unchecked=tuple(self._unchecked(first)),
        )
        decoder = decoder_of(self._model, layout.gives)
        request = self._request("decode", decoder, example, self._shapes(example), part)
        return replace(request, carry=carry or None, steps=steps)

    def _request(self, name: str, function: Any, inputs: Any, shapes: Any, part: Part) -> Request:
        source = self.graphs[name].path if self.graphs else self.request.source
        if self._has_encoder and name != "encoder":
            part = replace(part, spellings=SPELLINGS)
        shapes = None if self.graphs else shapes
        return Request(
            function,
            (),
            inputs,
            shapes,
            source,
            auto_probes=False,
            part=part,
            is_transform_optional=self.request.is_transform_optional,
        )

    def _shapes(self, example: Mapping[str, Any]) -> dict[str, Any]:
        is_text = "input_ids" in self._script.encoder_inputs
        encoded = "encoder_length" if is_text else None
        lengths = {
            "input_ids": None if self._has_encoder else "length",
            "attention_mask": "past+length",
            "position_ids": "length",
            "encoder_attention_mask": encoded,
            STATES: encoded,
        }
        shapes: dict[str, Any] = {n: {0: "batch", 1: lengths[n]} for n in example if n != CACHE}
        if CACHE in example:
            shapes[CACHE] = {
                key: {0: "batch", 2: encoded if ".encoder." in key else "past"}
                for key in cache_tensors(example[CACHE])
            }
        return shapes

    def _notes(self) -> Iterator[str]:
        if self._has_encoder and self.graphs and "encoder" not in self.graphs:
            yield "onnx_model has no encoder, so eager torch's feeds the decoder"

    def _unchecked(self, first: int) -> Iterator[str]:
        if first and self.graphs and "prefill" not in self.graphs:
            yield (
                "the prefill was not checked, since this decoder cannot do it: it starts from "
                "eager torch's cache. Give onnx_model={'prefill': ..., 'decode': ...}"
            )
        is_padded = not self._calls[0].get("attention_mask", torch.ones(1)).all()
        if self._unpaddable and not is_padded:
            yield (
                f"no batch with padding was checked, since the graph takes no "
                f"{some_of(self._unpaddable)}. If it will meet one, give such inputs"
            )
        if self._window and self._window > _LONGEST_WINDOW:
            yield (
                f"the steps do not leave the sliding window of {self._window} tokens: give a "
                "prompt that long if you need it"
            )

    @property
    def _model(self) -> Any:
        return self.request.model

    @property
    def _inputs(self) -> Mapping[str, Any]:
        inputs = dict(self.request.kwargs or {})
        if self._has_encoder and "input_ids" in inputs:  # as the probes with padding have one
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        return inputs

    @property
    def _has_encoder(self) -> bool:
        return bool(self._model.config.is_encoder_decoder)

    @cached_property
    def _layout(self) -> Layout:
        if self.graphs:
            return layout_of(self.graphs["decode"])
        return Layout(frozenset({"decoder", "encoder"})) if self._has_encoder else Layout()

    @property
    def _is_too_long(self) -> bool:
        """Whether the prompt is more than the decoder takes at once."""
        layout = self._layout
        return layout.tokens not in (None, self._calls[0]["input_ids"].shape[1]) or bool(
            layout.past
        )

    @property
    def _unpaddable(self) -> list[str]:
        lacks = [] if self._has_encoder else self._layout.lacks
        return [name for name in lacks if name in self._calls[0]]

    @cached_property
    def _window(self) -> int | None:
        """A sliding window that the user's own steps do not get past."""
        config = self._model.config.get_text_config(decoder=True)
        sizes = [getattr(config, n, None) for n in ("sliding_window", "attention_chunk_size")]
        sizes += [getattr(config, "window_size", None)]
        window = next((size for size in sizes if isinstance(size, int) and size > 0), None)
        kinds = getattr(config, "layer_types", None) or ["unknown"]
        reached = sum(call["input_ids"].shape[1] for call in self._calls)
        most = getattr(config, "max_position_embeddings", None) or float("inf")
        is_used = window and set(kinds) != {"full_attention"} and not self._has_encoder
        return window if window and is_used and reached <= window < most - 2 else None

    @cached_property
    def _eager(self) -> Eager:
        return eager_of(self._model, self.seed)

    @cached_property
    def _script(self) -> Script:
        return listen(self._eager, self._inputs, self.tokens)

    @cached_property
    def _other(self) -> Script:
        layout, side = self._layout, None if self._unpaddable else not self._has_encoder
        inputs = prompts.padded(self._inputs, layout.rows, None, on_left=side)
        return listen(self._eager, inputs, 3)

    @cached_property
    def _calls(self) -> list[Tensors]:
        return self._completed(self._script)

    @cached_property
    def _driven(self) -> list[dict[str, Any]]:
        return list(driven(self._eager, self._calls[:2]))

    @cached_property
    def _probes(self) -> _Calls:
        """The first is a prefill. Each starts from eager torch's cache."""
        calls = self._completed(self._other)
        kind = "another batch" if self._has_encoder or self._unpaddable else "a padded batch"
        prefill, _, step = list(driven(self._eager, calls))[:3]
        probes = {f"prefill of {kind}": prefill}
        if self._has_encoder:
            return {**probes, f"{kind}, continued": step}
        probes[f"a step of {kind}"] = step
        if not self.graphs:  # no size of which is 0 or 1, as an export needs
            _, probes[f"{kind}, continued"] = driven(self._eager, _halves(calls[0]))
        if self._window and self._window <= _LONGEST_WINDOW:
            inputs = prompts.resized(self._inputs, self._layout.rows or 1, self._window + 1)
            long = self._completed(listen(self._eager, inputs, 2))
            probes["past the sliding window"] = list(driven(self._eager, long))[1]
        return probes

    def _completed(self, script: Script) -> list[Tensors]:
        """`generate` passes the encoder's result as an object, and may drop a mask of ones."""
        if self._has_encoder:
            with running(self._eager) as model:
                [states] = call_users(encoder_of(model), **script.encoder_inputs).values()
            return [{**call, STATES: states} for call in script.calls]
        calls, length = list[Tensors](), 0
        for call in script.calls:
            ids = call["input_ids"]
            length += ids.shape[1]
            calls.append(
                {"input_ids": ids, "attention_mask": ids.new_ones(len(ids), length), **call}
            )
        return calls


def _with_caches(call: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    others = {name: value for name, value in call.items() if name != CACHE}
    if not layout.takes:
        return others
    cache = call[CACHE] if "encoder" in layout.takes else without_encoder_side(call[CACHE])
    return {**others, CACHE: cache}


def _handed(example: Mapping[str, Any], first: int) -> dict[str, str]:
    names = cache_tensors(example[CACHE]) if first and CACHE in example else ()
    states = {STATES: "last_hidden_state"} if STATES in example else {}
    return {**states, **{f"{CACHE}.{name}": f"present.{name}" for name in names}}


def _halves(prefill: Tensors) -> list[Tensors]:
    at = prefill["input_ids"].shape[1] // 2
    second = {n: t if n == "attention_mask" else t[:, at:].clone() for n, t in prefill.items()}
    return [{name: tensor[:, :at].clone() for name, tensor in prefill.items()}, second]


def _joined(calls: list[Tensors]) -> Tensors:
    grown = [name for name in ("input_ids", "position_ids") if name in calls[0]]
    return {**calls[-1], **{name: torch.cat([c[name] for c in calls], 1) for name in grown}}
