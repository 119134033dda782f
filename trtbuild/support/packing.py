"""One file format for typed values that hold arrays: JSON, then the arrays' bytes, then a checksum.

Nothing is executed on reading, and arrays are views of the buffer that they were read from.
"""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import xxhash
from pydantic import ConfigDict, TypeAdapter

_ALIGNMENT = 64
_CHECKSUM_BYTES = 16
_ARRAY = "\0array"


class DamagedError(ValueError):
    """The bytes are not those that were written."""


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))


def to_plain(value: Any, kind: Any) -> Any:
    """Dataclasses as dictionaries. Arrays stay as they are."""
    return _adapter(kind).dump_python((value,))[0]


def from_plain(plain: Any, kind: Any) -> Any:
    return _adapter(kind).validate_python((plain,))[0]


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pack(value: Any, kind: Any) -> Iterator[Any]:
    """The buffers that make up the file."""
    arrays: list[np.ndarray] = []
    end = 0

    def place(array: np.ndarray | np.generic) -> Any:
        nonlocal end
        if isinstance(array, np.generic):
            return array.item()
        arrays.append(array)
        start, end = end, end + array.nbytes + -array.nbytes % _ALIGNMENT
        return {_ARRAY: [array.dtype.name, array.shape, start, array.nbytes]}

    header = json.dumps(to_plain(value, kind), default=place).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    checksum = xxhash.xxh3_128()

    def counted(piece: Any) -> Any:
        checksum.update(piece)
        return piece

    yield counted(len(header).to_bytes(8, "little") + header)
    for array in arrays:
        yield counted(raw_bytes(array))
        yield counted(bytes(-array.nbytes % _ALIGNMENT))
    yield checksum.digest()


def verify(buffer: Any) -> None:
    view = memoryview(buffer)
    if xxhash.xxh3_128_digest(view[:-_CHECKSUM_BYTES]) != view[-_CHECKSUM_BYTES:]:
        raise DamagedError("its checksum does not match")


def unpack(buffer: Any, kind: Any) -> Any:
    verify(buffer)
    view = memoryview(buffer)
    base = 8 + int.from_bytes(view[:8], "little")

    def revive(mapping: dict[str, Any]) -> Any:
        if _ARRAY not in mapping:
            return mapping
        name, shape, start, size = mapping[_ARRAY]
        return np.frombuffer(view[base + start : base + start + size], dtype_named(name)).reshape(shape)

    return from_plain(json.loads(bytes(view[8:base]), object_hook=revive), kind)


def dtype_named(name: str) -> np.dtype:
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
