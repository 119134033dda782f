"""Running a graph on the CPU, as a chain of ONNX Runtime sessions with plugins' references between them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from trtbuild.graph import floats, protos
from trtbuild.graph.model import Graph, attribute, is_custom, reads
from trtbuild.graph.names import Namer
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.records.interface import Feed
from trtbuild.support import files
from trtbuild.support.errors import InputError

Values = dict[str, Any]
Observer = Callable[[Values], None]

# A part ends at any of these. They bound the copies made while a session loads, the activations alive at once,
# and the time of ONNX Runtime's optimiser, which grows faster than the graph.
_PART_WEIGHT_BYTES = 128 << 20
_PART_OBSERVED = 12  # Tensors. A small one counts as its share of `_LARGE` values, and at least `_LEAST_SHARE`.
_LARGE, _LEAST_SHARE = 1 << 16, 0.1
_PART_NODES = 1000
_UNSOUND = ["ReluQuantRewrite", "ClipQuantRewrite"]  # They drop the activation before an FP8 Q.


@cache
def _share_one_arena() -> None:
    """Otherwise each session would keep the most memory that it ever needed."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.disable_telemetry_events()
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class.
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise InputError(
            f"ONNX Runtime cannot {doing}: {' '.join(str(error).split())}\n"
            "Check the model with onnx.checker, and that the samples have the shapes and values that it expects."
        ) from error


def _with_float_ends(graph: Graph) -> Graph:
    """ONNX Runtime takes and gives no BF16 arrays. In a graph that it can run, only a Cast makes such a tensor."""
    narrow = [each for each in graph.inputs if each.type.tensor_type.elem_type == TensorProto.BFLOAT16]
    casts = (node for node in graph.nodes if node.op_type == "Cast" and attribute(node, "to") == TensorProto.BFLOAT16)
    made = [node.output[0] for node in casts if node.output[0] in graph.output_names]
    if not (narrow or made):
        return graph
    namer = Namer.of(graph)
    wide = {name: namer(f"{name}/wide") for name in (*(each.name for each in narrow), *made)}
    entering = [floats.cast(wide[e.name], e.name, TensorProto.BFLOAT16, wide[e.name]) for e in narrow]
    nodes = [*entering, *graph.nodes, *(floats.cast(name, wide[name], floats.FLOAT) for name in made)]
    inputs, outputs = (
        [helper.make_tensor_value_info(wide[e.name], floats.FLOAT, None) if e.name in wide else e for e in side]
        for side in (graph.inputs, graph.outputs)
    )
    return graph.with_(nodes=nodes, inputs=inputs, outputs=outputs)


class Session:
    """One graph without plugins. A run uses one thread, so its result does not depend on how many there are.

    BF16 outputs come as the same values in FP32.
    """

    def __init__(self, graph: Graph) -> None:
        _share_one_arena()
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Integer kernels round and saturate in their own ways.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        ends = _with_float_ends(graph)
        model, large = protos.with_small_weights(ends.with_(hints=[], metadata={}))
        model.graph.initializer.extend(protos.external_tensor(name, large[name], "weights") for name in large)
        arrays = [ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(weight)) for weight in large.values()]
        if large:
            options.add_external_initializers(list(large), arrays)
        with _explained("load the model"):
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_UNSOUND
            )
        files.release_mapped()  # The session has its own copy.
        self._inputs = dict(zip((e.name for e in graph.inputs), (e.name for e in ends.inputs), strict=True))
        self._outputs = dict(zip(graph.output_names, ends.output_names, strict=True))

    def __call__(self, values: Mapping[str, Any]) -> Values:
        feed = {own: values[n] if own == n else np.asarray(values[n], np.float32) for n, own in self._inputs.items()}
        with _explained("run the model"):
            results = self._session.run(list(self._outputs.values()), feed)
        return dict(zip(self._outputs, results, strict=True))


@dataclass(frozen=True)
class Part:
    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]
    run: Callable[[Mapping[str, Any]], Values]
    spent: list[str]  # What no later part reads.


