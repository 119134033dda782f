"""What a machine has: a GPU, and which TensorRT. Nothing here loads TensorRT into this process."""

import importlib.util
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from trtbuild.cache import store
from trtbuild.device import cuda, generations
from trtbuild.device.generations import FULL as FULL
from trtbuild.device.generations import RTX as RTX
from trtbuild.device.system import System, system
from trtbuild.formats import FORMATS, NumberFormat
from trtbuild.recipe.target import Target
from trtbuild.runtime.worker import Python, Session, Unreachable
from trtbuild.support.errors import EngineError, InputError

_RTX_CAPABILITIES = {"7.5": "SM75", "8.0": "SM80", "8.6": "SM86", "8.9": "SM89", "12.0": "SM120", "12.1": "SM121"}
# The GPUs to build for where none is named, if the graph has that format. The first that applies holds.
_RTX_HAVING = {"nvfp4": ["SM120"], "fp8": ["SM89", "SM120", "SM121"]}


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
    dla_cores: int = 0


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None
    system: System
    versions: dict[str, str]  # Of each runtime that is installed.
    obstacles: dict[str, str] = field(default_factory=dict)  # Why one cannot be loaded.


@dataclass(frozen=True)
class Toolchain:
    """The TensorRT that a build uses, and the GPUs that its engine is for."""

    name: str
    version: str
    capabilities: list[str]  # RTX's names. Empty for RTX's default of 8.0 and later, and for full TensorRT.
    built_on: str | None  # The GPU, where the engine is specific to it.
    cannot_run: str  # Why no engine can run here, or nothing if it can.
    dla_cores: int = 0

    @property
    def api(self) -> generations.Ten:
        return generations.generation(self.name, self.version)

    @property
    def gpus(self) -> str:
        return self.built_on or ", ".join(self.capabilities) or "compute capability 8.0, 8.6, 8.9, 12.0 and later"


@cache
def gpu() -> Gpu | None:
    """The first visible GPU, from the driver."""
    return Gpu(**found) if (found := cuda.gpu()) else None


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


def machine(python: Python) -> Machine:
    if python:
        return _far(python)
    return Machine(gpu(), system(), {each: version for each in (FULL, RTX) if (version := installed(each))})


@cache
def _far(python: Python) -> Machine:
    versions, obstacles = {}, {}
    with Session(python) as session:
        found = session.ask("survey")
        for runtime in found["runtimes"]:
            try:
                versions[runtime] = session.ask("start", runtime=runtime)
            except Unreachable:
                raise
            except EngineError as error:
                versions[runtime], obstacles[runtime] = "unknown", str(error)
    return Machine(found["gpu"] and Gpu(**found["gpu"]), found["system"], versions, obstacles)


@cache
def ability(runtime: str, python: Python = ()) -> Ability | None:
    """None where the runtime is not installed. With a GPU, this builds and runs a small engine to find out."""
    there = machine(python)
    if (version := there.versions.get(runtime)) is None:
        return None
    if runtime in there.obstacles:
        return Ability(version, False, False, there.obstacles[runtime])
    if there.gpu is None:
        why = "target.python finds no NVIDIA GPU" if python else "there is no NVIDIA GPU here"
        return Ability(version, runtime == RTX, False, why)
    if runtime == FULL and float(there.gpu.capability) < 7.5 and generations.Ten(version).release >= (10, 5):
        why = f"TensorRT has had no kernels for {there.gpu.name} since 10.5: install 10.4 or older"
        return Ability(version, False, False, why)
    return _tried(runtime, python, version)


def _tried(runtime: str, python: Python, version: str) -> Ability:
    import numpy as np
    import onnx.parser

    from trtbuild.runtime.loaded import Loaded

    model = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    can_build = runtime == RTX
    try:
        with Session(python) as session:
            version = session.ask("start", runtime=runtime)
            session.ask("put", name="relu.onnx", content=onnx.parser.parse_model(model).SerializeToString())
            plan, can_build = session.ask("build", model="relu.onnx")[0], True
            is_right = Loaded(session, plan).run({"x": np.array([-1, 2], np.float32)})["y"].tolist() == [0, 2]
            cores = session.ask("dla_cores") if runtime == FULL else 0
    except Unreachable:
        raise
    except EngineError as error:
        return Ability(version, can_build, False, f"{runtime} cannot use this GPU ({error})")
    return Ability(version, True, is_right, "" if is_right else f"{runtime} computes a ReLU wrongly here", cores)


