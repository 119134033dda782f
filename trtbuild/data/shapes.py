"""Checking a recipe's inputs against the model's, and the shapes that follow from both."""

from trtbuild.errors import InputError, nearest
from trtbuild.interface import Interface, Port
from trtbuild.recipe.schema import Profile, Recipe


def input_faults(recipe: Recipe, interface: Interface) -> list[str]:
    ports = {port.name: port for port in interface.inputs}
    faults = [
        f"inputs.{name}: the model has no such input.{nearest(name, ports)}"
        for name in recipe.inputs
        if name not in ports
    ]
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
    return faults


def profiles(recipe: Recipe, interface: Interface) -> list[dict[str, Profile]]:
    """For each optimisation profile, the range of every dynamic input."""
    given = {port.name: recipe.input(port.name).shape for port in interface.inputs if port.is_dynamic}
    given = {name: shapes for name, shapes in given.items() if shapes}
    count = max(map(len, given.values()), default=0)
    return [{name: shapes[index % len(shapes)] for name, shapes in given.items()} for index in range(count)]


def best_shape(recipe: Recipe, port: Port) -> list[int | None]:
    """The first profile's `opt`, or what the model fixes."""
    if given := recipe.input(port.name).shape:
        return list(given[0].opt)
    return [dim if isinstance(dim, int) else None for dim in port.shape or []]


def image_frame(recipe: Recipe, port: Port) -> tuple[tuple[int, int], bool]:
    """An image input's width and height, and whether its channels come first."""
    spec, shape = recipe.input(port.name).image, best_shape(recipe, port)
    assert spec is not None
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