class Executor:
    """Runs `graph`, and shows an observer the tensors of `observed`, a part's at a time and always in one order.

    A new part begins at each node of `starts`. Without `loads`, a part is loaded each time that it runs.
    """

    def __init__(
        self,
        graph: Graph,
        references: Mapping[str, Reference] | None = None,
        observed: Collection[str] = (),
        starts: Collection[str] = (),
        loads: bool = True,
    ) -> None:
        self.graph, self._loads = graph, loads
        self.observed = set(observed)
        self._references = references or {}
        self._types = protos.infer_types(graph) if observed else {}
        groups = list(self._groups(graph.upstream([*graph.output_names, *observed]), starts))
        if not observed and (len(groups) > 1 or graph.hints):
            self._types = protos.infer_types(graph)
        self._types |= {each.name: each.type for each in graph.inputs}
        last_use = {name: index for index, nodes in enumerate(groups) for node in nodes for name in reads(node)}
        last_use |= dict.fromkeys(graph.output_names, len(groups))
        self.parts = [self._part(nodes, index, last_use) for index, nodes in enumerate(groups)]

    def _groups(self, nodes: Sequence[NodeProto], starts: Collection[str]) -> Iterator[list[NodeProto]]:
        group: list[NodeProto] = []
        size, observed = 0, 0.0
        for node in nodes:
            weight = sum(self.graph.weights[name].nbytes for name in node.input if name in self.graph.weights)
            full = size + weight > _PART_WEIGHT_BYTES or observed >= _PART_OBSERVED or len(group) >= _PART_NODES
            if group and (full or node.name in starts or is_custom(node) or is_custom(group[-1])):
                yield group
                group, size, observed = [], 0, 0
            group.append(node)
            size += weight
            observed += sum(self._share(name) for name in node.output if name in self.observed)
        if group:
            yield group

    def _share(self, tensor: str) -> float:
        """An unknown first axis is taken for the batch."""
        sizes = protos.dims(self._types[tensor])
        if sizes is None or None in sizes[1:]:
            return 1
        return min(max(math.prod(size or 1 for size in sizes) / _LARGE, _LEAST_SHARE), 1)

    def _part(self, nodes: list[NodeProto], index: int, last_use: Mapping[str, int]) -> Part:
        made = dict.fromkeys(name for node in nodes for name in node.output if name)
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        inputs = [name for name in read if name not in made and name not in self.graph.weights]
        outputs = [name for name in made if last_use.get(name, -1) > index or name in self.observed]
        spent = [name for name in (*inputs, *outputs) if last_use.get(name, -1) <= index]
        load = partial(self.runner, self.graph, nodes, inputs, outputs)
        return Part(nodes, inputs, outputs, load() if self._loads else lambda values: load()(values), spent)

    def runner(
        self, graph: Graph, nodes: list[NodeProto], inputs: list[str], outputs: list[str]
    ) -> Callable[[Mapping[str, Any]], Values]:
        """Runs `nodes` of `graph`, which may be a variant of this executor's, from `inputs` to `outputs`."""
        if len(nodes) == 1 and is_custom(nodes[0]):
            return lambda values: self._run_plugin(graph, nodes[0], values)
        declared = [protos.loose_info(name, self._types[name]) for name in inputs]
        piece = graph.keeping(nodes, inputs=declared, outputs=[ValueInfoProto(name=name) for name in outputs])
        return Executor(piece, self._references).run if any(map(is_custom, nodes)) else Session(piece)

    def _run_plugin(self, graph: Graph, node: NodeProto, values: Mapping[str, Any]) -> Values:
        inputs = [graph.array(name) if name in graph.weights else values.get(name) for name in node.input]
        results = {}
        for name, result in zip(node.output, self._references[node.op_type](node, inputs), strict=True):
            dtype = helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)
            if (result.dtype.kind == "f") != (dtype.kind == "f"):
                raise InputError(
                    f"plugins.{node.op_type}.reference gave {result.dtype} for {name!r}, which is taken to be {dtype}. "
                    f"List the type of each output in plugins.{node.op_type}.outputs."
                )
            results[name] = np.asarray(result, dtype, order="C")
        return results

    def run(self, feed: Feed, observer: Observer | None = None, start: int = 0) -> Values:
        """The graph's outputs. With `start`, `feed` holds all that is alive before that part."""
        values = dict(feed)
        if observer:
            observer({name: feed[name] for name in sorted(self.observed.intersection(feed))})
        for part in self.parts[start:]:
            made = part.run(values)
            if observer:
                observer({name: made[name] for name in part.outputs if name in self.observed})
            values = advanced(values, made, part)
        return {name: values[name] if name in values else self.graph.array(name) for name in self.graph.output_names}


def advanced(values: Values, made: Values, part: Part) -> Values:
    """What is alive after `part`, given what was alive before it and what it made."""
    alive = values | made
    for name in part.spent:
        alive.pop(name, None)
    return alive
