"""What the sections of a recipe are made of."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from trtbuild.formats import FORMATS
from trtbuild.records.roles import KINDS, PLAIN


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


AnyCase = BeforeValidator(_lower)
OneOrMore = BeforeValidator(as_list)
if TYPE_CHECKING:
    Precision = str
    Default = str
    Fallback = str
    Kind = str
else:
    Precision = Annotated[Literal[*FORMATS], AnyCase]
    Default = Annotated[Literal["auto", *FORMATS], AnyCase]
    Fallback = Annotated[Literal[*(name for name, each in FORMATS.items() if not each.is_quantized)], AnyCase]
    Kind = Literal[*KINDS, *PLAIN]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
CallableName = Annotated[str, Field(pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$")]
Decoder = Literal["yolox", "yolov5", "yolov8"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True, protected_namespaces=()
    )


def about(description: str, default: Any = ..., **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def section(description: str, kind: Any) -> Any:
    return Field(default_factory=kind, description=description)
