"""Every key of a recipe, with its type, default and meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from trtbuild.formats import FORMATS, FP32, INT4, INT8, NumberFormat
from trtbuild.recipe.model import Model
from trtbuild.recipe.section import (
    AnyCase,
    CallableName,
    Decoder,
    Default,
    Fallback,
    Finite,
    Kind,
    OneOrMore,
    Positive,
    Precision,
    Section,
    about,
    as_list,
    section,
)
from trtbuild.recipe.target import Target
from trtbuild.recipe.wording import Wording


def _from_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _starred(glob: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, glob.split("*"))))


ImageFact = Literal["height", "width", "scale", "scale_y", "scale_x", "original_height", "original_width"]

# Keys whose values are paths, relative to the file that holds them. `*` stands for any name.
PATH_KEYS = (
    "model.path",
    "calibration.data",
    "calibration.table",
    "validation.data",
    "validation.labels",
    "tokenizer.path",
    "plugins.*.library",
    "target.timing_cache",
    "python_path.*",
    "output_dir",
    "cache_dir",
)
# Keys that say where and how fast to work, and never change what is built.
LOCAL_KEYS = {"output_dir", "cache_dir", "workers", "sweep"}


class Profile(Section):
    min: list[NonNegativeInt] = about("The smallest shape that the engine accepts.")
    opt: list[PositiveInt] = about("The shape that the engine is tuned for.")
    max: list[PositiveInt] = about("The largest shape that the engine accepts.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max need the same number of axes")
        if any(not low <= best <= high for low, best, high in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("every axis needs min <= opt <= max")
        return self


def _as_profiles(value: Any) -> Any:
    def is_shape(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and not any(isinstance(dim, list | dict) for dim in item)

    items = [value] if is_shape(value) else as_list(value)
    return [dict.fromkeys(("min", "opt", "max"), item) if is_shape(item) else item for item in items]


class Image(Section):
    preset: str | None = about("A file of `conf/image/` whose values fill the keys that are not given.", None)
    resize: Annotated[Literal["stretch", "center_crop", "letterbox"], AnyCase] = about(
        "How to fit the size.", "stretch"
    )
    crop_fraction: float = about("`center_crop`: the share of the short side that is kept.", 1.0, gt=0, le=1)
    pad: int = about("`letterbox`: the pixel value of the border.", 0, ge=0, le=255)
    align: Annotated[Literal["center", "top_left"], AnyCase] = about("`letterbox`: where the picture goes.", "center")
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "area", "lanczos"], AnyCase] = about(
        "The resampling filter.", "bilinear"
    )
    library: Annotated[Literal["pillow", "opencv"], AnyCase] = about("Whose resizing to match.", "pillow")
    channels: Annotated[Literal["rgb", "bgr", "gray"], AnyCase] = about("The channel order of the model.", "rgb")
    layout: Annotated[Literal["nchw", "nhwc"] | None, AnyCase] = about("Needed only if the shape fits both.", None)
    divide: Positive = about("value = (pixel / divide - mean) / std, with pixels from 0 to 255.")
    mean: Annotated[list[Finite], OneOrMore] = about("One number, or one for each channel in order.", [0.0])
    std: Annotated[list[Positive], OneOrMore] = about("One number, or one for each channel in order.", [1.0])
    in_graph: bool = about("The engine takes uint8 NHWC pixels and normalises them. `shape` stays the model's.", False)

    @property
    def as_fed(self) -> "Image":
        """What is left to do to a picture outside the graph."""
        raw = {"divide": 1.0, "mean": [0.0], "std": [1.0], "layout": "nhwc", "in_graph": False}
        return self.model_copy(update=raw) if self.in_graph else self

    @property
    def depth(self) -> int:
        return 1 if self.channels == "gray" else 3

    @model_validator(mode="after")
    def _one_for_each_channel(self) -> Self:
        if {len(self.mean), len(self.std)} - {1, self.depth}:
            raise ValueError(f"mean and std need one number, or {self.depth} for channels: {self.channels}")
        return self


class Input(Section):
    shape: Annotated[list[Profile], BeforeValidator(_as_profiles)] = section(
        "One shape, `{min, opt, max}`, or a list of those for several profiles.", list
    )
    image: Image | None = about("Feed this input from image files.", None)
    constant: Any = about("One sample's value, the same for every sample.", None)
    from_image: list[ImageFact] | None = about("Feed these facts of each image's resize, as for `im_info`.", None)
    tokens: Literal["ids", "mask", "types"] | None = about("Feed this output of `tokenizer`.", None)
    state_of: str | None = about("The output that feeds this input in the next call. Each `*` is the name's.", None)
    column: str | None = about("The table column or array key that feeds this input. Default: its name.", None)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        keys = ("image", "constant", "from_image", "tokens", "state_of")
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each feed this input: keep one")
        return self


class Output(Section):
    kind: Annotated[Kind | None, AnyCase] = about(
        "What it is for, which decides how it is judged. Default: inferred.", None
    )
    decoder: Decoder | None = about("`detections`: the layout of a YOLO head. Default: inferred.", None)
    threshold: Finite | None = about("`detections`: a score to judge at too. `mask`: where its values are cut.", None)

    @model_validator(mode="after")
    def _suits_the_kind(self) -> Self:
        if self.decoder and self.kind != "detections":
            raise ValueError("decoder needs kind: detections")
        if self.threshold is not None and self.kind not in ("detections", "mask"):
            raise ValueError("threshold needs kind: detections or kind: mask")
        if self.kind == "detections" and not 0 < (0.5 if self.threshold is None else self.threshold) < 1:
            raise ValueError("the threshold of detections is a score between 0 and 1")
        return self


class Tokenizer(Section):
    path: str = about("A Hugging Face `tokenizer.json`, local or `hf://`.")
    length: PositiveInt = about("Text is cut and padded to this many tokens.", 128)
    column: str | None = about("The table column of the text. Default: `text` or `sentence`.", None)
    pair_column: str | None = about("The column of a second text, for models that take pairs.", None)


class Calibration(Section):
    data: str | None = about("A folder, list, table, `.npz`, `.npy` or `module:function`.", None)
    samples: PositiveInt = about("Use at most this many.", 256)
    table: str | None = about("Take scales from this calibration table.", None)
    table_names: dict[str, str] = section("The model's tensor name to the table's, where they differ.", dict)
    table_header: str = about(
        "The first line of the table that is written.", "TRT-8601-EntropyCalibration2", pattern=r"^[\w.-]+$"
    )
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = about(
        "Where passes over samples run. `auto`: on a GPU from 512 samples.", "auto"
    )


class Algorithm(Section):
    name: Annotated[Literal["auto", "entropy", "minmax", "percentile", "mse"], AnyCase] = about(
        "How each tensor's range is chosen.", "auto"
    )
    percentile: float = about("`percentile`: the share of values inside the range.", 99.99, gt=0, le=100)


class Override(Section):
    layers: Annotated[list[str], OneOrMore] = section("Globs over node names, or exact names.", list)
    regex: str | None = about("A regular expression that must match the whole node name.", None)
    op: Annotated[list[str], OneOrMore] = section("Op types.", list)
    span: list[str] | None = about("`[first, last]`: every node on a path between.", None, min_length=2, max_length=2)
    tensors: Annotated[list[str], OneOrMore] = section("Globs over tensor names, for `range` or `algorithm`.", list)
    precision: Precision | None = about("The precision of the matched layers.", None)
    range: Positive | None = about("A fixed range, -range to range, for the tensors or the layers' inputs.", None)
    algorithm: Annotated[Algorithm | None, BeforeValidator(_from_name)] = about("Another algorithm for those.", None)

    @property
    def selects_nodes(self) -> bool:
        return bool(self.layers or self.regex or self.op or self.span)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.selects_nodes == bool(self.tensors):
            raise ValueError("choose nodes (layers, regex, op, span) or tensors, one of the two")
        if not (self.precision or self.range or self.algorithm):
            raise ValueError("say what to set: precision, range or algorithm")
        if self.tensors and self.precision:
            raise ValueError("precision belongs to layers: use `layers` in place of `tensors`")
        if self.range and self.algorithm:
            raise ValueError("give range or algorithm, not both")
        try:
            re.compile(self.regex or "")
        except re.error as error:
            raise ValueError(f"regex {self.regex!r} is not valid: {error}") from None
        return self


class Precisions(Section):
    default: Default = about(
        "The precision of the model. `auto`: the fastest of INT8, `fallback` and FP32 that passes the gate.", INT8.name
    )
    fallback: Fallback = about("For what is not quantized.", "fp16")
    block_size: Literal[32, 64, 128, 256] = about("INT4: the most weights that share a scale.", INT4.block)
    overrides: list[Override] = section("The last match wins, and is never overruled.", list)

    @property
    def is_default_quantized(self) -> bool:
        return self.default != "auto" and FORMATS[self.default].is_quantized

    @property
    def is_default_in_blocks(self) -> bool:
        return self.default != "auto" and bool(FORMATS[self.default].block)

    @property
    def floating(self) -> str:
        """The precision of layers that are not quantized."""
        return self.fallback if self.default == "auto" or self.is_default_quantized else self.default

    @property
    def used(self) -> list[NumberFormat]:
        named = {self.default, self.floating, *(each.precision for each in self.overrides)}
        return [each for each in FORMATS.values() if each.name in named]

    @property
    def is_exact(self) -> bool:
        return self.used == [FP32]

    @property
    def quantizes(self) -> bool:
        return any(each.is_quantized for each in self.used)


class Plugin(Section):
    library: str | None = about("A shared library or a Python file that registers it. None for stock plugins.", None)
    version: str | None = about("Default: the node's `plugin_version`, else 1.", None)
    namespace: str | None = about("Default: the node's `plugin_namespace`, else none.", None)
    reference: CallableName | None = about("`module:function` that computes the op in NumPy.", None)
    int8: bool = about("Whether the plugin takes and gives INT8.", False)
    scale_fields: list[str] = about(
        "`int8`: the fields that receive the input and output scales; `[]` for one scale shared by all.",
        ["input_scale", "output_scale"],
    )
    outputs: list[str] | None = about("The type of each output. Default: what the model says, else float32.", None)
    selects: bool | None = about("Whether it picks or sorts, as NMS does. Default: judged by its name.", None)

    @model_validator(mode="after")
    def _two_fields(self) -> Self:
        if len(self.scale_fields) not in (0, 2):
            raise ValueError("scale_fields needs two names, for inputs and outputs, or none")
        return self


class Validation(Section):
    enabled: bool = about("Compare the build with the source model.", True)
    data: str | None = about("Default: samples of `calibration.data` that calibration does not see.", None)
    samples: PositiveInt | None = about("At most this many. Default: 128 held out, or 1000 of `data`.", None)
    min_sqnr: Finite = about("The least SQNR of each output, in dB. The limits of other kinds move with it.", 15.0)
    metric: Annotated[
        str | None, Field(pattern=r"^(top1|top5|map|miou|psnr|perplexity|spearman|[A-Za-z_][\w.]*:\w+)$")
    ] = about("`top1`, `top5`, `map`, `miou`, `psnr`, `perplexity`, `spearman` or `module:function`.", None)
    max_drop: float | None = about(
        "The most of the metric to lose. Default: 1 point, 0.2 dB or 3%, beyond doubt.", None, ge=0
    )
    labels: str | None = about("COCO JSON, a folder of YOLO text files or masks, or a list of class names.", None)
    label_column: str = about("The table column or array key of the labels.", "label")
    output: str | None = about("The output that the metric reads. Default: the first.", None)
    decoder: Decoder | None = about("`map`: the layout of the detector's head.", None)
    check_data: bool = about("Refuse samples that are too alike, or whose scale does not suit the first layer.", True)
    keep_samples: int = about("How many real samples the build folder keeps, for `verify` and the report.", 0, ge=0)


class Recovery(Section):
    enabled: bool = about("Smooth, correct and search. If false, quantize as told.", True)
    max_slowdown: float = about(
        "The most time that accuracy beyond the gate may cost, as a share of the fastest plan's.", 0.4, ge=0, le=10
    )
    objective: Literal["accuracy", "latency"] = about(
        "`latency`: time several plans on the GPU and keep the fastest that passes the gate.", "accuracy"
    )


class Sweep(Section):
    objective: Literal["accuracy", "latency"] = about("What a sweeper such as Optuna's optimises.", "accuracy")


class Recipe(Section):
    name: str = about("Default: the file's stem.", pattern=r"^[^/\\]*[^/\\.][^/\\]*$")
    seed: int = about("Chooses the calibration samples.", 0, ge=0)
    model: Model = about("The source model.")
    inputs: dict[str, Input] = section(
        "By the model's input names, in which `*` is any text. Static inputs fed from arrays need no entry.", dict
    )
    outputs: dict[str, Output] = section(
        "By the model's output names. Needed only where a kind is inferred wrongly.", dict
    )
    tokenizer: Tokenizer | None = about("Feeds `input_ids`, `attention_mask` and `token_type_ids` from text.", None)
    calibration: Calibration = section("Where scales come from.", Calibration)
    algorithm: Algorithm = section("A name, which chooses a file of `conf/algorithm/`.", Algorithm)
    precision: Precisions = section("What each layer computes in.", Precisions)
    plugins: dict[str, Plugin] = section("By op type.", dict)
    validation: Validation = section("The gate.", Validation)
    recovery: Recovery = section("What is done to pass the gate.", Recovery)
    target: Target = section("A name, which chooses a file of `conf/target/`.", Target)
    sweep: Sweep = section("For `-m`.", Sweep)
    python_path: list[str] = section("Where `module:function` is looked for. Default: the recipe's folder.", list)
    workers: PositiveInt | None = about("Default: the cores that this process may use. Never changes a result.", None)
    output_dir: str | None = about("Default: `outputs/<name>`.", None)
    cache_dir: str | None = about("Default: `$TRTBUILD_CACHE_DIR`, else the user's cache folder.", None)

    _wording: Wording = PrivateAttr(default_factory=Wording)

    @property
    def wording(self) -> Wording:
        return self._wording

    def written_as(self, wording: Wording) -> Self:
        self._wording = wording
        return self

    def input(self, name: str) -> Input:
        entry = self.inputs.get(key := self.input_key(name)) or Input()
        if entry.state_of and key != name and (match := _starred(key).fullmatch(name)):
            parts = iter(match.groups())
            return entry.model_copy(update={"state_of": re.sub(r"\*", lambda _: next(parts, "*"), entry.state_of)})
        if name == "token_type_ids" and not entry.shape:
            return entry.model_copy(update={"shape": self.input("input_ids").shape})
        return entry

    def input_key(self, name: str) -> str:
        """The key of `inputs` for an input: its name, or else the first glob that matches."""
        globs = (key for key in self.inputs if "*" in key and _starred(key).fullmatch(name))
        return name if name in self.inputs else next(globs, name)

    @property
    def has_state(self) -> bool:
        return any(each.state_of for each in self.inputs.values())

    @property
    def searches(self) -> bool:
        return self.recovery.enabled and (self.precision.default == "auto" or not self.precision.is_exact)

    def in_each_precision(self) -> list["Recipe"]:
        """This recipe; or for `precision.default=auto`, one for each precision to try, the narrowest first."""
        if self.precision.default != "auto":
            return [self]
        is_calibrated = bool(self.calibration.data or self.calibration.table)
        wanted = dict.fromkeys((*([INT8.name] if is_calibrated else []), self.precision.fallback, "fp32"))
        offered = (each for each in wanted if each in (*self.target.precisions, "fp32"))
        precisions = (self.precision.model_copy(update={"default": each}) for each in offered)
        return [self.model_copy(update={"precision": each}) for each in precisions]
