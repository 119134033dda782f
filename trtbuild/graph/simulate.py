"""FP32 graphs derived from a typed one: what its engine should compute, and its float twin."""

from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbuild.formats import FP8, NVFP4
from trtbuild.graph import floats, names, protos
from trtbuild.graph.layers import origin
from trtbuild.graph.model import DQ, DYNAMIC_Q, TENSORRT_DOMAIN, Derived, Graph, Q, Weight, attribute, edited, is_custom
from trtbuild.graph.passes import unsigned

# Each half type's 2 ** (bits of float32 that it lacks) + 1, and the magnitude past which it is infinite.
_HALVES = {TensorProto.FLOAT16: (2.0**13 + 1, 65519.99), TensorProto.BFLOAT16: (2.0**16 + 1, 3.39e38)}
_MOST_TERMS = 1 << 15  # Of a sum of products of bytes, in 32 bits.


class _Steps:
    """The nodes of a graph in which some are written out as arithmetic."""

    def __init__(self, graph: Graph) -> None:
        self.namer, self.weights, self.nodes = names.Namer.of(graph), dict(graph.weights), list[NodeProto]()

    def add(self, node: NodeProto, op: str, *operands: str | float | np.ndarray) -> str:
        """A step in the place of `node`. Numbers are FP32."""
        inputs = [each if isinstance(each, str) else self.namer(f"{node.name}/operand") for each in operands]
        for name, each in zip(inputs, operands, strict=True):
            if not isinstance(each, str):
                self.weights[name] = each if isinstance(each, np.ndarray) else np.array(each, np.float32)
        self.nodes.append(helper.make_node(op, inputs, [name := self.namer(f"{node.name}/{op}")], name))
        return name


def simulated(typed: Graph) -> Graph:
    """A graph for the CPU that rounds, saturates and overflows wherever `typed` would on a GPU.

    ONNX Runtime left to itself computes FP16 in FP32, which hides overflow, and dequantizes weights on every run.
    """
    return floats.lifted(_with_float_plugins(_with_fp4_arithmetic(_with_float_weights(typed))), rounding=True)


def with_integer_products(typed: Graph) -> Graph:
    """`typed` with the sums of its INT8 MatMuls in integers, as on a GPU. A CPU makes those faster than floats.

    Both operands are unsigned, since ONNX Runtime's kernels for signed ones saturate on some CPUs.
    """
    steps, middle = _Steps(typed), np.array(128, np.uint8)
    for node in typed.nodes:
        if not (operands := _int8_operands(typed, node)):
            steps.nodes.append(node)
            continue
        step, (tensor, unit, codes, scales) = partial(steps.add, node), operands
        steps.weights[weight := steps.namer(f"{node.name}/codes")] = _unsigned(codes)
        sums = step("MatMulInteger", step(Q, tensor, unit, middle), weight, middle, middle)
        steps.nodes.append(floats.cast(sums, product := steps.namer(f"{node.name}/sums"), floats.FLOAT))
        step("Mul", product, unit * scales)
        steps.nodes[-1].output[0] = node.output[0]
    return typed.with_(nodes=steps.nodes, weights=steps.weights).pruned()


def _unsigned(codes: Weight) -> Derived:
    return Derived(codes.shape, np.dtype(np.uint8), lambda: np.asarray(codes).view(np.uint8) ^ np.uint8(128))


def _int8_operands(graph: Graph, node: NodeProto) -> tuple[str, np.ndarray, Weight, np.ndarray] | None:
    """Of a MatMul that has symmetric pairs: what enters its Q and that scale, and its weight's codes and scales."""
    if node.op_type != "MatMul" or is_custom(node):
        return None
    left, right = map(graph.producer.get, node.input)
    entry = left and graph.producer.get(left.input[0])
    if not (left and right and entry) or (entry.op_type, left.op_type, right.op_type) != (Q, DQ, DQ):
        return None
    names = [*left.input[1:], *right.input]
    if len(names) != 5 or entry.input[1:] != names[:2] or not all(name in graph.weights for name in names):
        return None
    codes, (unit, zero, scales, zeros) = graph.weights[names.pop(2)], map(graph.array, names)
    is_symmetric = all(each.dtype == np.int8 and not each.any() for each in (zero, zeros))
    is_matrix = len(codes.shape) == 2 and codes.shape[0] < _MOST_TERMS
    is_by_output = not scales.ndim or (scales.ndim == 1 and attribute(right, "axis", 1) in (1, -1))
    fits = is_symmetric and is_matrix and is_by_output and not unit.ndim and unit.dtype == scales.dtype == np.float32
    return (entry.input[0], unit, codes, scales) if fits else None


