"""Which inputs and precisions differ between two sides."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trtbuild.recipe.schema import LOCAL_KEYS, Recipe
from trtbuild.records.diff import Change
from trtbuild.records.provenance import Provenance
from trtbuild.releases.sides import Side
from trtbuild.support.secrets import hidden

_ABSENT = "absent"
_GROUPS = {"model": "weights", "labels": "data", "table": "data", "tokenizer": "data"}  # By a digest's first word.
_NO_SETTINGS = (*LOCAL_KEYS, "python_path", "name", "target.precisions")
_MOST_CHARACTERS = 120


def _differing(group: str, a: Mapping[str, str], b: Mapping[str, str]) -> Iterator[Change]:
    for name in {**a, **b}:
        if a.get(name) != b.get(name):
            yield Change(group, name, *(each.get(name, _ABSENT)[:_MOST_CHARACTERS] for each in (a, b)))


def _flat(value: Any, at: str = "") -> Iterator[tuple[str, str]]:
    if at in _NO_SETTINGS or value is None or value == []:
        return
    if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{at}.{key}" if at else str(key))
    else:
        yield at, hidden(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def settings_of(side: Side) -> dict[str, str]:
    """By dotted key. Keys that a later version added get their defaults, unless a withheld value stands in the way."""
    with suppress(ValidationError):
        return dict(_flat(Recipe.model_validate(side.recipe).model_dump()))
    return dict(_flat(side.recipe))


def _made_from(a: Provenance, b: Provenance) -> Iterator[Change]:
    for each in _differing("", a.digests, b.digests):
        yield Change(_GROUPS.get(each.name.split()[0], "code"), each.name, each.a[:12], each.b[:12])
    sets = (
        {f"{n} samples": f"{s.count} ({s.sha256[:12]})" for n, s in each.samples.items() if s.count} for each in (a, b)
    )
    yield from _differing("data", *sets)
    yield from _differing("versions", a.versions, b.versions)


def of_inputs(a: Side, b: Side) -> list[Change]:
    found = list(_differing("settings", settings_of(a), settings_of(b)))
    if a.lock and b.lock:
        was, now = ({".".join(w.keys): w.sha256 for w in lock.withheld if w.sha256} for lock in (a.lock, b.lock))
        moved = (key for key in was if now.get(key, was[key]) != was[key])
        found += [Change("settings", key, "a value from the environment", "another") for key in moved]
    found += _made_from(a.provenance, b.provenance) if a.provenance and b.provenance else ()
    runtimes = ({"runtime": " ".join(filter(None, vars(each.runtime).values()))} for each in (a, b))
    found += _differing("versions", *runtimes)
    return sorted(found, key=lambda each: ("weights", "data", "code", "settings", "versions").index(each.group))


def of_precisions(a: Side, b: Side, layers_first: Mapping[str, object]) -> list[Change]:
    """Of the nodes that both have. Those of `layers_first` come first, in its order."""
    shared = [name for name in {**layers_first, **b.precisions} if name in a.precisions and name in b.precisions]
    return list(_differing("precision", *({name: each.precisions[name] for name in shared} for each in (a, b))))
