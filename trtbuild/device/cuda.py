"""The CUDA driver, through ctypes."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import lru_cache
from typing import Any

from trtbuild.device.errors import Failure

_OUT_OF_MEMORY = 2


@lru_cache(None)
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        _driver().cuGetErrorName(status, byref(name := ctypes.c_char_p()))
        remedy = " Free the GPU's memory, or lower the largest shape." if status == _OUT_OF_MEMORY else ""
        raise Failure(f"The GPU failed in {function} with {(name.value or b'').decode() or status}.{remedy}")


def made(function: str, *arguments: object) -> c_void_p:
    call(function, byref(handle := c_void_p()), *arguments)
    return handle


def gpu() -> dict[str, Any] | None:
    """The first visible GPU."""
    name, (major, minor, count, version) = ctypes.create_string_buffer(256), (c_int() for _ in range(4))
    try:
        call("cuInit", 0)
        call("cuDeviceGetName", name, len(name), 0)
    except (OSError, Failure):
        return None
    call("cuDeviceComputeCapability", byref(major), byref(minor), 0)
    call("cuDeviceGetCount", byref(count))
    call("cuDriverGetVersion", byref(version))
    return {
        "name": name.value.decode(),
        "capability": f"{major.value}.{minor.value}",
        "count": count.value,
        "driver": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }


def context() -> c_void_p:
    """That of the GPU which this thread has chosen, or else of the first."""
    call("cuInit", 0)
    if not (current := made("cuCtxGetCurrent")):
        call("cuCtxSetCurrent", current := made("cuDevicePrimaryCtxRetain", 0))
    return current


class Owned:
    """A handle that is given back to the driver when it is dropped."""

    def __init__(self, handle: c_void_p, release: str) -> None:
        self._as_parameter_, self.address, self._release = handle, handle.value or 0, getattr(_driver(), release)

    def __del__(self) -> None:
        if hasattr(self, "_release"):
            self._release(self._as_parameter_)


class Memory(Owned):
    def __init__(self, size: int, on_host: bool = False) -> None:
        self.size = size
        allocate, release = ("cuMemAllocHost_v2", "cuMemFreeHost") if on_host else ("cuMemAlloc_v2", "cuMemFree_v2")
        super().__init__(made(allocate, c_size_t(max(size, 1))), release)


class Stream(Owned):
    def __init__(self) -> None:
        super().__init__(made("cuStreamCreate", 1), "cuStreamDestroy_v2")

    def upload(self, target: Memory, source: Any, size: int) -> None:
        if size:
            call("cuMemcpyHtoDAsync_v2", target, _pointer(source), c_size_t(size), self)

    def download(self, target: Any, source: Memory, size: int) -> None:
        if size:
            call("cuMemcpyDtoHAsync_v2", _pointer(target), source, c_size_t(size), self)

    def wait(self) -> None:
        call("cuStreamSynchronize", self)


def _pointer(held: Any) -> Any:
    return held if isinstance(held, (Memory, bytes)) else byref(ctypes.c_char.from_buffer(held))
