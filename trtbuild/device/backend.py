"""TensorRT itself, full or RTX, with its plugins."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping, Sequence

from trtbuild.device import generations
from trtbuild.device.errors import INPUT, Failure

_NO_DRIVER = "cudaError 35"  # Without a GPU this follows many unrelated errors.


def installed() -> list[str]:
    return [each for each in (generations.FULL, generations.RTX) if importlib.util.find_spec(each.replace("-", "_"))]


class Backend:
    def __init__(self, runtime: str) -> None:
        try:
            self.trt = trt = importlib.import_module(runtime.replace("-", "_"))
        except (ImportError, OSError) as error:
            raise Failure(f"Cannot load {runtime}: {error}. Reinstall it; `trtbuild doctor` says how.") from error
        self.api = generations.generation(runtime, trt.__version__)
        if runtime == generations.FULL and self.api.release < generations.OLDEST:
            raise Failure(f"{self.api} is older than 8.5. Use the scripts of `trtbuild export BUILD trtexec`.")
        self.errors: list[str] = []
        errors = self.errors

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()
        self._libraries: list[Any] = []
        trt.init_libnvinfer_plugins(self.logger, "")  # The parser makes some standard ops of these, such as RoiAlign.
        errors.clear()

    def first_error(self) -> str:
        telling = [error for error in self.errors if _NO_DRIVER not in error] or self.errors
        return telling[0][:1500] if telling else "it gave no reason"

    def load_plugins(self, plugins: Sequence[Mapping[str, Any]]) -> None:
        """Load each plugin's library, and check that it then offers what the recipe says."""
        for library, op in {plugin["library"]: plugin["op"] for plugin in plugins if plugin["library"]}.items():
            try:
                self._load_library(Path(library))
            except Exception as error:  # A Python plugin can raise anything.
                cause = f"cannot load {library}: {type(error).__name__}: {error}"
                raise Failure(f"plugins.{op}.library: {cause}. It must be built for {self.api}.", INPUT) from error
        for plugin in plugins:
            self._check_creator(plugin)

    def _load_library(self, path: Path) -> None:
        if path.suffix == ".py":
            sys.modules.setdefault("tensorrt", self.trt)  # So that one file serves both runtimes.
            self._libraries.append(module := ModuleType(path.stem))
            module.__file__ = str(path)
            sys.modules.setdefault(path.stem, module)
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        else:
            self._libraries.append(library := ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))  # It may register itself.
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                self.trt.get_plugin_registry().load_library(str(path))

    def _check_creator(self, plugin: Mapping[str, Any]) -> None:
        op, wanted = plugin["op"], (plugin["version"], plugin["namespace"])
        creators = (each for each in self.api.creators(self.trt.get_plugin_registry()) if each.name == op)
        offered = {(each.plugin_version, each.plugin_namespace): each for each in creators}
        if wanted not in offered:
            others = ", ".join(f"version {version} in {space!r}" for version, space in offered)
            remedy = (
                f"It has {others}: set plugins.{op}.version and .namespace."
                if offered
                else f"Set plugins.{op}.library to the library that registers it, or use target=onnx."
            )
            lack = f"{self.api.title} has no plugin {op} of version {wanted[0]} in the namespace {wanted[1]!r}"
            raise Failure(f"{lack}. {remedy}", INPUT)
        fields = [field.name for field in offered[wanted].field_names] if plugin.get("scale_fields") else []
        if missing := [name for name in plugin.get("scale_fields", ()) if name not in fields]:
            raise Failure(
                f"plugins.{op}.int8 is true, but the plugin has no field {missing[0]!r} to receive its INT8 scale "
                f"(it has {fields}). Name its fields in plugins.{op}.scale_fields, use [] if it needs no scales, "
                "or set int8: false.",
                INPUT,
            )
        self.errors.clear()
