"""The source model as the engine is fed, and the prepared graph that is made of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.data import shapes, state
from trtbuild.graph.plugins.stock import STANDARD_NMS
from trtbuild.pipeline.onnx_file import OnnxFile
from trtbuild.pipeline.stage import Stage
from trtbuild.recipe.schema import Image, Plugin, Recipe
from trtbuild.records.edits import EditRecord
from trtbuild.records.interface import Interface
from trtbuild.support import progress

if TYPE_CHECKING:
    from trtbuild.graph.model import Graph
    from trtbuild.graph.network import Network


class Source:
    def __init__(self, file: OnnxFile, own_interface: Stage[Interface], recipe: Recipe) -> None:
        self.file, self.own_interface, self._recipe = file, own_interface, recipe

    @cached_property
    def key(self) -> Any:
        inputs = [self._in_graph, self.folded, self._ambiguous_axes, self.fixed_sizes]
        plugins = self.plugin_settings("version", "namespace", "outputs")
        return [self.file, self.digests, plugins, inputs, self.file.verbatim]

    @cached_property
    def interface(self) -> Interface:
        """The engine's."""
        ports = [port for port in self.own_interface.value.inputs if port.name not in self.folded]
        states = state.states_of(self._recipe, ports)
        return shapes.with_pixel_ports(self._recipe, replace(self.own_interface.value, inputs=ports, states=states))

    @property
    def loop(self) -> state.Loop:
        return state.Loop.of(self._recipe, self.interface)

    @cached_property
    def fixed_sizes(self) -> dict[str, list[int | None]] | None:
        """For a model with state, whose Ifs are settled where they can be. Older locks pin the Ifs of other models."""
        return shapes.fixed_sizes(self._recipe, self.own_interface.value.inputs) if self._recipe.has_state else None

    @cached_property
    def folded(self) -> dict[str, Any]:
        """The constant inputs that decide shapes, which no engine can take, or the branches of a model with state."""
        if self.file.verbatim:
            return {}
        own, recipe = self.own_interface.value, self._recipe
        deciding = own.deciding_shapes * recipe.target.engine + own.deciding_branches * recipe.has_state
        rigid = [port.name for port in own.inputs if not port.is_dynamic or len(port.shape or []) == 1]
        values = {name: self._recipe.input(name).constant for name in deciding if name in rigid}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def _ambiguous_axes(self) -> list[str]:
        return [] if self.file.verbatim else shapes.ambiguous_axes(self._recipe, self.own_interface.value)

    @cached_property
    def _in_graph(self) -> dict[str, tuple[Image, bool]]:
        """The images that are normalised in the graph, each with whether the model has its channels first."""
        specs = ((port, self._recipe.input(port.name).image) for port in self.own_interface.value.inputs)
        return {p.name: (spec, shapes.image_frame(self._recipe, p)[1]) for p, spec in specs if spec and spec.in_graph}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of the model, and of each file of its external data."""
        return {"model": self.file.digest} | {n: self.file.digest_beside(n) for n in self.interface.external_files}

    @property
    def paths(self) -> list[Path]:
        path = self.file.path
        return [path, *(path.parent / name for name in self.interface.external_files)] if path else []

    @property
    def size(self) -> int:
        if self.file.path:
            return sum(path.stat().st_size for path in self.paths)
        return sum(piece.nbytes for file in self.file.exported.values() for piece in file.pieces)

    @cached_property
    def plugins(self) -> dict[str, Plugin]:
        added = {op: Plugin() for op in self.file.added_ops}
        return added | {op: self._recipe.plugins[op] for op in sorted(self.interface.custom_ops)}

    def plugin_settings(self, *keys: str) -> Any:
        return {op: plugin.model_dump(include=set(keys)) for op, plugin in self.plugins.items()}

    def runnable(self) -> "Graph":
        from trtbuild.graph import normalize
        from trtbuild.graph.passes import inputs

        graph = inputs.with_constants(self.file.read().graph, self.folded)
        return normalize.runnable(inputs.with_axes_apart(graph, set(self._ambiguous_axes)), self.plugins)

    def with_pixels(self, graph: "Graph", folds: bool) -> "Graph":
        from trtbuild.graph.passes.pixels import with_pixels

        for name, (spec, channels_first) in self._in_graph.items():
            graph = with_pixels(graph, name, spec, channels_first, folds)
        return graph


@dataclass(frozen=True)
class StoredGraph:
    model: np.ndarray  # The bytes of the ONNX model, without its weights.
    weights: dict[str, np.ndarray]


def prepare(source: Source, opset: int) -> StoredGraph:
    from trtbuild.graph import normalize, protos

    with progress.task("Preparing the graph"):
        graph = normalize.normal_form(
            source.runnable(), opset, rewrites=not source.file.verbatim, sizes=source.fixed_sizes
        )
        graph = source.with_pixels(graph, folds=True)
        model = np.frombuffer(protos.without_weights(graph).SerializeToString(deterministic=True), np.uint8)
        return StoredGraph(model, {name: np.asarray(weight) for name, weight in graph.weights.items()})


@dataclass(frozen=True)
class Model:
    source: Source
    prepared: Stage[StoredGraph]

    @property
    def key(self) -> Any:
        return [self.prepared, self.source.plugin_settings("reference", "selects", "int8", "scale_fields")]

    @cached_property
    def network(self) -> "Network":
        from onnx import ModelProto

        from trtbuild.graph import protos
        from trtbuild.graph.network import Network

        stored, self.source.file.parsed = self.prepared.value, None
        graph = protos.from_model(ModelProto.FromString(stored.model.tobytes()), dict(stored.weights))
        return Network(graph, self.source.plugins)

    def unprepared(self) -> "Graph":
        """The model as its file has it, made runnable on what the engine is given. Builds are compared with this."""
        return self.network.whole(self.source.with_pixels(self.source.runnable(), folds=False))


@dataclass(frozen=True)
class Traits:
    """What a cached build must know of the graph without loading it."""

    plugins: list[list[str]]  # Op, version and namespace of each kind of plugin node.
    unordered_outputs: list[str]  # They follow a selection such as NMS.
    notes: list[str]
    faults: list[str]  # What no build of this model can get past.
    rtx_faults: list[str]
    half_faults: list[str]  # For any precision but FP32.
    edits: list[EditRecord]


def traits_of(model: Model) -> Traits:
    from trtbuild.graph import obstacles
    from trtbuild.graph.model import is_custom
    from trtbuild.graph.plugins.custom_ops import identity_of

    network, source, graph = model.network, model.source, model.network.graph
    kinds = {(node.op_type, *identity_of(node)) for node in graph.nodes if is_custom(node)}
    return Traits(
        [list(kind) for kind in sorted(kinds) if kind[0] != STANDARD_NMS],
        [name for name in graph.output_names if name in network.reordered],
        [*obstacles.notes(network, source.interface.uses_float64), *map(obstacles.FOLDED.format, source.folded)],
        list(obstacles.random_ops(graph)),
        list(obstacles.lacking_in_rtx(graph)),
        list(obstacles.only_in_subgraphs(network)),
        source.file.records,
    )
