"""An engine in the user's own process, from NumPy arrays to NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.device import engine
from trtbuild.device.backend import Backend
from trtbuild.device.errors import Failure
from trtbuild.runtime import tensors, worker
from trtbuild.support.errors import InputError, nearest


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Failure as error:
        raise worker.error_of(error.kind, str(error)) from error


class Engine:
    """Call it with one array for each input, in order or by name. It returns the outputs by name.

    It picks the first shape profile that fits. It is not safe to call from several threads at once.
    """

    def __init__(self, path: Path, runtime: str, plugins: Sequence[Mapping[str, Any]]) -> None:
        with _explained():
            backend = Backend(runtime)
            backend.load_plugins(plugins)
            self._engine = engine.Engine(backend, path.read_bytes())
        self.inputs, self.outputs = self._engine.inputs, self._engine.outputs

    def __call__(self, *arrays: np.ndarray, **named: np.ndarray) -> dict[str, np.ndarray]:
        if len(arrays) > len(self.inputs):
            raise InputError(f"The engine takes {len(self.inputs)} inputs, {self.inputs}, but got {len(arrays)}.")
        feed = {**dict(zip(self.inputs, arrays, strict=False)), **named}
        for name in feed.keys() ^ set(self.inputs):
            unknown = f"The engine has no input {name!r}.{nearest(name, self.inputs)}"
            raise InputError(unknown if name in feed else f"The input {name!r} is missing.")
        with _explained():
            return tensors.arrays_of(self._engine.run(tensors.for_engine(feed, self._engine.dtypes)))
