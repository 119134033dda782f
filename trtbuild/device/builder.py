"""Turning a graph into an engine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping, Sequence

from trtbuild.device import weak
from trtbuild.device.backend import Backend
from trtbuild.device.errors import INPUT, REFUSAL, Failure


def new_builder(backend: Backend) -> Any:
    try:
        return backend.trt.Builder(backend.logger)
    except TypeError as error:  # The bindings' way to say that no builder could be made.
        raise Failure(f"TensorRT cannot start: {backend.first_error()}. `trtbuild doctor` says more.") from error


def build(
    backend: Backend,
    model: Path,
    profiles: Sequence[Mapping[str, Sequence[Sequence[int]]]] = (),
    capabilities: list[str] | None = None,
    options: Mapping[str, Any] | None = None,
    weakly: weak.Weak | None = None,
    timings: bytes = b"",
) -> tuple[memoryview, bytes]:
    """The plan, and the kernel timings, those given among them. A profile maps an input to (min, opt, max)."""
    trt, builder = backend.trt, new_builder(backend)
    backend.errors.clear()
    network = builder.create_network(backend.api.network_flags(trt, weakly is not None))
    parser = trt.OnnxParser(network, backend.logger)  # It owns the weights.
    _parse(backend, parser, network, model)
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Names the ONNX nodes behind each layer.
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for name, (low, best, high) in shapes.items():
            profile.set_shape(name, low, best, high)
        config.add_optimization_profile(profile)
    backend.api.configure(trt, config, capabilities)
    _set_options(backend, builder, config, options or {})
    if weakly:
        weak.apply(trt, config, network, weakly)
    if weakly and weakly["table"]:  # TensorRT owns neither this nor the timings: both must outlive the build.
        config.int8_calibrator = calibrator = weak.calibrator(trt, (model.parent / weakly["table"]).read_bytes())  # noqa: F841
    known = _start_from(backend, config, timings) if backend.api.times_kernels else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Failure(f"TensorRT cannot build the graph: {backend.first_error()}", REFUSAL)
    return memoryview(plan), b"" if known is None else bytes(memoryview(known.serialize()))


def _parse(backend: Backend, parser: Any, network: Any, model: Path) -> None:
    before = Path.cwd()
    os.chdir(model.parent)  # The length of the folder's name must not move what is allocated next.
    try:
        is_parsed = parser.parse_from_file(model.name)
    finally:
        os.chdir(before)
    if not is_parsed:
        fault = parser.get_error(0) if parser.num_errors else None
        detail = f"{backend.api.node_of(fault)}: {' '.join(fault.desc().split())}" if fault else ""
        raise Failure(f"TensorRT cannot read the graph{detail} ({backend.first_error()})", REFUSAL)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise Failure(
                f"The values of the input {tensor.name!r} decide a shape in the model, and trtbuild builds no engine "
                f"for that. Set inputs.{tensor.name}.constant, which is then folded into the graph, or export the "
                "model with the shape taken from another input's."
            )


def _set_options(backend: Backend, builder: Any, config: Any, options: Mapping[str, Any]) -> None:
    """Those of `target.builder` that are set."""
    trt = backend.trt
    if faults := backend.api.refusals(options, builder.num_DLA_cores if "dla_core" in options else 0):
        raise Failure(" ".join(faults), INPUT)
    if "workspace" in options:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace"])
    if "optimization_level" in options:
        config.builder_optimization_level = options["optimization_level"]
    if "sparsity" in options:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if "version_compatible" in options:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if "hardware_compatibility" in options:
        level = options["hardware_compatibility"].upper()
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
    if "dla_core" in options:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, options["dla_core"]
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def _start_from(backend: Backend, config: Any, timings: bytes) -> Any:
    known = config.create_timing_cache(bytes(timings))
    if known is None or not config.set_timing_cache(known, False):  # It is another GPU's or version's.
        config.set_timing_cache(known := config.create_timing_cache(b""), False)
        backend.errors.clear()
    return known
