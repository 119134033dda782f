"""Exporting models that generate, with their keys and values as inputs and outputs.

One graph serves the prompt and the steps after it: the cache starts with a length of 0.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trtbuild.exporters import loading, tracing
from trtbuild.exporters.tracing import Run, Tensors
from trtbuild.support.errors import InputError

_TOKENS = {0: "batch", 1: "tokens"}
_TRACED_PAST, _TRACED_TOKENS = 5, 3


def _named(prefix: str, cache: Any) -> Tensors:
    if not all(hasattr(each, "keys") for each in getattr(cache, "layers", [None])):
        raise InputError("model.export: this model keeps another state than keys and values. Export it yourself.")
    pairs = ({"key": each.keys, "value": each.values} for each in cache.layers)
    return {f"{prefix}.{index}.{kind}": value for index, pair in enumerate(pairs) for kind, value in pair.items()}


def _cache(prefix: str, given: Tensors) -> Any:
    """It holds the tensors themselves. Its own way to fill a cache would trace a copy of each."""
    cache = loading.library("transformers").DynamicCache()
    tensors = [value for name, value in given.items() if name.startswith(prefix)]
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def text_for(name: str) -> Any:
    """Two rows of real tokens."""
    tokens = loading.tokenizer(name)(" ".join(loading.SENTENCES), return_tensors="pt")["input_ids"][0]
    return tokens[: len(tokens) // 2 * 2].reshape(2, -1)


def _export_steps(
    model: Any,
    path: str,
    step: Callable[[Tensors], tuple[Any, Any]],
    traced: Tensors,
    axes: dict[str, dict[int, str]],
    text: Any,
    whole: Callable[[], tuple[Any, Tensors]],
) -> None:
    """`step` gives logits and a cache. `whole` gives the logits for all of `text`, and what else each step reads."""
    past = [name for name in traced if name.startswith("past.")]
    present = [name.replace("past.", "present.") for name in past]

    def forward(*values: Any) -> tuple[Any, ...]:
        logits, cache = step(dict(zip(traced, values, strict=True)))
        return logits, *_named("present", cache).values()

    def trial(run: Run) -> Iterator[tuple[str, Any, Any]]:
        truth, others = whole()
        for rows in (slice(0, 1), slice(0, 2)):
            feed = {name: traced[name][rows, :, :0] for name in past} | {n: v[rows] for n, v in others.items()}
            for places in (slice(0, 7), slice(7, 8), slice(8, 9), slice(9, None)):
                got = run({**feed, "input_ids": text[rows, places]})
                feed |= {name: got[source] for name, source in zip(past, present, strict=True)}
                yield "logits", truth[rows, places], got["logits"]

    axes = {"input_ids": _TOKENS, **{key: {0: "batch", 2: "past"} for key in past}, **axes}
    outputs = {"logits": _TOKENS, **{key: {0: "batch", 2: "total"} for key in present}}
    tracing.export(tracing.as_module(model, forward), path, traced, axes, outputs, trial)


def _ones_for(feed: Tensors) -> Any:
    """Without a mask, the library may leave the causal one out of the trace too."""
    tokens = feed["input_ids"]
    return tokens.new_ones(tokens.shape[0], feed["past.0.key"].shape[2] + tokens.shape[1])


def export_causal(model: Any, path: str, text: Any) -> None:
    """`text` is two rows of at least ten tokens."""

    def step(feed: Tensors) -> tuple[Any, Any]:
        cache = _cache("past.", feed)
        outputs = model(feed["input_ids"], attention_mask=_ones_for(feed), past_key_values=cache, use_cache=True)
        return outputs.logits, cache

    with loading.library("torch").no_grad():
        past = _named("past", getattr(model(text[:, :_TRACED_PAST], use_cache=True), "past_key_values", None))
    traced = {"input_ids": text[:, :_TRACED_TOKENS], **past}
    _export_steps(model, path, step, traced, {}, text, lambda: (model(text, use_cache=False).logits, {}))


def export_half(path: str, name: str, part: str) -> None:
    if part not in ("encoder", "decoder"):
        raise InputError(f"model.args.part is {part!r}. Give encoder or decoder: each is an engine of its own.")
    model = loading.pretrained(name, None)
    if not (model.config.is_encoder_decoder and model.can_generate()):
        raise InputError(f"model.export: {name} has no encoder and decoder. Use causal_lm or transformers.")
    halves = _Halves(model, name)
    (halves.export_encoder if part == "encoder" else halves.export_decoder)(path)


class _Halves:
    """The encoder also makes each decoder layer's keys and values, which would otherwise be made in every step."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.text, self.torch = model, text_for(name), loading.library("torch")
        sentences: Sequence[str] = loading.SENTENCES
        self.axes: dict[str, dict[int, str]]
        if model.main_input_name == "input_ids":
            batches = (loading.tokenizer(name)(list(each), padding=True) for each in (sentences[:2], sentences[1:]))
            kept = ("input_ids", "attention_mask")
            self.traced, self.tried = ({key: self.torch.tensor(each[key]) for key in kept} for each in batches)
            self.axes = {key: {0: "batch", 1: "source"} for key in kept}
        elif model.main_input_name == "input_features":
            hear = loading.library("transformers").AutoFeatureExtractor.from_pretrained(name)
            noises = (list(self.torch.randn(2, 3 * hear.sampling_rate).numpy() / 10) for _ in range(2))
            heard = (hear(each, sampling_rate=hear.sampling_rate, return_tensors="pt") for each in noises)
            self.traced, self.tried = ({"input_features": each["input_features"]} for each in heard)
            self.axes = {"input_features": {0: "batch"}}
        else:
            raise InputError(f"model.export: {name} takes {model.main_input_name}, which is neither text nor speech.")
        self.cross_axes = {0: "batch", 2: "source"} if "input_ids" in self.axes else {0: "batch"}

    def _cache_after(self, source: Tensors, tokens: Any) -> Any:
        return self.model(**source, decoder_input_ids=tokens, use_cache=True).past_key_values

    def _cross(self, source: Tensors) -> Tensors:
        first = next(iter(source.values()))
        start = first.new_zeros((first.shape[0], 1), dtype=self.torch.int64)
        return _named("cross", self._cache_after(source, start).cross_attention_cache)

    def _for_decoder(self, source: Tensors) -> Tensors:
        mask = {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
        return self._cross(source) | mask

    def export_encoder(self, path: str) -> None:
        def trial(run: Run) -> Iterator[tuple[str, Any, Any]]:
            source = {name: values[1:] for name, values in self.tried.items()}
            got = run(source)
            return ((name, truth, got[name]) for name, truth in self._cross(source).items())

        def forward(*values: Any) -> tuple[Any, ...]:
            return tuple(self._cross(dict(zip(self.traced, values, strict=True))).values())

        with self.torch.no_grad():
            outputs = dict.fromkeys(self._cross(self.traced), self.cross_axes)
        tracing.export(tracing.as_module(self.model, forward), path, self.traced, self.axes, outputs, trial)

    def export_decoder(self, path: str) -> None:
        def step(feed: Tensors) -> tuple[Any, Any]:
            own, keys = _cache("past.", feed), feed["cross.0.key"]
            # Only its shape is read, since the keys and values are in the cache.
            encoded = keys.new_zeros(keys.shape[0], keys.shape[2], self.model.config.hidden_size)
            outputs = self.model(
                encoder_outputs=(encoded,),
                attention_mask=feed.get("encoder_attention_mask"),
                decoder_input_ids=feed["input_ids"],
                decoder_attention_mask=_ones_for(feed),
                past_key_values=loading.library("transformers").EncoderDecoderCache(own, _cache("cross.", feed)),
                use_cache=True,
            )
            return outputs.logits, own

        def whole() -> tuple[Any, Tensors]:
            logits = self.model(**self.tried, decoder_input_ids=self.text, use_cache=False).logits
            return logits, self._for_decoder(self.tried)

        with self.torch.no_grad():
            past = _named("past", self._cache_after(self.traced, self.text[:, :_TRACED_PAST]).self_attention_cache)
            others = self._for_decoder(self.traced)
        axes = {name: self.cross_axes if name.startswith("cross.") else {0: "batch", 1: "source"} for name in others}
        traced = {"input_ids": self.text[:, :_TRACED_TOKENS], **others, **past}
        _export_steps(self.model, path, step, traced, axes, self.text, whole)
