"""From one generation to a request for each of its graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import torch
from torch.export import Dim

from ..core.attribution import call_users
from ..core.recording import Graph
from ..core.result import EXAMPLE, mistake
from ..core.text import plural, some_of
from ..graph.binding import KEPT_LOGITS
from ..model.arguments.caches import cache_tensors, is_by_token, without_encoder_side
from ..model.arguments.call import Call, Tensors
from ..model.eager.noise import PinnedNoise
from ..model.eager.runs import Eager
from ..model.request import GenerationPart, Request
from . import prompts
from .decoder import CACHE, SPELLINGS, STATES, decoder_of, encoder_of, running, with_eager_caches
from .layout import Layout, layout_of
from .thresholds import longest_text, thresholds_from
from .trace import GenerateTrace, trace_generate

PARTS = ("encoder", "prefill", "decode")
_LONGEST = 4096  # to get past a threshold, eager torch must run on a prompt that long
_MOST_LOGITS = 1.5e8  # of a prefill that we add, of which a check holds several copies
_SHORT = 8  # tokens of a prompt that is to stay below a threshold
_ENCODER_PROBE = "encoder of another batch"
_NO_ENCODER = "onnx_model has no encoder, so the decoder was fed by eager torch's encoder"
_FIXED_PROMPT = (
    "the prefill was exported for {} only, as recurrent layers loop over a prompt. Check other "
    "lengths with dynamic_shapes= in check(), or with graphs of your own"
)


class Generation:
    def __init__(self, request: Request, tokens: int, seed: int, graphs: Mapping[str, Graph]):
        """`request` is for the whole model, and `graphs` are the user's own, by part."""
        self.request, self.graphs = request, graphs
        self._model = model = cast(Any, request.model)
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._inputs = inputs = dict(request.kwargs or {})
        if "encoder" in graphs and not self._has_encoder:
            raise mistake(f"onnx_model has an encoder, but {type(model).__name__} has none")
        if self._has_encoder and "input_ids" in inputs:  # the padded probes will need this input
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        # It has no example, since the model is called in many ways.
        self._eager = Eager(self._model, Call(lambda: None, (), {}), seed)
        self._trace = trace_generate(self._eager, inputs, tokens)
        if self._eager.has_drawn:  # each graph will be compared with pinned noise
            self._eager.noise = PinnedNoise()
            self._trace = trace_generate(self._eager, inputs, tokens)
        is_recurrent = not all(map(is_by_token, self._trace.cache_shapes))
        # Recurrent layers treat one token otherwise than several, so they need two graphs. They
        # go through a prompt in a Python loop or in chunks, whose number an export would bake in.
        self._is_split = self._has_encoder or is_recurrent
        self._has_fixed_prompt = is_recurrent and not graphs
        ours = Layout(frozenset({"decoder", "encoder"})) if self._has_encoder else Layout()
        self._layout = layout = layout_of(graphs["decode"]) if graphs else ours
        if layout.is_merged and self._has_encoder:  # only its prefill returns the encoder's cache
            self.graphs = {"prefill": graphs["decode"], **graphs}
            self._layout = replace(layout, gives=layout.gives - {"encoder"})
        prompt = {*self._trace.encoder_inputs} or {"attention_mask", *self._trace.calls[0]}
        self._is_padded = not inputs.get("attention_mask", torch.ones(1)).all()
        # The inputs that a padded batch needs, and that one of the user's graphs does not have.
        lacks = {name for graph in graphs.values() for name in layout_of(graph).lacks}
        self._unpaddable = sorted(lacks & prompt) if "input_ids" in prompt else []
        self._calls = self._decoder_calls(self._trace)
        self._first_calls = with_eager_caches(self._eager, self._calls[:2], layout.is_merged)
        lengths = [call["input_ids"].shape[1] for call in self._calls]
        thresholds = {} if self._has_encoder else thresholds_from(model.config)
        # Those that the steps never reach, and those that the prompt is past already.
        self._thresholds = {what: n for what, n in thresholds.items() if n >= sum(lengths)}
        self._behind = {what: n for what, n in thresholds.items() if 1 < n <= lengths[0]}
        # For the names of the probes.
        self._batch = "another batch" if self._has_encoder or self._unpaddable else "a padded batch"
        self._continued = f"{self._batch}, continued"

    def requests(self) -> Iterator[Request]:
        layout, own, length = self._layout, self.graphs, self._calls[0]["input_ids"].shape[1]
        takes_prompt = layout.tokens in (None, length) and not layout.past
        needs_prefill = "encoder" in layout.takes or (layout.takes and not takes_prompt)
        needs_prefill = needs_prefill or (self._is_split and not own)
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
        inputs = self._trace.encoder_inputs
        shapes = {
            name: {0: "batch", **({} if tensor.is_floating_point() else {1: "encoder_length"})}
            for name, tensor in inputs.items()
        }
        probes = {_ENCODER_PROBE: self._other_batch.encoder_inputs}
        part = GenerationPart("encoder", "encoder", probes=probes, exported_from=_ENCODER_PROBE)
        return self._request("encoder", encoder_of(self._model), inputs, shapes, part)

    def _prefill(self) -> Request:
        graph = self.graphs.get("prefill")
        ours = Layout(takes=frozenset(), gives=frozenset({"decoder", "encoder"}))
        layout = layout_of(graph) if graph else ours
        example = _for_graph(self._first_calls[0], layout)
        name, probe = next(iter(self._probes.items()))
        probes = {name: _for_graph(probe, layout), **_last_logits_probe(probe, layout)}
        handed = _handed(example, first=0)
        part = GenerationPart("prefill", probes=probes, exported_from=name, handed=handed)
        if self._has_fixed_prompt:
            tokens = plural(example["input_ids"].shape[1], "token")
            part = replace(part, unchecked=(_FIXED_PROMPT.format(tokens),))
        else:
            part = self._with_other_prompts(part, layout)
        decoder = decoder_of(self._model, layout.gives, layout.kept_logits)
        return self._request("prefill", decoder, example, self._shapes(example), part)

    def _decode(self, first: int) -> Request:
        """`first` is 0 if this graph also takes the prompt, and 1 if it starts after a prefill."""
        layout, calls = self._layout, self._calls
        probes = {n: _for_graph(c, layout) for n, c in list(self._probes.items())[first:]}
        example, steps = _for_graph(self._first_calls[first], layout), calls[first + 1 :]
        if not first:
            probes.update(_last_logits_probe(self._first_calls[0], layout))
        if not layout.takes:  # without a cache, each step takes the whole text so far
            steps = [_joined(calls[: end + 1]) for end in range(1, len(calls))]
            probes = dict(list(probes.items())[:1])
        pasts = list(accumulate(call["input_ids"].shape[1] for call in calls))[first:-1]
        steps = [
            {**step, **layout.control_inputs(past, step["input_ids"].shape[1])}
            for step, past in zip(steps, pasts, strict=True)
        ]
        names = cache_tensors(example[CACHE]) if CACHE in example else ()
        carry = {f"{CACHE}.{n}": f"present.{n}" for n in names if ".encoder." not in n}
        if carry and "decoder" not in layout.gives:
            raise mistake("the decoder takes a cache but returns none, so it cannot generate")
        lacks_encoder = self._has_encoder and self.graphs and "encoder" not in self.graphs
        part = GenerationPart(
            "decode" if first or self._has_encoder else None,
            f"step={first}" if first else EXAMPLE,
            first,
            probes,
            exported_from=self._continued if self._continued in probes else None,
            handed=_handed(example, first),
            last_logits=self._trace.last_logits,
            notes=(_NO_ENCODER,) if lacks_encoder else (),
            unchecked=tuple(self._unchecked(first)),
        )
        part = part if first else self._with_other_prompts(part, layout)
        decoder = decoder_of(self._model, layout.gives, layout.kept_logits)
        request = self._request("decode", decoder, example, self._shapes(example), part)
        return replace(request, carry=carry or None, steps=steps)

    def _request(
        self, name: str, function: Any, inputs: Any, shapes: Any, part: GenerationPart
    ) -> Request:
        source = self.graphs[name].path if self.graphs else self.request.source
        if self._has_encoder and name != "encoder":
            part = replace(part, spellings=SPELLINGS)
        # A threshold that is too far to be probed has a star of its own, for all that lies beyond.
        far = (tokens - 1 for tokens in self._thresholds.values() if tokens > _LONGEST)
        part = replace(part, longest=min([longest_text(self._model.config), *far]))
        shapes = None if self.graphs else shapes
        request = Request(function, (), inputs, shapes, source, auto_probes=False, part=part)
        return replace(request, is_transform_optional=self.request.is_transform_optional)

    def _shapes(self, example: Mapping[str, Any]) -> dict[str, Any]:
        is_text = "input_ids" in self._trace.encoder_inputs
        encoded = "encoder_length" if is_text else None
        length = None if self._is_split else "length"
        lengths = {
            "input_ids": length,
            "attention_mask": "past+length" if CACHE in example else length,
            "position_ids": length,
            "encoder_attention_mask": encoded,
            STATES: encoded,
        }
        shapes: dict[str, Any] = {n: {0: "batch", 1: lengths[n]} for n in example if n in lengths}
        if CACHE in example and not self.graphs:
            shapes[CACHE] = {
                key: {0: "batch", 2: encoded if ".encoder." in key else "past"}
                if is_by_token(key)
                else self._axes_of_state(key)
                for key in cache_tensors(example[CACHE])
            }
        return shapes

    def _axes_of_state(self, name: str) -> dict[int, Any]:
        """Each kind of layer has a layout of its own, so go by the axes that were seen to vary."""
        seen = [*self._trace.cache_shapes[name], *self._other_batch.cache_shapes[name]]
        varying = [axis for axis, sizes in enumerate(zip(*seen, strict=True)) if len({*sizes}) > 1]
        return {axis: Dim.DYNAMIC if axis else "batch" for axis in varying}

    def _unchecked(self, first: int) -> Iterator[str]:
        if first and self.graphs and "prefill" not in self.graphs:
            yield (
                "the prefill was not checked, since this decoder cannot do it: it starts from "
                "eager torch's cache. Give onnx_model={'prefill': ..., 'decode': ...}"
            )
        if self._unpaddable and not self._is_padded:
            yield (
                f"no batch with padding was checked, since the graph takes no "
                f"{some_of(self._unpaddable)}. If it will get one, give padded inputs"
            )
        for what, tokens in self._thresholds.items():
            if tokens > _LONGEST:
                yield (
                    f"the steps do not leave {what} of {tokens} tokens: give a prompt that long if "
                    "you need it"
                )

    @cached_property
    def _other_batch(self) -> GenerateTrace:
        on_left = None if self._unpaddable else not self._has_encoder
        inputs = prompts.padded(
            self._inputs, self._layout.rows, on_left=on_left, keeps_length=self._has_fixed_prompt
        )
        return trace_generate(self._eager, inputs, 3)

    @cached_property
    def _probes(self) -> dict[str, dict[str, Any]]:
        """The probes' calls by name, a prefill first. Each has its cache from eager torch."""
        calls = self._decoder_calls(self._other_batch)
        prefill, _, step = with_eager_caches(self._eager, calls, self._layout.is_merged)[:3]
        probes = {f"prefill of {self._batch}": prefill}
        probes[self._continued if self._is_split else f"a step of {self._batch}"] = step
        # For our export: a call with no size of 0 or 1, which torch would fix.
        if not (self.graphs or self._is_split):
            _, probes[self._continued] = with_eager_caches(self._eager, _halves(calls[0]))
        return probes | {name: step for name, (_, step) in self._at_thresholds.items()}

    @cached_property
    def _at_thresholds(self) -> dict[str, list[dict[str, Any]]]:
        """A prefill and its step, on each side of a threshold that the user's text leaves out."""
        lengths = {f"past {what}": n + 1 for what, n in self._thresholds.items() if n <= _LONGEST}
        lengths |= {f"within {what}": min(n - 1, _SHORT) for what, n in self._behind.items()}
        found = {}
        for name, length in lengths.items():
            inputs = prompts.resized(self._inputs, self._layout.rows or 1, length)
            prefill, step = self._decoder_calls(trace_generate(self._eager, inputs, 2))
            # The model's own pick may be the padding token, whose zeros no position changes.
            step = {**step, "input_ids": prefill["input_ids"][:, -1:].clone()}
            found[name] = with_eager_caches(self._eager, [prefill, step])
        return found

    def _with_other_prompts(self, part: GenerationPart, layout: Layout) -> GenerationPart:
        """For the graph that takes the prompt, whose mask may be right for one token alone."""
        probes, stars = dict(part.probes), list(part.unchecked)
        for name, (prefill, _) in self._at_thresholds.items():
            if prefill["input_ids"].numel() * self._trace.last_logits.shape[-1] <= _MOST_LOGITS:
                probes[f"prefill {name}"] = _for_graph(prefill, layout)
            else:
                stars.append(
                    f"no prefill went {name}, since its logits would take too much memory: give "
                    "a prompt that long if you need it"
                )
        return replace(part, probes=probes, unchecked=tuple(stars))

    def _decoder_calls(self, trace: GenerateTrace) -> list[Tensors]:
        """The traced calls, with the encoder's result or the mask of ones that the trace lacks."""
        if self._has_encoder:
            with running(self._eager) as model:
                [states] = call_users(encoder_of(model), **trace.encoder_inputs).values()
            # A mask of ones says nothing, so a graph may do without it.
            is_idle = "attention_mask" in self._layout.lacks and not self._is_padded
            idle = {"encoder_attention_mask"} if is_idle else set()
            return [{n: c[n] for n in c if n not in idle} | {STATES: states} for c in trace.calls]
        calls, length = list[Tensors](), 0
        for call in trace.calls:
            ids = call["input_ids"]
            length += ids.shape[1]
            ones = ids.new_ones(len(ids), length)
            # Without attention, a mask is for the call's own tokens, and a step needs none.
            is_masked = not calls or any(map(is_by_token, trace.cache_shapes))
            calls.append({**({"attention_mask": ones} if is_masked else {}), **call})
        return calls


