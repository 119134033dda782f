"""A session with TensorRT, in a process of its own: on this machine, or wherever `target.python` leads."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from trtbuild.device import errors, supervisor, wire
from trtbuild.runtime import launch
from trtbuild.support import files, space
from trtbuild.support.content import Files
from trtbuild.support.errors import EngineError, InputError, TrtbuildError

Python = tuple[str, ...]  # A command. Empty for the Python that runs trtbuild.

SILENT_SECONDS = 60  # Without a beat, after which the connection counts as lost.
_CLOSING_SECONDS = 5
_CHUNK_BYTES, _KEPT_BYTES = 1 << 26, 1 << 12
_SSH_FAILED, _SIGNALLED = 255, 128


class Crash(EngineError):
    """The process died."""


class Refusal(EngineError):
    """TensorRT read the graph, and could not build it."""


class Unreachable(EngineError):
    """The fault is the other machine's or the way there, and not the graph's."""


def error_of(kind: str, message: str) -> TrtbuildError:
    return {errors.INPUT: InputError, errors.REFUSAL: Refusal}.get(kind, EngineError)(message)


@contextmanager
def scratch(contents: Files | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trtbuild-") as folder, space.writing_temporary(Path(folder)):
        for name, file in (contents or {}).items():
            files.write_atomically(Path(folder, name), file.pieces)
        yield Path(folder)


class Session:
    """`ask` calls a method of `device.server.Server`. The far side leaves when its input closes, and cleans up."""

    def __init__(self, python: Python = (), variables: Sequence[tuple[str, str, str]] = ()) -> None:
        self.python, self._said, self._is_silent, self._has_started = python, b"", False, False
        self._heard, self._ended = threading.Event(), threading.Event()
        try:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(launch.command(python), stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise InputError(
                f"target.python: cannot start {python[0]!r}: {error.strerror}. "
                "Give the path of a Python, or a command as a list such as [ssh, orin, python3]."
            ) from error
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        for work in (self._listen, self._watch):
            threading.Thread(target=work, daemon=True).start()
        with self._conversing():
            self._requests.write(launch.first_line(variables))
            self._requests.flush()
            if not any(line.endswith(wire.GREETING) for line in self._replies):
                raise EOFError
        self._has_started = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._requests.close()
        for insist in (self._process.terminate, self._process.kill):
            if self._ended.wait(_CLOSING_SECONDS):
                break
            insist()
        self._process.wait()
        self._replies.close()

    def ask(self, verb: str, /, **arguments: Any) -> Any:
        with self._conversing():
            wire.send(self._requests, [verb, arguments])
            reply = wire.receive(self._replies)
        if "error" in reply:
            raise self._no_space() if reply["kind"] == errors.SPACE else error_of(reply["kind"], reply["error"])
        return reply["result"]

    def ask_local(self, target: str, /, **arguments: Any) -> Any:
        """Call `module:function` of this package in TensorRT's process, which must be on this machine."""
        return self.ask("local", package=str(Path(__file__).parents[1]), target=f"{__package__}.{target}", **arguments)

    def put(self, contents: Files) -> None:
        for name, file in contents.items():
            for piece in (each.reshape(-1).view("u1") for each in file.pieces):
                for start in range(0, len(piece) or 1, _CHUNK_BYTES):
                    self.ask("put", name=name, content=piece[start : start + _CHUNK_BYTES])

    def start(self, runtime: str, plugins: Sequence[Mapping[str, Any]] = (), python_path: Sequence[str] = ()) -> None:
        """Load TensorRT and the plugins. Another machine is sent their `files`: each library, then its imports."""
        self.ask("start", runtime=runtime)
        if self.python:
            sent = {name: path for each in plugins for name, path in each.get("files", {}).items()}
            for name, path in sent.items():
                self.ask("put", name=f"plugins/{name}", content=Path(path).read_bytes())
            places = {path: f"plugins/{name}" for name, path in sent.items()}
            plugins = [{**each, "library": places.get(each["library"])} for each in plugins]
        self.ask("plugins", plugins=plugins, python_path=["plugins"] if self.python else python_path)

    def _listen(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            while said := os.read(stream.fileno(), _KEPT_BYTES):
                self._said = (self._said + said.replace(supervisor.BEAT, b""))[-_KEPT_BYTES:]
                if supervisor.BEAT in said:
                    self._heard.set()
        self._ended.set()

    def _watch(self) -> None:
        """From the first beat on, since a password or an image may take any time. It counts its own waking seconds."""
        silent = None
        while self.python and not self._ended.wait(1):
            silent = 0 if self._heard.is_set() else silent if silent is None else silent + 1
            self._heard.clear()
            if silent is not None and silent >= SILENT_SECONDS:
                self._is_silent = True
                self._process.kill()

    @contextmanager
    def _conversing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            self.close()
            raise self._death() from None

    def _no_space(self) -> TrtbuildError:
        if not self.python:
            return space.no_space()
        return Unreachable(
            "The temporary folder of target.python has no space left. It needs about twice the model's size. "
            "Free some space there, or put `env, TMPDIR=<folder>` before the Python in target.python."
        )

    def _death(self) -> TrtbuildError:
        code, lines = self._process.returncode, self._said.decode(errors="replace").strip().splitlines()
        words = " | ".join(lines[-4:]) or "none"
        if code == supervisor.OUT_OF_SPACE:
            return self._no_space()
        if self.python and (self._is_silent or (self._has_started and (code == _SSH_FAILED or code < 0))):
            cause = f"Nothing came for {SILENT_SECONDS} s" if self._is_silent else f"Its last words: {words}"
            return Unreachable(f"The connection to target.python was lost. {cause}\nCheck the network, and try again.")
        if self.python and not self._has_started:
            return Unreachable(
                f"target.python ended with code {code} before it answered. Its last words: {words}\n"
                "It must start Python 3.8 or later, and pass its input on with no terminal: `docker run` needs -i."
            )
        how = f"was killed by signal {code - _SIGNALLED}" if code > _SIGNALLED else f"ended with code {code}"
        return Crash(f"The TensorRT process {how}. Its last words: {words}")
