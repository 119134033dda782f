"""The recipe's ONNX file as `model.edits` leave it. Each edit is a stage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.graph.plugins import stock
from trtbuild.pipeline import onnx_file
from trtbuild.pipeline.onnx_file import OnnxFile
from trtbuild.pipeline.stage import Stage
from trtbuild.recipe.model import Edit
from trtbuild.recipe.schema import Input, Plugin, Recipe
from trtbuild.records.edits import EditRecord
from trtbuild.records.interface import Interface
from trtbuild.records.manifest import MODEL
from trtbuild.runtime.worker import scratch
from trtbuild.support import progress
from trtbuild.support.content import Files
from trtbuild.support.errors import InputError

if TYPE_CHECKING:
    from trtbuild.graph.model import Graph
    from trtbuild.graph.onnxfile import ModelFile


@dataclass(frozen=True)
class Changed:
    """A graph, less the weights that are still the file's."""

    model: np.ndarray  # The bytes of the ONNX model, without its weights.
    weights: dict[str, np.ndarray | None]
    records: list[EditRecord]


class Original:
    """The file before its edits, and the plugins that it takes to run it."""

    def __init__(self, file: OnnxFile, plugins: dict[str, Plugin]) -> None:
        self.file, self.plugins = file, plugins
        self._held: ModelFile | None = None

    @cached_property
    def interface(self) -> Interface:
        return self.file.context.stage("model", onnx_file.interface_of, self.file).value

    @cached_property
    def key(self) -> Any:
        context, file, beside = self.file.context, self.file, self.interface.external_files
        code = {op: context.code.digests(name, f"plugins.{op}.reference") for op, name in self._references.items()}
        plugins = {op: plugin.model_dump(exclude={"library"}) for op, plugin in self.plugins.items()}
        return [file, list(map(file.digest_beside, beside)), file.verbatim, plugins, code]

    @property
    def _references(self) -> dict[str, str]:
        return {op: plugin.reference for op, plugin in self.plugins.items() if plugin.reference}

    def functions(self) -> dict[str, Callable[..., Any]]:
        code = self.file.context.code
        own = {op: code.function(name, f"plugins.{op}.reference") for op, name in self._references.items()}
        return {op: stock.reference(op) for op in stock.SHIPPED} | own

    @property
    def parsed(self) -> "ModelFile":
        self._held = self._held or self.file.read()
        return self._held

    def after(self, changed: Stage[Changed] | None) -> "Graph":
        from onnx import ModelProto

        from trtbuild.graph import normalize, protos

        if changed is None:
            return normalize.in_order(self.parsed.graph).pruned()
        stored, own = changed.value, self.parsed.graph.weights
        weights = {name: own[name] if value is None else value for name, value in stored.weights.items()}
        return protos.from_model(ModelProto.FromString(stored.model.tobytes()), weights)

    def release(self) -> None:
        self._held = None


def edit(
    original: Original, before: Stage[Changed] | None, step: Edit, inputs: dict[str, Input], given: Files | None
) -> Changed:
    """`given` is what the user's function made of the graph, if that is the edit."""
    from trtbuild.graph import edits, normalize, onnxfile, protos
    from trtbuild.graph.edits.bench import Bench
    from trtbuild.graph.plugins import custom_ops

    graph, records, plugins = original.after(before), before.value.records if before else [], original.plugins
    references = {op: custom_ops.as_reference(f, plugins.get(op) or Plugin()) for op, f in original.functions().items()}
    bench, settings = Bench(inputs, plugins, references), getattr(step, step.kind)
    try:
        with progress.task(f"Editing the model: {step.kind}"), scratch(given) as folder:
            settings = normalize.in_order(onnxfile.read(folder / MODEL).graph).pruned() if given else settings
            made = edits.applied(custom_ops.declare(graph, bench.declared(graph)), step.kind, settings, bench)
    except InputError as error:
        raise InputError(f"model.edits.{len(records)}.{step.kind}: {error}") from error
    graph, own = made.graph, original.parsed.graph.weights
    return Changed(
        np.frombuffer(protos.without_weights(graph).SerializeToString(deterministic=True), np.uint8),
        {name: None if weight is own.get(name) else np.asarray(weight) for name, weight in graph.weights.items()},
        [*records, EditRecord(step.kind, made.summary, made.classes)],
    )


class EditedFile(OnnxFile):
    """`is_for_rtx` is asked only where it decides the form of NMS."""

    def __init__(self, file: OnnxFile, recipe: Recipe, is_for_rtx: Callable[[], bool]) -> None:
        super().__init__(file.context, file.settings, file.verbatim, file.exports)
        self._original, self._recipe, self._is_for_rtx = Original(file, recipe.plugins), recipe, is_for_rtx

    @cached_property
    def _edits(self) -> list[Edit]:
        def settled(step: Edit) -> Edit:
            if not step.nms or step.nms.form != "auto":
                return step
            return Edit(nms=step.nms.model_copy(update={"form": "standard" if self._is_for_rtx() else "plugin"}))

        return list(map(settled, self.settings.edits))

    @property
    def added_ops(self) -> list[str]:
        return [stock.NMS_FORMS[step.nms.form] for step in self._edits if step.nms]

    @cached_property
    def _last(self) -> Stage[Changed]:
        """A user's function may read anything, so it runs every time, and what follows is keyed on its result."""
        stage = None
        for index, step in enumerate(self._edits):
            given = self._called(step.call, f"model.edits.{index}.call", stage) if step.call else None
            stage = self.context.stage("edits", edit, self._original, stage, step, self._inputs_at(index), given)
        assert stage is not None
        return stage

    def _inputs_at(self, index: int) -> dict[str, Input]:
        """The recipe has the engine's names, which later edits may give."""
        names = [port.name for port in self._original.interface.inputs]
        for step in self._edits:
            names = [(step.rename or {}).get(name, name) for name in (*names, *(step.inputs or ()))]
        inputs = {name: self._recipe.input(name) for name in (*self._recipe.inputs, *names)}
        for step in reversed(self._edits[index:]):
            was = {new: old for old, new in (step.rename or {}).items()}
            inputs = {was.get(name, name): entry for name, entry in inputs.items()}
        return inputs

    def _called(self, target: str, key: str, before: Stage[Changed] | None) -> Files:
        import onnx

        from trtbuild.graph import protos

        function, graph = self.user_function(target, key), self._original.after(before)
        with self.context.timed("edits"), scratch(protos.to_files(graph, MODEL)) as folder:
            model = onnx.load(folder / MODEL)
            made = model if (result := function(model)) is None else result
        if not isinstance(made, onnx.ModelProto):
            raise InputError(
                f"{key}: {target} returned {type(made).__name__}. It must return an onnx.ModelProto, or change the "
                "one that it is given."
            )
        is_large = sum(each.ByteSize() for each in made.graph.initializer) > protos.MAX_SINGLE_FILE_BYTES
        with scratch() as folder:
            onnx.save(made, folder / MODEL, save_as_external_data=is_large, location=f"{MODEL}.data")
            return onnx_file.contents_of(folder)

    @property
    def key(self) -> Any:
        return self._last.key

    @property
    def unedited(self) -> OnnxFile:
        return self._original.file

    @property
    def records(self) -> list[EditRecord]:
        return self._last.value.records

    def _parse(self) -> "ModelFile":
        """The ops that edits added need no entry in the recipe's `plugins`."""
        graph, parsed = self._original.after(self._last), self._original.parsed
        self._original.release()
        return replace(parsed, graph=graph, own_ops=set(self.added_ops) - self._recipe.plugins.keys())
