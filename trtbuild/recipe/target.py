"""The recipe's `target` section."""

from typing import Annotated, Literal

from trtbuild.formats import FORMATS
from trtbuild.recipe.section import AnyCase, Precision, Section, about


class Target(Section):
    name: str = about("The preset: a file of `conf/target/`.", "tensorrt")
    engine: bool = about("Build an engine. If false, stop at `model.onnx`.", True)
    runtime: Annotated[Literal["auto", "full", "rtx"], AnyCase] = about(
        "Full TensorRT or TensorRT-RTX. `auto` prefers full where it is usable.", "auto"
    )
    compute_capability: str | None = about("Of the device, such as 8.6. Default: any.", None, pattern=r"^\d+\.\d$")
    precisions: list[Precision] = about("What the device can compute in.", list(FORMATS))
    timing_cache: str | None = about("Full TensorRT: a timing cache to start from.", None)
    measure: bool = about("Measure latency where a GPU can run the engine.", True)