def as_arithmetic(graph: Graph) -> Graph:
    """A simulation for TensorRT to run, with its INT8 pairs and its roundings to half precision written out in FP32.

    TensorRT would turn the pairs into its integer kernels, and has miscomputed convolutions before two casts.
    """
    steps = _Steps(graph)
    step, weights, nodes = steps.add, steps.weights, steps.nodes
    for node in graph.nodes:
        zero = weights.get([*node.input, "", ""][2]) if node.op_type in (Q, DQ) else None
        is_pair = zero is not None and zero.dtype == np.int8 and zero.size == 1
        is_pair = is_pair and origin(graph, node.input[0], (Q,)) not in weights
        half = attribute(node, "to") if node.op_type == "Cast" and node.output[0] not in graph.exposed else None
        if is_pair and node.op_type == DQ:
            step(node, "Mul", *node.input[:2])
        elif is_pair:
            step(node, "Clip", step(node, "Round", step(node, "Div", *node.input[:2])), -128, 127)
        elif half in _HALVES:
            (splitter, overflow), value = _HALVES[half], node.input[0]
            large = step(node, "Mul", step(node, "Clip", value, -1e30, 1e30), splitter)
            rounded = step(node, "Sub", large, step(node, "Sub", large, value))  # Veltkamp's splitting.
            is_over = step(node, "Greater", step(node, "Abs", value), overflow)
            step(node, "Where", is_over, step(node, "Mul", value, np.inf), rounded)
        else:
            nodes.append(node)
            continue
        nodes[-1].output[0] = node.output[0]
    return graph.with_(weights=weights).keeping(nodes)


def float_twin(typed: Graph) -> Graph:
    """`typed` in FP32 without its Q/DQ pairs and casts, for a TensorRT that takes scales from a table."""
    return _without(floats.lifted(_with_float_weights(unsigned.restored(typed))), (Q, DQ))


def without_casts(typed: Graph) -> Graph:
    """`typed` in FP32 with its Q/DQ pairs, for a TensorRT that takes float precisions from pins."""
    return _without(floats.lifted(typed), ())


def _without(graph: Graph, ops: tuple[str, ...]) -> Graph:
    """Those `ops` go, and the casts from FP32 to FP32."""
    is_float = floats.float_tensors(protos.infer_types(graph))
    same: dict[str, str] = {}  # A dropped node's output to the tensor that stands for it.
    promoted: dict[str, str] = {}  # Where that output's name must stay, the tensor takes it instead.
    nodes = []
    for node in graph.nodes:
        is_idle_cast = node.op_type == "Cast" and {node.input[0], node.output[0]} <= is_float
        if node.op_type not in ops and not is_idle_cast:
            nodes.append(edited(node))
        else:
            source, target = same.get(node.input[0], node.input[0]), node.output[0]
            if target not in graph.exposed:
                same[target] = source
            elif source in graph.producer and source not in graph.exposed and source not in promoted:
                promoted[source] = target
            else:
                nodes.append(helper.make_node("Identity", [source], [target], node.name))
    names.rename_tensors(nodes, {name: promoted.get(source, source) for name, source in same.items()} | promoted)
    return graph.with_(nodes=nodes).pruned()


def _with_float_weights(graph: Graph) -> Graph:
    weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        if node.op_type == DQ and node.input[0] in weights and node.input[1] in weights:
            weights[node.output[0]] = _dequantized(node, weights[node.input[0]], np.asarray(weights[node.input[1]]))
        else:
            nodes.append(node)
    return graph.with_(weights=weights).keeping(nodes)


