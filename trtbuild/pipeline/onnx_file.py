"""The recipe's ONNX file, or the one that its exporter gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtbuild.cache import store
from trtbuild.pipeline.stage import Context
from trtbuild.recipe.model import Model
from trtbuild.records.edits import EditRecord
from trtbuild.records.interface import Interface
from trtbuild.records.manifest import MODEL
from trtbuild.runtime.worker import scratch
from trtbuild.support import files, progress
from trtbuild.support.content import File, Files
from trtbuild.support.errors import InputError

if TYPE_CHECKING:
    from trtbuild.graph.onnxfile import ModelFile


class OnnxFile:
    """For `verbatim`, see `Lock.verbatim`. `exports` is `Fetched.exports`."""

    def __init__(self, context: Context, settings: Model, verbatim: bool, exports: dict[str, Files]) -> None:
        self.context, self.settings, self.verbatim, self.exports = context, settings, verbatim, exports
        self.parsed: ModelFile | None = None  # Left by `interface_of`, so that a cold build parses once.
        self.may_be_annotated = True  # Until it has been parsed.

    @cached_property
    def path(self) -> Path | None:
        return files.local_file(self.settings.path, "model.path") if self.settings.path else None

    @cached_property
    def exported(self) -> Files:
        """An exporter may read anything, so it runs for every command, and what follows is keyed on what it gave."""
        request = store.key_of(self.settings.export, self.settings.args, self.context.code.folders)
        if request not in self.exports:
            with self.context.timed("export"):
                made = self._export(str(self.settings.export))
            self.exports[request] = self.context.stage("export", _mapped, made).value
        return self.exports[request]

    def user_function(self, target: str, key: str) -> Callable[..., Any]:
        code = self.context.code
        code.files(target, key)  # Says where to put a module that is missing.
        function = code.function(target, key)
        code.seed_generators(0)
        return function

    def _export(self, target: str) -> Files:
        function = self.user_function(target, "model.export")
        with scratch() as folder, progress.task("Exporting the model"):
            function(str(folder / MODEL), **self.settings.args)
            if not (folder / MODEL).is_file():
                raise InputError(f"model.export: {target} must write an ONNX file to the path that it is given.")
            return contents_of(folder)

    @cached_property
    def digest(self) -> str:
        return self.context.sources.digest(self.path) if self.path else self.exported[MODEL].sha256

    @property
    def key(self) -> Any:
        return self.digest

    @property
    def unedited(self) -> "OnnxFile":
        return self

    @property
    def added_ops(self) -> list[str]:
        """The custom ops that edits added."""
        return []

    @property
    def records(self) -> list[EditRecord]:
        return []

    def digest_beside(self, name: str) -> str:
        """Of a file of its external data."""
        if self.path is None:
            return self.exported[name].sha256
        return self.context.sources.digest(files.local_file(str(self.path.parent / name), "The model's data"))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For reading under its digest."""
        _ = self.digest
        if self.path:
            yield self.path
            self.context.sources.confirm(self.path)
        else:
            with scratch(self.exported) as folder:
                yield folder / MODEL

    def read(self) -> "ModelFile":
        parsed, self.parsed = self.parsed, None
        return parsed or self._parse()

    def _parse(self) -> "ModelFile":
        from trtbuild.graph import onnxfile

        with self.on_disk() as path:
            parsed = onnxfile.read(path, annotated=self.verbatim)
        self.may_be_annotated = parsed.was_annotated
        return parsed


def contents_of(folder: Path) -> Files:
    made = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): File.of(path.read_bytes()) for path in made}


def _mapped(made: Files) -> Files:
    """What a stage gives is read back from the cache, where the system can page it out."""
    return made


def interface_of(file: OnnxFile) -> Interface:
    with progress.task("Reading the model"):
        file.parsed = file.read()
    return file.parsed.interface()


def digest_without_annotations(file: OnnxFile) -> str:
    from trtbuild.graph import onnxfile

    if not file.may_be_annotated:
        return file.digest
    with file.on_disk() as path:
        return onnxfile.digest_without_annotations(path)
