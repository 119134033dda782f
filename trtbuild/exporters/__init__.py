"""Ready callables for `model.export`. They need the `[torch]` extra, and check what they write against PyTorch.

model:
  export: trtbuild.exporters:timm
  args: {name: resnet50.a1_in1k}
"""

from typing import Any

from trtbuild.exporters import decoders, encoders, loading


def timm(path: str, name: str, size: int = 224, pretrained: bool = True) -> None:
    """A timm classifier, from `image` to `logits`, with a dynamic batch."""
    _export_classifier(loading.library("timm").create_model(name, pretrained=pretrained), path, size)


def torchvision(path: str, name: str, size: int = 224, weights: str | None = "DEFAULT") -> None:
    """A torchvision classifier, from `image` to `logits`, with a dynamic batch."""
    _export_classifier(loading.library("torchvision.models").get_model(name, weights=weights), path, size)


def transformers(path: str, name: str, task: str | None = None, size: int = 224) -> None:
    """The first output of `AutoModelFor<task>`; of `AutoModel` for an empty task; by default, of the saved model.

    A text model takes what its tokenizer gives; an image model takes `image`.
    """
    encoders.export_transformer(loading.pretrained(name, task), path, name, size)


def sentence_transformers(path: str, name: str) -> None:
    """From tokens to `embedding`, with the model's own pooling, dense layers and normalisation."""
    encoders.export_embedder(path, name)


def causal_lm(path: str, name: str) -> None:
    """From `input_ids` and the cache `past.*` to `logits` and the longer cache `present.*`."""
    decoders.export_causal(loading.pretrained(name, "CausalLM"), path, decoders.text_for(name))


def encoder_decoder(path: str, name: str, part: str) -> None:
    """One half of a model such as T5, BART or Whisper.

    The `encoder` gives the keys and values `cross.*`. The `decoder` reads them, and is otherwise like `causal_lm`.
    """
    decoders.export_half(path, name, part)


def _export_classifier(model: Any, path: str, size: int) -> None:
    encoders.export_for_images(model, path, size, "logits")
