"""The CPU and the GPU, and which of them makes each pass over the samples."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.cache.traced import Traced
from trtbuild.calibration.statistics import Statistics, Watch
from trtbuild.data.samples import SampleSet
from trtbuild.graph.plugins import stock
from trtbuild.pipeline.libraries import Libraries
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.stage import Context
from trtbuild.recipe.schema import Recipe
from trtbuild.recipe.target import Target
from trtbuild.records import manifest
from trtbuild.records.interface import Feed
from trtbuild.runtime import host
from trtbuild.support.errors import EngineError, PassFailed

if TYPE_CHECKING:
    from trtbuild.graph.model import Graph
    from trtbuild.graph.network import Network
    from trtbuild.graph.plugins.custom_ops import Reference

LEAST_SAMPLES = 512  # An engine takes seconds to get ready, in which the CPU does a few hundred samples.
Run = Callable[[Feed], Feed]


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise PassFailed(str(error)) from error


class Gpu:
    def __init__(self, context: Context, recipe: Recipe, libraries: Libraries) -> None:
        self._context, self._recipe, self._libraries = context, recipe, libraries

    @property
    def key(self) -> Any:
        return [self.name, self._libraries]

    @cached_property
    def _tools(self) -> host.Toolchain | str:
        """The TensorRT that runs engines here, or why there is none."""
        try:
            tools = host.toolchain(Target(runtime=self._recipe.target.runtime), (), self._context.store)
        except EngineError as error:
            return str(error)
        return tools.cannot_run or tools

    @property
    def obstacle(self) -> str:
        if self._recipe.calibration.device == "cpu":
            return "calibration.device is cpu"
        return self._tools if isinstance(self._tools, str) else ""

    @property
    def name(self) -> str:
        here, tools = host.gpu(), self._tools
        return "" if here is None or isinstance(tools, str) else f"{here.name}, {tools.name} {tools.version}"

    @cached_property
    def _request(self) -> dict[str, Any]:
        tools = self._tools
        assert not isinstance(tools, str)
        return {"runtime": tools.name, "plugins": self._libraries.requests(), "python_path": self._recipe.python_path}

    def statistics(self, network: "Network", watch: Watch, samples: SampleSet) -> Statistics:
        from trtbuild.calibration.gpu import measure

        with _optional():
            return measure(network, watch, samples, self._request, self._context.workers)

    def _started(self, graph: "Graph") -> Run:
        from trtbuild.graph import protos
        from trtbuild.runtime.gpu_graph import GpuGraph

        return GpuGraph(protos.to_files(protos.giving(graph, graph.output_names), manifest.MODEL), **self._request)

    def runner(self, graph: "Graph") -> Run:
        """For a float graph, or the simulation of a typed one."""
        from trtbuild.graph.simulate import as_arithmetic

        return _optional()(self._started(as_arithmetic(graph)))

    def plugin_reference(self, graph: "Graph") -> "Reference":
        """In place of a NumPy function: the plugin itself, with an engine for each of its nodes in `graph`."""
        from trtbuild.graph.plugins import custom_ops

        started, starting = dict[str, Run](), threading.Lock()

        def run(node: Any, inputs: list[Any]) -> list[np.ndarray]:
            alone, feed = custom_ops.alone(graph, node.name, inputs)
            with starting:
                engine = started[node.name] = started.get(node.name) or self._started(alone)
            outputs = engine(feed)
            return [outputs[name] for name in alone.output_names]

        return run


class Cpu:
    """Runs graphs in ONNX Runtime, and their plugins by references; or on the GPU, those that have none."""

    def __init__(self, context: Context, model: Model, gpu: Gpu) -> None:
        self.workers, self._context, self._model, self._gpu = context.workers, context, model, gpu

    @cached_property
    def key(self) -> Any:
        tokens = {op: function.token for op, function in self._traced.items()}
        return [self._model.source.plugin_settings("reference", "selects"), tokens, self.needing_gpu and self._gpu]

    @cached_property
    def _traced(self) -> dict[str, Traced]:
        named = ((op, plugin.reference) for op, plugin in self._model.source.plugins.items())
        return {op: self._context.traced(name, f"plugins.{op}.reference") for op, name in named if name}

    @cached_property
    def needing_gpu(self) -> dict[str, str]:
        has_references = all(stock.reference_name(op, plugin) for op, plugin in self._model.source.plugins.items())
        return {} if has_references else self._model.network.needing_gpu

    @cached_property
    def references(self) -> dict[str, "Reference"]:
        from trtbuild.graph.plugins.custom_ops import as_reference

        plugins = self._model.source.plugins
        shipped = {op: stock.reference(op) for op in plugins if op in stock.SHIPPED}
        given = {op: as_reference(function, plugins[op]) for op, function in (shipped | self._traced).items()}
        return given | {op: self._gpu.plugin_reference(self._model.network.graph) for op in self.needing_gpu}

    def runner(self, graph: "Graph") -> Run:
        from trtbuild.graph.executor import Executor

        return Executor(graph, self.references).run


@dataclass(frozen=True)
class Workload:
    """Samples, and the GPU if that makes the passes over them."""

    samples: SampleSet
    cpu: Cpu
    gpu: Gpu | None


@dataclass(frozen=True)
class Devices:
    cpu: Cpu
    gpu: Gpu
    setting: str  # As `calibration.device`.
    failure: str = ""  # Of an earlier try on the GPU.

    def _wants_gpu(self, samples: SampleSet) -> bool:
        return self.setting == "gpu" or (self.setting == "auto" and len(samples) >= LEAST_SAMPLES and bool(host.gpu()))

    def _obstacle(self) -> str:
        return self.failure or self.gpu.obstacle

    def place(self, samples: SampleSet) -> Workload:
        takes_gpu = samples and self._wants_gpu(samples) and not self._obstacle()
        return Workload(samples, self.cpu, self.gpu if takes_gpu else None)

    def name_for(self, samples: SampleSet) -> str | None:
        if self.place(samples).gpu:
            return self.gpu.name
        plugins = f", with plugins on {self.gpu.name}" if self.cpu.needing_gpu else ""
        return f"cpu{plugins}" if samples else None

    def notes(self, *sets: SampleSet) -> list[str]:
        if any(map(self._wants_gpu, sets)) and (why := self._obstacle()):
            return [f"Calibrated on the CPU, because the GPU could not be used: {why.rstrip('.')}."]
        return []