def _for_graph(call: Mapping[str, Any], layout: Layout, logits: int = 0) -> dict[str, Any]:
    """The call with the caches and the control inputs that this graph takes."""
    others = {name: value for name, value in call.items() if name != CACHE}
    past = int(call[CACHE].get_seq_length()) if layout.controls else 0
    others.update(layout.control_inputs(past, call["input_ids"].shape[1], logits))
    if not layout.takes:
        return others
    cache = call[CACHE] if "encoder" in layout.takes else without_encoder_side(call[CACHE])
    return {**others, CACHE: cache}


def _last_logits_probe(prefill: Mapping[str, Any], layout: Layout) -> dict[str, dict[str, Any]]:
    """The other calls ask such a graph for all the logits, while a deployment asks for the last."""
    can_choose = any(info.name in KEPT_LOGITS for info in layout.controls)
    return {"only the last logits": _for_graph(prefill, layout, logits=1)} if can_choose else {}


def _handed(example: Mapping[str, Any], first: int) -> dict[str, str]:
    """For each input that an earlier graph provides, the name of that graph's output."""
    names = cache_tensors(example[CACHE]) if first and CACHE in example else ()
    states = {STATES: "last_hidden_state"} if STATES in example else {}
    return {**states, **{f"{CACHE}.{name}": f"present.{name}" for name in names}}


def _halves(prefill: Tensors) -> list[Tensors]:
    """Split a prefill into two calls, of which the second continues from the first one's cache."""
    at = prefill["input_ids"].shape[1] // 2
    second = {n: t if n == "attention_mask" else t[:, at:].clone() for n, t in prefill.items()}
    return [{name: tensor[:, :at].clone() for name, tensor in prefill.items()}, second]


def _joined(calls: list[Tensors]) -> Tensors:
    grown = [name for name in ("input_ids", "position_ids") if name in calls[0]]
    return {**calls[-1], **{name: torch.cat([c[name] for c in calls], 1) for name in grown}}
