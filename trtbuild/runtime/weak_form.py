"""A typed graph as a weakly typed TensorRT takes it: TensorRT 8, and DLA before 11."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from trtbuild.device.weak import Weak
from trtbuild.graph.model import DQ, Graph, all_nodes, attribute
from trtbuild.graph.passes import older
from trtbuild.graph.simulate import float_twin
from trtbuild.records import manifest


def weak_form(typed: Graph, pins: Mapping[str, str], release: tuple[int, ...], from_table: bool) -> tuple[Graph, Weak]:
    """With `from_table`, the graph loses its Q/DQ pairs, and a calibration table gives their scales."""
    nodes = list(all_nodes(typed.nodes))
    is_int8 = any(node.op_type == DQ for node in nodes)
    has_half = any(node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT16 for node in nodes)
    has_half = has_half or any(weight.dtype == np.float16 for weight in typed.weights.values())
    graph, exact = older.for_parser(float_twin(typed) if from_table else typed, release)
    # Beside Q/DQ pairs, a layer that has none is in float already.
    kept = {name: precision for name, precision in pins.items() if from_table or precision == "fp32"}
    return graph, {
        "half": has_half or is_int8,
        "int8": is_int8,
        "pins": older.pins_for(graph, kept) | dict.fromkeys(exact, "fp32"),
        "table": manifest.TABLE if from_table and is_int8 else None,
    }
