"""A plan written into the graph."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trtbuild.formats import FP16
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.planning import Planned
from trtbuild.pipeline.stage import Stage
from trtbuild.quantize.plan import Choice, Plan
from trtbuild.records import manifest
from trtbuild.records.manifest import LayerRecord, Overhead
from trtbuild.support import progress
from trtbuild.support.content import File, Files

if TYPE_CHECKING:
    from trtbuild.graph.model import Graph
    from trtbuild.graph.network import Network


@dataclass(frozen=True)
class Written:
    files: Files
    layers: dict[str, LayerRecord]
    overhead: Overhead
    notes: list[str]

    @property
    def quantized(self) -> list[str]:
        return [name for name, layer in self.layers.items() if layer.format.is_quantized]

    @property
    def pins(self) -> dict[str, str]:
        return manifest.pins_of(self.layers)


def write(model: Model, planned: Stage[Planned], table_header: str) -> Written:
    from trtbuild.calibration import table
    from trtbuild.graph import protos
    from trtbuild.quantize import inventory, writer

    network, plan, macs = model.network, planned.value.plan, planned.value.macs
    with progress.task("Writing the graph"):
        made = protos.to_files(typed := writer.typed_graph(network.graph, plan), manifest.MODEL)
        if any(choice.format.is_quantized and not choice.format.block for choice in plan.layers.values()):
            made[manifest.TABLE] = File.of(table.render(table_header, inventory.table_scales(typed, plan)).encode())
        choices = ((node, plan.layers[node.name]) for node in network.graph.nodes)
        layers = {
            n.name: LayerRecord(c.precision, c.reason, n.op_type, macs.get(n.name, 0), c.required) for n, c in choices
        }
        return Written(
            made, layers, inventory.overhead(network, typed, plan), planned.value.notes + _size(network, plan)
        )


def _size(network: "Network", plan: Plan) -> list[str]:
    """A note for a plan with 4-bit weights."""
    from trtbuild.quantize.speed import weight_bits

    if not plan.blocks:
        return []
    counts = {name: math.prod(layer.shape) for name, layer in network.layers.items()}
    bits = sum(count * weight_bits(plan, name) for name, count in counts.items()) / sum(counts.values())
    doubled = sum(each.is_doubled for each in plan.blocks.values())
    more = f" Layers with 8 bits, as two INT4 products: {doubled}." if doubled else ""
    return [f"The layers' weights take {bits:.2f} bits each, with their scales.{more}"]


@dataclass(frozen=True)
class Typed:
    """It is keyed by the graph's bytes, so that plans which give one graph share its verdict and its engine."""

    model: Model
    planned: Stage[Planned]
    written: Stage[Written]

    @property
    def key(self) -> Files:
        return self.files

    @property
    def files(self) -> Files:
        return {name: file for name, file in self.written.value.files.items() if name != manifest.TABLE}

    def graph(self) -> "Graph":
        from trtbuild.quantize.writer import typed_graph

        return typed_graph(self.model.network.graph, self.planned.value.plan)

    def without(self, floated: Collection[str], precision: str, passes: Sequence[str] = ()) -> Files:
        """The graph with the `floated` layers not quantized, and all else as planned."""
        from trtbuild.graph import protos
        from trtbuild.quantize.writer import typed_graph

        plan = self.planned.value.plan
        layers = plan.layers | dict.fromkeys(floated, Choice(precision, "trial"))
        tuned = {name: each for name, each in plan.tuned.items() if name not in floated}
        blocks = {name: each for name, each in plan.blocks.items() if name not in floated}
        trial = replace(plan, layers=layers, tuned=tuned, blocks=blocks, unsigned=[], siblings=[], passes=[*passes])
        return protos.to_files(typed_graph(self.model.network.graph, trial), manifest.MODEL)

    def half_twin(self) -> Files:
        """The graph with nothing quantized, to time this one against."""
        from trtbuild.graph import passes
        from trtbuild.quantize.precision import FUSED

        plan = self.planned.value.plan
        floated = {n for n, each in plan.layers.items() if each.quantized or each.reason == FUSED}
        return self.without({*floated, *plan.blocks}, FP16.name, passes.named_for(is_quantized=False))
