"""Writing a matrix product whose weight is in blocks, in the forms that TensorRT makes one kernel of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbuild.formats import FORMATS, FP8, NumberFormat
from trtbuild.graph.layers import Layer
from trtbuild.graph.model import DQ, DYNAMIC_Q, TENSORRT_DOMAIN, Derived, Weight, edited
from trtbuild.graph.names import Namer
from trtbuild.quantize import blocks, weights
from trtbuild.quantize.plan import Blocks, Tuned

_ALIGNMENT = 8  # Of outputs. With an odd number, TensorRT-RTX writes the whole weight out in FP16 in every call.
_INPUT_HEADROOM = 4  # FP8 scales have range to spare, and past their largest an input would be clipped.


@dataclass(frozen=True)
class BlockWriter:
    """It adds to the `nodes` and `constants` of a graph that is being written."""

    namer: Namer
    nodes: list[NodeProto]
    constants: dict[str, Weight]
    quantized_inputs: dict[str, str]

    def write(
        self, node: NodeProto, layer: Layer, weight: Weight, form: NumberFormat, plan: Blocks, tuned: Tuned | None
    ) -> None:
        """`node` reads its input and its bias in the precision of `plan`. The last node added gives its output."""
        source, bias, name = node.input[0], [*node.input, ""][2], node.name
        if form.has_block_inputs:
            source = self._input_in_blocks(source, plan)
        first, *rest = (
            self._weight(f"{name}/{role}", layer, form, plan, *term)
            for role, term in zip(("weight", "remainder"), _terms(layer, weight, form, plan, tuned), strict=False)
        )
        upright = {"transB": 0} if layer.op == "Gemm" else {}
        if not rest and layer.outputs % _ALIGNMENT == 0:
            self.nodes.append(edited(node, [source, first, *node.input[2:]], None, **upright))
            return
        self.nodes.append(edited(node, [source, first], [result := self.namer(f"{name}/product")], **upright))
        for remainder in rest:
            more = self.namer(f"{name}/correction")
            self.nodes.append(edited(node, [source, remainder], [more], **upright))
            self.nodes[-1].name = more
            result = self._node("Add", [result, more], f"{name}/corrected")
        if layer.outputs % _ALIGNMENT:
            bounds = {"start": 0, "end": layer.outputs, "axis": -1}
            operands = [self._constant(f"{name}/{key}", np.array([value], np.int64)) for key, value in bounds.items()]
            result = self._node("Slice", [result, *operands], f"{name}/unpadded")
        if bias:
            self._node("Add", [result, bias], f"{name}/biased")
        self.nodes[-1].output[0] = node.output[0]

    def _weight(
        self, name: str, layer: Layer, form: NumberFormat, plan: Blocks, codes: Callable[[], Any], scales: np.ndarray
    ) -> str:
        padding = (0, 0), (0, -layer.outputs % _ALIGNMENT)
        scales = np.pad(scales, padding, mode="edge")

        def padded() -> np.ndarray:
            return weights.from_stored(np.pad(codes(), padding), form)

        shape = layer.depth, scales.shape[1]
        stored = self._constant(f"{name}/{form.name}", Derived(shape, np.dtype(form.dtype), padded))
        if form.has_block_inputs:
            unit = blocks.unit_for(float(scales.max()))
            narrow = self._constant(f"{name}/fp8_scale", (scales / unit).astype(FP8.dtype))
            scale = self._node(DQ, [narrow, self._constant(f"{name}/unit", np.array(unit))], f"{name}/scale")
        else:
            scale = self._constant(f"{name}/scale", scales.astype(FORMATS[plan.floating].dtype))
        return self._node(DQ, [stored, scale], name, axis=0, block_size=plan.size)

    def _input_in_blocks(self, tensor: str, plan: Blocks) -> str:
        if tensor not in self.quantized_inputs:
            largest = _INPUT_HEADROOM * plan.input_range / FORMATS["nvfp4"].largest_code
            unit = self._constant(f"{tensor}/unit", np.array(blocks.unit_for(largest)))
            codes, narrow = self.namer(f"{tensor}/nvfp4"), self.namer(f"{tensor}/fp8_scale")
            along: dict[str, Any] = {"axis": -1, "block_size": plan.size}
            typed = {"scale_type": TensorProto.FLOAT8E4M3FN, "domain": TENSORRT_DOMAIN, **along}
            self.nodes.append(helper.make_node(DYNAMIC_Q, [tensor, unit], [codes, narrow], codes, **typed))
            scale = self._node(DQ, [narrow, unit], f"{tensor}/scale")
            self.quantized_inputs[tensor] = self._node(DQ, [codes, scale], f"{tensor}/nvfp4_dequantized", **along)
        return self.quantized_inputs[tensor]

    def _constant(self, wanted: str, value: Weight) -> str:
        self.constants[name := self.namer(wanted)] = value
        return name

    def _node(self, op: str, inputs: list[str], wanted: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := self.namer(wanted)], name, **attributes))
        return name


def _terms(
    layer: Layer, weight: Weight, form: NumberFormat, plan: Blocks, tuned: Tuned | None
) -> list[tuple[Callable[[], np.ndarray], np.ndarray]]:
    """The stored codes and the scales, as columns, of the weight and perhaps of what its rounding leaves."""

    def exact() -> np.ndarray:
        return blocks.columns(layer, np.asarray(weight))

    def nearest(matrix: Callable[[], np.ndarray]) -> tuple[Callable[[], np.ndarray], np.ndarray]:
        own = blocks.plain_scales(matrix(), plan.size, form)
        return lambda: weights.stored(weights.rounded(matrix() / own.repeat(plan.size, axis=0), form)), own

    def remainder() -> np.ndarray:
        return exact() - blocks.dequantized(weights.from_stored(codes(), form), scales)

    codes: Callable[[], np.ndarray]
    if tuned:
        codes, scales = partial(blocks.columns, layer, tuned.codes), blocks.columns(layer, tuned.scales)
    else:
        codes, scales = nearest(exact)
    return [(codes, scales), nearest(remainder)] if plan.is_doubled else [(codes, scales)]
