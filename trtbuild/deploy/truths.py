"""What a finished build's engine can be held to, with none of its recipe's code."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtbuild.records import manifest
from trtbuild.records.interface import Feed
from trtbuild.records.manifest import Manifest
from trtbuild.runtime import exchange

if TYPE_CHECKING:
    from trtbuild.graph.plugins.custom_ops import Reference


def kept_samples(folder: Path, record: Manifest) -> list[tuple[Feed, Feed]]:
    """Each with the float model's outputs."""
    kept: dict[str, dict[str, Any]] = defaultdict(lambda: {"in": {}, "out": {}})
    stored = exchange.load(folder / manifest.SAMPLES) if manifest.SAMPLES in record.artifacts else {}
    for key, value in stored.items():
        index, side, name = key.split(" ", 2)
        kept[index][side][name] = value
    return [(each["in"], each["out"]) for each in kept.values()]


def references(record: Manifest) -> "dict[str, Reference] | str":
    """Those of the build's plugins, or why there are none."""
    from trtbuild.graph.plugins import custom_ops, stock
    from trtbuild.recipe.schema import Plugin

    if unknown := [each.op for each in record.plugins if each.op not in stock.SHIPPED]:
        return f"{unknown[0]} needs the recipe's reference. Build it on this machine, or with validation.keep_samples=4"
    return {each.op: custom_ops.as_reference(stock.reference(each.op), Plugin()) for each in record.plugins}
