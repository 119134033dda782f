"""Configs for DeepStream's nvinfer, with the recipe's preprocessing and the model's task."""

from collections.abc import Iterator
from dataclasses import dataclass

from trtbuild.calibration import table
from trtbuild.deploy import libraries, trtexec, truths
from trtbuild.deploy.bundle import FLOAT_MODEL, Bundle, Export, text_file
from trtbuild.deploy.nvinfer import parsers, tasks
from trtbuild.deploy.nvinfer.frames import Frames
from trtbuild.deploy.probe import Probe, Unrunnable
from trtbuild.graph import protos
from trtbuild.records import manifest
from trtbuild.records.interface import Feed
from trtbuild.support import files
from trtbuild.support.content import File, Files
from trtbuild.support.errors import InputError

Settings = dict[str, object]
_HEADER = "TRT-8601-EntropyCalibration2"  # nvinfer's calibrator is of this kind, and skips tables of others.
_MODES = ["fp32", "int8", "fp16"]  # By network-mode.
_RAW = "The configs give raw output tensors. Set network-type and a parser for your model's task."


@dataclass(frozen=True)
class _Route:
    """One way for nvinfer to come by an engine."""

    suffix: str
    purpose: str
    model: str
    mode: str
    more: Settings
    device: str = "gpu0"

    def engine(self, batch: int) -> str:
        """Where nvinfer saves what it builds. It builds again at each start unless model-engine-file names that."""
        return f"{self.model}_b{batch}_{self.device}_{self.mode}.engine"

    def settings(self, batch: int) -> Settings:
        source = {"onnx-file": self.model, "model-engine-file": self.engine(batch)}
        return {**source, "network-mode": _MODES.index(self.mode), **self.more}


def export(bundle: Bundle) -> Export:
    frames = Frames.of(bundle)
    libraries.require_self_registering(bundle, "nvinfer")
    reading, said = _reading(bundle, frames)
    model, notes = _dated(bundle, manifest.MODEL), [said, *frames.caveats(), *_caveats(bundle)]
    routes = [_Route("", "DeepStream releases that have strongly-typed", model, "fp32", {"strongly-typed": 1})]
    made = bundle.libraries | protos.to_files(typed := frames.adapted(bundle.typed), model)
    if obstacle := bundle.legacy_obstacle_for("nvinfer", _can_name):
        notes.append(f"There is no config for TensorRT 8: {obstacle}.")
    else:
        explicit, graphs, _ = bundle.weak(typed, model)
        routes += _legacy_routes(bundle, explicit)
        made |= graphs | _legacy_files(bundle, frames)
        notes += [trtexec.FROM_TABLE] * bundle.is_int8
    if isinstance(own := _route_of_engine(bundle, frames, routes), str):
        notes.append(
            f"{own}, so nvinfer builds its own on first use, and keeps it in this folder. For one that is checked, "
            "run `python3 runner.pyz --output FILE` first, with the config's model-engine-file as FILE."
        )
    else:
        made[own.engine(frames.batch)] = bundle.copied(manifest.ENGINE)[manifest.ENGINE]
        notes.append(
            f"config_infer{own.suffix}.txt has the build's engine, for TensorRT {bundle.record.runtime.version}. "
            "With another release or GPU, nvinfer builds its own in its place."
        )
    common = {**frames.settings, "gie-unique-id": 1, "network-type": 100, "output-tensor-meta": 1}
    common |= {"custom-lib-path": next(iter(bundle.libraries))} if bundle.libraries else {}
    for route in routes:
        settings = route.settings(frames.batch) | common
        made[f"config_infer{route.suffix}.txt"] = _config(f"{route.purpose}, giving raw tensors", settings, {})
        if reading:
            config = _config(route.purpose, settings | reading.settings, reading.for_each_class)
            made |= {f"config_{reading.name}{route.suffix}.txt": config, **reading.files}
    return Export(made, notes, frames.factors, model=model, float_model=_dated(bundle, FLOAT_MODEL), graph=typed)


def _route_of_engine(bundle: Bundle, frames: Frames, routes: list[_Route]) -> _Route | str:
    """The one that can load the build's engine, or why none can."""
    if not bundle.has_full_engine:
        return bundle.why_no_engine
    if not frames.is_direct:
        return "The graph's input was changed to suit nvinfer"
    if "version_compatible" in bundle.builder_options:
        return "The build's engine is version-compatible, which this tool cannot load"
    suffix = "_dla" if "dla_core" in bundle.builder_options else "_trt8" if bundle.is_of_tensorrt8 else ""
    return next((route for route in routes if route.suffix == suffix), routes[0])


