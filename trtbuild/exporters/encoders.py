"""Exporting models that give their answer in one call."""

from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any

from trtbuild.exporters import loading, tracing
from trtbuild.exporters.tracing import Run, Tensors
from trtbuild.support.errors import InputError

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_BATCH = {0: "batch"}


def export_for_images(module: Any, path: str, size: int, output: str) -> None:
    torch = loading.library("torch")

    def trial(run: Run) -> Iterator[tuple[str, Any, Any]]:
        patches = torch.nn.functional.interpolate(torch.randn(3, 3, 7, 7), size, mode="bicubic")
        images = patches + torch.randn_like(patches) / 8
        yield output, module(images), run({"image": images})[output]

    inputs = {"image": torch.zeros(2, 3, size, size)}
    tracing.export(module, path, inputs, {"image": _BATCH}, {output: _BATCH}, trial)


def export_transformer(model: Any, path: str, name: str, size: int) -> None:
    output = "hidden" if model.base_model is model else "logits"
    if model.main_input_name == "pixel_values":
        export_for_images(tracing.as_module(model, lambda image: model(pixel_values=image)[0]), path, size, output)
    elif model.config.is_encoder_decoder and model.can_generate():
        raise InputError(f"model.export: {name} has two halves. Use trtbuild.exporters:encoder_decoder for each.")
    elif model.main_input_name == "input_ids":
        model.config.use_cache = False
        _export_for_text(model, lambda tokens: model(**tokens)[0], loading.tokenizer(name), path, output)
    else:
        raise InputError(
            f"model.export: {name} takes {model.main_input_name}, and this exporter knows text and images. "
            "Name a function of your own that calls torch.onnx.export."
        )


def export_embedder(path: str, name: str) -> None:
    options = {"attn_implementation": "eager", "dtype": loading.library("torch").float32}
    model = loading.library("sentence_transformers").SentenceTransformer(name, device="cpu", model_kwargs=options)
    body = model[0].auto_model
    _, found = type(body).from_pretrained(body.name_or_path, output_loading_info=True)
    loading.with_nan_for(body, found["missing_keys"])
    _export_for_text(
        model, lambda tokens: model(dict(tokens))["sentence_embedding"], model.tokenizer, path, "embedding"
    )


def _export_for_text(model: Any, answer: Callable[[Tensors], Any], tokenizer: Any, path: str, output: str) -> None:
    """PyTorch gets all that the tokenizer gives for pairs of sentences, so an input that is left out shows."""
    torch, sentences = loading.library("torch"), list(loading.SENTENCES)
    pairs = dict(tokenizer(sentences, sentences[::-1], padding=True, return_tensors="pt"))
    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 8:] = 0  # With nothing masked, tracing may leave the masking out.
    traced = dict(zip(_TOKEN_INPUTS, (torch.ones_like(mask), mask, torch.zeros_like(mask)), strict=True))
    body = next(each for each in model.modules() if hasattr(each, "main_input_name"))
    inputs = {key: value for key, value in traced.items() if key in pairs and key in signature(body.forward).parameters}

    def trial(run: Run) -> Iterator[tuple[str, Any, Any]]:
        for tokens in (pairs, dict(tokenizer(sentences[1:2], return_tensors="pt"))):
            yield output, answer(tokens), run(tokens)[output]

    module = tracing.as_module(model, lambda *values: answer(dict(zip(inputs, values, strict=True))))
    tracing.export(module, path, inputs, {key: {0: "batch", 1: "tokens"} for key in inputs}, {output: _BATCH}, trial)
