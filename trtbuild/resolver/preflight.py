"""Faults that show before any long work."""

import re
from collections.abc import Collection
from pathlib import Path

from trtbuild.data import shapes
from trtbuild.data.samples import Data
from trtbuild.formats import FORMATS
from trtbuild.graph.plugins import stock
from trtbuild.pipeline.chain import Chain
from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Interface
from trtbuild.runtime import host
from trtbuild.support.errors import InputError, nearest, raise_all

_ORT_DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_GONE_IN_11 = ("BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "EfficientNMS_ONNX_TRT", "NMS_TRT", "NMSDynamic_TRT")
_ORT_OPS = ("SimplifiedLayerNormalization",)  # It has no domain.


def target_faults(recipe: Recipe) -> list[str]:
    target, faults = recipe.target, []
    for precision in sorted({each.name for each in recipe.precision.used} - {*target.precisions, "fp32"}):
        instead = next((each for each in FORMATS[precision].instead if each in target.precisions), "fp32")
        keys = [key for key in ("default", "fallback") if getattr(recipe.precision, key) == precision]
        remedy = f"precision.{keys[0]}={instead}" if keys else f"{instead} in precision.overrides"
        faults.append(f"The target {target.name} cannot compute in {precision.upper()}. Use {remedy}.")
    return faults


def data_faults(recipe: Recipe, carries_qdq: bool) -> list[str]:
    calibration, precision = recipe.calibration, recipe.precision
    if calibration.data or (carries_qdq and not calibration.table):
        return []
    if precision.quantizes and not calibration.table:
        name = [each.name for each in precision.used if each.is_quantized][-1].upper()
        return [
            f"{name} needs real samples to find its scales, and none are given. Set calibration.data (a folder of "
            "images, a list, a table or a .npz) or calibration.table. Scales are never made up."
        ]
    if not (precision.quantizes or precision.is_exact or recipe.validation.data) and recipe.validation.enabled:
        return [
            f"{precision.default.upper()} can overflow, and only samples show where. Set calibration.data, "
            "or set validation.enabled=false to accept an unchecked build."
        ]
    return []


def onnxruntime_fault(interface: Interface, ops: Collection[str]) -> str | None:
    """If one of the custom `ops` is ONNX Runtime's own, for which there is no plugin."""
    own = [op for op in ops if interface.custom_domains.get(op) in _ORT_DOMAINS or op in _ORT_OPS]
    if not own:
        return None
    quantized = [op for op in own if re.search("^Q[A-Z]|Quant|Integer|NBits|Bnb4", op)]
    op, (tool, before) = (quantized or own)[0], ("quantizer", "float model") if quantized else ("optimiser", "model")
    return (
        f"The node {interface.custom_ops[op]!r} is a {op}, which ONNX Runtime's {tool} wrote and only ONNX Runtime "
        f"runs. Give trtbuild the {before} from before that step: TensorRT fuses for itself, and trtbuild quantizes."
    )


def model_faults(recipe: Recipe, interface: Interface) -> list[str]:
    faults = shapes.input_faults(recipe, interface)
    outputs = [port.name for port in interface.outputs]
    faults += [
        f"outputs.{n}: the model has no such output.{nearest(n, outputs)}" for n in recipe.outputs if n not in outputs
    ]
    undeclared = {op: node for op, node in interface.custom_ops.items() if op not in recipe.plugins}
    if fault := onnxruntime_fault(interface, undeclared):
        return [*faults, fault]
    for op, node in interface.custom_ops.items():
        if op in undeclared:
            keys = "library: <its library>" + ("" if op in stock.SHIPPED else ", reference: <module:function>")
            stock_hint = f" For TensorRT's own, `plugins: {{{op}: {{}}}}` is enough." if op in stock.SHIPPED else ""
            faults.append(
                f"The node {node!r} is a {op}, which is not a standard ONNX op. "
                "If it is a TensorRT plugin, declare it: "
                f"`plugins: {{{op}: {{{keys}}}}}`.{stock_hint} Otherwise export the model without it."
            )
    unknown = (op for op in recipe.plugins if op not in interface.custom_ops)
    return faults + [
        f"plugins.{op}: the model has no such custom op.{nearest(op, interface.custom_ops)}" for op in unknown
    ]


def reference_files(chain: Chain) -> dict[str, Path]:
    """Of the plugins' references, by module name. Finding them runs no code."""
    code, found = chain.source.file.context.code, dict[str, Path]()
    for op, plugin in chain.source.plugins.items():
        found |= code.files(plugin.reference, f"plugins.{op}.reference") if plugin.reference else {}
    return found


def require_runnable(chain: Chain) -> None:
    if chain.cpu.needing_gpu and (obstacle := chain.gpu.obstacle):
        remedy = (
            f"a NumPy function that computes the op. A GPU could run the plugin itself, but {obstacle.rstrip('.')}."
        )
        needing = chain.cpu.needing_gpu.items()
        raise_all([f"{fault}. Set plugins.{op}.reference to `module:function`, {remedy}" for op, fault in needing])


def require_buildable(chain: Chain) -> None:
    traits, recipe = chain.traits.value, chain.recipe
    faults = list(traits.faults) if recipe.validation.enabled or recipe.calibration.data else []
    raise_all(faults + (traits.half_faults if recipe.precision.default != "fp32" else []))
    if traits.rtx_faults and recipe.target.engine and chain.tensorrt.toolchain.name == host.RTX:
        raise_all(traits.rtx_faults)
    if recipe.target.engine:
        raise_all([*_dla_faults(chain), *_plugin_faults(chain)])


def _dla_faults(chain: Chain) -> list[str]:
    if chain.recipe.target.builder.dla_core is None:
        return []
    ranged = {name for each in chain.tensorrt.profiles for name, (low, _, high) in each.items() if low != high}
    return [
        f"target.builder.dla_core: DLA takes no range of shapes. Give inputs.{n}.shape one." for n in sorted(ranged)
    ]


def _plugin_faults(chain: Chain) -> list[str]:
    stock_ops = [op for op, plugin in chain.source.plugins.items() if not plugin.library and op in _GONE_IN_11]
    if not stock_ops or (tools := chain.tensorrt.toolchain).name != host.FULL or tools.api.release < (11,):
        return []
    remedy = "Cut the model before it and use the `nms` edit, or build with TensorRT 10."
    return [f"{tools.api} has no {op}, which was removed in 11.0. {remedy}" for op in stock_ops]


def require_timing(chain: Chain, data: Data) -> None:
    is_timed = chain.recipe.target.engine and chain.recipe.target.measure
    obstacle = chain.tensorrt.toolchain.cannot_run if is_timed else "the target builds or times no engine"
    if obstacle or not data.validation:
        raise InputError(
            f"recovery.objective=latency times engines on the GPU, but {obstacle or 'validation is off'}. "
            "Build on the target GPU, or use recovery.objective=accuracy."
        )
