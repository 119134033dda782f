"""Reading an ONNX file as it is, and refusing what is not one."""

import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trtbuild.graph import annotations, floats, names, protos
from trtbuild.graph.model import DQ, Graph, Weight, all_nodes, is_custom, subgraphs
from trtbuild.graph.passes.inputs import deciding_branches, deciding_shapes
from trtbuild.records.interface import Interface, Port
from trtbuild.support import files
from trtbuild.support.errors import InputError

PLUGIN_DOMAIN = "trt.plugins"  # TensorRT ignores a plugin's domain; ONNX's tools need it not to be their own.
OLDEST_OPSET = 7

_TORCH = "export it with torch.onnx.export, or name a callable that does in model.export"
_ROUTES = {
    (".caffemodel", ".prototxt"): ("Caffe", "convert it with caffe2onnx, or with MMdnn by way of PyTorch"),
    (".uff",): ("UFF", "UFF cannot be converted, so convert the TensorFlow model that it came from with tf2onnx"),
    (".weights", ".cfg"): ("Darknet", "convert it with yolo_to_onnx.py of tensorrt_demos, or with pytorch-YOLOv4"),
    (".pb", ".h5", ".keras", ".tflite", ".meta"): ("TensorFlow", "convert it with `python -m tf2onnx.convert`"),
    (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".torchscript"): ("PyTorch", _TORCH),
    (".pdmodel", ".pdiparams", ".pdparams"): ("Paddle", "convert it with paddle2onnx"),
    (".engine", ".plan", ".trt"): ("finished TensorRT", "an engine cannot be rebuilt, so name the ONNX file behind it"),
}


@dataclass(frozen=True)
class ModelFile:
    graph: Graph  # Functions inlined, constants as weights, nodes named; otherwise as the file has it.
    external_files: list[str]
    was_annotated: bool
    own_ops: Collection[str] = ()  # Custom ops that trtbuild added, and that no recipe need declare.

    def interface(self) -> Interface:
        nodes = list(all_nodes(self.graph.nodes))
        return Interface(
            inputs=[_port(each) for each in self.graph.inputs],
            outputs=[_port(each) for each in self.graph.outputs],
            custom_ops={n.op_type: n.name for n in reversed(nodes) if is_custom(n) and n.op_type not in self.own_ops},
            external_files=self.external_files,
            carries_qdq=any(node.op_type == DQ for node in nodes),
            custom_domains={node.op_type: node.domain for node in nodes if is_custom(node)},
            deciding_shapes=deciding_shapes(self.graph),
            deciding_branches=deciding_branches(self.graph),
            uses_float64=floats.has_any(self.graph, [TensorProto.DOUBLE]),
        )


def digest_without_annotations(path: Path) -> str:
    """The same for two exports of one model from different folders. That of the file itself, if it has none."""
    model = _parse(path)
    if not annotations.strip(model):
        return files.sha256_of_file(path)
    return files.sha256_of([model.SerializeToString(deterministic=True)])


def read(path: Path, annotated: bool = False) -> ModelFile:
    model = _parse(path)
    was_annotated = annotated or annotations.strip(model)
    external = _ExternalData(path)
    weights: dict[str, Weight] = {tensor.name: external.array(tensor) for tensor in model.graph.initializer}
    if model.graph.sparse_initializer:
        raise InputError(f"{path} holds sparse weights, which TensorRT cannot read. Export it with dense weights.")
    del model.graph.initializer[:]
    names.name_nodes(model.graph.node)
    if model.functions:
        model = _inlined(model, path, set(weights))
    nodes = []
    for node in model.graph.node:
        value = _constant(node, external) if node.op_type == "Constant" else None
        if value is None:
            nodes.append(node)
        else:
            weights[node.output[0]] = value
    for node in all_nodes(nodes):
        _settle_domain(node)
        for tensor in _inner_tensors(node):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(external.array(tensor), tensor.name))
    graph = protos.from_model(_with_nodes(model, nodes), weights)
    domains = {node.domain for node in all_nodes(graph.nodes)}
    opsets = {domain: graph.opsets.get(domain, 1) for domain in sorted({"", *domains})}
    if opsets[""] < OLDEST_OPSET:
        raise InputError(f"{path} uses opset {opsets['']}; the oldest supported is {OLDEST_OPSET}. Export it again.")
    return ModelFile(graph.with_(opsets=opsets), sorted(external.maps), was_annotated)


