"""One normal form for every model, so that later code meets one kind of graph.

In it the nodes are sorted and named, all floats are FP32, constants are folded, and the opset is at least 13.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.version_converter
from onnx import ValueInfoProto, numpy_helper

from trtbuild.graph import floats, names, protos, rules
from trtbuild.graph.executor import Executor
from trtbuild.graph.model import DQ, Graph, Q, Weight, is_custom, reads, subgraphs
from trtbuild.graph.obstacles import RANDOM_OPS
from trtbuild.graph.passes import attention_op, branches, einsum
from trtbuild.graph.plugins import custom_ops
from trtbuild.recipe.schema import Plugin
from trtbuild.support.errors import InputError

_LARGEST_GENERATED = 1 << 22  # Elements. Past this, a node such as Expand is smaller than its result.
_VANISHED = 1e-30
_GENERATORS = ("ConstantOfShape", "Expand", "Range", "Tile")


def runnable(graph: Graph, declared: Mapping[str, Plugin]) -> Graph:
    """The source model with no more changed than it takes to run it. Builds are compared with this."""
    graph = floats.lifted(custom_ops.declare(in_order(graph).pruned(), declared))
    return graph.with_(weights={name: _flushed(weight) for name, weight in graph.weights.items()})


def _flushed(weight: Weight) -> Weight:
    """Weight decay leaves values next to 0 whose products are subnormal, and those slow a CPU tenfold."""
    if not isinstance(weight, np.ndarray) or weight.dtype != np.float32 or weight.size < 16:
        return weight
    some = np.abs(weight.reshape(-1)[:: weight.size >> 14 | 1])
    return weight * (np.abs(weight) >= _VANISHED) if ((some > 0) & (some < _VANISHED)).any() else weight


def normal_form(
    source: Graph, opset: int, rewrites: bool = True, sizes: Mapping[str, list[int | None]] | None = None
) -> Graph:
    """`source` is what `runnable` returns. `rewrites` narrows float64, and writes out Einsum and Attention.

    With `sizes`, which are those that inputs always have, an If that always takes one branch gives way to it.
    """
    source = source if sizes is None else branches.settled(source, sizes, _folded)
    rules.refuse_integer_ops(source)
    source = floats.lifted(source, elems=[onnx.TensorProto.DOUBLE]) if rewrites else source
    graph = _folded(source if source.opsets[""] >= opset else raised(source, opset))
    graph = attention_op.written_out(einsum.as_products(graph)) if rewrites else graph
    for name, weight in graph.weights.items():
        if weight.dtype == np.float32 and weight.size and np.isnan(np.asarray(weight).max()):
            raise InputError(f"The model's weight {name!r} holds NaN. Export it again from a sound checkpoint.")
    if faults := rules.qdq_faults(graph):
        raise InputError(
            f"The model's own Q/DQ nodes break TensorRT's rules: {'; '.join(faults[:5])}. "
            "ONNX Runtime's quantizer writes such nodes by default. Give trtbuild the float model, or export it with "
            "symmetric INT8 quantization."
        )
    return graph


def in_order(graph: Graph) -> Graph:
    """Nodes after those that they read, and otherwise in the order that they had."""
    given = {*graph.weights, *(each.name for each in graph.inputs)}
    waiting_for, readers = [], defaultdict(list)
    for index, node in enumerate(graph.nodes):
        needs = set(reads(node)) - given
        waiting_for.append(len(needs))
        for name in needs:
            readers[name].append(index)
    for name in (*readers, *graph.output_names):
        if name not in given and name not in graph.producer:
            raise InputError(f"The model reads {name!r}, which nothing in it makes. Export it again.")
    ready = [index for index, count in enumerate(waiting_for) if not count]
    order = []
    while ready:
        order.append(node := graph.nodes[heapq.heappop(ready)])
        for index in (index for name in node.output for index in readers.pop(name, ())):
            waiting_for[index] -= 1
            if not waiting_for[index]:
                heapq.heappush(ready, index)
    if len(order) < len(graph.nodes):
        stuck = next(node for node, count in zip(graph.nodes, waiting_for, strict=True) if count)
        raise InputError(f"The model has a cycle that reaches the node {stuck.name!r}. Export it again.")
    return graph.with_(nodes=order)


def raised(graph: Graph, opset: int) -> Graph:
    model = protos.skeleton(graph)
    # The converter replaces these ops with others, and keeps their outputs' names only where they are graph outputs.
    replaced = [node.output[0] for node in graph.nodes if node.op_type in ("Upsample", "Scatter", "GroupNormalization")]
    types = protos.infer_types(graph) if replaced else {}
    model.graph.output.extend(protos.loose_info(n, types[n]) for n in replaced if n not in graph.output_names)
    try:
        converted = onnx.version_converter.convert_version(model, opset).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"Cannot raise the model from opset {graph.opsets['']} to {opset}: {str(error).rpartition('failed: ')[2]} "
            f"Export it with opset {opset} or later."
        ) from error
    nodes = [protos.detached(node) for node in converted.node]
    known = names.names_in(graph.nodes) | set(graph.weights) | {each.name for each in graph.inputs}
    added = [each for each in converted.initializer if each.name not in known]
    nodes[:0] = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in added]
    names.name_additions(nodes, graph.nodes, known)
    constants = {n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in nodes if n.op_type == "Constant"}
    nodes = [node for node in nodes if node.op_type != "Constant"]
    return graph.with_(nodes=nodes, weights=graph.weights | constants, opsets=graph.opsets | {"": opset})


def _folded(graph: Graph) -> Graph:
    """Compute once what depends on weights alone. Q/DQ stay, but for INT32 biases, which TensorRT wants in float."""
    weights: dict[str, Weight] = dict(graph.weights)
    constant, folded, kept = set(weights), [], []
    types = protos.infer_types(graph) if any(node.op_type in _GENERATORS for node in graph.nodes) else {}
    for node in graph.nodes:
        source = weights.get(node.input[0]) if node.input else None
        is_bias = node.op_type == DQ and source is not None and source.dtype == np.int32
        stays = is_custom(node) or subgraphs(node) or (node.op_type in (Q, DQ, *RANDOM_OPS) and not is_bias)
        if node.op_type in _GENERATORS:
            stays = math.prod(dim or 1 for dim in protos.dims(types[node.output[0]]) or []) > _LARGEST_GENERATED
        makes_sequence = "Sequence" in node.op_type or "Optional" in node.op_type
        if stays or makes_sequence or not constant.issuperset(reads(node)) or set(node.output) & {*graph.output_names}:
            kept.append(node)
            continue
        constant.update(node.output)
        if node.op_type == "Identity" and source is not None:
            weights[node.output[0]] = source
        else:
            folded.append(node)
    if wanted := sorted({name for node in kept for name in reads(node) if name in constant and name not in weights}):
        outputs = [ValueInfoProto(name=name) for name in wanted]
        weights |= Executor(graph.with_(weights=weights).keeping(folded, inputs=[], outputs=outputs)).run({})
    return graph.with_(weights=weights).keeping(kept)