def _known_ability(runtime: str, python: Python, cache: store.Store) -> Ability | None:
    """`ability`, remembered where it was complete: an obstacle may be gone next time."""
    there = machine(python)
    if there.gpu is None or runtime not in there.versions:
        return ability(runtime, python)
    key = store.key_of(runtime, python, there.versions[runtime], str(there.gpu))
    if (found := cache.get("host", key, Ability)) is None and (found := ability(runtime, python)) and found.can_run:
        cache.put("host", key, Ability, found)
    return found


def toolchain(target: Target, formats: Collection[NumberFormat], cache: store.Store) -> Toolchain:
    python, here = target.command, machine(target.command).gpu
    is_this_gpu = here is not None and target.compute_capability in (None, here.capability)
    full = _known_ability(FULL, python, cache) if target.runtime != "rtx" else None
    if here and full and full.can_build and is_this_gpu:
        return Toolchain(FULL, full.version, [], here.name, full.obstacle, full.dla_cores)
    rtx = _known_ability(RTX, python, cache) if target.runtime != "full" else None
    if rtx is None and (full or target.runtime == "full"):
        absent = f"it is not installed{' for target.python' * bool(python)}: run `pip install tensorrt`"
        other = here and f"the GPU, {here.name}, has compute capability {here.capability}"
        why = absent if full is None else full.obstacle or f"{other} and the target {target.compute_capability}"
        raise EngineError(f"Full TensorRT builds on the target GPU, but {why}. Or use target=rtx or target=onnx.")
    if rtx is None or not rtx.can_build:
        raise EngineError(
            f"No usable TensorRT is installed{' for target.python' * bool(python)}. {rtx.obstacle if rtx else ''}"
            "Run `pip install tensorrt-rtx` (Linux and Windows; needs no GPU), "
            "or use target=onnx to stop at the quantized graph."
        )
    tools = _rtx_toolchain(target, formats, rtx, here if is_this_gpu else None, here)
    if here and is_this_gpu and target.runtime == "auto" and tools.cannot_run:
        raise EngineError(
            f"The GPU at hand, {here.name}, could not run the engine: {tools.cannot_run}"
            f"{f'; and {full.obstacle}' if full else ''}. Install full TensorRT, or name a Python that has it in "
            "target.python. target=rtx builds for other GPUs, and target=onnx stops at the graph."
        )
    return tools


def _rtx_toolchain(
    target: Target, formats: Collection[NumberFormat], rtx: Ability, aimed_at: Gpu | None, here: Gpu | None
) -> Toolchain:
    is_portable = here is not None and here.capability in _RTX_CAPABILITIES and here.capability != "7.5"
    if aimed_at and rtx.can_run and not is_portable:
        return Toolchain(RTX, rtx.version, ["CURRENT"], aimed_at.name, "")
    if target.compute_capability and target.compute_capability not in _RTX_CAPABILITIES:
        raise InputError(
            f"TensorRT-RTX cannot build for {target.name} (compute capability {target.compute_capability}). Build on "
            "that GPU with full TensorRT (target.python), or set target.engine=false and use "
            "`trtbuild export BUILD trtexec`."
        )
    having = next((gpus for name, gpus in _RTX_HAVING.items() if FORMATS[name] in formats), [])
    capabilities = [_RTX_CAPABILITIES[target.compute_capability]] if target.compute_capability else having
    suits = here is not None and (not capabilities or _RTX_CAPABILITIES.get(here.capability) in capabilities)
    return Toolchain(
        RTX, rtx.version, capabilities, None, rtx.obstacle or ("" if suits else "the engine is for another GPU")
    )
