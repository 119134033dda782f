"""Adding nodes to a graph, with names that are free and the same in every build."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from trtbuild.graph.model import Graph, Weight
from trtbuild.graph.names import Namer

TO_THE_END = 2**31 - 1  # Of a Slice. TensorRT 8 has no wider integers.


class Builder:
    """What it adds is named `<prefix>/<op>`."""

    def __init__(self, namer: Namer, prefix: str) -> None:
        self.namer, self.prefix = namer, prefix
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Weight] = {}

    def _name(self, role: str) -> str:
        return self.namer(f"{self.prefix}/{role}_{len(self.nodes) + len(self.weights)}")

    def constant(self, value: Any) -> str:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(value)
        self.weights[name := self._name("constant")] = array.astype(np.float32) if array.dtype == float else array
        return name

    def node(self, op: str, inputs: tuple[Any, ...], outputs: list[str | None], **attributes: Any) -> list[str]:
        """An input that is no name is a constant. An output that is None gets a name here."""
        read = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = self._name(op)
        made = [each or self.namer(f"{name}_output_{index}") for index, each in enumerate(outputs)]
        self.nodes.append(helper.make_node(op, read, made, name, **attributes))
        return made

    def __call__(self, op: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        return self.node(op, inputs, [output], **attributes)[0]

    def slice(self, tensor: str, axis: int, start: int, end: int = TO_THE_END) -> str:
        return self("Slice", tensor, [start], [end], [axis])

    def after(self, graph: Graph, **changes: Any) -> Graph:
        """`graph` with these nodes at its end."""
        return graph.with_(nodes=[*graph.nodes, *self.nodes], weights=graph.weights | self.weights, **changes)
