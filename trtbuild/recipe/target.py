"""The recipe's `target` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from trtbuild.formats import FORMATS
from trtbuild.recipe.section import AnyCase, Precision, Section, about, section
from trtbuild.support import amounts
from trtbuild.support.errors import InputError

Word = Annotated[str, Field(pattern=r"^[^\x00]+$")]


def _bytes(value: Any) -> Any:
    try:
        return int(amounts.amount(value, amounts.BYTES, "the size")) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


class Builder(Section):
    workspace: Annotated[int | None, BeforeValidator(_bytes, json_schema_input_type=int | str | None)] = about(
        "The most memory that a kernel may work in, such as `4G`. Default: the GPU's.", None, ge=1 << 20
    )
    optimization_level: int | None = about("From 0, the quickest build, to 5. Default: 3.", None, ge=0, le=5)
    sparsity: bool = about("Use sparse kernels for weights that have the 2:4 pattern.", False)
    version_compatible: bool = about("Later releases of TensorRT can load the engine.", False)
    hardware_compatibility: Annotated[Literal["ampere_plus", "same_compute_capability"] | None, AnyCase] = about(
        "Which other GPUs can load the engine.", None
    )
    dla_core: int | None = about("Build for this DLA core. What it cannot do runs on the GPU.", None, ge=0)


class Target(Section):
    name: str = about("The preset: a file of `conf/target/`.", "tensorrt")
    engine: bool = about(
        "Build an engine, or stop at `model.onnx`. A Jetson's default is false without `python`.", True
    )
    python: Word | Annotated[list[Word], Field(min_length=1)] | None = about(
        "The Python that has TensorRT: a path, or a command such as `[ssh, orin, python3]`. Default: this one.", None
    )
    builder: Builder = section("Settings of TensorRT's builder.", Builder)
    runtime: Annotated[Literal["auto", "full", "rtx"], AnyCase] = about(
        "Full TensorRT or TensorRT-RTX. `auto` prefers full where it is usable.", "auto"
    )
    compute_capability: str | None = about("Of the device, such as 8.6. Default: any.", None, pattern=r"^\d+\.\d$")
    precisions: list[Precision] = about("What the device can compute in.", list(FORMATS))
    timing_cache: str | None = about("Full TensorRT: a timing cache to start from.", None)
    measure: bool = about("Measure latency where a GPU can run the engine.", True)

    @model_validator(mode="before")
    @classmethod
    def _no_engine_for_an_absent_jetson(cls, given: Any) -> Any:
        is_jetson = isinstance(given, dict) and str(given.get("name")).startswith("jetson_")
        return {"engine": bool(given.get("python")), **given} if is_jetson else given

    @property
    def command(self) -> tuple[str, ...]:
        return (self.python,) if isinstance(self.python, str) else tuple(self.python or ())
