"""Serving a build's requests over standard input and output. Each public method of `Server` is one."""

from __future__ import annotations

import importlib
import os
import queue
import sys
import threading
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager

from trtbuild.device import backend, builder, cuda, errors, heap, supervisor, system, timing, wire
from trtbuild.device.engine import Engine

_MORE_MEMORY = "Free the GPU's memory, raise `ulimit -v` if it is set, or lower the largest shape."


class Server:
    backend: backend.Backend

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.engines: dict[str, Engine] = {}
        self.around_plugins: Callable[[], ContextManager[Any]] = nullcontext

    def survey(self) -> dict[str, Any]:
        return {"gpu": cuda.gpu(), "system": system.system(), "runtimes": backend.installed()}

    def put(self, name: str, content: bytes) -> None:
        """Add to the end of a file."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("ab") as file:
            file.write(content)

    def start(self, runtime: str) -> str:
        self.backend = backend.Backend(runtime)
        return self.backend.api.version

    def dla_cores(self) -> int:
        return int(getattr(builder.new_builder(self.backend), "num_DLA_cores", 0))

    def plugins(self, plugins: list[dict[str, Any]], python_path: list[str]) -> None:
        """A relative path is among the files that were put."""
        sys.path.extend(str(self.folder / each) for each in python_path)
        found = [{**each, "library": each["library"] and self.folder / each["library"]} for each in plugins]
        with self.around_plugins():
            self.backend.load_plugins(found)

    def build(self, model: str, fixed_heap: bool = False, **settings: Any) -> tuple[memoryview, bytes]:
        def work() -> tuple[memoryview, bytes]:
            with self.around_plugins():
                return builder.build(self.backend, self.folder / model, **settings)

        return heap.at_fixed_addresses(work) if fixed_heap else work()

    def load(self, name: str, plan: bytes, trusted: bool) -> dict[str, Any]:
        self.engines[name] = engine = Engine(self.backend, plan, trusted)
        return {"inputs": engine.inputs, "outputs": engine.outputs, "dtypes": engine.dtypes}

    def unload(self, name: str) -> None:
        del self.engines[name]

    def run(self, name: str, feed: dict[str, wire.Tensor], profile: int | None) -> dict[str, wire.Tensor]:
        return self.engines[name].run(feed, profile)

    def latency(self, name: str, with_copies: bool) -> dict[str, Any]:
        return timing.latency(self.engines[name], with_copies)

    def layers(self, name: str) -> list[dict[str, Any]]:
        return timing.layers(self.engines[name])

    def local(self, package: str, target: str, **arguments: Any) -> Any:
        """On trtbuild's own machine: call `module:function` of the whole `package` with this server."""
        sys.modules["trtbuild"].__path__.append(package)
        module, _, name = target.partition(":")
        return getattr(importlib.import_module(module), name)(self, **arguments)


def _answer(server: Server, verb: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(server, verb)(**arguments)}
    except errors.Failure as error:
        kind, message = error.kind, str(error)
    except Exception as error:  # From the disk, TensorRT's bindings or a plugin.
        traceback.print_exc()
        is_memory = "memory" in f"{type(error).__name__}{error}".lower()
        remedy = _MORE_MEMORY if is_memory else "`trtbuild doctor` may say why."
        kind = errors.SPACE if getattr(error, "errno", None) in supervisor.NO_SPACE else errors.ENGINE
        message = f"TensorRT or the GPU failed with {type(error).__name__}: {error}. {remedy}"
    return {"error": message, "kind": kind if supervisor.has_room(server.folder) else errors.SPACE}


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """The end of the requests is the end of whoever made them, and stops even a build."""
    try:
        with os.fdopen(0, "rb") as stream:
            while True:
                requests.put(wire.receive(stream))
    except MemoryError:
        traceback.print_exc()
    finally:
        os._exit(0)  # TensorRT's destructors can crash on Python plugins.


def main() -> None:
    server, replies = Server(Path(sys.argv[0])), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    replies.write(wire.GREETING)
    replies.flush()
    while True:
        wire.send(replies, _answer(server, *requests.get()))
