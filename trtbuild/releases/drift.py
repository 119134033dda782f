"""What a lock pins of a build's inputs, and how they differ from it."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trtbuild.data.samples import Data, SampleSet
from trtbuild.pipeline.data import choose
from trtbuild.pipeline.onnx_file import digest_without_annotations
from trtbuild.recipe import paths, privacy
from trtbuild.recipe.schema import LOCAL_KEYS, Recipe
from trtbuild.recipe.wording import Keys, put, value_at
from trtbuild.releases import lockfile
from trtbuild.releases.lockfile import Lock, Withheld
from trtbuild.resolver import preflight
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import files, usercode
from trtbuild.support.errors import InputError, NoSamples, listed
from trtbuild.support.usercode import CALLABLE

_NEVER_COMPARED = {
    **dict.fromkeys((*LOCAL_KEYS, "python_path", "name"), True),
    "calibration": {"data"},
    "target": {"precisions", "python"},
    "validation": {"data", "keep_samples"},
}


def _comparable(content: dict[str, Any]) -> dict[str, Any]:
    """Where files lie is no drift, and neither is a key that a later version added with its default."""
    recipe = Recipe.model_validate(content).model_dump(exclude=_NEVER_COMPARED)  # type: ignore[arg-type]
    recipe["model"]["args"] = privacy.file_names(recipe["model"]["args"])
    return dict(paths.map_paths(recipe, lambda location: location if CALLABLE.fullmatch(location) else "a file"))


def _digest(comparable: dict[str, Any], keys: Keys) -> str | None:
    if keys[:2] == privacy.ARGUMENTS or (value := value_at(comparable, keys)) in (None, "a file"):
        return None
    return files.sha256_of([json.dumps([keys, value], sort_keys=True).encode()])


def withheld(recipe: Recipe) -> list[Withheld]:
    content = _comparable(recipe.model_dump())
    return [
        Withheld(list(keys), _digest(content, keys)) for keys in recipe.wording.withheld if keys[0] not in LOCAL_KEYS
    ]


def _recipe_differences(recipe: Recipe, lock: Lock) -> Iterator[str]:
    """Withheld values are compared by their digests, or not at all, and so are never printed."""
    was, now = copy.deepcopy(lock.recipe), recipe.model_dump()
    content = _comparable(now)
    for each in lock.withheld:
        if each.sha256 not in (None, _digest(content, tuple(each.keys))):
            yield f"{'.'.join(each.keys)}: the environment gave it another value for the release"
    secret = [keys for keys in recipe.wording.withheld if keys[:2] == privacy.ARGUMENTS]
    for keys in (*(each.keys for each in lock.withheld), *secret):
        put(was, keys, value_at(now, keys))
    for keys in secret:
        put(was, keys, None)
        put(content, keys, None)
    try:
        yield from lockfile.differences(_comparable(was), content, "")
    except ValidationError as error:
        fault = error.errors()[0]
        yield f"the lock's recipe does not fit this one at {'.'.join(map(str, fault['loc']))}: {fault['msg']}"


def _code(resolver: Resolver) -> dict[str, Path]:
    """The files of plugins and of the user's code, as far as they are here."""
    recipe, code, found = resolver.recipe, resolver.context.code, dict[str, Path]()
    for op, library in resolver.chain.libraries.files.items():
        found |= {f"plugin {op} library {name}": path for name, path in library.items()}
    makers = {n: path for key, name in recipe.model.callables.items() for n, path in code.files(name, key).items()}
    found |= {f"code {name}": path for name, path in (preflight.reference_files(resolver.chain) | makers).items()}
    for name in (recipe.calibration.data, recipe.validation.data, recipe.validation.metric):
        if name and CALLABLE.fullmatch(name) and code.exists(name):
            found |= {f"data code {module}": path for module, path in code.files(name, name).items()}
    return found


def _model_digests(resolver: Resolver) -> dict[str, str]:
    source = resolver.chain.source
    if source.file.verbatim:
        return source.digests
    return source.digests | {"model": resolver.context.stage("model", digest_without_annotations, source.file).value}


