"""Finding, hashing and running the Python callables that a recipe names as `module:function`."""

import ast
import importlib
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import files
from trtbuild.errors import InputError, TrtbuildError

CALLABLE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")

_importing = threading.RLock()
_loaded: set[str] = set()  # Modules that came from some recipe's folders.


class UserCode:
    """The modules importable from a recipe's `python_path`."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = list(folders)

    def digests(self, target: str, key: str) -> dict[str, str]:
        """Module name to SHA-256, for the target's module and the local modules that it imports. Runs nothing."""
        module = target.partition(":")[0]
        if module.partition(".")[0] == "trtbuild":
            return {}
        if source := _find(module, self.folders):
            return self.digests_of_file(source, module)
        if source := _find(module, sys.path):
            return {module: files.sha256_of_file(source)}
        raise InputError(
            f"{key}: cannot find the module {module!r} of {target!r}. "
            "Put it beside the recipe, or add its folder to python_path."
        )

    def exists(self, target: str) -> bool:
        return _find(target.partition(":")[0], [*self.folders, *sys.path]) is not None

    def digests_of_file(self, source: Path, module: str) -> dict[str, str]:
        found: dict[str, str] = {}
        waiting = [(module, source)]
        while waiting:
            name, path = waiting.pop()
            if name not in found:
                found[name] = files.sha256_of_file(path)
                imported = ((other, _find(other, self.folders)) for other in _imports(name, path))
                waiting += [(other, place) for other, place in imported if place]
        return dict(sorted(found.items()))

    def function(self, target: str, key: str) -> Callable[..., Any]:
        """The callable, from the source as it is now. Its exceptions come out as InputError."""
        module, _, name = target.partition(":")
        with self.running(target, key):
            function = getattr(self._import_afresh(module), name)

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            with self.running(target, key):
                return function(*arguments, **keywords)

        return guarded

    def _import_afresh(self, module: str) -> Any:
        with _importing:
            # Two recipes may each have a module of one name, and a file may change between two builds.
            for stale in _loaded:
                sys.modules.pop(stale, None)
            sys.path[:] = [*self.folders, *(entry for entry in sys.path if entry not in self.folders)]
            importlib.invalidate_caches()
            # Bytecode is trusted by size and time stamp, which an edit can leave as they were.
            before, setting = set(sys.modules), sys.dont_write_bytecode
            sys.dont_write_bytecode = True
            try:
                return importlib.import_module(module)
            finally:
                sys.dont_write_bytecode = setting
                _loaded.clear()
                _loaded.update(name for name in set(sys.modules) - before if self._is_local(name))

    def _is_local(self, module: str) -> bool:
        return module.partition(".")[0] != "trtbuild" and _find(module, self.folders) is not None

    @staticmethod
    def seed_generators(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)

    @staticmethod
    @contextmanager
    def running(target: str, key: str) -> Iterator[None]:
        try:
            yield
        except TrtbuildError:
            raise
        except (Exception, SystemExit) as error:
            frame = error.__traceback__
            while frame and frame.tb_next:
                frame = frame.tb_next
            place = f" ({frame.tb_frame.f_code.co_filename}, line {frame.tb_lineno})" if frame else ""
            raise InputError(f"{key}: {target} failed with {type(error).__name__}: {error}{place}.") from error


def _find(module: str, folders: Sequence[str]) -> Path | None:
    origin = None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, list(folders))) is None:
            return None
        origin, folders = spec.origin, list(spec.submodule_search_locations or [])
    return Path(origin) if origin else None


def _imports(module: str, path: Path) -> Iterator[str]:
    """Every module that importing `module` may load: its packages, and what its statements name."""
    parts = module.split(".")
    yield from (".".join(parts[:depth]) for depth in range(1, len(parts)))
    if path.suffix != ".py":
        return
    try:
        tree = ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from None
    package = parts if path.stem == "__init__" else parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = [*base, node.module] if node.module else base
            yield from filter(None, [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)])
