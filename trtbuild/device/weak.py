"""Holding a weakly typed network to the plan: builder flags, pinned precisions, and scales from a table."""

from __future__ import annotations

from typing import Any, Mapping, TypedDict


class Weak(TypedDict):
    half: bool
    int8: bool
    pins: dict[str, str]  # A node to fp16 or fp32.
    implicit: bool  # Whether the graph is the float twin, which has neither casts nor Q/DQ.
    table: str | None  # The name of a calibration table, for a graph that has no Q/DQ.


def apply(trt: Any, config: Any, network: Any, weak: Weak) -> None:
    if weak["half"]:
        config.set_flag(trt.BuilderFlag.FP16)
        config.clear_flag(trt.BuilderFlag.TF32)  # What is left in FP32 needs all its bits.
    if weak["int8"]:
        config.set_flag(trt.BuilderFlag.INT8)
    if weak["half"] or weak["int8"]:
        _pin(trt, config, network, weak["pins"], weak["implicit"])


def _pin(trt: Any, config: Any, network: Any, pins: Mapping[str, str], implicit: bool) -> None:
    """Outside the implicit form every FP16 layer is pinned, and one that has no such kernel must not stop the build."""
    flag = trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS if implicit else trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS
    types = {"fp16": trt.float16, "fp32": trt.float32}
    for layer in map(network.get_layer, range(network.num_layers)):
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        is_float = all(each.dtype in types.values() and not each.is_shape_tensor for each in outputs)
        if layer.name in pins and is_float and layer.type not in (trt.LayerType.CONSTANT, trt.LayerType.IDENTITY):
            config.set_flag(flag)
            layer.precision = types[pins[layer.name]]
            for index, each in enumerate(outputs):  # Or it could still overflow on its way to the next.
                if pins[layer.name] == "fp32" or not (implicit or each.is_network_output):
                    layer.set_output_type(index, types[pins[layer.name]])


def calibrator(trt: Any, table: bytes) -> Any:
    """One that has no samples, so that every scale is the table's."""

    class FromTable(trt.IInt8EntropyCalibrator2):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return table

        def write_calibration_cache(self, content: Any) -> None:
            pass

    return FromTable()
