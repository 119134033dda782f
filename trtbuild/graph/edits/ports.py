"""Finding the tensors that an edit names, and declaring them as inputs and outputs."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ValueInfoProto, helper

from trtbuild.graph import protos
from trtbuild.graph.model import Graph
from trtbuild.graph.names import Namer
from trtbuild.records.interface import Dim
from trtbuild.support.errors import InputError, listed, nearest


def tensors_named(graph: Graph, wanted: Iterable[str]) -> list[str]:
    """A node's name stands for its output, since viewers show those first."""
    known, found = [*(each.name for each in graph.inputs), *graph.producer], list[str]()
    for name in wanted:
        if name not in known and name not in graph.by_name:
            raise InputError(f"the model computes no tensor {name!r}.{nearest(name, [*known, *graph.by_name])}")
        found += [name] if name in known else filter(None, graph.by_name[name].output)
    return list(dict.fromkeys(found))


def output_named(graph: Graph, name: str | None) -> str:
    if name is None and len(graph.outputs) > 1:
        raise InputError(f"the model has several outputs: {listed(graph.output_names)}. Name one in `output`.")
    if name is not None and name not in graph.output_names:
        raise InputError(f"the model has no output {name!r}.{nearest(name, graph.output_names)}")
    return name or graph.output_names[0]


def require_free(graph: Graph, wanted: Iterable[str]) -> None:
    namer = Namer.of(graph)
    if taken := [name for name in wanted if namer(name) != name]:
        raise InputError(f"the model already has something named {taken[0]!r}. Choose another name, or `rename` that.")


def dims_of(info: ValueInfoProto) -> list[Dim]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in info.type.tensor_type.shape.dim]


def declared(name: str, dtype: type | np.dtype, dims: Sequence[Dim]) -> ValueInfoProto:
    elem = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, elem, [dim or None for dim in dims])


def dims_seen(graph: Graph, name: str, value: np.ndarray) -> list[Dim]:
    """Of a tensor that had `value` in one run: what is declared or can be inferred, as far as that run bears it out."""
    inputs = [dims_of(each) for each in graph.inputs]
    if all(isinstance(dim, int) for dims in inputs for dim in dims) and all(inputs):
        return list(value.shape)
    info = next((each for each in graph.outputs if each.name == name), None)
    dims = dims_of(info or helper.make_value_info(name, protos.infer_types(graph)[name]))
    dims = dims if len(dims) == value.ndim else [""] * value.ndim
    return [
        dim if dim == size or (isinstance(dim, str) and not dim.startswith("unk__")) else ""
        for dim, size in zip(dims, value.shape, strict=True)
    ]


def replacing(graph: Graph, old: str, new: Sequence[ValueInfoProto]) -> list[ValueInfoProto]:
    """The outputs, with `new` in the place of `old`."""
    return [each for output in graph.outputs for each in (new if output.name == old else [output])]


def without_idle(graph: Graph) -> Graph:
    """Without the inputs that nothing reads."""
    return graph.with_(inputs=[each for each in graph.inputs if graph.consumers[each.name]])
