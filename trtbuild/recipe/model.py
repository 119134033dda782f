"""The recipe's `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from trtbuild.recipe.section import AnyCase, CallableName, Decoder, OneOrMore, Section, about, section

MOST_CANDIDATES = 1024  # Of the standard form of NMS, which compares each of them with every other.


def _batch(value: Any) -> Any:
    if value is None or value == "dynamic" or (type(value) is int and value > 0):
        return value
    raise ValueError(f"give `dynamic` or a number of samples, not {value!r}")


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str | int) else value)


class Nms(Section):
    decoder: Decoder | None = about("The layout of a YOLO head. `yolox` is the raw one, before its grid.", None)
    output: str | None = about("The output that holds that head. Default: the only one.", None)
    boxes: str | None = about("In place of `decoder`: an output of corners, as [batch, anchor, 4].", None)
    scores: str | None = about("With `boxes`: an output of scores from 0 to 1, as [batch, anchor, class].", None)
    background: NonNegativeInt | None = about("A class that is never reported.", None)
    score: float = about("The least score that is reported.", 0.25, gt=0, lt=1)
    iou: float = about("A box gives way to a better one of its class that it overlaps by more.", 0.65, gt=0, lt=1)
    most: PositiveInt = about("Boxes for each picture.", 100, le=MOST_CANDIDATES)
    form: Annotated[Literal["auto", "plugin", "standard"], AnyCase] = about(
        "`EfficientNMS_TRT`, or standard ONNX ops. `auto`: the plugin, except for TensorRT-RTX.", "auto"
    )

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        is_pair = self.boxes and self.scores and not (self.decoder or self.output)
        if not (is_pair or (self.decoder and not (self.boxes or self.scores))):
            raise ValueError("give `decoder` for a YOLO head, or else both `boxes` and `scores`")
        return self


class Scores(Section):
    output: str | None = about("The output of scores. Default: the only one.", None)
    axis: int | None = about("Of the classes. Default: the only one after the batch that is longer than 1.", None)


class TopK(Scores):
    k: PositiveInt = about("How many of the best to give.", le=3840)  # TensorRT's limit.


Names = Annotated[list[str], Field(min_length=1), OneOrMore]


class Edit(Section):
    """Each key is a module of `graph.edits`."""

    batch: Annotated[Literal["dynamic"] | int | None, BeforeValidator(_batch)] = about(
        "Make the batch a number of samples, or dynamic.", None
    )
    inputs: Names | None = about("Start the graph at these tensors.", None)
    outputs: Names | None = about("End the graph at these tensors.", None)
    rename: dict[str, str] | None = about("Each input's or output's name to its new one.", None, min_length=1)
    nms: Nms | None = about("Decode a detector's outputs, and give final boxes in their place.", None)
    softmax: Annotated[Scores | None, _short_for("output")] = about("Give probabilities in place of scores.", None)
    argmax: Annotated[Scores | None, _short_for("output")] = about("Give the best class in place of scores.", None)
    topk: Annotated[TopK | None, _short_for("k")] = about("Give the best scores and their classes.", None)
    io: Annotated[Literal["fp16"] | None, AnyCase] = about("The type of the float inputs and outputs.", None)
    call: CallableName | None = about("`module:function`, which is given an `onnx.ModelProto` to change.", None)

    @property
    def kind(self) -> str:
        return next(key for key, value in self if value is not None)

    @model_validator(mode="after")
    def _one_edit(self) -> Self:
        if len(given := [key for key, value in self if value is not None]) != 1:
            found = f"has {' and '.join(given)}" if given else "is empty"
            raise ValueError(f"each item is one edit, as in `- {{batch: dynamic}}`, and this one {found}")
        return self


class Model(Section):
    path: str | None = about("An ONNX file, or `hf://owner/repository/file.onnx`.", None)
    export: CallableName | None = about("`module:function`, called with the path to write ONNX to.", None)
    args: dict[str, Any] = section("Keywords for `export`.", dict)
    edits: list[Edit] = section("Changes to the graph, made in order before all else. Each is checked.", list)

    @property
    def callables(self) -> dict[str, str]:
        """The user's code that makes the model, by its key in the recipe."""
        named = {f"model.edits.{index}.call": edit.call for index, edit in enumerate(self.edits)}
        return {key: name for key, name in {"model.export": self.export, **named}.items() if name}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.export is None):
            raise ValueError("give model.path (an ONNX file) or model.export (a callable that writes one), not both")
        return self

    @model_validator(mode="after")
    def _nms_is_last(self) -> Self:
        """So its four outputs are always the first, which exports rely on."""
        kinds = [edit.kind for edit in self.edits]
        after = kinds[kinds.index("nms") + 1 :] if "nms" in kinds else []
        if late := [kind for kind in after if kind not in ("rename", "io")]:
            raise ValueError(f"in model.edits only `rename` and `io` may follow `nms`: put `{late[0]}` before it")
        return self