def _with_nodes(model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    body = helper.make_graph(nodes, "main", model.graph.input, model.graph.output, value_info=model.graph.value_info)
    return ModelProto(graph=body, opset_import=model.opset_import, metadata_props=model.metadata_props)


def _parse(path: Path) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(memoryview(files.mapped(path)))
    except (DecodeError, ValueError):  # An empty file cannot be mapped.
        model.Clear()
    if model.graph.output and model.ir_version:
        return model
    for suffixes, (maker, route) in _ROUTES.items():
        if path.suffix.lower() in suffixes:
            raise InputError(f"{path} looks like a {maker} file, and trtbuild builds ONNX: {route}.")
    raise InputError(
        f"{path} is not a whole ONNX model ({path.stat().st_size:,} bytes). "
        "Export or download it again; if it is a Git LFS pointer, run `git lfs pull`."
    )


def _inlined(model: ModelProto, path: Path, weights: set[str]) -> ModelProto:
    known = names.names_in(model.graph.node) | weights | {each.name for each in model.graph.input}
    try:
        flat = onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot inline the functions of {path}: {error}. Export it without functions.") from error
    imported = {each.domain for each in flat.opset_import}
    flat.opset_import.extend(
        each for body in model.functions for each in body.opset_import if each.domain not in imported
    )
    names.name_additions(flat.graph.node, model.graph.node, known)
    return flat


def _settle_domain(node: NodeProto) -> None:
    if node.domain in ("", "ai.onnx"):
        node.domain = "" if onnx.defs.has(node.op_type) else PLUGIN_DOMAIN


def _inner_tensors(node: NodeProto) -> Iterator[TensorProto]:
    yield from (each.t for each in node.attribute if each.type == AttributeProto.TENSOR)
    yield from (tensor for body in subgraphs(node) for tensor in body.initializer)


def _constant(node: NodeProto, external: "_ExternalData") -> np.ndarray | None:
    (value,) = node.attribute
    if value.name == "value":
        return external.array(value.t)
    dtype = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}.get(value.name)
    return None if dtype is None else np.array(helper.get_attribute_value(value), dtype)


class _ExternalData:
    """Maps the files beside a model, so that its weights are read only when they are used."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.maps: dict[str, mmap.mmap] = {}

    def array(self, tensor: TensorProto) -> np.ndarray:
        if tensor.data_type == TensorProto.STRING:
            raise InputError(f"{tensor.name!r} holds strings, which TensorRT lacks. Move that step out of the model.")
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            info = {entry.key: entry.value for entry in tensor.external_data}
            buffer, start = self._map(info["location"]), int(info.get("offset", 0))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype.isbuiltin != 1:  # Types such as INT4 are packed, and ONNX knows how.
                raw = buffer[start : start + int(info.get("length", len(buffer)))]
                return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw))
            return np.frombuffer(buffer, dtype, int(np.prod(tensor.dims)), start).reshape(tensor.dims)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The data of {tensor.name!r} in {self.model} is cut short or damaged ({error}). Copy the model again."
            ) from error

    def _map(self, location: str) -> mmap.mmap:
        if location not in self.maps:
            if Path(location).is_absolute() or ".." in Path(location).parts:
                raise InputError(
                    f"{self.model} reads {location}, outside its own folder. Save it with its data beside it."
                )
            file = self.model.parent / location
            if not file.is_file():
                raise InputError(f"{self.model} keeps weights in {file}, which is missing. Copy it beside the model.")
            self.maps[location] = files.mapped(file)
        return self.maps[location]


def _port(info: ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    if info.type.WhichOneof("value") not in ("tensor_type", None) or tensor.elem_type == TensorProto.STRING:
        raise InputError(
            f"{info.name!r} is not a tensor of numbers, which TensorRT needs. Export the model without it."
        )
    shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type or TensorProto.FLOAT)
    return Port(info.name, dtype.name, shape if tensor.HasField("shape") else None)
