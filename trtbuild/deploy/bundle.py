"""What every export starts from: a checked build folder, and the graphs that can be made of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.device import generations
from trtbuild.device.weak import Weak
from trtbuild.graph import onnxfile, protos
from trtbuild.graph.model import Graph
from trtbuild.graph.passes import older
from trtbuild.graph.simulate import float_twin
from trtbuild.records import manifest
from trtbuild.records.manifest import Manifest
from trtbuild.runtime.weak_form import weak_form
from trtbuild.support import files, yamlfile
from trtbuild.support.content import File, Files
from trtbuild.support.errors import InputError

FLOAT_MODEL, FLOAT_LAYERS = "model_float.onnx", "float_layers.txt"


@dataclass(frozen=True)
class Export:
    files: dict[str, File]
    notes: list[str]
    input_factors: dict[str, np.ndarray] = field(default_factory=dict)  # What only its graph multiplies by.
    widened_scalars: list[str] = field(default_factory=list)  # Ports to which only its graph gives the shape [1].
    model: str = manifest.MODEL
    float_model: str = FLOAT_MODEL
    graph: Graph | None = None  # That of `model`, where it is not the build's.


@dataclass(frozen=True)
class Legacy:
    """A graph for TensorRT 8, and the nodes that must be told to keep their precision."""

    model: str
    files: Files
    pins: dict[str, str]
    table: bool = False  # Whether the scales come from the calibration table.


def text_file(*lines: str) -> File:
    return File.of("".join(f"{line}\n" for line in lines).encode())


@dataclass(frozen=True)
class Bundle:
    folder: Path
    record: Manifest

    def copied(self, name: str) -> dict[str, File]:
        """The build's file of that name, and its external data, as far as it has them."""
        present = (each for each in (name, f"{name}.data") if each in self.record.artifacts)
        return {each: File.of((self.folder / each).read_bytes()) for each in present}

    @cached_property
    def typed(self) -> Graph:
        return onnxfile.read(self.folder / manifest.MODEL).graph

    @cached_property
    def _older(self) -> tuple[Graph, list[str]]:
        return older.for_parser(float_twin(self.typed), generations.OLDEST)

    @property
    def float_graph(self) -> Graph:
        """With recovery's weights, for a TensorRT 8 that takes its scales from the table."""
        return self._older[0]

    @property
    def has_full_engine(self) -> bool:
        return self.record.runtime.name == "tensorrt" and manifest.ENGINE in self.record.artifacts

    @property
    def is_of_tensorrt8(self) -> bool:
        return self.has_full_engine and self.record.runtime.version.startswith("8.")

    @cached_property
    def builder_options(self) -> dict[str, Any]:
        """What the recipe sets of `target.builder`."""
        options = yamlfile.read(self.folder / manifest.RECIPE).get("target", {}).get("builder", {})
        return {name: value for name, value in options.items() if value is not False}

    @property
    def why_no_engine(self) -> str:
        is_rtx = self.record.runtime.name == "tensorrt-rtx"
        if is_rtx:
            return "The build's engine is for TensorRT-RTX, which this tool cannot load"
        return "The build has no engine"

    @property
    def legacy_obstacle(self) -> str:
        """Why TensorRT 8 cannot build this, or nothing."""
        used = {layer.precision for layer in self.record.layers.values() if not layer.format.in_tensorrt8}
        if used:
            return f"TensorRT 8 has no {' or '.join(sorted(used)).upper()}"
        try:
            _ = self.float_graph
        except InputError as error:
            return str(error).rstrip(".")
        return ""

    @property
    def is_int8(self) -> bool:
        return manifest.TABLE in self.record.artifacts

    @property
    def has_half(self) -> bool:
        return self.is_int8 or any(layer.precision == "fp16" for layer in self.record.layers.values())

    @cached_property
    def float_layers(self) -> dict[str, str]:
        """The nodes that a weakly typed TensorRT must be told to keep in their precision."""
        required = {name: layer.precision for name, layer in self.record.layers.items() if layer.required}
        return older.pins_for(self.float_graph, required) | dict.fromkeys(self._older[1], "fp32")

    def legacy_obstacle_for(self, tool: str, can_name: Callable[[str], bool]) -> str:
        """`legacy_obstacle`, or else a float layer whose name `tool` cannot be given."""
        if self.legacy_obstacle:
            return self.legacy_obstacle
        unnamable = (name for name in self.float_layers | self.for_tensorrt8.pins if not can_name(name))
        return next((f"{tool} cannot name the float layer {name!r}" for name in unnamable), "")

    @property
    def float_listing(self) -> Files:
        return {FLOAT_LAYERS: text_file(*(f"{name}\t{precision}" for name, precision in self.float_layers.items()))}

    @cached_property
    def implicit(self) -> Legacy:
        made = protos.to_files(self.float_graph, FLOAT_MODEL) | self.copied(manifest.TABLE) | self.float_listing
        return Legacy(FLOAT_MODEL, made, self.float_layers, self.is_int8)

    def weak(self, typed: Graph | None = None, model: str = manifest.MODEL) -> tuple[str, Files, Weak]:
        """The name of the graph `model` as a build gives it to TensorRT 8, its files if they differ, and flags."""
        graph, weakly = self._weak if typed is None else self._weak_form(typed)
        if graph is (typed or self.typed):
            return model, {}, weakly
        return (name := model.replace(".onnx", "_trt8.onnx")), protos.to_files(graph, name), weakly

    @cached_property
    def _weak(self) -> tuple[Graph, Weak]:
        return self._weak_form(self.typed)

    def _weak_form(self, typed: Graph) -> tuple[Graph, Weak]:
        return weak_form(typed, manifest.pins_of(self.record.layers), generations.OLDEST, False)

    @cached_property
    def for_tensorrt8(self) -> Legacy:
        """INT8 keeps its Q/DQ pairs: from a table, TensorRT quantizes tensors that the gate saw in float."""
        if not self.is_int8:
            return self.implicit
        model, made, weakly = self.weak()
        return Legacy(model, made, {name: each for name, each in weakly["pins"].items() if each == "fp32"})

    @cached_property
    def libraries(self) -> dict[str, File]:
        """Plugin libraries, by the name that they get in the export."""
        found, places = {}, dict[str, str]()
        for plugin in self.record.plugins:
            if plugin.library and plugin.library.endswith(".py"):
                raise InputError(
                    f"The plugin {plugin.op} is written in Python, which this tool cannot load. "
                    "Build it as a shared library."
                )
            if plugin.library:
                if places.setdefault(name := Path(plugin.library).name, plugin.library) != plugin.library:
                    raise InputError(f"Two plugin libraries are named {name}. Rename one, and build again.")
                found[name] = File.of(
                    files.local_file(str(self.folder / plugin.library), f"plugins.{plugin.op}.library").read_bytes()
                )
        return found