def digests(resolver: Resolver, data: Data, downloads: bool = True) -> dict[str, str]:
    """Of all that a build reads but its samples, as far as it is here."""
    recipe, of_model = resolver.recipe, _model_digests(resolver)
    found = {"model" if name == "model" else f"model data {name}": digest for name, digest in of_model.items()}
    found |= {name: usercode.digest_of_source(path) for name, path in _code(resolver).items()}
    for key, location in (
        ("table", recipe.calibration.table),
        ("tokenizer", recipe.tokenizer and recipe.tokenizer.path),
    ):
        if location and (Path(location).is_file() or (downloads and location.startswith(files.HUB))):
            found[key] = files.sha256_of(
                line.encode() for line in files.read_text(files.local_file(location, key)).split()
            )
    labels = resolver.stages(data, "cpu").gate.scorer.label_digest
    return found | ({"labels": labels} if labels else {})


def _digest_differences(resolver: Resolver, data: Data, lock: Lock) -> Iterator[str]:
    now, was = digests(resolver, data, downloads=bool(data.validation)), dict(lock.digests)
    for name, path in _code(resolver).items():
        if lock.verbatim and path.suffix == ".py":  # Its digest is of the line ends that the file had then.
            content = path.read_bytes()
            spellings = (content, content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
            if was.get(name) in [files.sha256_of([each]) for each in spellings]:
                was[name] = now[name]
    # What only calibration reads may be absent. A helper that only one side has may be installed on the other.
    libraries = [f"plugin {op} library {next(iter(each))}" for op, each in resolver.chain.libraries.files.items()]
    names = [name for name in was | now if name.startswith("model") or name in libraries or name in was.keys() & now]
    return lockfile.differences({name: was.get(name) for name in names}, {name: now.get(name) for name in names}, "")


def sample_digests(data: Data) -> dict[str, list[str]]:
    sets = {"calibration": data.calibration, "validation": data.validation}
    return {role: sorted(sample.digest for sample in each.samples) for role, each in sets.items()}


def _samples_here(resolver: Resolver, calibration: bool, validation: bool) -> Data | None:
    """Those of the chosen sources. None if one is absent: an empty folder or a list may be here without its samples."""
    recipe = resolver.recipe
    changes: dict[str, Any] = (
        {} if calibration else {"calibration": recipe.calibration.model_copy(update={"data": None})}
    )
    changes |= {} if validation else {"validation": recipe.validation.model_copy(update={"enabled": False})}
    recipe = recipe.model_copy(update=changes)
    for location in filter(None, (recipe.calibration.data, recipe.validation.data if validation else None)):
        if not (resolver.context.code.exists(location) if CALLABLE.fullmatch(location) else Path(location).exists()):
            return None
    try:
        return choose(resolver.chain.source, recipe)
    except NoSamples:
        return None


def _data_here(resolver: Resolver) -> Data:
    recipe, data = resolver.recipe, _samples_here(resolver, True, True)
    if data is None and recipe.calibration.data and recipe.validation.data not in (None, recipe.calibration.data):
        data = _samples_here(resolver, False, True) or _samples_here(resolver, True, False)
    return data or Data()


def _set_differences(role: str, here: SampleSet, lock: Lock) -> Iterator[str]:
    locked = set(lock.samples.get(role, ()))
    known = locked.union(lock.samples.get("validation", ()))  # Copies of those are left out of calibration.
    if new := [sample.name for sample in here.samples if sample.digest not in known]:
        yield f"samples.{role}: {len(new)} are new or have changed: {listed(sorted(new))}"
    if here and (gone := locked.difference(sample.digest for sample in here.samples)):
        yield f"samples.{role}: {len(gone)} of the lock's {len(locked)} are gone, have changed or are no longer chosen"


def differences(resolver: Resolver, lock: Lock) -> tuple[list[str], Data]:
    """Every difference from the lock, and the samples that are here."""
    found, data = list(_recipe_differences(resolver.recipe, lock)), Data()
    try:
        if not found and _model_digests(resolver)["model"] == lock.digests.get("model"):
            data = _data_here(resolver)
            found += _set_differences("validation", data.validation, lock)
            found += _set_differences("calibration", data.calibration, lock)
        found += _digest_differences(resolver, data, lock)
    except InputError as error:
        found.append(str(error))
    return found, data
