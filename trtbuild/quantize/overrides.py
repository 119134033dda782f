"""Finding the nodes and tensors that each override of a recipe means."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto

from trtbuild.formats import FORMATS
from trtbuild.graph import floats
from trtbuild.graph.layers import dequantizer
from trtbuild.graph.model import DQ, Q, all_nodes, is_custom, subgraphs
from trtbuild.graph.network import Network
from trtbuild.quantize import placement
from trtbuild.recipe.schema import Algorithm, Override
from trtbuild.support.errors import InputError, nearest, raise_all


@dataclass(frozen=True)
class Pins:
    precisions: dict[str, tuple[str, str]] = field(default_factory=dict)  # Node to (precision, reason).
    tensors: dict[str, float | Algorithm] = field(default_factory=dict)  # A fixed range, or another algorithm.


def resolve(network: Network, overrides: Sequence[Override]) -> Pins:
    """The last match wins. Raises one error for all the overrides that match nothing or cannot be honoured."""
    pins, faults = Pins(), []
    for index, override in enumerate(overrides):
        try:
            _apply(network, override, f"precision.overrides[{index}]", pins)
        except InputError as error:
            faults.append(f"precision.overrides[{index}]: {error}")
    raise_all(faults)
    return pins


def _apply(network: Network, override: Override, label: str, pins: Pins) -> None:
    nodes = _nodes(network, override) if override.selects_nodes else []
    if override.precision:
        precision = override.precision
        capable = [node for node in nodes if _can_be(network, node, precision)]
        if not capable:
            raise InputError(
                f"{nodes[0].name!r} ({nodes[0].op_type}) cannot be {precision}, nor can any other match. "
                + _why_not(network, nodes[0], precision)
            )
        for node in nodes:
            pins.precisions.pop(node.name, None)
        pins.precisions.update({node.name: (precision, f"override: {label}") for node in capable})
    if setting := override.range or override.algorithm:
        if override.tensors:
            activations = [name for name in network.types if network.is_activation(name)]
            tensors = _globbed(override.tensors, activations, "float tensor")
        else:
            tensors = [node.input[index] for node in nodes for index in network.activation_inputs(node)]
        pins.tensors.update(dict.fromkeys(tensors, setting))


def _is_source_quantized(network: Network, node: NodeProto) -> bool:
    return node.op_type in (Q, DQ) or (
        node.name in network.layers and any(dequantizer(network.graph, name) for name in node.input[:2])
    )


def _can_be(network: Network, node: NodeProto, precision: str) -> bool:
    if _is_source_quantized(network, node):
        return placement.source_precision(network, node) == precision
    if FORMATS[precision].is_quantized:
        return placement.can_quantize(network, node, precision)
    return precision == "fp32" or bool(
        floats.retypable_inputs(node, network.floats, network.graph.opsets[""], precision)
    )


def _why_not(network: Network, node: NodeProto, precision: str) -> str:
    if _is_source_quantized(network, node):
        return "The model's own Q/DQ nodes fix its precision: export the model without them."
    if is_custom(node):
        return f"A plugin runs in FP32, or in INT8 with plugins.{node.op_type}.int8."
    if FORMATS[precision].block:
        return placement.BLOCKS_NEED
    if FORMATS[precision].is_quantized:
        return "It takes the precision of the layers around it: override those."
    return "Remove the override, or choose fp32."


def _nodes(network: Network, override: Override) -> list[NodeProto]:
    """The nodes that every selector of the override matches."""
    graph = network.graph
    names = list(graph.by_name)
    matches: list[Collection[str]] = []
    try:
        if override.layers:
            matches.append(_globbed(override.layers, names, "node"))
        if override.regex:
            matches.append([name for name in names if re.fullmatch(override.regex, name)])
            if not matches[-1]:
                raise InputError(f"no node's whole name matches {override.regex!r}.{nearest(override.regex, names)}")
        if override.op:
            ops = set(_globbed(override.op, sorted({node.op_type for node in graph.nodes}), "op type"))
            matches.append([node.name for node in graph.nodes if node.op_type in ops])
    except InputError as error:
        if any(subgraphs(node) for node in graph.nodes):
            inner = next(node for node in all_nodes(graph.nodes) if subgraphs(node))
            raise InputError(f"{error} Nodes inside {inner.op_type} bodies stay FP32 and take no overrides.") from None
        raise
    if override.span:
        matches.append(_span(network, *override.span))
    common = set(names).intersection(*matches)
    if not common:
        raise InputError("each of its selectors matches something, but no node matches them all. Drop one.")
    return [node for node in graph.nodes if node.name in common]


def _globbed(patterns: Sequence[str], names: Sequence[str], kind: str) -> list[str]:
    """An exact name matches itself, whatever brackets it holds."""
    found, known = [], set(names)
    for pattern in patterns:
        matched = [pattern] if pattern in known else list(filter(re.compile(fnmatch.translate(pattern)).match, names))
        if not matched:
            raise InputError(f"no {kind} matches {pattern!r}.{nearest(pattern, names)}")
        found += matched
    return found


def _span(network: Network, first: str, last: str) -> set[str]:
    graph = network.graph
    for name in (first, last):
        if name not in graph.by_name:
            raise InputError(f"there is no node {name!r}.{nearest(name, graph.by_name)}")
    after = {first, *(node.name for node in graph.downstream(graph.by_name[first].output))}
    between = after.intersection(node.name for node in graph.upstream(graph.by_name[last].output))
    if not between:
        raise InputError(f"no path leads from {first!r} to {last!r}. Name the earlier node first.")
    return between