def _dated(bundle: Bundle, model: str) -> str:
    """nvinfer names an engine after its graph. Under one name for all builds, it would go on loading the first."""
    return model.replace(".onnx", f"_{bundle.record.fingerprint[:8]}.onnx")


def _reading(bundle: Bundle, frames: Frames) -> tuple[parsers.Reading | None, str]:
    """With a note on it."""
    try:
        outputs = _outputs(bundle, frames)
    except Unrunnable as why:
        if not (kept := truths.kept_samples(bundle.folder, bundle.record)):
            return None, f"{_RAW} The task is unknown, because {why}: validation.keep_samples=4 would show it."
        outputs = kept[0][1]
    if (task := tasks.recognise(bundle, frames, outputs)) is None:
        return None, f"{_RAW} A classifier is known by `outputs.NAME.kind: classes`."
    reading = parsers.of(task, list(bundle.libraries))
    first = f" Run `sh {parsers.SCRIPT}` on the device first." if parsers.SCRIPT in reading.files else ""
    return reading, f"config_{reading.name}.txt reads {reading.summary}.{first} config_infer.txt gives raw tensors."


def _outputs(bundle: Bundle, frames: Frames) -> Feed:
    """For made-up frames. nvinfer makes room for one row of fixed size in each output for each frame."""
    shapes = {name: ends[1] for profile in bundle.record.profiles[:1] for name, ends in profile.items()}
    shapes |= {frames.port.name: frames.shape(frames.batch)}
    if all(port.shape and isinstance(port.shape[0], str) for port in bundle.record.inputs):
        shapes = {name: [min(frames.batch, 2), *shape[1:]] for name, shape in shapes.items()}
    probe, batch = Probe(bundle), shapes[frames.port.name][0]
    first, second = map(probe.run, probe.feeds(shapes, 2))
    for name, values in first.items():
        if values.shape[:1] != (batch,) or not values.size or values.shape != second[name].shape:
            raise InputError(
                f"nvinfer needs each output to have the batch as its first axis and a fixed size, and {name!r} is "
                f"{list(values.shape)} for a batch of {batch}. Export the model so, or without its own NMS."
            )
    return first


def _caveats(bundle: Bundle) -> Iterator[str]:
    if len(bundle.record.inputs) > 1:
        yield "The other inputs must be filled by NvDsInferInitializeInputLayers in custom-lib-path."
    if len(bundle.libraries) > 1:
        yield "nvinfer loads one library: for config_infer.txt, link the plugins into it."


def _can_name(layer: str) -> bool:
    return layer.isprintable() and ":" not in layer and ";" not in layer


def _legacy_routes(bundle: Bundle, explicit: str) -> Iterator[_Route]:
    """nvinfer enables INT8 only if it has a table, which TensorRT then ignores beside the pairs of `explicit`."""
    model, mode = _dated(bundle, FLOAT_MODEL), "int8" if bundle.is_int8 else "fp16" if bundle.has_half else "fp32"
    scales: Settings = {"int8-calib-file": manifest.TABLE} if bundle.is_int8 else {}
    # nvinfer's INT8 mode does not enable FP16, and TensorRT refuses a layer's precision that is not enabled.
    pins = ";".join(f"{name}:{'fp32' if bundle.is_int8 else each}:gpu" for name, each in bundle.float_layers.items())
    more = scales | ({"layer-device-precision": pins} if bundle.has_half and pins else {})
    purpose = "TensorRT 8 and earlier DeepStream releases"
    yield _Route("_trt8", purpose, explicit, mode, scales) if scales else _Route("_trt8", purpose, model, mode, more)
    if bundle.has_half:
        core = bundle.builder_options.get("dla_core", 0)
        yield _Route("_dla", "DLA", model, mode, more | {"enable-dla": 1, "use-dla-core": core}, f"dla{core}")


def _legacy_files(bundle: Bundle, frames: Frames) -> Files:
    made = protos.to_files(frames.adapted(bundle.float_graph), _dated(bundle, FLOAT_MODEL)) | bundle.float_listing
    if bundle.is_int8:
        written = table.parse(files.read_text(bundle.folder / manifest.TABLE), manifest.TABLE)
        header = written.header if written.header.endswith("EntropyCalibration2") else _HEADER
        made[manifest.TABLE] = File.of(table.render(header, frames.scales(dict(written.scales))).encode())
    return made


def _config(purpose: str, settings: Settings, for_each_class: Settings) -> File:
    """A GLib key file, in which a backslash escapes."""
    lines = [f"# nvinfer settings for {purpose}."]
    for group, entries in (("property", settings), ("class-attrs-all", for_each_class)):
        lines += [f"[{group}]"] if entries else []
        lines += (f"{key}={value}".replace("\\", "\\\\") for key, value in entries.items())
    return text_file(*lines)
