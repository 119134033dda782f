"""Declarative, checked and reproducible TensorRT builds.

result = trtbuild.build("recipe.yaml", ["algorithm=entropy"])
model = trtbuild.load(result.output_dir)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtbuild.support.errors import AccuracyError, DriftError, EngineError, InputError, TrtbuildError
from trtbuild.support.version import VERSION

if TYPE_CHECKING:
    from trtbuild.deploy.load import load
    from trtbuild.releases.diff import diff
    from trtbuild.releases.release import release
    from trtbuild.resolver.resolve import build
    from trtbuild.resolver.result import BuildResult
    from trtbuild.sweeps.sweep import sweep

__version__ = VERSION
__all__ = ["AccuracyError", "DriftError", "EngineError", "InputError", "TrtbuildError"]
__all__ += ["BuildResult", "build", "diff", "load", "release", "sweep"]

_HOMES = {
    "BuildResult": "resolver.result",
    "build": "resolver.resolve",
    "diff": "releases.diff",
    "load": "deploy.load",
    "release": "releases.release",
    "sweep": "sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'trtbuild' has no attribute {name!r}")
    return getattr(import_module(f"trtbuild.{_HOMES[name]}"), name)
