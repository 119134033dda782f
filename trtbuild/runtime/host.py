"""What this machine has: a GPU, and which TensorRT. Nothing here loads TensorRT into this process."""

import ctypes
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from trtbuild.cache import store
from trtbuild.recipe.target import Target
from trtbuild.support.errors import EngineError, InputError

FULL, RTX = "tensorrt", "tensorrt-rtx"
_RTX_CAPABILITIES = {"7.5": "SM75", "8.0": "SM80", "8.6": "SM86", "8.9": "SM89", "12.0": "SM120", "12.1": "SM121"}
_RTX_FP8 = ["SM89", "SM120", "SM121"]


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    count: int  # Of visible GPUs.
    driver: str  # The CUDA version that the driver supports.


@dataclass(frozen=True)
class Ability:
    """What one installed TensorRT can do here."""

    version: str
    can_build: bool
    can_run: bool
    obstacle: str = ""


@dataclass(frozen=True)
class Toolchain:
    """The TensorRT that a build uses, and the GPUs that its engine is for."""

    name: str
    version: str
    capabilities: list[str]  # RTX's names. Empty for RTX's default of 8.0 and later, and for full TensorRT.
    built_on: str | None  # The GPU, where the engine is specific to it.
    cannot_run: str  # Why no engine can run here, or nothing if it can.

    @property
    def gpus(self) -> str:
        return self.built_on or ", ".join(self.capabilities) or "compute capability 8.0, 8.6, 8.9, 12.0 and later"


@cache
def gpu() -> Gpu | None:
    """The first visible GPU, from the driver."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    name, major, minor, driver = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetName(name, len(name), 0):
        return None
    cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    count = ctypes.c_int()
    cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuDriverGetVersion(ctypes.byref(driver))
    version = f"{driver.value // 1000}.{driver.value % 1000 // 10}"
    return Gpu(name.value.decode(), f"{major.value}.{minor.value}", count.value, version)


def gpu_ids() -> list[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = found.count if (found := gpu()) else 0
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    return given.split(",")[:count] if given else [str(index) for index in range(count)]


def installed(runtime: str) -> str | None:
    if importlib.util.find_spec(runtime.replace("-", "_")) is None:
        return None
    names = (runtime, *(f"{runtime}-cu{cuda}{part}" for cuda in (13, 12) for part in ("", "-bindings")))
    return next(filter(None, map(store.version_of, names)), "unknown")


@cache
def ability(runtime: str) -> Ability | None:
    """None where the runtime is not installed. With a GPU, this builds and runs a small engine to find out."""
    if (version := installed(runtime)) is None:
        return None
    if gpu() is None:
        return Ability(version, runtime == RTX, False, "there is no NVIDIA GPU here")
    from trtbuild.runtime import worker

    try:
        with worker.scratch() as folder:
            found: dict[str, Any] = worker.call("inference:try_runtime", folder, runtime=runtime)
    except EngineError as error:
        return Ability(version, runtime == RTX, False, str(error))
    return Ability(version, runtime == RTX or found["built"], found["ran"], found["obstacle"])


def known_ability(runtime: str, cache: store.Store) -> Ability | None:
    """`ability`, remembered where it was complete: an obstacle may be gone next time."""
    if gpu() is None or installed(runtime) is None:
        return ability(runtime)
    key = store.key_of(runtime, installed(runtime), str(gpu()), importlib.util.find_spec("cupy") is None)
    if (found := cache.get("host", key, Ability)) is None and (found := ability(runtime)) and found.can_run:
        cache.put("host", key, Ability, found)
    return found


def toolchain(target: Target, uses_fp8: bool, cache: store.Store) -> Toolchain:
    here = gpu()
    is_this_gpu = here is not None and target.compute_capability in (None, here.capability)
    full = known_ability(FULL, cache) if target.runtime != "rtx" else None
    if here and full and full.can_build and is_this_gpu:
        return Toolchain(FULL, full.version, [], here.name, full.obstacle)
    if target.runtime == "full":
        absent = "it is not installed: run `pip install tensorrt`"
        why = absent if full is None else full.obstacle or "this is another GPU"
        raise EngineError(
            f"The recipe asks for full TensorRT, which builds on the target GPU, but {why}. Or use target=rtx."
        )
    if (rtx := known_ability(RTX, cache)) is None:
        raise EngineError(
            "No usable TensorRT is installed. Run `pip install tensorrt-rtx` (Linux and Windows; needs no GPU), "
            "or use target=onnx to stop at the quantized graph."
        )
    is_portable = here is not None and here.capability in _RTX_CAPABILITIES and here.capability != "7.5"
    if here and is_this_gpu and rtx.can_run and not is_portable:
        return Toolchain(RTX, rtx.version, ["CURRENT"], here.name, "")
    if target.compute_capability and target.compute_capability not in _RTX_CAPABILITIES:
        raise InputError(
            f"TensorRT-RTX cannot build for {target.name} (compute capability {target.compute_capability}). Build on "
            "that GPU with full TensorRT, or set target.engine=false and use `trtbuild export BUILD trtexec`."
        )
    capabilities = [_RTX_CAPABILITIES[target.compute_capability]] if target.compute_capability else _RTX_FP8 * uses_fp8
    suits = here is not None and (not capabilities or _RTX_CAPABILITIES.get(here.capability) in capabilities)
    return Toolchain(
        RTX, rtx.version, capabilities, None, rtx.obstacle or ("" if suits else "the engine is for another GPU")
    )
