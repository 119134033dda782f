"""The TensorRT that builds the engine, and the stage that has it do so."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trtbuild.cache import store
from trtbuild.cache.watching import VARIABLE, digest_of
from trtbuild.data import shapes
from trtbuild.device.weak import Weak
from trtbuild.formats import INT8
from trtbuild.pipeline.constraints import Constraints
from trtbuild.pipeline.libraries import Libraries
from trtbuild.pipeline.model import Source
from trtbuild.pipeline.stage import Context
from trtbuild.pipeline.typed import Typed
from trtbuild.recipe.schema import Recipe
from trtbuild.records import manifest
from trtbuild.records.manifest import TIMING_CACHE
from trtbuild.runtime import addresses, host, worker
from trtbuild.support import files, progress
from trtbuild.support.content import File, Files
from trtbuild.support.errors import EngineError, InputError, raise_all


@dataclass(frozen=True)
class Built:
    files: Files
    refused: dict[str, str] = field(default_factory=dict)  # In place of files: layers that TensorRT cannot quantize.


class TensorRt:
    """`timings` is a release's timing cache."""

    def __init__(self, context: Context, recipe: Recipe, source: Source, libraries: Libraries, timings: bytes) -> None:
        self.context, self.libraries, self.python_path = context, libraries, recipe.python_path
        self._recipe, self._source, self._timings = recipe, source, timings
        self.python, self._options = recipe.target.command, recipe.target.builder.model_dump(exclude_defaults=True)

    @property
    def key(self) -> Any:
        tools, there, target = self.toolchain, self.machine, self._recipe.target
        inputs = [self.profiles, self.libraries, files.sha256_of([self._given_timings]), target.builder]
        far = [str(there.gpu), self._recipe.precision] if self.python or self._is_weakly_typed else None
        options = [there.system["compiler_options"], self._fixed_heap, far]
        return [tools.name, tools.version, tools.capabilities, tools.built_on, options, inputs]

    @cached_property
    def machine(self) -> host.Machine:
        return host.machine(self.python)

    @cached_property
    def toolchain(self) -> host.Toolchain:
        tools = host.toolchain(self._recipe.target, self._recipe.precision.used, self.context.store)
        raise_all([*tools.api.refusals(self._options, tools.dla_cores), *self._faults_with(tools)])
        return tools

    def _faults_with(self, tools: host.Toolchain) -> Iterator[str]:
        for form in self._recipe.precision.used:
            if not form.in_tensorrt8 and tools.api.is_weakly_typed("dla_core" in self._options):
                who = "DLA" if "dla_core" in self._options else tools.api
                yield f"{who} has no {form.name.upper()}. Use {' or '.join(form.instead)} in `precision`."

    @property
    def _is_weakly_typed(self) -> bool:
        return self.toolchain.api.is_weakly_typed("dla_core" in self._options)

    @cached_property
    def heap_obstacle(self) -> str:
        tools = self.toolchain
        return addresses.obstacle(tools.version, self.machine.system) if tools.name == host.RTX else ""

    @property
    def _fixed_heap(self) -> bool:
        return self.toolchain.name == host.RTX and not self.heap_obstacle

    @cached_property
    def is_for_rtx(self) -> bool:
        """Whether the recipe asks for TensorRT-RTX, by name or by a GPU that it builds for."""
        target = self._recipe.target
        by_preset = target.engine and target.compute_capability is not None and self.toolchain.name == host.RTX
        return target.runtime == "rtx" or by_preset

    @cached_property
    def profiles(self) -> list[dict[str, list[list[int]]]]:
        found = shapes.profiles(self._recipe, self._source.interface)
        return [{name: [each.min, each.opt, each.max] for name, each in profile.items()} for profile in found]

    @cached_property
    def _given_timings(self) -> bytes:
        if not self.toolchain.api.times_kernels:
            return b""
        location = self._recipe.target.timing_cache
        return self._timings or (files.local_file(location, "target.timing_cache").read_bytes() if location else b"")

    def build(self, graph: Files, int8_ops: Collection[str] = (), pins: Mapping[str, str] | None = None) -> Files:
        """`graph` may come with its table. `pins` are the float precisions that a weakly typed network must keep."""
        tools, cache, weakly = self.toolchain, self.context.store, None
        if self._is_weakly_typed:
            graph, weakly = self._weak_form(graph, pins or {})
        # Kernel timings are kept for each model, so that a lock holds those of its own model alone.
        key = store.lasting_key_of(tools.name, tools.version, tools.built_on, self._source.file)
        kept = cache.get("timings", key, File) if tools.api.times_kernels else None
        settings = {"profiles": self.profiles, "capabilities": tools.capabilities, "options": self._options}
        with worker.Session(self.python, addresses.variables() if self._fixed_heap else ()) as session:
            if trace := None if self.python else self.libraries.trace:
                session.ask_local("watched:begin", python_path=self.python_path)
            session.start(tools.name, self.libraries.requests(int8_ops), self.python_path)
            session.put(graph)
            known = self._given_timings or (kept.joined() if kept else b"")
            plan, timings = session.ask(
                "build", model=manifest.MODEL, fixed_heap=self._fixed_heap, weakly=weakly, timings=known, **settings
            )
            if trace:  # That process's variables are not all this one's.
                read = session.ask_local("watched:reads")
                trace.add(read | {name: digest_of(name) for name in read if name.startswith(VARIABLE)})
        made = {name: File.of(bytes(each)) for name, each in ((manifest.ENGINE, plan), (TIMING_CACHE, timings)) if each}
        if timings:
            cache.put("timings", key, File, made[TIMING_CACHE])
        return made

    def _weak_form(self, graph: Files, pins: Mapping[str, str]) -> tuple[Files, Weak]:
        from trtbuild.graph import onnxfile, protos
        from trtbuild.runtime.weak_form import weak_form

        with worker.scratch(graph) as folder:
            typed = onnxfile.read(folder / manifest.MODEL).graph
            form, weakly = weak_form(typed, pins, self.toolchain.api.release, "dla_core" in self._options)
            return graph | ({} if form is typed else protos.to_files(form, manifest.MODEL)), weakly

    def explained(self, error: EngineError) -> EngineError:
        if isinstance(error, worker.Crash) and (plugins := self._source.plugins):
            remedy = (
                f"A plugin may have aborted it: check {', '.join(plugins)}, and that it is built for this TensorRT."
            )
        elif re.search("profile|kMIN|kMAX|kOPT", str(error), re.IGNORECASE):
            remedy = (
                "The model does not take some shape under `inputs`. Give ranges that it runs at, alike for equal axes."
            )
        elif re.search("no importer|plugin not found|no runners|not supported|unsupported", str(error), re.IGNORECASE):
            other = ", or build with full TensorRT (target=full)" if self.toolchain.name == host.RTX else ""
            remedy = f"This TensorRT lacks that op. Export the model without it, or make it a plugin{other}."
        else:
            remedy = (
                "Check the shapes under `inputs`. If TensorRT lacks an op, export the model without it, or make it a "
                "plugin. target=onnx stops before the engine."
            )
        return EngineError(f"{error}\n{remedy}")


