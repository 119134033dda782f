"""Putting precisions, scales and tuned weights together into a plan."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

from onnx import helper

from trtbuild.data import shapes
from trtbuild.graph import protos, weights
from trtbuild.graph.model import is_custom
from trtbuild.graph.network import Network
from trtbuild.plan import BiasShift, Choice, Plan, Tuned
from trtbuild.planning import ranges
from trtbuild.planning.precision import Assigner, Demotions
from trtbuild.resolver.calibration import CalibrationStages


class Planner:
    def __init__(self, calibration: CalibrationStages) -> None:
        self.calibration, self.recipe = calibration, calibration.recipe
        self.network = calibration.model.network
        self.scales = calibration.scales.value
        self.tuning = calibration.tuning.value if calibration.tuning else None
        self.rescales = self.tuning.rescales if self.tuning else []
        smoothed = Network(weights.rescaled(self.network.graph, self.rescales), self.network.plugins)
        self._assigner = Assigner(
            smoothed if self.rescales else self.network,
            self.recipe.precision,
            calibration.layout.pins,
            self.scales.ranges,
        )

    def plan(self, demotions: Demotions) -> Plan:
        layers = self._assigner.assign(demotions)
        tuned = {
            name: self._tuned(name)
            for name in (self.tuning.layers if self.tuning else ())
            if layers[name].precision == "int8"
        }
        multiplied = sorted({self.network.layers[name].activation for name, each in tuned.items() if each.multiplied})
        return Plan(
            layers=layers,
            scales=self._with_shared_scales(layers),
            rescales=self.rescales,
            multipliers={name: self.tuning.multipliers[name] for name in multiplied} if self.tuning else {},
            multiplied_scales={name: self.scales.multiplied[name] for name in multiplied},
            tuned=dict(sorted(tuned.items())),
            scale_fields={op: plugin.scale_fields for op, plugin in self.network.plugins.items() if plugin.int8},
        )

    def _tuned(self, name: str) -> Tuned:
        assert self.tuning is not None
        tuned = self.tuning.layers[name]
        if tuned.bias is None or self.network.layers[name].activation not in self.scales.automatic:
            return tuned
        values = tuned.bias.values + self.tuning.input_shifts[name]
        return dataclasses.replace(tuned, bias=BiasShift(tuned.bias.node, tuned.bias.index, values))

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
    def shapes(self) -> dict[str, list[int]]:
        """Of the layers' inputs: as measured, or else as they follow from the best shape of each input."""
        if measured := self.calibration.measured():
            return measured.shapes
        graph, ports = self.network.graph, self.calibration.model.interface.inputs
        inputs = [
            helper.make_tensor_value_info(
                port.name, each.type.tensor_type.elem_type, shapes.best_shape(self.recipe, port)
            )
            if port.shape is not None
            else each
            for port, each in zip(ports, graph.inputs, strict=True)
        ]
        known = {name: protos.dims(kind) for name, kind in protos.infer_types(graph.with_(inputs=inputs)).items()}
        return {name: [size for size in shape if size] for name, shape in known.items() if shape and all(shape)}

    @cached_property
    def macs(self) -> dict[str, int]:
        """A layer whose input shape is unknown counts its weights once."""
        layers = self.network.layers.values()
        return {
            each.name: each.macs(self.shapes[each.activation])
            if each.activation in self.shapes
            else each.outputs * each.depth
            for each in layers
        }
