"""The graph, and the trtexec command for each TensorRT version, for a device that has no Python."""

import shlex
from collections.abc import Iterator

from trtbuild.deploy import libraries, text
from trtbuild.deploy.bundle import Bundle, Export, Legacy
from trtbuild.records import manifest
from trtbuild.support.content import File
from trtbuild.support.errors import InputError

Profile = dict[str, list[list[int]]]
FROM_TABLE = "DLA takes its scales from the table, which is less exact: `python3 runner.pyz --dla-core 0` checks it."
_WORKSPACE = 1 << 30  # 8.2 defaults to 16 MB, too little for most kernels. A Nano has 2 GB or more.


def export(bundle: Bundle) -> Export:
    made, notes = {**bundle.copied(manifest.MODEL), **bundle.libraries}, []
    typed = typed_arguments(bundle, manifest.MODEL, manifest.ENGINE)
    made["trtexec11.sh"] = script("TensorRT 11", typed)
    made["trtexec10.sh"] = script("TensorRT 10", [*typed, "--stronglyTyped"])
    if obstacle := legacy_obstacle(bundle):
        return Export(made, [f"There is no script for TensorRT 8: {obstacle}."])
    first = next(iter(bundle.record.profiles), {})
    eight = bundle.for_tensorrt8
    made |= bundle.implicit.files | eight.files
    made["trtexec8.sh"] = script("TensorRT 8.4 to 8.6", legacy_arguments(bundle, eight, manifest.ENGINE, first))
    if not any(port.dtype == "uint8" for port in (*bundle.record.inputs, *bundle.record.outputs)):
        needs_fp32 = bundle.has_half and "fp32" in eight.pins.values()
        flags = [each for each in _flags(bundle, eight) if each != "--fp16" or not needs_fp32]
        workspace = f"--workspace={bundle.builder_options.get('workspace', _WORKSPACE) >> 20}"
        arguments = [*_legacy_source(bundle, eight.model, manifest.ENGINE, first), workspace, *flags]
        made["trtexec82.sh"] = script("TensorRT 8.2", arguments)
        if needs_fp32:
            notes.append("8.2's trtexec cannot keep single layers in FP32, so trtexec82.sh uses no FP16.")
    if bundle.has_half:
        fixed = {name: [best] * 3 for name, (_, best, _) in first.items()}
        core = f"--useDLACore={bundle.builder_options.get('dla_core', 0)}"
        arguments = [*legacy_arguments(bundle, bundle.implicit, manifest.ENGINE, fixed), core]
        made["trtexec_dla.sh"] = script("DLA, with TensorRT 8.4 to 10.7", [*arguments, "--allowGPUFallback"])
        notes += [FROM_TABLE] * bundle.is_int8
        if fixed != first:
            notes.append("DLA takes one shape, so its engine has only the `opt` shape of the first profile.")
    if len(bundle.record.profiles) > 1:
        notes.append("TensorRT 8 takes one shape profile, so its scripts use the first.")
    return Export(made, [*notes, "On the device, run the script for its TensorRT, as in `sh trtexec10.sh`."])


def script(purpose: str, arguments: list[str]) -> File:
    comment = f"Builds the engine for {purpose}. Set TRTEXEC where it is not on PATH."
    return text.shell_script(comment, ['"${TRTEXEC:-trtexec}"', *map(shlex.quote, arguments)])


def typed_arguments(bundle: Bundle, model: str, engine: str) -> list[str]:
    profiles = bundle.record.profiles
    arguments = [f"--onnx={model}", f"--saveEngine={engine}"]
    for index, profile in enumerate(profiles):
        arguments += [f"--profile={index}", *_shapes(profile)] if len(profiles) > 1 else _shapes(profile)
    return [*arguments, *_plugins(bundle, "--staticPlugins"), *_builder(bundle)]


def legacy_obstacle(bundle: Bundle) -> str:
    """Why the trtexec of TensorRT 8 cannot build this, or nothing."""
    return bundle.legacy_obstacle_for("trtexec", set(",*'").isdisjoint)


def legacy_arguments(bundle: Bundle, form: Legacy, engine: str, profile: Profile) -> list[str]:
    arguments = [*_legacy_source(bundle, form.model, engine, profile), *_flags(bundle, form), *_builder(bundle)]
    if bundle.has_half and form.pins:
        pins = ",".join(f"{name}:{precision}" for name, precision in form.pins.items())
        arguments += ["--precisionConstraints=obey", f"--layerPrecisions={pins}"]
    return arguments


def _legacy_source(bundle: Bundle, model: str, engine: str, profile: Profile) -> list[str]:
    return [f"--onnx={model}", f"--saveEngine={engine}", *_shapes(profile), *_plugins(bundle, "--plugins")]


def _flags(bundle: Bundle, form: Legacy) -> list[str]:
    return ["--fp16"] * bundle.has_half + ["--int8"] * bundle.is_int8 + [f"--calib={manifest.TABLE}"] * form.table


def _builder(bundle: Bundle) -> Iterator[str]:
    """For `target.builder`. A release that lacks a setting refuses it by name."""
    options = bundle.builder_options
    if size := options.get("workspace"):
        yield f"--memPoolSize=workspace:{size >> 20}"
    if (level := options.get("optimization_level")) is not None:
        yield f"--builderOptimizationLevel={level}"
    if reach := options.get("hardware_compatibility"):
        yield f"--hardwareCompatibilityLevel={'ampere+' if reach == 'ampere_plus' else 'sameComputeCapability'}"
    yield from ["--sparsity=enable"] * ("sparsity" in options)
    yield from ["--versionCompatible"] * ("version_compatible" in options)


def _plugins(bundle: Bundle, opening: str) -> Iterator[str]:
    """As a build loads them: each is opened, so that it may register itself, and then asked for its creators."""
    for name, library in bundle.libraries.items():
        yield f"{opening}=./{name}"
        if libraries.offers_creators(library):
            yield f"--dynamicPlugins=./{name}"


def _shapes(profile: Profile) -> list[str]:
    def named(name: str) -> str:
        if "," in name or "'" in name:
            raise InputError(
                f"trtexec cannot take a shape for the input {name!r}. Export the model with a plainer name."
            )
        return f"'{name}'" if ":" in name else name  # trtexec's own quoting, inside the shell's.

    return [
        f"--{which}Shapes="
        + ",".join(f"{named(name)}:{'x'.join(map(str, shapes[index]))}" for name, shapes in profile.items())
        for index, which in enumerate(("min", "opt", "max") if profile else ())
    ]
