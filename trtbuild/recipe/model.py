"""The recipe's `model` section."""

from typing import Any, Self

from pydantic import (
    model_validator,
)

from trtbuild.recipe.section import CallableName, Section, about, section


class Model(Section):
    path: str | None = about("An ONNX file, or `hf://owner/repository/file.onnx`.", None)
    export: CallableName | None = about("`module:function`, called with the path to write ONNX to.", None)
    args: dict[str, Any] = section("Keywords for `export`.", dict)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.export is None):
            raise ValueError("give model.path (an ONNX file) or model.export (a callable that writes one), not both")
        return self
