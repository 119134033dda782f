"""What differs between the generations of TensorRT's API. Nothing here imports TensorRT."""

from __future__ import annotations

import re
from typing import Any, Mapping

FULL, RTX = "tensorrt", "tensorrt-rtx"
OLDEST = (8, 5)


class Ten:
    """TensorRT 10, and what the others share with it."""

    title = "TensorRT"
    times_kernels = True

    def __init__(self, version: str) -> None:
        self.version, self.release = version, tuple(map(int, re.findall(r"\d+", version)))

    def __str__(self) -> str:
        return f"{self.title} {self.version}"

    def refusals(self, options: Mapping[str, Any], dla_cores: int) -> list[str]:
        """One for each setting of `target.builder` that cannot be had."""
        reasons = {option: self.lacks(option, value) for option, value in options.items()}
        if options.get("dla_core", -1) >= dla_cores and not reasons["dla_core"]:
            reasons["dla_core"] = f"this device has {dla_cores} DLA cores"
        return [
            f"target.builder.{option}: {self} cannot take it, because {reason}. Remove it."
            for option, reason in reasons.items()
            if reason
        ]

    def lacks(self, option: str, value: Any) -> str:
        """Why this TensorRT does not take that setting of `target.builder`, or nothing."""
        if value == "same_compute_capability" and self.release < (10, 9):
            return "that level came with 10.9"
        if option == "dla_core" and (10, 8) <= self.release < (11, 4, 1):
            return "releases from 10.8 to 11.4.0 have no DLA"
        return ""

    def is_weakly_typed(self, for_dla: bool) -> bool:
        return for_dla

    def network_flags(self, trt: Any, is_weak: bool) -> int:
        return 0 if is_weak else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)

    def configure(self, trt: Any, config: Any, capabilities: list[str] | None) -> None:
        """`capabilities` are the GPUs to build for, where that can be chosen. None means the one at hand."""

    def node_of(self, fault: Any) -> str:
        return f" at the node {fault.node_name()!r} ({fault.node_operator()})" if fault.node_name() else ""

    def creators(self, registry: Any) -> list[Any]:
        return list(registry.all_creators)

    def context_for(self, trt: Any, engine: Any) -> tuple[Any, Any]:
        """An execution context, and what must outlive it."""
        return engine.create_execution_context(), None

    def working_memory(self, engine: Any) -> int:
        return int(engine.device_memory_size if self.release < (10, 1) else engine.device_memory_size_v2)


class Eight(Ten):
    """8.5 and 8.6: no strong typing."""

    def lacks(self, option: str, value: Any) -> str:
        if option in ("optimization_level", "version_compatible", "hardware_compatibility") and self.release < (8, 6):
            return "it came with 8.6"
        return super().lacks(option, value)

    def is_weakly_typed(self, for_dla: bool) -> bool:
        return True

    def network_flags(self, trt: Any, is_weak: bool) -> int:
        return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)

    def configure(self, trt: Any, config: Any, capabilities: list[str] | None) -> None:
        """Without cuDNN and cuBLAS, as in TensorRT 10: they take most of a gigabyte, and long to time."""
        own = (trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS)
        config.set_tactic_sources(sum(1 << int(each) for each in own))
        config.set_preview_feature(trt.PreviewFeature.DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805, True)

    def node_of(self, fault: Any) -> str:
        return f" at node number {fault.node()}" if fault.node() >= 0 else ""

    def creators(self, registry: Any) -> list[Any]:
        return list(registry.plugin_creator_list)


class Eleven(Ten):
    """Strongly typed throughout, for DLA too."""

    def is_weakly_typed(self, for_dla: bool) -> bool:
        return False


class Rtx(Eleven):
    title = "TensorRT-RTX"
    times_kernels = False

    def lacks(self, option: str, value: Any) -> str:
        is_full_only = option in ("version_compatible", "hardware_compatibility", "dla_core")
        return "only full TensorRT has it" if is_full_only else ""

    def configure(self, trt: Any, config: Any, capabilities: list[str] | None) -> None:
        names = ["CURRENT"] if capabilities is None else capabilities
        if names:
            config.num_compute_capabilities = len(names)
        for index, name in enumerate(names):
            config.set_compute_capability(getattr(trt.ComputeCapability, name), index)

    def context_for(self, trt: Any, engine: Any) -> tuple[Any, Any]:
        """Left to itself it starts with generic kernels, and swaps in better ones as it runs."""
        config = engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        return engine.create_execution_context(config), config

    def working_memory(self, engine: Any) -> int:
        return int(engine.device_memory_size_v2)


def generation(runtime: str, version: str) -> Ten:
    release = Ten(version).release
    return (Rtx if runtime == RTX else Eight if release < (10,) else Ten if release < (11,) else Eleven)(version)
