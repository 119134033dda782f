"""The libraries that register a model's plugins."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from trtbuild.cache.traced import Trace
from trtbuild.pipeline.model import Source, Traits
from trtbuild.pipeline.stage import Context, Stage
from trtbuild.records.manifest import PluginRecord
from trtbuild.support import files
from trtbuild.support.content import File, Files


class Libraries:
    def __init__(self, context: Context, source: Source, traits: Stage[Traits]) -> None:
        self._context, self._source, self._traits = context, source, traits

    @property
    def key(self) -> str | None:
        return self.trace.token if self.trace else None

    @cached_property
    def files(self) -> dict[str, dict[str, Path]]:
        """For each op: its library first, and for one in Python the user's modules that it imports."""
        found = {}
        for op, plugin in self._source.plugins.items():
            if plugin.library and (path := files.local_file(plugin.library, f"plugins.{op}.library")).suffix == ".py":
                found[op] = {path.stem: path} | self._context.code.files_from(path, path.stem)
            elif plugin.library:
                found[op] = {path.name: path}
        return found

    @cached_property
    def trace(self) -> Trace | None:
        """Of the libraries, and of what those in Python read while an engine is built."""
        digest = self._context.sources.digest
        found = {op: {str(path): digest(path) for path in each.values()} for op, each in self.files.items()}
        return Trace(self._context.store, found) if found else None

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return {op: next(iter(each.values())) for op, each in self.files.items()}

    def _published_name(self, library: Path) -> str:
        return f"plugins/{self._context.sources.digest(library)[:8]}/{library.name}"

    def published(self) -> Files:
        """The build folder has its own copy of each, and so needs no path on this machine."""
        copies = {self._published_name(path): File.of(path.read_bytes()) for path in self._paths.values()}
        self._context.sources.require_unchanged()
        return copies

    @cached_property
    def records(self) -> list[PluginRecord]:
        names = {op: self._published_name(path) for op, path in self._paths.items()}
        return [PluginRecord(op, version, space, names.get(op)) for op, version, space in self._traits.value.plugins]

    def requests(self, int8_ops: Collection[str] = ()) -> list[dict[str, Any]]:
        """What TensorRT's process must load."""
        fields = {op: each.scale_fields if op in int8_ops else [] for op, each in self._source.plugins.items()}
        paths = {op: str(path) for op, path in self._paths.items()}
        own = {path: self._published_name(path) for path in self._paths.values()}  # Two may have one file name.
        sent = {
            op: {own.get(path) or _place(name, path): str(path) for name, path in each.items()}
            for op, each in self.files.items()
        }
        more = {op: {"library": paths.get(op), "files": sent.get(op, {}), "scale_fields": fields[op]} for op in fields}
        return [{**vars(each), **more[each.op]} for each in self.records]


def _place(module: str, path: Path) -> str:
    """Where that module's file must lie to be imported."""
    packages = module.split(".")[: None if path.stem == "__init__" else -1]
    return "/".join([*packages, path.name])
