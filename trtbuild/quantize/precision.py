"""A precision and a reason for every node."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from onnx import NodeProto

from trtbuild.formats import FORMATS, INT4, INT8, NumberFormat
from trtbuild.graph import floats
from trtbuild.graph.model import DQ, Q, is_custom, subgraphs
from trtbuild.graph.network import Network
from trtbuild.quantize import overflow, placement
from trtbuild.quantize.overrides import Pins
from trtbuild.quantize.plan import Choice
from trtbuild.quantize.regions import Regions
from trtbuild.recipe.schema import Precisions

# Ops that TensorRT folds into the quantized layer before them, or runs on its integers. A cast would split that.
_EPILOGUE = frozenset(
    {"Add", "BatchNormalization", "Clip", "Concat", "Div", "Elu", "Erf", "Flatten", "Gelu", "GlobalAveragePool",
     "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mish", "Mul", "PRelu", "Relu", "Resize",
     "Sigmoid", "Slice", "Softplus", "Split", "Sub", "Tanh"}
)  # fmt: skip
FUSED = "fuses with the quantized layer before it"

Demotions = Mapping[str, tuple[str, str]]  # Node to (precision, reason), decided by recovery or by TensorRT.


def quantized_nodes(network: Network, settings: Precisions, pins: Pins) -> dict[str, Choice]:
    """The nodes that the recipe asks to quantize."""
    chosen = {}
    if settings.is_default_quantized:
        for name, inputs in placement.default_inputs(network, settings.default).items():
            node = network.graph.by_name[name]
            reason = f"plugins.{node.op_type}.int8" if is_custom(node) else "precision.default"
            if placement.can_quantize(network, node, settings.default):
                chosen[name] = Choice(settings.default, reason, _paired(settings.default, inputs))
    for name, (precision, reason) in pins.precisions.items():
        chosen.pop(name, None)
        node = network.graph.by_name[name]
        if FORMATS[precision].is_quantized and (inputs := placement.quantizable_inputs(network, node, precision)):
            chosen[name] = Choice(precision, reason, _paired(precision, inputs), pinned=True)
    return chosen


def _paired(precision: str, inputs: list[int]) -> list[int]:
    return [] if FORMATS[precision].block else inputs


class Assigner:
    """`ranges` is None where there was no data to measure them."""

    def __init__(self, network: Network, settings: Precisions, pins: Pins, ranges: Mapping[str, float] | None) -> None:
        self.network, self.settings, self.pins, self.ranges = network, settings, pins, ranges
        self.asked = quantized_nodes(network, settings, pins)
        self.regions = Regions(network)

    @cached_property
    def _unsafe(self) -> dict[str, str]:
        return overflow.unsafe_nodes(self.network, self.ranges or {}, self.settings.floating)

    @cached_property
    def _decoding(self) -> list[str]:
        network = self.network
        last = (network.graph.by_name[name] for name in overflow.after_the_last_layer(network) - network.layers.keys())
        computing = (node for node in last if any(map(network.is_activation, node.output)) and not is_custom(node))
        return [node.name for node in computing if node.op_type not in (Q, DQ)]

    def can_give_half(self, layer: str) -> bool:
        return self.settings.floating == "fp16" and self.ranges is not None and layer not in self._unsafe

    def around_blocks(self, layer: str, form: NumberFormat) -> str:
        """The precision in which a layer with a 4-bit weight reads and gives its values."""
        return "fp32" if form.has_block_inputs else self._floating(self.network.graph.by_name[layer]).precision

    def assign(
        self,
        demotions: Demotions,
        scaled: Collection[str],
        fixed: Collection[str],
        in_half: Collection[str],
        widened: Mapping[str, Choice],
    ) -> dict[str, Choice]:
        """The nodes between INT8 layers may read the tensors of `scaled` in INT8. Those of `fixed` share no scale.

        The 8-bit layers of `in_half` give FP16. The choices of `widened` replace those of 4-bit layers.
        """
        kept = (name for name, each in self.asked.items() if each.pinned or name not in demotions)
        quantized = {name: widened.get(name, self.asked[name]) for name in kept}
        if self.settings.default == INT8.name:
            quantized = self.regions.completed(quantized, {*demotions, *self.pins.precisions}, scaled, fixed)
        graph, choices = self.network.graph, {}
        # Tensors that an epilogue op may read without leaving FP32, each with whether a quantized layer made it.
        island = {each.name: False for each in graph.inputs}
        for node in graph.nodes:
            choice = quantized.get(node.name)
            choice = choice or self._fixed(node, demotions) or self._in_island(node, island) or self._floating(node)
            choices[node.name] = choice
            if (node.name in in_half and choice.quantized) or choice.format is INT4:
                continue
            if choice.format.is_quantized or node.op_type == DQ or choice.reason == FUSED:
                island.update(dict.fromkeys(node.output, True))
            elif choice.precision == "fp32":
                island.update(dict.fromkeys(node.output, False))
        # From a table TensorRT 8 may run these in INT8 too, where boxes and scores would share a scale.
        for name in self._decoding if any(each.quantized for each in quantized.values()) else ():
            if not choices[name].quantized and choices[name].precision in ("fp16", "fp32"):
                choices[name] = replace(choices[name], required=True)
        for name, (precision, reason) in demotions.items():
            if choices[name].precision == precision and not choices[name].pinned:
                choices[name] = Choice(precision, reason, required=True)
        return choices

    def _fixed(self, node: NodeProto, demotions: Demotions) -> Choice | None:
        if precision := placement.source_precision(self.network, node):
            return Choice(precision, "quantized in the source model", pinned=True)
        if node.name in self.pins.precisions:
            return Choice(*self.pins.precisions[node.name], pinned=True, required=True)
        if node.op_type in (Q, DQ):
            return Choice("fp32", "the source model's own Q/DQ", pinned=True)
        if is_custom(node):
            claim = self.network.plugins[node.op_type].int8
            return Choice(
                "fp32", "plugin, not quantized" if claim else "plugin without INT8: its inputs and outputs are float"
            )
        if subgraphs(node):
            return Choice("fp32", f"{node.op_type} and the nodes inside it stay FP32")
        if demotions.get(node.name, ("",))[0] == "fp32":
            return Choice(*demotions[node.name])
        return None

    def _in_island(self, node: NodeProto, island: Mapping[str, bool]) -> Choice | None:
        read = [node.input[index] for index in self.network.activation_inputs(node)]
        if node.op_type not in _EPILOGUE or not all(name in island for name in read):
            return None
        return Choice("fp32", FUSED) if any(island[name] for name in read) else None

    def _floating(self, node: NodeProto) -> Choice:
        network, precision = self.network, self.settings.floating
        is_fallback = self.settings.is_default_quantized
        key = "precision.fallback" if is_fallback else "precision.default"
        if precision == "fp32":
            return Choice("fp32", key)
        if not floats.retypable_inputs(node, network.floats, network.graph.opsets[""], precision):
            computes_floats = any(name in network.floats for name in node.output)
            return Choice("fp32", f"has no {precision} form" if computes_floats else "computes no floats")
        if (self.ranges is None and is_fallback) or node.name in network.unrunnable:
            return Choice("fp32", f"its range was not measured, so {precision} may not be safe")
        if node.name in self._unsafe:
            return Choice("fp32", self._unsafe[node.name], required=True)
        return Choice(precision, key)
