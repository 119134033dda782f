"""Declarative, checked and reproducible TensorRT builds.

result = trtbuild.build("recipe.yaml", ["algorithm=entropy"])
model = trtbuild.load(result.output_dir)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtbuild.errors import AccuracyError, DriftError, EngineError, InputError, TrtbuildError
from trtbuild.version import VERSION

if TYPE_CHECKING:
    from trtbuild.resolver.result import BuildResult
    from trtbuild.workflows.build import build
    from trtbuild.workflows.deploy import load
    from trtbuild.workflows.release import release
    from trtbuild.workflows.sweep import sweep

__version__ = VERSION
__all__ = [
    "AccuracyError",
    "BuildResult",
    "DriftError",
    "EngineError",
    "InputError",
    "TrtbuildError",
    "build",
    "load",
    "release",
    "sweep",
]

_HOMES = {
    "BuildResult": "resolver.result",
    "build": "workflows.build",
    "load": "workflows.deploy",
    "release": "workflows.release",
    "sweep": "workflows.sweep",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'trtbuild' has no attribute {name!r}")
    return getattr(import_module(f"trtbuild.{_HOMES[name]}"), name)
