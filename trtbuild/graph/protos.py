"""Between a Graph and ONNX's messages and bytes."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from trtbuild.graph.model import Graph, Weight
from trtbuild.support.content import File, Files
from trtbuild.support.packing import raw_bytes

Types = dict[str, TypeProto]

_INLINE_ELEMENTS = 512  # Shape inference reads the values of constants up to this size.
MAX_SINGLE_FILE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the nodes.


def elem_type(weight: Weight) -> int:
    return helper.np_dtype_to_tensor_dtype(weight.dtype)


def _is_packed(weight: Weight) -> bool:
    """Whether a file has two of its values in each byte. An array has one."""
    return elem_type(weight) in (TensorProto.INT4, TensorProto.FLOAT4E2M1)


def _stored_bytes(weight: Weight) -> int:
    return -(-weight.size // 2) if _is_packed(weight) else weight.nbytes


def without_weights(graph: Graph) -> ModelProto:
    body = helper.make_graph(graph.nodes, "main", graph.inputs, graph.outputs, value_info=graph.hints)
    opsets = [helper.make_opsetid(*entry) for entry in sorted(graph.opsets.items())]
    version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = helper.make_model(body, opset_imports=opsets, ir_version=version, producer_name="trtbuild")
    helper.set_model_props(model, graph.metadata)
    return model


def with_small_weights(graph: Graph) -> tuple[ModelProto, dict[str, Weight]]:
    """The model with its small constants, and the large weights that were left out."""
    model, large = without_weights(graph), {}
    for name, weight in graph.weights.items():
        if weight.size <= _INLINE_ELEMENTS or weight.dtype.isbuiltin != 1:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
        else:
            large[name] = weight
    return model, large


def skeleton(graph: Graph) -> ModelProto:
    """A small model for ONNX's own tools: large weights are inputs."""
    model = without_weights(graph)
    for name, weight in graph.weights.items():
        if weight.size <= _INLINE_ELEMENTS:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
        else:
            model.graph.input.append(helper.make_tensor_value_info(name, elem_type(weight), weight.shape))
    return model


def external_tensor(name: str, weight: Weight, location: str, offset: int = 0) -> TensorProto:
    tensor = TensorProto(name=name, data_type=elem_type(weight), dims=weight.shape, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", offset), ("length", _stored_bytes(weight))):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def infer_types(graph: Graph) -> Types:
    """The type of every tensor, with as much of its shape as follows from the inputs'."""
    model = skeleton(graph)
    declared = {output.name: output.type for output in graph.outputs}
    del model.graph.output[:]  # Exporters often declare output shapes that are wrong.
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {each.name: each.type for each in (*inferred.value_info, *graph.inputs) if each.type.WhichOneof("value")}
    types |= {name: helper.make_tensor_type_proto(elem_type(w), w.shape) for name, w in graph.weights.items()}
    for name in (*graph.producer, *declared):
        if name not in types or (types[name].HasField("tensor_type") and not types[name].tensor_type.elem_type):
            kind = declared[name].tensor_type.elem_type if name in declared else 0
            types[name] = helper.make_tensor_type_proto(kind or TensorProto.FLOAT, None)
    return types


def dims(kind: TypeProto) -> list[int | None] | None:
    """The shape, with None for each unknown size. None where the rank is unknown."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in kind.tensor_type.shape.dim]


def loose_info(name: str, kind: TypeProto) -> ValueInfoProto:
    """A declaration that claims no more than the rank and the known sizes."""
    if not kind.HasField("tensor_type"):
        return helper.make_value_info(name, kind)
    return helper.make_tensor_value_info(name, kind.tensor_type.elem_type, dims(kind))


def giving(graph: Graph, tensors: Iterable[str]) -> Graph:
    """What of `graph` computes `tensors`, with those as its outputs, and typed as TensorRT's parser needs."""
    types = infer_types(graph)
    return graph.with_(outputs=[loose_info(name, types[name]) for name in tensors]).pruned()


def detached(node: NodeProto) -> NodeProto:
    """A copy that does not keep its model, and so all the model's weights, in memory."""
    return NodeProto.FromString(node.SerializeToString())


def to_files(graph: Graph, name: str) -> Files:
    """One ONNX file, and its external data where that is needed."""
    if sum(map(_stored_bytes, graph.weights.values())) < MAX_SINGLE_FILE_BYTES:
        model = without_weights(graph)
        for key, weight in graph.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), key))
        return {name: File.of(model.SerializeToString(deterministic=True))}
    packed = {key: weight for key, weight in graph.weights.items() if _is_packed(weight)}
    model, large = with_small_weights(graph.with_(weights={k: w for k, w in graph.weights.items() if k not in packed}))
    data = list(_laid_out(model, large | packed, f"{name}.data"))
    return {name: File.of(model.SerializeToString(deterministic=True)), f"{name}.data": File.of(data)}


def _laid_out(model: ModelProto, large: dict[str, Weight], location: str) -> Iterator[np.ndarray]:
    offset = 0
    for name, weight in large.items():
        model.graph.initializer.append(external_tensor(name, weight, location, offset))
        array = np.asarray(weight)
        content = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8) if _is_packed(weight) else array
        padding = -content.nbytes % 64
        offset += content.nbytes + padding
        yield from (raw_bytes(content), np.zeros(padding, np.uint8))


def from_model(model: ModelProto, weights: dict[str, Weight]) -> Graph:
    def own(info: ValueInfoProto) -> ValueInfoProto:
        return ValueInfoProto.FromString(info.SerializeToString())

    return Graph(
        nodes=[detached(node) for node in model.graph.node],
        weights=weights,
        inputs=[own(each) for each in model.graph.input if each.name not in weights],
        outputs=[own(each) for each in model.graph.output],
        opsets={"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import},
        hints=[own(each) for each in model.graph.value_info],
        metadata={each.key: each.value for each in model.metadata_props},
    )