def _dequantized(node: NodeProto, codes: Weight, scales: np.ndarray) -> Derived:
    rank, size = len(codes.shape), attribute(node, "block_size")
    along = attribute(node, "axis", 1) % max(rank, 1)

    def by_channel() -> np.ndarray:
        shape = [-1 if axis == along else 1 for axis in range(rank)]
        return np.multiply(codes, scales.reshape(shape), dtype=scales.dtype)

    def by_block() -> np.ndarray:
        values = np.asarray(codes).astype(np.float32)
        values *= scales.astype(np.float32).take(np.arange(codes.shape[along]) // size, along)
        return values.astype(scales.dtype, copy=False)

    return Derived(codes.shape, scales.dtype, by_block if size else by_channel)


def _with_fp4_arithmetic(graph: Graph) -> Graph:
    """TensorRT's quantizer for NVFP4 and the two DQs after it, in standard ops."""
    if not any(node.op_type == DYNAMIC_Q for node in graph.nodes):
        return graph
    steps = _Steps(graph)
    for node in graph.nodes:
        source = graph.producer.get(node.input[0]) if node.op_type == DQ else None
        if source is None or source.op_type != DYNAMIC_Q or not (size := attribute(node, "block_size")):
            steps.nodes.append(node)
            continue
        step, (tensor, unit) = partial(steps.add, node), source.input
        rows = step("Reshape", tensor, np.array([-1, size]))
        wanted = step("Div", step("ReduceMax", step("Abs", rows), np.array([1])), NVFP4.largest_code)
        pair = unit, np.zeros((), FP8.dtype)
        scales = step(DQ, step(Q, wanted, *pair), *pair)
        codes = step("Clip", step("Div", rows, step("Max", scales, 1e-30)), NVFP4.least_code, NVFP4.largest_code)
        sizes = step("Abs", codes)
        gaps = step("Where", step("Less", sizes, 2), 0.5, step("Where", step("Less", sizes, 4), 1, 2))
        values = step("Mul", step("Mul", step("Round", step("Div", codes, gaps)), gaps), scales)
        step("Reshape", values, step("Shape", tensor))
        steps.nodes[-1].output[0] = node.output[0]
    opsets = {domain: version for domain, version in graph.opsets.items() if domain != TENSORRT_DOMAIN}
    return graph.with_(nodes=steps.nodes, weights=steps.weights, opsets=opsets).pruned()


def _with_float_plugins(graph: Graph) -> Graph:
    """A reference takes and gives floats, so Q, plugin, DQ becomes Q, DQ, plugin, Q, DQ."""
    namer, nodes = names.Namer.of(graph), []
    hints = {each.name: each for each in graph.hints}

    def twin(op: str, model: NodeProto, source: str, target: str) -> NodeProto:
        return helper.make_node(op, [source, *model.input[1:]], [target], namer(f"{target}/{op}"))

    in_float: dict[str, str] = {}  # A plugin's INT8 output to what its reference gives.
    for node in graph.nodes:
        if not is_custom(node):
            nodes.append(node)
            continue
        node, after = edited(node, [in_float.get(name, name) for name in node.input]), []
        for index, name in enumerate(node.input):
            if (source := graph.producer.get(name)) is not None and source.op_type == Q:
                node.input[index] = namer(f"{name}/float")
                nodes.append(twin(DQ, source, name, node.input[index]))
        for index, name in enumerate(node.output):
            if name in hints and hints[name].type.tensor_type.elem_type == TensorProto.INT8:
                reader = next((each for each in graph.consumers[name] if each.op_type == DQ), None)
                node.output[index] = in_float[name] = name if reader is None else namer(f"{name}/float")
                hints[name] = helper.make_tensor_value_info(in_float[name], floats.FLOAT, None)
                after += [] if reader is None else [twin(Q, reader, in_float[name], name)]
        nodes += [node, *after]
    return graph.with_(nodes=nodes, hints=list(hints.values()))
