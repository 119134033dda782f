"""Checking a recipe's inputs against the model's, and the shapes that follow from both."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from trtbuild.data.state import state_faults
from trtbuild.recipe.schema import Profile, Recipe
from trtbuild.records.interface import Interface, Port
from trtbuild.support.errors import InputError, nearest

T = TypeVar("T")
_NO_NAME = re.compile(r"\W*\d*|none|null|unk|unknown|dynamic", re.IGNORECASE)


def input_faults(recipe: Recipe, interface: Interface) -> list[str]:
    ports = {port.name: port for port in interface.inputs}
    keys = set(map(recipe.input_key, ports))
    unknown = (name for name in recipe.inputs if name not in keys)
    faults = [f"inputs.{name}: the model has no such input.{nearest(name, ports)}" for name in unknown]
    for name, port in ports.items():
        entry = recipe.input(name)
        shapes = [shape for each in entry.shape for shape in (each.min, each.opt, each.max)]
        if wrong := next((shape for shape in shapes if not port.fits(shape)), None):
            faults.append(f"inputs.{name}.shape: {wrong} does not fit the model's input, which is {port}.")
        elif port.is_dynamic and not entry.shape and recipe.target.engine:
            example = [dim if isinstance(dim, int) else 1 for dim in port.shape or [1]]
            faults.append(
                f"inputs.{name}.shape: the input is {port}, and an engine needs the range of each dynamic axis. "
                f"Add `shape: {{min: {example}, opt: [...], max: [...]}}`, or one shape."
            )
        elif entry.image:
            try:
                image_frame(recipe, port)
            except InputError as error:
                faults.append(str(error))
        if entry.from_image and not any(each.image for each in recipe.inputs.values()):
            faults.append(f"inputs.{name}.from_image needs another input with `image`.")
        if entry.tokens and not recipe.tokenizer:
            faults.append(f"inputs.{name}.tokens needs the `tokenizer` section.")
    counts = {name: len(entry.shape) for name, entry in recipe.inputs.items() if len(entry.shape) > 1}
    if len(set(counts.values())) > 1:
        faults.append(f"Inputs have different numbers of shape profiles: {counts}. Give each as many, or one for all.")
    return faults + list(dict.fromkeys(state_faults(recipe, interface)))


def ambiguous_axes(recipe: Recipe, interface: Interface) -> list[str]:
    """The names that several axes have, and that cannot mean that those are equal."""
    holders, ranges = defaultdict[str, list[str]](list), defaultdict[str, set[tuple[int, ...]]](set)
    for port in interface.inputs:
        given = [each for each in recipe.input(port.name).shape if len(each.min) == len(port.shape or ())]
        for axis, name in enumerate(port.shape or ()):
            if name and isinstance(name, str):
                holders[name].append(port.name)
                ranges[name].update((each.min[axis], each.opt[axis], each.max[axis]) for each in given[:1])
    shared = ((name, ports) for name, ports in holders.items() if len(ports) > 1)
    return sorted(
        n for n, ports in shared if len(set(ports)) < len(ports) or len(ranges[n]) > 1 or _NO_NAME.fullmatch(n)
    )


def profiles(recipe: Recipe, interface: Interface) -> list[dict[str, Profile]]:
    """For each optimisation profile, the range of every dynamic input."""
    given = {port.name: _as_fed(recipe, port) for port in interface.inputs if port.is_dynamic}
    given = {name: shapes for name, shapes in given.items() if shapes}
    count = max(map(len, given.values()), default=0)
    return [{name: shapes[index % len(shapes)] for name, shapes in given.items()} for index in range(count)]


def best_shape(recipe: Recipe, port: Port) -> list[int | None]:
    """The first profile's `opt`, or what the model fixes."""
    if given := _as_fed(recipe, port):
        return list(given[0].opt)
    return [dim if isinstance(dim, int) else None for dim in port.shape or []]


def best_shapes(recipe: Recipe, interface: Interface) -> dict[str, list[int | None]]:
    """Of the inputs whose rank is known. Without a recipe's shape, a dynamic batch is 1."""
    best = {port.name: best_shape(recipe, port) for port in interface.inputs if port.shape is not None}
    return {name: [size or (None if axis else 1) for axis, size in enumerate(shape)] for name, shape in best.items()}


def fixed_sizes(recipe: Recipe, inputs: list[Port]) -> dict[str, list[int | None]]:
    """For each input that has a shape in the recipe: the sizes that are the same at both ends of every profile."""
    ends = {port.name: [s for each in recipe.input(port.name).shape for s in (each.min, each.max)] for port in inputs}
    sizes = {name: list(map(set, zip(*shapes, strict=False))) for name, shapes in ends.items() if shapes}
    return {name: [min(each) if len(each) == 1 else None for each in axes] for name, axes in sizes.items()}


def image_frame(recipe: Recipe, port: Port) -> tuple[tuple[int, int], bool]:
    """An image input's width and height, and whether its channels come first."""
    spec, shape = recipe.input(port.name).image, best_shape(recipe, port)
    assert spec is not None
    spec = spec.as_fed if _takes_pixels(recipe, port) else spec
    key = f"inputs.{port.name}"
    if len(shape) not in (3, 4):
        raise InputError(f"{key}.image: the input is {port}, and an image needs three axes after the batch.")
    fitting = [layout for layout, depth in (("nchw", shape[-3]), ("nhwc", shape[-1])) if depth == spec.depth]
    fitting = [layout for layout in fitting if spec.layout in (None, layout)]
    if len(fitting) != 1:
        remedy = "Set `layout`." if fitting else "Check `channels`, `layout` and `shape`."
        raise InputError(f"{key}.image: cannot tell which axis of {port} holds the {spec.depth} channels. {remedy}")
    height, width = shape[-2:] if fitting == ["nchw"] else shape[-3:-1]
    if height is None or width is None:
        raise InputError(f"{key}.shape: the input is {port}, so give a shape for images to be resized to.")
    return (width, height), fitting == ["nchw"]


def with_pixel_ports(recipe: Recipe, source: Interface) -> Interface:
    """The engine's interface, in which an image that is normalised in the graph is uint8 with its channels last."""
    ports = []
    for port in source.inputs:
        if (spec := recipe.input(port.name).image) and spec.in_graph:
            if port.shape is None or not port.dtype.startswith("float"):
                raise InputError(
                    f"inputs.{port.name}.image.in_graph needs a float input of known rank, and the model's is {port}. "
                    "Remove in_graph."
                )
            shape = _channels_last(port.shape) if image_frame(recipe, port)[1] else port.shape
            port = Port(port.name, "uint8", [*shape[:-1], spec.depth])
        ports.append(port)
    return replace(source, inputs=ports)


def _takes_pixels(recipe: Recipe, port: Port) -> bool:
    """Whether `port` is the engine's for an image that is normalised in the graph, and so not the source model's."""
    spec = recipe.input(port.name).image
    return spec is not None and spec.in_graph and port.dtype == "uint8"


def _as_fed(recipe: Recipe, port: Port) -> list[Profile]:
    """The recipe's shapes for `port`. They are the source model's, whose channels may come first."""
    entry = recipe.input(port.name)
    if not (entry.image and entry.shape and _takes_pixels(recipe, port)):
        return entry.shape
    is_first = entry.image.layout == "nchw" or entry.shape[0].opt[-1] != entry.image.depth
    order = _channels_last if is_first else list
    return [Profile(min=order(each.min), opt=order(each.opt), max=order(each.max)) for each in entry.shape]


def _channels_last(shape: list[T]) -> list[T]:
    return [*shape[:-3], *shape[-2:], shape[-3]]
