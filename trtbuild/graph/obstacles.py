"""What in a prepared graph stands in the way of a build, each with its own remedy."""

from collections.abc import Iterator

from trtbuild.graph.model import WEIGHTED_OPS, Graph, all_nodes, is_custom, subgraphs
from trtbuild.graph.network import Network
from trtbuild.support.errors import listed

RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
FOLDED = "The input {!r} decides a shape or a branch, so its constant is folded in, and the engine does not take it."
_NOT_IN_RTX = ("NonMaxSuppression", "NonZero")
_LAYER_OPS = (*WEIGHTED_OPS, "GRU", "LSTM", "RNN")


def random_ops(graph: Graph) -> Iterator[str]:
    for node in all_nodes(graph.nodes):
        mode = graph.weights.get([*node.input, "", ""][2]) if node.op_type == "Dropout" else None
        if mode is not None and graph.array(node.input[2]).any():
            yield f"The Dropout {node.name!r} is in training mode, and so is random. Export the model after `eval()`."
        elif node.op_type in RANDOM_OPS and not is_custom(node):
            yield (
                f"The node {node.name!r} ({node.op_type}) draws random numbers, so no two runs can be compared and no "
                "build would repeat. Export the model with that noise as an input, and give it in the data."
            )


def lacking_in_rtx(graph: Graph) -> Iterator[str]:
    for op, name in {node.op_type: node.name for node in all_nodes(graph.nodes) if node.op_type in _NOT_IN_RTX}.items():
        yield (
            f"TensorRT-RTX has no {op}, which the node {name!r} is. Build with full TensorRT on the target GPU "
            "(target=full), stop at the graph (target=onnx), or export the model without that step."
        )


def _inner_layers(graph: Graph) -> dict[str, int]:
    """Each If, Loop and Scan that holds layers, with their number."""
    outer = (node for node in graph.nodes if subgraphs(node))
    counts = {node.name: sum(each.op_type in _LAYER_OPS for each in all_nodes([node])) for node in outer}
    return {name: count for name, count in counts.items() if count}


def only_in_subgraphs(network: Network) -> Iterator[str]:
    graph = network.graph
    if (inner := _inner_layers(graph)) and not any(node.op_type in _LAYER_OPS for node in graph.nodes):
        name = next(iter(inner))
        yield (
            f"All the model's layers are inside the {graph.by_name[name].op_type} {name!r}, where they stay FP32, so "
            "no other precision would change it. Export the one branch or step that you use, without the control "
            "flow, or set precision.default=fp32."
        )


def notes(network: Network, uses_float64: bool) -> Iterator[str]:
    if uses_float64:
        yield "The model computes in float64, which TensorRT lacks. That is narrowed to FP32."
    if inner := _inner_layers(network.graph):
        yield f"{sum(inner.values())} layers stay FP32, because they are inside {listed(list(inner), 3)}."
