"""A model repository for Triton Inference Server."""

import re
import shlex
from collections.abc import Collection, Iterator

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from trtbuild.deploy import libraries, served_shapes, text, trtexec
from trtbuild.deploy.bundle import Bundle, Export, text_file
from trtbuild.deploy.served_shapes import ServedShapes
from trtbuild.graph import names, protos
from trtbuild.graph.model import Graph
from trtbuild.records import manifest
from trtbuild.records.interface import Port
from trtbuild.support.content import Files

_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP32", "bfloat16": "BF16"}  # TensorRT has no FP64.
_RESHAPED_MODEL, _SCRIPT = "model_triton.onnx", "build_plan.sh"


def export(bundle: Bundle) -> Export:
    libraries.require_self_registering(bundle, "Triton")
    name, shapes = re.sub(r"[^\w.-]", "_", bundle.record.name, flags=re.ASCII), served_shapes.of(bundle)
    plan, scalars = f"repository/{name}/1/model.plan", [port for port, dims in shapes.dims.items() if dims == []]
    has_plan = bundle.has_full_engine and not scalars
    is_legacy = has_plan and bundle.is_of_tensorrt8
    model = _RESHAPED_MODEL if scalars else manifest.MODEL
    graph = _without_scalars(bundle.typed, scalars) if scalars else None
    made = protos.to_files(graph, model) if graph else bundle.copied(model)
    made |= bundle.libraries | (_legacy_builder(bundle, plan) if is_legacy else _builder(bundle, model, plan))
    rebuild = f"`sh {_SCRIPT}`" if _SCRIPT in made else f"`python3 runner.pyz --output {plan}`"
    if has_plan:
        made[plan], runtime = bundle.copied(manifest.ENGINE)[manifest.ENGINE], bundle.record.runtime
        built_for = f"TensorRT {runtime.version}" + (f" on {runtime.gpus}" if runtime.gpus else "")
        remark = f"The exported model.plan was built for {built_for}. For another release or GPU, run {rebuild} there."
    else:
        made[f"repository/{name}/1/.keep"] = text_file()
        why = "The engine has scalar ports" if bundle.has_full_engine else bundle.why_no_engine
        remark = f"{why}. Run {rebuild} in Triton's container, on the GPU that will serve it."
    config = _config(bundle, name, shapes, is_legacy)
    made[f"repository/{name}/config.pbtxt"] = text_file(f"# {text.one_line(remark)}", *config)
    notes = [remark, *_notes(bundle, shapes, scalars, is_legacy)]
    return Export(made, notes, widened_scalars=scalars, model=model, graph=graph)


def _builder(bundle: Bundle, model: str, plan: str) -> Files:
    arguments = [*trtexec.typed_arguments(bundle, model, plan), "--stronglyTyped"]
    return {_SCRIPT: trtexec.script("Triton, with TensorRT 10 or 11", arguments)}


def _legacy_builder(bundle: Bundle, plan: str) -> Files:
    profiles = bundle.record.profiles
    if len(profiles) > 1 or trtexec.legacy_obstacle(bundle):
        return {}
    arguments = trtexec.legacy_arguments(bundle, bundle.for_tensorrt8, plan, next(iter(profiles), {}))
    return bundle.for_tensorrt8.files | {_SCRIPT: trtexec.script("Triton, with TensorRT 8.4 to 8.6", arguments)}


def _without_scalars(graph: Graph, scalars: Collection[str]) -> Graph:
    """With the shape [1] for those inputs and outputs. Triton refuses a tensor that has no axis."""
    namer = names.Namer.of(graph)
    body = names.renamed(graph, inner := {name: namer(f"{name}/scalar") for name in scalars})
    weights = dict(body.weights)

    def reshape(source: str, target: str, shape: list[int]) -> NodeProto:
        weights[operand := namer(f"{target}/shape")] = np.array(shape, np.int64)
        return helper.make_node("Reshape", [source, operand], [target], namer(f"{target}/Reshape"))

    def declared(port: ValueInfoProto) -> ValueInfoProto:
        kind = port.type.tensor_type.elem_type
        return helper.make_tensor_value_info(port.name, kind, [1]) if port.name in inner else port

    first = [reshape(each.name, inner[each.name], []) for each in graph.inputs if each.name in inner]
    last = [reshape(inner[name], name, [1]) for name in graph.output_names if name in inner]
    inputs, outputs = list(map(declared, graph.inputs)), list(map(declared, graph.outputs))
    return body.with_(nodes=[*first, *body.nodes, *last], weights=weights, inputs=inputs, outputs=outputs)


def _config(bundle: Bundle, name: str, shapes: ServedShapes, is_legacy: bool) -> Iterator[str]:
    record, batch = bundle.record, shapes.largest_batch

    def described(role: str, port: Port) -> str:
        kind = "INT32" if is_legacy and port.dtype == "int64" else _TYPES.get(port.dtype, port.dtype.upper())
        line = f"{role} {{ name: {text.quoted(port.name)} data_type: TYPE_{kind}"
        if (whole := shapes.dims[port.name]) is None:
            return f"{line} }}"  # Triton then takes them from the engine.
        dims = [size or -1 for size in (whole[1:] if batch else whole)]
        return f"{line} dims: {dims or [1]}{' reshape { shape: [] }' if batch and not dims else ''} }}"

    yield from (f"name: {text.quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}")
    yield from (described("input", port) for port in record.inputs)
    yield from (described("output", port) for port in record.outputs)
    if batch > 1:
        yield "dynamic_batching { }"
    if len(record.profiles) > 1:
        numbers = ", ".join(f'"{index}"' for index in range(len(record.profiles)))
        yield f"instance_group {{ kind: KIND_GPU profile: [{numbers}] }}"


def _notes(bundle: Bundle, shapes: ServedShapes, scalars: list[str], is_legacy: bool) -> Iterator[str]:
    if scalars:
        yield f"Triton takes no scalars, so these have the shape [1]: {', '.join(scalars)}."
    ports = (*bundle.record.inputs, *bundle.record.outputs)
    if is_legacy and (narrowed := [port.name for port in ports if port.dtype == "int64"]):
        yield f"TensorRT 8 has no INT64, so these are INT32: {', '.join(narrowed)}. For 10 or 11, write TYPE_INT64."
    if shapes.why_not_joined:
        yield f"Triton will not join requests into batches: {shapes.why_not_joined}."
    words = ["tritonserver", "--model-repository=repository"]
    if bundle.libraries:
        words.append("--backend-config=tensorrt,plugins=" + ";".join(f"./{each}" for each in bundle.libraries))
    if "version_compatible" in bundle.builder_options:
        words.append("--backend-config=tensorrt,version-compatible=true")
    yield f"Serve it with `{shlex.join(words)}`."
