"""The graph that every pass works on: ONNX nodes in execution order, with weights held apart as arrays."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper

Q, DQ = "QuantizeLinear", "DequantizeLinear"
# TensorRT's own op, which gives FP4 codes and an FP8 scale for each block of a tensor.
DYNAMIC_Q, TENSORRT_DOMAIN = "TRT_FP4DynamicQuantize", "trt"
WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


@dataclass(frozen=True)
class Derived:
    """A weight that is computed on each use, so that a rewritten graph holds no second copy of the model."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.compute(), dtype)


Weight = np.ndarray | Derived


def converted(weight: Weight, dtype: Any) -> Weight:
    def compute() -> np.ndarray:
        with np.errstate(over="ignore"):  # Only an override can ask for this, and the gate then fails it.
            return np.asarray(weight).astype(dtype)

    return weight if weight.dtype == dtype else Derived(weight.shape, np.dtype(dtype), compute)


@dataclass(frozen=True)
class Graph:
    """Passes return a new Graph, and never change the nodes or arrays of the one they are given."""

    nodes: list[NodeProto]
    weights: dict[str, Weight]
    inputs: list[ValueInfoProto]
    outputs: list[ValueInfoProto]
    opsets: dict[str, int]
    hints: list[ValueInfoProto] = field(default_factory=list)  # Types that cannot be inferred: plugins' outputs.
    metadata: dict[str, str] = field(default_factory=dict)

    def with_(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    def array(self, name: str) -> np.ndarray:
        return np.asarray(self.weights[name])

    @cached_property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    @cached_property
    def by_name(self) -> dict[str, NodeProto]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def producer(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def consumers(self) -> dict[str, list[NodeProto]]:
        """The nodes that read each tensor, once for each reading, subgraphs included."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                readers[name].append(node)
        return readers

    @cached_property
    def exposed(self) -> set[str]:
        """Tensors that are read by name from outside the node list: graph outputs, and what subgraphs capture."""
        return {*self.output_names, *(name for node in self.nodes for name in captured(node))}

    def only_consumer(self, tensor: str) -> NodeProto | None:
        readers = self.consumers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.exposed else None

    def upstream(self, tensors: Iterable[str], stop: Collection[str] = ()) -> list[NodeProto]:
        """The nodes needed to compute `tensors` from `stop`, inputs and weights, in order."""
        needed, waiting = set(), list(tensors)
        while waiting:
            tensor = waiting.pop()
            node = None if tensor in stop else self.producer.get(tensor)
            if node is not None and node.name not in needed:
                needed.add(node.name)
                waiting += reads(node)
        return [self.nodes[index] for index in sorted(map(self.position.__getitem__, needed))]

    def downstream(self, tensors: Iterable[str]) -> list[NodeProto]:
        """The nodes that depend on any of `tensors`, in order."""
        reached, nodes = set(tensors), []
        for node in self.nodes:
            if not reached.isdisjoint(reads(node)):
                reached.update(node.output)
                nodes.append(node)
        return nodes

    @cached_property
    def position(self) -> dict[str, int]:
        return {node.name: index for index, node in enumerate(self.nodes)}

    def keeping(self, nodes: list[NodeProto], **changes: Any) -> "Graph":
        """This graph with only `nodes`, and only the weights that they or the outputs read."""
        used = [name for node in nodes for name in reads(node)]
        used += [output.name for output in changes.get("outputs", self.outputs)]
        return self.with_(nodes=nodes, weights={n: self.weights[n] for n in used if n in self.weights}, **changes)

    def pruned(self) -> "Graph":
        return self.keeping(self.upstream(self.output_names))


def is_custom(node: NodeProto) -> bool:
    return bool(node.domain)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes` and every node within their subgraphs."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def captured(node: NodeProto) -> list[str]:
    """The outer tensors that the node's subgraphs read."""
    outer: list[str] = []
    for body in subgraphs(node):
        local = {each.name for each in (*body.input, *body.initializer)}
        local.update(name for inner in body.node for name in inner.output)
        used = [*(name for inner in body.node for name in reads(inner)), *(output.name for output in body.output)]
        outer += [name for name in used if name not in local]
    return list(dict.fromkeys(outer))


def reads(node: NodeProto) -> list[str]:
    return [name for name in node.input if name] + captured(node)


def edited(
    node: NodeProto, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None, **attributes: Any
) -> NodeProto:
    """A copy of `node` with the given parts replaced."""
    copy = NodeProto()
    copy.CopyFrom(node)
    if inputs is not None:
        copy.input[:] = inputs
    if outputs is not None:
        copy.output[:] = outputs
    if attributes:
        del copy.attribute[:]
        copy.attribute.extend(each for each in node.attribute if each.name not in attributes)
        copy.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    return copy
