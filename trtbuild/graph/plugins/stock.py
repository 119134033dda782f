"""TensorRT's stock plugins that trtbuild ships references for."""

from collections.abc import Callable
from typing import Any

from trtbuild.recipe.schema import Plugin
from trtbuild.support.usercode import UserCode

STANDARD_NMS = "StandardNMS"  # trtbuild's own, which no engine sees: `standard_nms.py` writes it out.
NMS_FORMS = {"plugin": "EfficientNMS_TRT", "standard": STANDARD_NMS}
# Op type to (reference, output types).
SHIPPED = {
    "EfficientNMS_TRT": ("trtbuild.graph.plugins.nms:efficient_nms", ["int32", "float32", "float32", "int32"]),
    STANDARD_NMS: ("trtbuild.graph.plugins.nms:efficient_nms", ["int32", "float32", "float32", "int32"]),
    "BatchedNMS_TRT": ("trtbuild.graph.plugins.nms:batched_nms", ["int32", "float32", "float32", "float32"]),
    "BatchedNMSDynamic_TRT": ("trtbuild.graph.plugins.nms:batched_nms", ["int32", "float32", "float32", "float32"]),
}


def reference(op: str) -> Callable[..., Any]:
    return UserCode([]).function(SHIPPED[op][0], f"plugins.{op}")


def reference_name(op: str, plugin: Plugin) -> str | None:
    return plugin.reference or SHIPPED.get(op, (None,))[0]
