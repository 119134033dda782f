"""`trtbuild init`: a commented recipe from a model's own inputs and custom ops."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild.cli.terminal import console
from trtbuild.data import state_pairs, text
from trtbuild.data.records import ARRAY_SUFFIXES, is_hidden
from trtbuild.graph import onnxfile
from trtbuild.graph.edits.suggestions import Suggestion, suggestions
from trtbuild.graph.plugins import stock
from trtbuild.recipe import paths, source
from trtbuild.recipe.compose import Composer
from trtbuild.records.interface import Interface, Port
from trtbuild.resolver import preflight
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import files, yamlfile
from trtbuild.support.errors import InputError, TrtbuildError
from trtbuild.support.usercode import CALLABLE

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
_UNKNOWN = "???"  # Hydra's mark for a value that must be given.
_TOKENS = 128
_SAMPLES = 16  # That are run, to see what each output is.


@dataclass(frozen=True)
class Request:
    model: str
    data: str | None = None
    preset: str | None = None
    preprocessor: str | None = None
    tokenizer: str | None = None
    output: str | None = None


def init(request: Request, ask: Callable[[str, list[str]], str] | None = None) -> tuple[Path, list[str]]:
    """The recipe that was written, and the keys that still need a value. `ask` lets the user choose among options."""
    stem = Path(request.model).stem
    if request.model.startswith(files.HUB):
        stem = files.HubFile.of(request.model, "MODEL").repository.partition("/")[2]
    target = Path(request.output or f"{stem}.yaml")
    if target.exists():
        raise InputError(f"{target} exists, and is left as it is. Name another file with --output.")
    if request.data and not paths.is_not_a_path(request.data) and not Path(request.data).exists():
        raise InputError(f"--data: there is no {request.data}.")
    model = onnxfile.read(files.local_file(request.model, "MODEL"))
    interface = model.interface()
    if fault := preflight.onnxruntime_fault(interface, interface.custom_ops):
        raise InputError(fault)
    writer = _Writer(request, interface, target.absolute().parent, ask)
    lines = list(writer.lines())
    files.write_atomically(target, ["\n".join([*lines, ""]).encode()])
    can_run = not (writer.open_keys or interface.custom_ops or CALLABLE.fullmatch(request.data or ""))
    lines += _outputs(interface, kinds := _kinds(target) if can_run else {})
    end = lines.index("inputs:")
    lines[end:end] = _edits([] if state_pairs.entries_for(interface) else suggestions(model.graph, kinds))
    files.write_atomically(target, ["\n".join([*lines, ""]).encode()])
    return target, writer.open_keys


def _kinds(file: Path) -> dict[str, str]:
    """What a build would take each output for. Nothing, where the recipe has a fault that `check` will name."""
    try:
        words = ["validation.enabled=false", f"calibration.samples={_SAMPLES}"]
        resolver = Resolver(Composer(file).recipe(words), file)
        comparison = resolver.stages(resolver.data, "cpu").search.simulator().signals()
    except TrtbuildError:
        return {}
    judged = {name: "classes" if each.classes.are_recognised else "values" for name, each in comparison.outputs.items()}
    return judged | {name: role.kind for role in comparison.roles for name in role.outputs}


def _edits(found: list[Suggestion]) -> Iterator[str]:
    """As comments, since each changes what the engine takes or gives."""
    if found:
        yield "  # edits:  # suggestions: remove the first # of this line and of those that you want"
    for edit, reason in found:
        yield f"  #   - {' '.join(_spelled(edit).splitlines())}  # {' '.join(reason.split())}"


def _outputs(interface: Interface, kinds: dict[str, str]) -> Iterator[str]:
    """An output of no certain kind is left to the build, which sees more samples."""
    known = {port.name: kinds[port.name] for port in interface.outputs if kinds.get(port.name, "values") != "values"}
    yield f"{'' if known else '# '}outputs:  # classes | tokens | embedding | detections | mask | picture | values"
    for port in interface.outputs:
        line = f"{_spelled(port.name)}: {{kind: {known.get(port.name, 'values')}}}"
        yield f"  {line}" if port.name in known else f"  # {line}  # inferred by each build"


def _spelled(value: Any) -> str:
    return yamlfile.dump([paths.literal(value)], flow=True).strip()[1:-1]


def _image_layout(port: Port) -> tuple[str, int] | None:
    shape = port.shape or []
    if len(shape) != 4 or port.dtype not in ("float32", "float16", "uint8"):
        return None
    return next(
        ((layout, int(depth)) for layout, depth in (("nchw", shape[1]), ("nhwc", shape[3])) if depth in (1, 3)), None
    )


class _Writer:
    def __init__(
        self, request: Request, interface: Interface, home: Path, ask: Callable[[str, list[str]], str] | None
    ) -> None:
        self.request, self.interface, self.home, self.ask = request, interface, home, ask
        self.open_keys: list[str] = []
        data = Path(request.data or "")
        within = data.iterdir() if request.data and data.is_dir() else ()
        first = next((each for each in within if not is_hidden(each.name)), data)
        self.has_arrays = first.suffix.lower() in ARRAY_SUFFIXES or paths.is_not_a_path(request.data or "")

    def _path(self, location: str) -> str:
        if paths.is_not_a_path(location) or Path(location).is_absolute():
            return _spelled(location)
        return _spelled(Path(os.path.relpath(location, self.home)).as_posix())

    def _open(self, key: str) -> str:
        self.open_keys.append(key)
        return _UNKNOWN

    def lines(self) -> Iterator[str]:
        request = self.request
        yield from (
            "# Paths are relative to this file. `trtbuild check` finds faults; `trtbuild build` builds.",
            "model:",
        )
        yield from (f"  path: {self._path(request.model)}", "inputs:")
        entries = state_pairs.entries_for(self.interface)
        for port in self.interface.inputs:
            if any(port.name in covered for covered, _ in entries.values()):
                continue
            yield f"  {_spelled(port.name)}:  # {' '.join(str(port).split())}"
            yield from (f"    {line}" for line in self._input(port))
        for key, (_, entry) in entries.items():
            yield f"  {_spelled(key)}:  # guessed from the names; a state starts as zeros of its smallest shape"
            yield from (f"    {name}: {_spelled(value)}" for name, value in entry.items())
            if _UNKNOWN in str(entry):
                self._open(f"inputs.{key}.shape")
        if request.tokenizer or (
            not self.has_arrays and any(port.name in text.USUAL_INPUTS for port in self.interface.inputs)
        ):
            path = self._path(request.tokenizer) if request.tokenizer else self._open("tokenizer.path")
            rows = (port.shape for port in self.interface.inputs if port.shape and len(port.shape) == 2)
            length = next((tokens for _, tokens in rows if isinstance(tokens, int)), _TOKENS)
            yield from ("tokenizer:", f"  path: {path}  # a Hugging Face tokenizer.json", f"  length: {length}")
        data = self._path(request.data) if request.data else self._open("calibration.data")
        yield from (
            "calibration:",
            f"  data: {data}  # real samples; a quarter are held out to check the build",
            "  samples: 256",
        )
        yield from (
            "precision:",
            "  default: auto  # the fastest that passes; or int8 | int4 | fp8 | fp16 | bf16 | fp32",
            "  # overrides:",
        )
        yield '  #   - {layers: "*head*", precision: fp16}'
        if self.interface.custom_ops:
            yield "plugins:"
        for op in self.interface.custom_ops:
            yield from (f"  {_spelled(op)}:", "    int8: false  # true only if the plugin takes and gives INT8")
            if op not in stock.SHIPPED:
                yield f"    library: {self._open(f'plugins.{op}.library')}  # a shared library or a Python file"
                yield "    # reference: module:function  # NumPy code for the op; needed unless it only ends the graph"
        yield "target: tensorrt  # tensorrt | onnx | a device, such as t4, ada or jetson_orin"

    def _input(self, port: Port) -> Iterator[str]:
        layout = None if self.has_arrays else _image_layout(port)
        image, size = self._image(port, *layout) if layout else ({}, None)
        if port.is_dynamic:
            dims: list[Any] = list(port.shape or [""])
            if layout and size:
                start = 2 if layout[0] == "nchw" else 1
                dims[start : start + 2] = [
                    have if isinstance(have, int) else want
                    for have, want in zip(dims[start : start + 2], size, strict=True)
                ]
            fill = _TOKENS if port.name in text.USUAL_INPUTS else None
            rest = [dim if isinstance(dim, int) else fill or _UNKNOWN for dim in dims[1:]]
            if _UNKNOWN in rest or port.shape is None:
                self._open(f"inputs.{port.name}.shape")
            yield "shape:  # what the engine accepts; the batch range is a suggestion"
            for which, batch in (("min", 1), ("opt", 1), ("max", 8)):
                shape = [dims[0] if isinstance(dims[0], int) else batch, *rest]
                yield f"  {which}: {_spelled(shape) if port.shape is not None else _UNKNOWN}"
        if image:
            yield "image:  # value = (pixel / divide - mean) / std"
            yield from (f"  {key}: {_spelled(value)}" for key, value in image.items())
        elif port.name not in text.USUAL_INPUTS and not self.has_arrays:
            yield (
                "# Fed from the data's column of this name. Or: `constant: [...]`, or `from_image: [height, "
                "width, scale]`."
            )

    def _image(self, port: Port, layout: str, depth: int) -> tuple[dict[str, Any], tuple[int, int] | None]:
        if self.request.preprocessor:
            image, size = _from_preprocessor(files.local_file(self.request.preprocessor, "--preprocessor"))
        else:
            presets, name = source.options_of("image", self.home), self.request.preset
            question = (
                f"How were images prepared when this model was trained? Its file does not say ({port.name} is {port})."
            )
            if name is None and self.ask:
                name = self.ask(question, [*presets, "other"])
            if name in (None, "other"):
                unknown = {
                    key: self._open(f"inputs.{port.name}.image.{key}")
                    for key in ("resize", "channels", "divide", "mean", "std")
                }
                return {**unknown, "layout": layout}, None
            image, size = yamlfile.read(presets[source.choose("image", str(name), self.home)]), None
        if depth == 1 and any(len(set(image.get(key, [0]))) > 1 for key in ("mean", "std")):
            raise InputError(f"{port.name} has one channel, but that preprocessing is for three. Run init without it.")
        single: dict[str, Any] = {key: image[key][0] for key in ("mean", "std") if key in image and depth == 1}
        gray = {"channels": "gray", **single} if depth == 1 else {}
        return {**image, **gray, "layout": layout}, size


def _from_preprocessor(file: Path) -> tuple[dict[str, Any], tuple[int, int] | None]:
    """The `image` section and the (height, width) that a Hugging Face image processor's settings amount to."""
    try:
        config = json.loads(files.read_text(file))
        size, crop = config.get("size"), config.get("crop_size") if config.get("do_center_crop", True) else None
        edge = size.get("shortest_edge") if isinstance(size, dict) else size
        frame = crop or size
        frame = (frame.get("height", edge), frame.get("width", edge)) if isinstance(frame, dict) else (frame, frame)
        fraction = config.get("crop_pct") or (frame[0] / edge if crop and edge else None)
        fit = {"resize": "center_crop", "crop_fraction": fraction} if fraction else {"resize": "stretch"}
        divide = round(1 / config.get("rescale_factor", 1 / 255), 6) if config.get("do_rescale", True) else 1
        scale = {"mean": config["image_mean"], "std": config["image_std"]} if config.get("do_normalize", True) else {}
        channels = "bgr" if config.get("do_flip_channel_order") else "rgb"
        interpolation = _PILLOW_FILTERS[config.get("resample", 2)]
        image = {**fit, "interpolation": interpolation, "channels": channels, "divide": divide, **scale}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is not an image processor's preprocessor_config.json ({error!r}). Use --preset."
        ) from None
    return image, (frame[0] or 0, frame[1] or 0) if all(frame) else None


def run(arguments: Namespace) -> None:
    def ask(question: str, options: list[str]) -> str:
        from rich.prompt import Prompt

        console(stderr=True).print(question)
        return Prompt.ask("Preset", choices=options, console=console(stderr=True))

    request = Request(
        arguments.model, arguments.data, arguments.preset, arguments.preprocessor, arguments.tokenizer, arguments.output
    )
    recipe, open_keys = init(request, ask if sys.stdin and sys.stdin.isatty() else None)
    print(f"Wrote {recipe}.")
    if open_keys:
        keys = ", ".join(open_keys)
        hint = " --preset or --preprocessor fills in an image's." if ".image." in keys else ""
        print(f"The model does not tell these, so replace each ??? with its value: {keys}.{hint}", file=sys.stderr)
    print(f"Next: `trtbuild check {recipe}`, then `trtbuild build {recipe}`.")
