"""What a lock pins of a build's inputs, and how they differ from it."""

from pathlib import Path
from typing import Any

from trtbuild import files
from trtbuild.data.samples import Data
from trtbuild.errors import InputError
from trtbuild.recipe import paths
from trtbuild.recipe.schema import LOCAL_KEYS, Recipe
from trtbuild.resolver import lockfile
from trtbuild.resolver.lockfile import Lock
from trtbuild.resolver.resolve import Resolver
from trtbuild.usercode import CALLABLE


def portable_recipe(resolver: Resolver) -> dict[str, Any]:
    """The recipe without this machine's paths. Files are pinned by digest, so their names are only for the reader."""
    home = resolver.recipe_file.parent if resolver.recipe_file else Path.cwd()

    def shortened(location: str) -> str:
        if paths.is_not_a_path(location):
            return location
        return (
            Path(location).relative_to(home).as_posix() if Path(location).is_relative_to(home) else Path(location).name
        )

    return dict(
        paths.map_paths(resolver.recipe.model_dump(mode="json", exclude=LOCAL_KEYS, exclude_none=True), shortened)
    )


def _comparable(content: dict[str, Any]) -> dict[str, Any]:
    """Where files lie is no drift, and neither is a key that a later version added with its default."""
    recipe = Recipe.model_validate(content).model_dump(mode="json", exclude={*LOCAL_KEYS, "python_path", "name"})
    del recipe["calibration"]["data"], recipe["validation"]["data"]
    return dict(paths.map_paths(recipe, lambda location: location if CALLABLE.fullmatch(location) else "a file"))


def input_digests(resolver: Resolver) -> dict[str, str]:
    """Of all that a locked build reads."""
    recipe, model, code = resolver.recipe, resolver.model, resolver.context.code
    found = {"model" if name == "model" else f"model data {name}": digest for name, digest in model.digests.items()}
    for op, digests in resolver.engines.library_digests.items():
        found |= {f"plugin {op} library {name}": digest for name, digest in digests.items()}
    modules = [
        *model.reference_digests.values(),
        code.digests(recipe.model.export, "model.export") if recipe.model.export else {},
    ]
    return found | {f"code {name}": digest for digests in modules for name, digest in digests.items()}


def data_digests(resolver: Resolver, labels: bool = True) -> dict[str, str]:
    """Of what only calibration and validation read, as far as it is here."""
    recipe, found = resolver.recipe, {}
    for key, location in (
        ("table", recipe.calibration.table),
        ("tokenizer", recipe.tokenizer and recipe.tokenizer.path),
    ):
        if location and (Path(location).is_file() or (labels and location.startswith(files.HUB))):
            found[key] = files.sha256_of(
                line.encode() for line in files.read_text(files.local_file(location, key)).split()
            )
    for name in (recipe.calibration.data, recipe.validation.data, recipe.validation.metric):
        if name and CALLABLE.fullmatch(name) and resolver.context.code.exists(name):
            found |= {
                f"data code {module}": digest for module, digest in resolver.context.code.digests(name, name).items()
            }
    return found | ({"labels": digest} if labels and (digest := resolver.checker.label_digest) else {})


def sample_digests(data: Data) -> dict[str, dict[str, str]]:
    sets = {"calibration": data.calibration, "validation": data.validation}
    return {role: dict(sorted((sample.name, sample.digest) for sample in each.samples)) for role, each in sets.items()}


def _is_present(resolver: Resolver, lock: Lock, role: str) -> bool:
    """A list or an empty folder may be there without the samples that it stands for."""
    recipe = resolver.recipe
    location = recipe.validation.data if role == "validation" and recipe.validation.data else recipe.calibration.data
    if not location or CALLABLE.fullmatch(location):
        return bool(location) and resolver.context.code.exists(str(location))
    path = Path(location)
    named_files = [name for joined in lock.samples[role] for name in joined.replace("|", "+").split("+") if "." in name]
    return path.exists() and (
        not named_files or any(((path if path.is_dir() else path.parent) / name).exists() for name in named_files)
    )


def differences(resolver: Resolver, lock: Lock) -> list[str]:
    """Every difference from the lock. Leaves the resolver without data where the data is not here."""
    found = list(lockfile.differences(_comparable(lock.recipe), _comparable(portable_recipe(resolver)), ""))
    try:
        now = input_digests(resolver)
        has_data = not found and all(_is_present(resolver, lock, role) for role, names in lock.samples.items() if names)
        if has_data and now["model"] == lock.digests["model"]:
            found += lockfile.differences(lock.samples, sample_digests(resolver.data), "samples")
        else:
            resolver.data = Data()
        now |= data_digests(resolver, labels=bool(resolver.data.validation))
    except InputError as error:
        return [*found, str(error)]
    optional = ("table", "tokenizer", "labels", "data code ")
    was = {name: digest for name, digest in lock.digests.items() if name in now or not name.startswith(optional)}
    return found + list(lockfile.differences(was, now, ""))
