"""The job that makes the statistics pass on the GPU. Activations never leave the device."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.device import builder
from trtbuild.device.engine import Engine
from trtbuild.device.errors import Failure
from trtbuild.device.server import Server
from trtbuild.records.manifest import MODEL
from trtbuild.runtime import exchange, tensors

RESULT = "statistics"
_THREADS = 256
_COPIERS = 4


_ready: list[tuple[Engine, "_Reducer", list[dict[str, np.ndarray]], int]] = []


def prepare(
    server: Server, shapes: Mapping[str, list[int]], batch: int, peaks: list[str], histograms: Mapping[str, int | None]
) -> dict[str, list[int]]:
    """Build the server's graph, and give each tensor's shape in one call.

    `shapes` are those of one call. With `batch` above 1, that many calls are joined on their first axis.
    """
    joined = {name: [shape[0] * batch, *shape[1:]] if batch > 1 else shape for name, shape in shapes.items()}
    profile = {name: (shape, joined[name], joined[name]) for name, shape in shapes.items()}
    with ThreadPoolExecutor(1) as pool:
        kernels = pool.submit(_kernels)
        engine = Engine(server.backend, builder.build(server.backend, server.folder / MODEL, [profile])[0])
    engine.bind(shapes)
    single = {name: engine.shapes[name] for name in (*peaks, *histograms)}
    pinned = [{name: _pinned(joined[name], np.dtype(engine.dtypes[name])) for name in shapes} for _ in range(2)]
    engine.upload({name: tensors.tensor_of(np.zeros(joined[name], engine.dtypes[name])) for name in shapes})
    engine.enqueue()  # The first run compiles kernels.
    engine.stream.wait()
    _ready.append((engine, _Reducer(kernels.result(), engine, peaks, histograms, batch), pinned, batch))
    return single


def measure(_: Server, folder: str, names: list[str]) -> dict[str, Any]:
    """Run that engine on `input<i>.npy` in `folder`, and write RESULT there."""
    (engine, reducer, pinned, batch), started = _ready.pop(), time.perf_counter()
    inputs = {name: np.load(Path(folder, f"input{i}.npy"), mmap_mode="r") for i, name in enumerate(names)}
    _run_all(engine, reducer, inputs, pinned, batch)
    exchange.save(Path(folder, RESULT), reducer.results())
    return {"counts": reducer.counts, "seconds": time.perf_counter() - started}


def cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise Failure("it needs CuPy: run `pip install 'trtbuild[gpu]'`, or `[gpu-cu12]` for CUDA 12") from None
    return cupy


def _kernels() -> dict[str, Any]:
    module = cupy().RawModule(code=Path(__file__).with_name("reduce.cu").read_text())
    return {name: module.get_function(name) for name in ("histogram", "peak", "moments", "fold")}


def _pinned(shape: list[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape)
    return np.frombuffer(cupy().cuda.alloc_pinned_memory(size * dtype.itemsize), dtype, size)


def _run_all(
    engine: Engine,
    reducer: "_Reducer",
    inputs: Mapping[str, np.ndarray],
    pinned: list[dict[str, np.ndarray]],
    batch: int,
) -> None:
    """The host fills one pinned buffer while the GPU works from the other."""
    total, uploaded = len(next(iter(inputs.values()))), [cupy().cuda.Event() for _ in pinned]
    with reducer.stream, ThreadPoolExecutor(_COPIERS) as pool:
        for turn, start in enumerate(range(0, total, batch)):
            count, staging = min(batch, total - start), {}
            uploaded[turn % 2].synchronize()
            for name, calls in inputs.items():
                source = calls[start : start + count]
                staged = pinned[turn % 2][name][: source.size]
                list(
                    pool.map(np.copyto, np.array_split(staged, _COPIERS), np.array_split(source.reshape(-1), _COPIERS))
                )
                staging[name] = staged.reshape(-1, *source.shape[2:]) if batch > 1 else staged.reshape(source.shape[1:])
            engine.upload({name: tensors.tensor_of(each) for name, each in staging.items()})
            uploaded[turn % 2].record(reducer.stream)
            engine.enqueue()
            reducer.add(count)
    engine.stream.wait()


class _Reducer:
    def __init__(
        self,
        kernels: Mapping[str, Any],
        engine: Engine,
        peaks: list[str],
        histograms: Mapping[str, int | None],
        batch: int,
    ) -> None:
        self.kernels, self.engine, self.axes, cp = kernels, engine, histograms, cupy()
        self.stream = cp.cuda.ExternalStream(engine.stream.address)
        self.blocks = 4 * cp.cuda.Device().attributes["MultiProcessorCount"]
        widths = {name: engine.shapes[name][axis] for name, axis in histograms.items() if axis is not None}
        with self.stream:
            self.peaks = {name: cp.zeros(1, np.uint32) for name in (*peaks, *histograms) if name not in widths}
            self.histograms = {name: cp.zeros(1 << 15, np.uint64) for name in histograms}
            self.channels = {name: cp.zeros((4, width)) for name, width in widths.items()}
            self.work = [cp.empty(batch * max(widths.values(), default=1), np.float32) for _ in range(3)]
        self.counts = dict.fromkeys(widths, 0)

    def _values(self, name: str) -> Any:
        cp, engine = cupy(), self.engine
        if engine.allocator:  # Some shapes are known only after the run.
            engine.stream.wait()
        memory = cp.cuda.UnownedMemory(engine.buffers[name].address, engine.size(name), engine)
        return cp.ndarray(engine.shapes[name], engine.dtypes[name], cp.cuda.MemoryPointer(memory, 0))

    def _over(self, kernel: str, name: str, result: Any) -> None:
        values = self._values(name)
        blocks = min(self.blocks, values.size // (64 * _THREADS) + 1)
        self.kernels[kernel]((blocks,), (_THREADS,), (values, np.int64(values.size), result))

    def add(self, samples: int) -> None:
        for name, result in self.peaks.items():
            self._over("peak", name, result)
        for name, result in self.histograms.items():
            self._over("histogram", name, result)
        for name, running in self.channels.items():
            values, width = self._values(name), running.shape[1]
            axis = (self.axes[name] or 0) % values.ndim
            outer, inner = math.prod(values.shape[:axis]), math.prod(values.shape[axis + 1 :])
            groups, lanes = samples if outer % samples == 0 else 1, 32 if inner >= 16 else 1
            sizes = np.int32(groups), np.int64(outer // groups), np.int32(width), np.int64(inner), np.int32(lanes)
            self.kernels["moments"](
                (groups * width * lanes // _THREADS + 1,), (_THREADS,), (values, *sizes, *self.work)
            )
            self.kernels["fold"](
                (width // _THREADS + 1,), (_THREADS,), (*self.work, np.int32(groups), np.int32(width), running)
            )
            self.counts[name] += outer * inner

    def results(self) -> dict[str, np.ndarray]:
        kinds = {"peak": self.peaks, "histogram": self.histograms, "channels": self.channels}
        return {f"{kind} {name}": each.get() for kind, found in kinds.items() for name, each in found.items()}
