"""Timing an engine on the inputs that it last ran."""

from __future__ import annotations

import ctypes
import json
import statistics
import time
from collections import defaultdict
from typing import Any, Callable

from trtbuild.device import cuda
from trtbuild.device.engine import Engine
from trtbuild.device.errors import Failure

_WARM_UP_SECONDS, _TIMED_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.2, 0.5, 100, 2000
_PROFILED_RUNS = 10


def latency(engine: Engine, with_copies: bool = False) -> dict[str, Any]:
    """Between CUDA events. The inputs are on the device already; or `with_copies`, all is in pinned host memory."""
    launch = _captured(engine, _round_trip(engine) if with_copies else engine.enqueue)
    runs, deadline = 0, time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        launch()
        engine.stream.wait()
        runs += 1
    count = min(max(int(runs * _TIMED_SECONDS / _WARM_UP_SECONDS), _LEAST_RUNS), _MOST_RUNS)
    events = [cuda.Owned(cuda.made("cuEventCreate", 0), "cuEventDestroy_v2") for _ in range(count + 1)]
    for event in events:
        launch()
        cuda.call("cuEventRecord", event, engine.stream)
    engine.stream.wait()
    times, elapsed = [], ctypes.c_float()
    for start, end in zip(events, events[1:]):
        cuda.call("cuEventElapsedTime", ctypes.byref(elapsed), start, end)
        times.append(elapsed.value)
    memory = engine.plan_bytes + engine.backend.api.working_memory(engine.engine) + sum(map(engine.size, engine.shapes))
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return {"median_ms": statistics.median(times), "p99_ms": p99, "memory_bytes": memory}


def _round_trip(engine: Engine) -> Callable[[], None]:
    pinned = {name: cuda.Memory(engine.size(name), on_host=True) for name in engine.shapes}
    for name in engine.inputs:
        engine.stream.download(pinned[name], engine.buffers[name], pinned[name].size)

    def work() -> None:
        for name in engine.inputs:
            engine.stream.upload(engine.buffers[name], pinned[name], pinned[name].size)
        engine.enqueue()
        for name in engine.outputs:
            engine.stream.download(pinned[name], engine.buffers[name], pinned[name].size)

    return work


def _captured(engine: Engine, work: Callable[[], None]) -> Callable[[], None]:
    """`work` as a CUDA graph, which leaves out the host's launch costs. Data-dependent shapes cannot be captured."""
    work()
    engine.stream.wait()
    if engine.allocator:
        return work
    try:
        cuda.call("cuStreamBeginCapture_v2", engine.stream, 0)
        try:
            work()
        finally:
            cuda.call("cuStreamEndCapture", engine.stream, ctypes.byref(handle := ctypes.c_void_p()))
        graph = cuda.Owned(handle, "cuGraphDestroy")
        ready = cuda.Owned(cuda.made("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0)), "cuGraphExecDestroy")
    except Failure:
        return work

    def launch(_holds_its_buffers: object = work) -> None:
        cuda.call("cuGraphLaunch", ready, engine.stream)

    return launch


def layers(engine: Engine) -> list[dict[str, Any]]:
    """The inspector's account of each layer, with its time as `ms`. The engine is slower from then on."""
    trt = engine.backend.trt
    spent: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined,misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            spent[name].append(milliseconds)

    engine.context.profiler = Profiler()
    for _ in range(_PROFILED_RUNS):
        engine.enqueue()
        engine.stream.wait()
    inspector = engine.engine.create_engine_inspector()
    listed = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON)).get("Layers", [])
    known = {each["Name"]: each for each in listed if isinstance(each, dict)}
    return [{**known.get(name, {"Name": name}), "ms": sum(times) / _PROFILED_RUNS} for name, times in spent.items()]
