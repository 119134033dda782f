"""A graph for TensorRT 8's parser: opset 17, with the ops that it lacks written out."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from trtbuild.graph import floats, protos
from trtbuild.graph.model import Graph, attribute, is_custom
from trtbuild.graph.names import Namer
from trtbuild.support.errors import InputError

_OPSET = 17
_STEP = "/step_"  # Between a node's name and the number of a node that stands for part of it.


class _Writer:
    """Nodes that stand for one. The last takes its name and its output."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.namer, self.types = graph, Namer.of(graph), protos.infer_types(graph)
        self.weights, self.nodes, self.exact = dict(graph.weights), list[NodeProto](), list[str]()

    def replace(self, node: NodeProto, write: "Rewrite") -> None:
        self._node, self.elem = node, self.types[node.output[0]].tensor_type.elem_type
        write(self, node)
        self.nodes[-1].name, self.nodes[-1].output[0] = node.name, node.output[0]

    def __call__(self, op: str, *operands: str | float, in_fp32: bool = False, **attributes: Any) -> str:
        name = self.namer(f"{self._node.name}{_STEP}{len(self.nodes)}")
        inputs = [each if isinstance(each, str) else self.namer(f"{name}/operand") for each in operands]
        dtype = helper.tensor_dtype_to_np_dtype(floats.FLOAT if in_fp32 else self.elem)
        given = zip(inputs, operands, strict=True)
        self.weights |= {key: np.array(each, dtype) for key, each in given if not isinstance(each, str)}
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.exact += [name] if in_fp32 else []
        return name


Rewrite = Callable[[_Writer, NodeProto], object]


def _layer_normalization(step: _Writer, node: NodeProto) -> None:
    """Its squares would overflow FP16."""
    value, scale, *bias = filter(None, node.input)
    axis, is_half = attribute(node, "axis", -1), step.elem != floats.FLOAT
    axes = list(range(axis, 0 if axis < 0 else len(protos.dims(step.types[value]) or ())))
    value = step("Cast", value, to=floats.FLOAT) if is_half else value
    centred = step("Sub", value, step("ReduceMean", value, axes=axes, in_fp32=True), in_fp32=True)
    variance = step("ReduceMean", step("Pow", centred, 2, in_fp32=True), axes=axes, in_fp32=True)
    spread = step("Sqrt", step("Add", variance, attribute(node, "epsilon", 1e-5), in_fp32=True), in_fp32=True)
    normal = step("Div", centred, spread, in_fp32=True)
    scaled = step("Mul", step("Cast", normal, to=step.elem) if is_half else normal, scale)
    if bias:
        step("Add", scaled, *bias)


def _gelu(step: _Writer, node: NodeProto) -> None:
    value = node.input[0]
    if attribute(node, "approximate") == b"tanh":
        cubic = step("Add", value, step("Mul", step("Mul", step("Mul", value, 0.044715), value), value))
        bend = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        bend = step("Erf", step("Div", value, math.sqrt(2)))
    step("Mul", step("Mul", value, 0.5), step("Add", bend, 1))


def _mish(step: _Writer, node: NodeProto) -> None:
    step("Mul", node.input[0], step("Tanh", step("Softplus", node.input[0])))


def _cast_like(step: _Writer, node: NodeProto) -> None:
    step("Cast", node.input[0], to=step.elem)


# Each op, with the first release whose parser has it.
_LACKING: dict[str, tuple[tuple[int, ...], Rewrite]] = {
    "LayerNormalization": ((8, 6), _layer_normalization),
    "Gelu": ((10,), _gelu),
    "Mish": ((10,), _mish),
    "CastLike": ((10,), _cast_like),
}


def for_parser(graph: Graph, release: tuple[int, ...]) -> tuple[Graph, list[str]]:
    """The graph for that release of TensorRT, and those of its new nodes that must compute in FP32."""
    rewrites = {op: write for op, (since, write) in _LACKING.items() if release < since}
    is_newer = release < (10,) and graph.opsets[""] > _OPSET
    if not is_newer and not any(node.op_type in rewrites for node in graph.nodes):
        return graph, []
    writer = _Writer(graph)
    for node in graph.nodes:
        if node.op_type in rewrites and not is_custom(node):
            writer.replace(node, rewrites[node.op_type])
        else:
            writer.nodes.append(_in_older_opset(graph, node) if is_newer and not is_custom(node) else node)
    opsets = graph.opsets | ({"": _OPSET} if is_newer else {})
    return graph.with_(weights=writer.weights, opsets=opsets).keeping(writer.nodes), writer.exact


def pins_for(graph: Graph, pins: Mapping[str, str]) -> dict[str, str]:
    """The precisions of the source's nodes, for all that stands for them in `graph`."""
    sources = ((node.name, node.name if node.name in pins else node.name.rpartition(_STEP)[0]) for node in graph.nodes)
    return {name: pins[source] for name, source in sources if source in pins}


def _in_older_opset(graph: Graph, node: NodeProto) -> NodeProto:
    """TensorRT 8 passes over what it does not know, and would reduce over all axes where they are an input."""
    inputs, given = list(node.input), {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if not onnx.defs.has(node.op_type, _OPSET):
        return node  # The parser names it.
    old, new = (onnx.defs.get_schema(node.op_type, opset) for opset in (_OPSET, graph.opsets[""]))
    if "axes" in old.attributes and len(inputs) > 1 and inputs[1] in graph.weights:
        given["axes"] = graph.array(inputs.pop()).tolist() or None
    unknown = given.keys() - old.attributes.keys()
    defaults = {name: helper.get_attribute_value(new.attributes[name].default_value) for name in unknown}
    harmless = {"num_outputs", *(["noop_with_empty_axes"] if "axes" in given else [])}
    lacking = [name for name in unknown - harmless if given[name] != defaults[name]]
    lacking += ["an input"] if any(inputs[old.max_input :]) else []
    if lacking:
        raise InputError(
            f"The node {node.name!r} ({node.op_type}) uses {lacking[0]} of opset {graph.opsets['']}, which TensorRT 8 "
            f"lacks. Export the model with opset {_OPSET}."
        )
    kept = {name: value for name, value in given.items() if name not in unknown}
    return helper.make_node(node.op_type, inputs[: old.max_input], node.output, node.name, **kept)
