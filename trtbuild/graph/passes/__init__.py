"""Rewrites of a graph that leave its results as they were."""

from importlib import import_module
from typing import Any

# The modules whose `rewrite` runs on the typed graph, each with the graphs that get it. A lock names those that ran,
# so what one writes must never change: add another, and give the old one no graphs.
PASSES = {
    "attention": ["float"],
    "kernel_shapes": ["quantized"],
    "patches": ["float"],
    "tanh_gelu": ["float"],
}


def named_for(is_quantized: bool) -> list[str]:
    return [name for name, graphs in PASSES.items() if ("quantized" if is_quantized else "float") in graphs]


def module(name: str) -> Any:
    if name not in PASSES:
        raise KeyError(name)
    return import_module(f"{__name__}.{name}")
