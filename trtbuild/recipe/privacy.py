"""Finding what a recipe holds of this machine: values from its environment, credentials and paths."""

import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from trtbuild.recipe import paths
from trtbuild.recipe.schema import LOCAL_KEYS, Recipe
from trtbuild.recipe.wording import Keys, Wording, put, value_at
from trtbuild.support import files, secrets

ARGUMENTS = ("model", "args")
_resolving = threading.Lock()  # OmegaConf's resolvers are the whole process's.


def resolved(raw: dict[str, Any]) -> tuple[dict[str, Any], list[Keys]]:
    """`raw` with its interpolations resolved, and the keys whose values the environment had a part in."""
    taken: list[tuple[str, str]] = []

    def from_environment(name: str, *default: Any) -> str | None:
        if name in os.environ:
            taken.append((name, value := os.environ[name]))
            secrets.hide(value, f"${{{name}}}", secrets.is_credential(name, value))
        return oc.env(name, *default)

    config, tainted = OmegaConf.create(raw), []
    with _resolving:
        OmegaConf.register_new_resolver("oc.env", from_environment, replace=True)
        try:
            content: Any = OmegaConf.to_container(config, resolve=True)
            for keys in [keys for keys, value in _entries(raw) if "${" in repr(value)] if taken else ():
                taken.clear()
                node: Any = config
                for key in keys:
                    node = node[key]
                if OmegaConf.is_config(node):
                    OmegaConf.to_container(node, resolve=True)
                tainted += [keys] if taken else []
                for name, value in taken if keys[:2] == ARGUMENTS else ():
                    secrets.hide(value, f"${{{name}}}", is_secret=True)
        finally:
            OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    return content, tainted


def _entries(content: Any, at: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each value that is no mapping. A shape is one value, since the schema gives it another form."""
    if isinstance(content, dict) and at[:1] + at[2:] != ("inputs", "shape"):
        for key, value in content.items():
            yield from _entries(value, (*at, key))
    else:
        yield at, content


def _texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _credentials(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from _credentials(str(key), item)
    elif secrets.is_credential(name, value):
        yield value


def _holds(value: Any, secret: str) -> bool:
    return len(secret) >= secrets.LEAST_SECRET_LENGTH and _texts(value, lambda text: text.replace(secret, "")) != value


def wording(raw: dict[str, Any], content: dict[str, Any], tainted: list[Keys], home: Path, stem: str) -> Wording:
    """From a recipe before and after `resolved`. Its paths are still anchored."""

    def portable(text: str) -> str:
        folder, written = paths.split(text)
        if folder is None or paths.is_not_a_path(written):
            return text
        location = Path(paths.settled(text))
        is_near = not written.startswith(("/", "~")) and os.path.commonpath([folder, home]) != home.anchor
        if location.is_relative_to(home) or is_near:
            return Path(os.path.relpath(location, home)).as_posix()
        return secrets.CUT + location.name

    withheld = {keys: _texts(value_at(raw, keys), lambda text: paths.split(text)[1]) for keys in tainted}
    arguments = dict(_entries(value_at(content, ARGUMENTS), ARGUMENTS))
    for keys, value in arguments.items():
        for secret in _credentials(str(keys[-1]), value):
            secrets.hide(secret, "???", is_secret=True)
            withheld.setdefault(keys, "???")
            # An interpolation may have copied it, and a list may hold it beside a variable.
            withheld |= {at: "???" for at, other in arguments.items() if _holds(withheld.get(at, other), secret)}
    changed = {}
    for keys, value in _entries(content):
        short = _texts(value, portable)
        if (short := _shortened(short) if keys[:2] == ARGUMENTS else short) != value:
            changed[keys] = paths.settled(short)
    return Wording(home, withheld, changed, stem if ("name",) in withheld else None)


def _shortened(value: Any) -> Any:
    """With each absolute path cut to `.../name`."""

    def cut(text: str) -> str:
        short = secrets.without_paths(text)
        return secrets.CUT + Path(text).name if short.startswith(secrets.CUT) else short  # It may hold spaces.

    return _texts(value, cut)


def file_names(arguments: Any) -> Any:
    """An exporter's arguments for comparing: where a file lies is no matter."""
    return _texts(arguments, lambda text: files.as_text(Path(text).name))


def withholding(recipe: Recipe, content: dict[str, Any]) -> dict[str, Any]:
    for keys, stand_in in recipe.wording.withheld.items():
        put(content, keys, _shortened(stand_in))
    return content


def portable(recipe: Recipe, protect: Callable[[Any], Any] = lambda content: content) -> dict[str, Any]:
    """The recipe as a lock or a build folder has it. `protect` is applied before interpolations are put back."""
    content = recipe.model_dump(exclude=LOCAL_KEYS, exclude_none=True)
    for keys, path in recipe.wording.paths.items():
        put(content, keys, path)
    content = withholding(recipe, protect(content))
    content["target"].pop("python", None)  # It names hosts and users.
    return dict(_texts(content, files.as_text))
