"""What a lock pins of a build's inputs, and how they differ from it."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trtbuild.data.samples import Data, SampleSet
from trtbuild.pipeline.data import choose
from trtbuild.recipe import paths, privacy
from trtbuild.recipe.schema import LOCAL_KEYS, Recipe
from trtbuild.recipe.wording import Keys, put, value_at
from trtbuild.releases import lockfile
from trtbuild.releases.lockfile import Lock, Withheld
from trtbuild.resolver import provenance
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import files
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


def _digest_differences(resolver: Resolver, data: Data, lock: Lock) -> Iterator[str]:
    chain, was = resolver.chain, dict(lock.digests)
    now = provenance.digests(chain, resolver.stages(data, "cpu"), downloads=bool(data.validation))
    for name, path in provenance.code_files(chain).items():
        if lock.verbatim and path.suffix == ".py":  # Its digest is of the line ends that the file had then.
            content = path.read_bytes()
            spellings = (content, content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
            if was.get(name) in [files.sha256_of([each]) for each in spellings]:
                was[name] = now[name]
    # What only calibration reads may be absent. A helper that only one side has may be installed on the other.
    libraries = [f"plugin {op} library {next(iter(each))}" for op, each in chain.libraries.files.items()]
    names = [name for name in was | now if name.startswith("model") or name in libraries or name in was.keys() & now]
    return lockfile.differences({name: was.get(name) for name in names}, {name: now.get(name) for name in names}, "")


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
        if not found and provenance.model_digests(resolver.chain)["model"] == lock.digests.get("model"):
            data = _data_here(resolver)
            found += _set_differences("validation", data.validation, lock)
            found += _set_differences("calibration", data.calibration, lock)
        found += _digest_differences(resolver, data, lock)
    except InputError as error:
        found.append(str(error))
    return found, data
