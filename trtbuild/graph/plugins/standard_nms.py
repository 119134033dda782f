"""NMS in standard ops of fixed shapes, for TensorRT-RTX, which has neither the plugin nor NonMaxSuppression.

Until the graph is typed it is one node, so that it is calibrated and judged as the plugin is.

Greedy NMS keeps a box unless a better one that is kept overlaps it. Applying that rule to all candidates at once
settles one more link of every chain of overlaps in each round, and after an even number no right box is missing.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from trtbuild.graph.builder import Builder
from trtbuild.graph.model import Graph, attribute
from trtbuild.graph.names import Namer
from trtbuild.graph.plugins.stock import STANDARD_NMS

ROUNDS = 16
_SHRINK = 2.0**-6  # Exact, and keeps areas within FP16 where an older TensorRT chooses that.
_COLUMN, _ROW = [0, -1, 1], [0, 1, -1]


def written_out(typed: Graph) -> Graph:
    node = next((each for each in typed.nodes if each.op_type == STANDARD_NMS), None)
    if node is None:
        return typed
    _write(add := Builder(Namer.of(typed), node.name), node)
    nodes = [each for old in typed.nodes for each in (add.nodes if old is node else [old])]
    return typed.with_(
        nodes=nodes,
        weights=typed.weights | add.weights,
        hints=[each for each in typed.hints if each.name not in node.output],
        opsets={domain: version for domain, version in typed.opsets.items() if domain != node.domain},
    )


def _write(add: Builder, node: NodeProto) -> None:
    (boxes, scores), classes, count = node.input, attribute(node, "classes"), attribute(node, "candidates")

    def best(values: str, k: int, output: str | None = None) -> tuple[str, str]:
        top, places = add.node("TopK", (values, [k]), [output, None], axis=1)
        return top, add("Cast", places, to=TensorProto.INT32)

    def rows(table: str, places: str) -> str:
        return add("GatherElements", table, add("Expand", add("Reshape", places, _COLUMN), [1, 1, 4]), axis=1)

    if (background := attribute(node, "background_class")) >= 0:
        scores = add("Mul", scores, (np.arange(classes) != background).astype(np.float32))
    top, places = best(add("Reshape", scores, [0, -1]), count)
    anchors = add("Div", places, np.array([classes], np.int32))
    labels = add("Sub", places, add("Mul", anchors, np.array([classes], np.int32)))
    chosen = rows(boxes, anchors)
    beats = _beats(add, chosen, labels, count, attribute(node, "iou_threshold"))
    is_eligible = add("GreaterOrEqual", top, [attribute(node, "score_threshold")])
    kept = eligible = add("Reshape", add("Cast", is_eligible, to=TensorProto.FLOAT), _ROW)
    for _ in range(ROUNDS):
        kept = add("Relu", add("Sub", eligible, add("MatMul", kept, beats)))
    left = add("Mul", top, add("Reshape", kept, [0, -1]))
    found, places = best(left, attribute(node, "max_output_boxes"), node.output[2])
    is_found = add("Cast", add("Greater", found, [0.0]), to=TensorProto.FLOAT)
    add("Cast", add("ReduceSum", is_found, [1]), to=TensorProto.INT32, output=node.output[0])
    add("Mul", rows(chosen, places), add("Reshape", is_found, _COLUMN), output=node.output[1])
    labels = add("GatherElements", labels, places, axis=1)
    add("Mul", labels, add("Cast", is_found, to=TensorProto.INT32), output=node.output[3])


def _beats(add: Builder, boxes: str, labels: str, count: int, iou: float) -> str:
    """[batch, better, worse]: 1 where the one would suppress the other."""

    def paired(op: str, values: str) -> str:
        return add(op, add("Reshape", values, _COLUMN), add("Reshape", values, _ROW))

    boxes, sides, shared = add("Mul", boxes, [[[_SHRINK]]]), [], []
    for axis in (0, 1):
        ends = add.slice(boxes, 2, axis, axis + 1), add.slice(boxes, 2, axis + 2, axis + 3)
        low, high = add("Min", *ends), add("Max", *ends)
        sides.append(add("Sub", high, low))
        shared.append(add("Relu", add("Sub", paired("Min", high), paired("Max", low))))
    common = add("Mul", *shared)
    union = add("Sub", paired("Sum", add("Mul", *sides)), common)
    overlaps = add("Greater", common, add("Mul", union, [[[iou]]]))
    is_better = paired("Less", add.constant(np.arange(count, dtype=np.int32)[None]))
    return add("Cast", add("And", add("And", overlaps, paired("Equal", labels)), is_better), to=TensorProto.FLOAT)