def build_as_given(tensorrt: TensorRt, graph: Files, pins: Mapping[str, str] | None = None) -> Built:
    try:
        with progress.task("Building the engine"):
            return Built(tensorrt.build(graph, (), pins))
    except (worker.Refusal, worker.Crash) as error:
        raise tensorrt.explained(error) from error


def build_or_blame(tensorrt: TensorRt, typed: Typed, floating: str) -> Built:
    """Where TensorRT has no kernel for some quantized layers, find them by trying them in `floating`."""
    written = typed.written.value
    int8_ops = {layer.op for layer in written.layers.values() if layer.format is INT8}
    try:
        with progress.task("Building the engine"):
            return Built(tensorrt.build(written.files, int8_ops, written.pins))
    except (worker.Refusal, worker.Crash) as error:
        with progress.task("Finding what TensorRT refuses"):
            return Built({}, dict.fromkeys(_refused(tensorrt, typed, floating, error), str(error)))


def _refused(tensorrt: TensorRt, typed: Typed, floating: str, error: EngineError) -> list[str]:
    written, kinds = typed.written.value, defaultdict(list)

    def builds(kept: Collection[str]) -> bool:
        try:
            trial = typed.without(set(written.quantized).difference(kept), floating)
            tensorrt.build(written.files | trial, (), written.pins)
        except (worker.Refusal, worker.Crash):
            return False
        return True

    if not written.quantized or not builds(()):
        raise tensorrt.explained(error) from error
    for name in written.quantized:
        layer = typed.model.network.layers.get(name)
        kinds[written.layers[name].op, layer and (layer.groups > 1, len(layer.shape))].append(name)
    if refused := [name for names in kinds.values() for name in _culprits(names, builds)]:
        return refused
    raise EngineError(f"{error}\nNo one layer is at fault. Try precision.fallback=fp32, or another TensorRT version.")


def _culprits(names: list[str], builds: Callable[[Collection[str]], bool]) -> list[str]:
    """Those of `names`, layers of one kind, that do not build. If three spread through them fail, all are taken to."""
    if builds(names):
        return []
    middle = len(names) // 2
    if len(names) == 1 or not any(builds([name]) for name in dict.fromkeys((names[0], names[middle], names[-1]))):
        return names
    return _culprits(names[:middle], builds) + _culprits(names[middle:], builds)


def require_free_to_float(refused: dict[str, str], constraints: Constraints) -> None:
    network = constraints.model.network
    for name, error in refused.items():
        if (op := network.graph.by_name[name].op_type) in network.plugins:
            raise InputError(
                f"plugins.{op}.int8 is true, but the plugin does not take INT8 at {name!r}: {error}\n"
                f"Set plugins.{op}.int8=false: its neighbours stay INT8."
            )
        if name in constraints.pins.precisions:
            raise EngineError(
                f"An override quantizes {name!r}, and TensorRT has no kernel for that: {error}\nRemove the override."
            )
