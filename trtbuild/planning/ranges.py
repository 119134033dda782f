"""Which tensors the statistics pass must see, and the ranges of the rest that follow from those."""

from collections.abc import Iterable, Mapping

import numpy as np

from trtbuild.calibration.statistics import Watch
from trtbuild.graph.model import DQ, Q, is_custom
from trtbuild.graph.network import Network
from trtbuild.planning import placement

_WITHIN_ONE = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"})
# Their results are no larger than their inputs.
_WITHIN_INPUTS = frozenset(
    {"Abs", "AveragePool", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GlobalAveragePool",
     "GlobalMaxPool", "Identity", "MaxPool", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape", "Slice",
     "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)  # fmt: skip


def scaled_tensors(network: Network, quantized: Mapping[str, Iterable[int]]) -> list[str]:
    """The tensors that need a scale if the nodes of `quantized` get pairs on those inputs."""
    tensors: list[str] = []
    for name, inputs in quantized.items():
        node = network.graph.by_name[name]
        tensors += [node.input[index] for index in inputs]
        tensors += [output for output in node.output if output in network.floats and is_custom(node)]
    return list(dict.fromkeys(tensors))


def watch_for(network: Network, extra: Mapping[str, Iterable[int]]) -> Watch:
    """Histograms wherever INT8 or `extra` puts a pair, and peaks of all else whose range cannot be derived."""
    wanted = [*scaled_tensors(network, placement.default_inputs(network, "int8")), *scaled_tensors(network, extra)]
    histograms: dict[str, int | None] = dict.fromkeys(wanted)
    for layer in reversed(network.layers.values()):
        if layer.activation in histograms and layer.is_matrix:
            histograms[layer.activation] = layer.channel_axis
    needed = {layer.activation for layer in network.layers.values()}
    tensors = [each.name for each in network.graph.inputs] + list(network.graph.producer)
    peaks = [
        name
        for name in tensors
        if network.is_activation(name) and network.can_run(name) and name not in histograms
        if name in needed or not _is_derivable(network, name)
    ]
    return Watch(peaks, histograms)


def _is_derivable(network: Network, tensor: str) -> bool:
    node = network.graph.producer.get(tensor)
    if node is None or is_custom(node):
        return False
    return node.op_type in _WITHIN_ONE | _WITHIN_INPUTS | {Q, DQ} or _is_fused(network, tensor)


def _is_fused(network: Network, tensor: str) -> bool:
    """Whether the tensor only leads into a ReLU, perhaps by an Add. Observing it would slow the pass by half.

    An overflow above shows in the ReLU's output, and one below is cut off there.
    """
    graph = network.graph
    reader = graph.only_consumer(tensor)
    if reader is not None and reader.op_type == "Add" and graph.producer[tensor].op_type == "Conv":
        reader = graph.only_consumer(reader.output[0])
    return reader is not None and reader.op_type == "Relu" and network.can_run(reader.output[0])


def all_ranges(network: Network, peaks: Mapping[str, float]) -> dict[str, float]:
    """The measured `peaks`, and a bound for each activation that was not observed."""
    graph, ranges = network.graph, dict(peaks)
    for node in reversed(graph.nodes):
        for name in node.output:
            if name not in ranges and network.is_activation(name) and _is_fused(network, name):
                reader = graph.consumers[name][0]
                others = sum(peaks.get(other, 0.0) for other in reader.input if other != name)
                ranges |= {name: ranges[reader.output[0]] + others} if reader.output[0] in ranges else {}
    for node in graph.nodes:
        unknown = [name for name in node.output if name not in ranges and network.is_activation(name)]
        if unknown and node.op_type in _WITHIN_ONE:
            ranges |= dict.fromkeys(unknown, 1.0)
        elif unknown and network.can_run(unknown[0]):
            sources = [node.input[0]] if node.op_type != DQ else graph.producer.get(node.input[0], node).input[:1]
            sources = node.input if node.op_type == "Concat" else sources
            bounds = [constant_range(network, name) if name in graph.weights else ranges.get(name) for name in sources]
            ranges |= dict.fromkeys(unknown, max(filter(None, bounds), default=0.0))
    return ranges


def constant_range(network: Network, name: str) -> float:
    """The largest finite magnitude of a weight."""
    values = network.graph.array(name)
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(values[np.isfinite(values)]).max(initial=0))
