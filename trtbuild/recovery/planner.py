"""Putting precisions, scales and tuned weights together into a plan."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from trtbuild.calibration.results import Needs, Scales
from trtbuild.calibration.statistics import Statistics
from trtbuild.formats import FORMATS, FP8, INT8
from trtbuild.graph import passes
from trtbuild.graph.model import is_custom
from trtbuild.graph.network import Network
from trtbuild.graph.passes import unsigned
from trtbuild.quantize import ranges, weights
from trtbuild.quantize.cost_model import Costs
from trtbuild.quantize.overrides import Pins
from trtbuild.quantize.plan import Blocks, Choice, Plan, Timing, Tuned
from trtbuild.quantize.precision import Assigner, Demotions
from trtbuild.quantize.rectified import unsigned_tensors
from trtbuild.quantize.speed import costs_for
from trtbuild.recipe.schema import Precisions
from trtbuild.recovery.results import Rounding, Tuning


@dataclass(frozen=True)
class Planner:
    network: Network
    precision: Precisions
    pins: Pins
    needs: Needs
    scales: Scales
    tuning: Tuning | None
    measured: Statistics | None
    timing: Timing
    rtx_forms: bool
    rounding: Rounding

    @cached_property
    def _assigner(self) -> Assigner:
        network = self.network
        if self.tuning and self.tuning.rescales:
            network = Network(weights.rescaled(network.graph, self.tuning.rescales), network.plugins)
        return Assigner(network, self.precision, self.pins, self.scales.ranges)

    def plan(
        self, demotions: Demotions, multiplied: Collection[str] = (), widened: Mapping[str, str] | None = None
    ) -> Plan:
        """The multipliers that take no time are always used, and the others for the tensors of `multiplied`.

        `widened` are 4-bit layers that get 8 bits, each with the reason.
        """
        tuning, smooth = self.tuning, self._smoothed(demotions, multiplied)
        carried = () if self.rtx_forms else self.scales.scales.keys() - smooth  # There each pair is a kernel.
        # An FP8 convolution with one scale has given a wrong engine.
        narrow = [*self.needs.int8_layers, *(n for n in self.needs.fp8_layers if self.network.layers[n].is_product)]
        in_half = [name for name in narrow if self.rtx_forms and self._suits_half(name, smooth)]
        wider = {name: self._in_8_bits(name, reason) for name, reason in (widened or {}).items()}
        layers = self._assigner.assign(demotions, carried, self.needs.fixed, in_half, wider)
        blocks = {n: self._blocks(n, n in wider) for n in self.needs.in_blocks if layers[n].format.block}
        scales = self._with_shared_scales(layers)
        scales |= self._assigner.regions.shared(layers, scales)
        automatic = set(self.scales.automatic if tuning and not self.rtx_forms else ()) - smooth
        rectified = [name for name in unsigned_tensors(self.network, layers) if name in automatic]
        steps = scales | {name: unsigned.step_of(scales[name]) for name in rectified}
        steps |= {name: self.scales.multiplied[name] for name in smooth}
        rounded = sorted({*tuning.layers, *tuning.multiplied_layers} if tuning else ())
        tuned = {n: self._tuned(tuning, n, smooth, steps) for n in rounded if tuning and layers[n].quantized}
        tuned |= {n: forms[layers[n].precision] for n, forms in self.rounding.items() if layers[n].format.is_quantized}
        used = sorted({self.network.layers[name].activation for name, each in tuned.items() if each.multiplied})
        return Plan(
            layers=layers,
            scales=scales,
            rescales=tuning.rescales if tuning else [],
            multipliers={name: tuning.multipliers[name] for name in used} if tuning else {},
            multiplied_scales={name: self.scales.multiplied[name] for name in used},
            tuned=tuned,
            scale_fields={op: plugin.scale_fields for op, plugin in self.network.plugins.items() if plugin.int8},
            unsigned=rectified,
            in_half=[name for name in in_half if layers[name].quantized],
            siblings=[] if self.rtx_forms else self._assigner.regions.siblings(layers, used),
            passes=passes.named_for(is_quantized=bool(blocks) or any(each.quantized for each in layers.values())),
            blocks=blocks,
        )

    def _in_8_bits(self, name: str, reason: str) -> Choice:
        """TensorRT has no kernel for INT8 weights with a float input, but two of INT4 read no more bytes."""
        precision, _ = self.needs.in_blocks[name]
        return Choice(FP8.name, reason, [0]) if FORMATS[precision].has_block_inputs else Choice(precision, reason)

    def _blocks(self, name: str, is_doubled: bool) -> Blocks:
        (precision, size), tensor = self.needs.in_blocks[name], self.network.layers[name].activation
        peak = (self.scales.ranges or {})[tensor] if (form := FORMATS[precision]).has_block_inputs else 0.0
        return Blocks(size, self._assigner.around_blocks(name, form), peak, is_doubled)

    def _suits_half(self, name: str, smooth: Collection[str]) -> bool:
        layer = self.network.layers[name]
        forms = self.tuning and (self.tuning.multiplied_layers if layer.activation in smooth else self.tuning.layers)
        if forms and name in forms:
            is_single = forms[name].tuned.scales.ndim == 0
        else:
            is_single = weights.suits_one_scale(
                weights.channel_scales(layer, self.network.graph.array(layer.weight), INT8)
            )
        return is_single and self._assigner.can_give_half(name)

    def _smoothed(self, demotions: Demotions, multiplied: Collection[str]) -> set[str]:
        if self.tuning is None:
            return set()
        pins, tuning = self.pins.precisions, self.tuning
        kept = (name for name in tuning.multiplied_layers if name in pins or name not in demotions)
        read = {self.network.layers[name].activation for name in kept}
        return {name for name in read if name in multiplied or name not in tuning.gains}

    def _tuned(self, tuning: Tuning, name: str, smooth: Collection[str], steps: Mapping[str, float]) -> Tuned:
        tensor = self.network.layers[name].activation
        is_smooth = tensor in smooth and name in tuning.multiplied_layers
        rounded = (tuning.multiplied_layers if is_smooth else tuning.layers)[name]
        return rounded.at(steps[tensor]) if tensor in self.scales.automatic else rounded.tuned

    def _with_shared_scales(self, layers: Mapping[str, Choice]) -> dict[str, float]:
        """An INT8 plugin that is told no scales can be right only if its inputs and outputs have the same one."""
        scales = dict(self.scales.scales)
        groups = [
            ranges.scaled_tensors(self.network, {node.name: layers[node.name].quantized})
            for node in self.network.graph.nodes
            if is_custom(node) and layers[node.name].quantized and not self.network.plugins[node.op_type].scale_fields
        ]
        for tensors in groups + groups[::-1]:  # There and back, for plugins in a row.
            scales |= dict.fromkeys(tensors, max(scales[name] for name in tensors))
        return scales

    @cached_property
    def shapes(self) -> Mapping[str, list[int]]:
        """Of the layers' inputs: as measured, or else as they follow from the best shape of each input."""
        return self.measured.shapes if self.measured else self.costs.shapes

    @cached_property
    def costs(self) -> Costs:
        costs = costs_for(self.network, self.timing, self.measured.shapes if self.measured else {})
        return replace(costs, fuses_pairs=not self.rtx_forms)

    @cached_property
    def macs(self) -> dict[str, int]:
        """A layer whose input shape is unknown counts its weights once."""
        layers = self.network.layers.values()
        known = {
            each.name: each.macs(self.shapes[each.activation]) for each in layers if each.activation in self.shapes
        }
        return {each.name: known.get(each.name, each.outputs * each.depth) for each in layers}
