"""Paths in a recipe are relative to the file that holds them, even through interpolation."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtbuild.recipe.schema import PATH_KEYS
from trtbuild.support.files import HUB
from trtbuild.support.usercode import CALLABLE

_SEPARATOR = "\0"  # Between a folder and the path relative to it, until interpolations are resolved.
PYTHON_KEY = ("target", "python")
_PATTERNS = [key.split(".") for key in PATH_KEYS]


def shipped(name: str) -> Path:
    """A folder that is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def map_paths(value: Any, change: Callable[[str], str], at: tuple[str, ...] = ()) -> Any:
    """A copy of `value`, which stands at the key `at` of a recipe, with `change` applied to each path."""
    if isinstance(value, dict):
        return {key: map_paths(item, change, (*at, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, change, (*at, "*")) for item in value]
    is_path = isinstance(value, str | int) and any(
        len(pattern) == len(at) and all(want in ("*", got) for want, got in zip(pattern, at, strict=True))
        for pattern in _PATTERNS
    )
    if at == PYTHON_KEY and isinstance(value, str):  # A bare name is looked up on PATH, as a shell would.
        is_path = "/" in value.partition(" ")[0]
    return change(str(value)) if is_path and value != "???" else value


def anchored(value: Any, folder: Path, at: tuple[str, ...] = ()) -> Any:
    prefix = literal(str(folder)) + _SEPARATOR
    return map_paths(value, lambda path: prefix + path, at)


def settled(value: Any) -> Any:
    """Join each resolved path to its folder."""
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [settled(item) for item in value]
    folder, path = split(value) if isinstance(value, str) else (None, value)
    if folder is None or is_not_a_path(path):
        return path
    return os.path.normpath(Path(folder, path if path[:1] != "~" else _home(path)))


def split(text: str) -> tuple[str | None, str]:
    """An anchored path's folder, and the path as it was written. Other text has no folder."""
    *folders, path = text.split(_SEPARATOR)
    return folders[-1] if folders else None, path


def _home(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on a file named ~draft)


def is_not_a_path(location: str) -> bool:
    return location.startswith(HUB) or CALLABLE.fullmatch(location) is not None


def literal(value: Any) -> Any:
    """`value` with its text protected from interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
