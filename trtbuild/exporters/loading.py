"""Loading PyTorch's libraries, and Hugging Face models whose every weight was trained."""

import importlib
from collections.abc import Iterable
from typing import Any

from trtbuild.support.errors import InputError, nearest

# Of unequal lengths, so that a batch of them is padded.
SENTENCES = (
    "How long does the night train to Vienna take, and does it have a dining car?",
    "The bridge was closed after the storm.",
    "Yeast makes dough rise because it turns sugar into carbon dioxide, which the gluten then traps.",
)


def library(name: str) -> Any:
    """The library, with PyTorch seeded so that layers without pretrained weights repeat."""
    try:
        importlib.import_module("torch").manual_seed(0)
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"model.export needs {error.name}: run `pip install 'trtbuild[torch]'`.") from None


def pretrained(name: str, task: str | None) -> Any:
    """In FP32. Weights that the checkpoint lacks are NaN, so that they show in any output that they bear on."""
    torch = library("torch")
    model, found = _class_for(name, task).from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    return with_nan_for(model, found["missing_keys"]).eval()


def with_nan_for(model: Any, untrained: Iterable[str]) -> Any:
    lacking = set(untrained)
    for key, parameter in model.named_parameters():
        if key in lacking:
            parameter.data.fill_(float("nan"))
    return model


def _class_for(name: str, task: str | None) -> Any:
    transformers = library("transformers")
    if task is None:
        saved = transformers.AutoConfig.from_pretrained(name).architectures or [""]
        if not hasattr(transformers, saved[0]):
            raise InputError(f"model.args: {name} does not say what it is for. Give `task`, such as MaskedLM.")
        return getattr(transformers, saved[0])
    tasks = [each.removeprefix("AutoModelFor") for each in dir(transformers) if each.startswith("AutoModelFor")]
    if task and task not in tasks:
        raise InputError(f"model.args.task: transformers has no AutoModelFor{task}.{nearest(task, tasks)}")
    return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")


def tokenizer(name: str) -> Any:
    found = library("transformers").AutoTokenizer.from_pretrained(name)
    found.pad_token = found.pad_token or found.eos_token
    return found
