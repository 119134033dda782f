"""Messages on a stream: JSON, and after it the bytes of each buffer that it holds."""

from __future__ import annotations

import json
from typing import IO, Any, TypedDict

GREETING = b"trtbuild is listening\n"  # A login script or a container may print before it.
_BUFFER = "\0"


class Tensor(TypedDict):
    dtype: str  # As NumPy names it.
    shape: list[int]
    data: Any  # Its bytes, in any buffer.


def send(stream: IO[bytes], message: Any) -> None:
    buffers: list[memoryview] = []

    def set_aside(value: Any) -> dict[str, int]:
        buffers.append(memoryview(value))
        return {_BUFFER: buffers[-1].nbytes}

    stream.write(json.dumps(message, default=set_aside).encode() + b"\n")
    stream.writelines(buffers)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError unless the whole message came."""

    def filled(entry: dict[str, Any]) -> Any:
        if _BUFFER not in entry:
            return entry
        content = bytearray(entry[_BUFFER])
        if stream.readinto(content) != len(content):  # type: ignore[attr-defined]
            raise EOFError
        return content

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=filled)
