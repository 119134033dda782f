"""`trtbuild.load`."""

import os
from pathlib import Path

from trtbuild.records import currency, manifest
from trtbuild.runtime import host
from trtbuild.runtime.engine import Engine
from trtbuild.support.errors import EngineError, InputError
from trtbuild.support.progress import log


def load(build: str | os.PathLike[str]) -> Engine:
    """The build's engine, as a callable from NumPy arrays to a dictionary of NumPy arrays. Loads its plugins."""
    folder, record = manifest.opened(Path(build))
    if manifest.ENGINE not in record.artifacts:
        raise InputError(f"{folder} has no engine. Build it with a target other than onnx.")
    if fault := currency.superseded(folder):  # A service must be able to start on the last good build.
        log.warning(fault)
    if host.gpu() is None:
        raise EngineError("An engine runs on an NVIDIA GPU, and there is none here. `trtbuild doctor` says more.")
    plugins = [
        {**vars(each), "library": each.library and str(folder.absolute() / each.library)} for each in record.plugins
    ]
    return Engine(folder / manifest.ENGINE, record.runtime.name, plugins, record.states)
