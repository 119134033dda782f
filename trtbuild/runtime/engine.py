"""An engine in the user's own process, from NumPy arrays to NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.device import engine
from trtbuild.device.backend import Backend
from trtbuild.device.errors import Failure
from trtbuild.records.interface import State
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

    It picks the first shape profile that fits. A model's state stays on the GPU from call to call, until `reset`, and
    is neither given nor returned. It is not safe to call from several threads at once.
    """

    def __init__(self, path: Path, runtime: str, plugins: Sequence[Mapping[str, Any]], states: Sequence[State]) -> None:
        with _explained():
            backend = Backend(runtime)
            backend.load_plugins(plugins)
            self._engine = engine.Engine(backend, path.read_bytes())
        self._states, self._is_running = [each for each in states if each.input in self._engine.inputs], False
        self.inputs = [name for name in self._engine.inputs if all(name != each.input for each in states)]
        self.outputs = [name for name in self._engine.outputs if all(name != each.output for each in states)]

    def reset(self) -> None:
        """The next call begins a new sequence."""
        self._is_running = False

    def __call__(self, *arrays: np.ndarray, **named: np.ndarray) -> dict[str, np.ndarray]:
        if len(arrays) > len(self.inputs):
            raise InputError(f"The engine takes {len(self.inputs)} inputs, {self.inputs}, but got {len(arrays)}.")
        feed = {**dict(zip(self.inputs, arrays, strict=False)), **named}
        for name in feed.keys() ^ set(self.inputs):
            unknown = f"The engine has no input {name!r}.{nearest(name, self.inputs)}"
            raise InputError(unknown if name in feed else f"The input {name!r} is missing.")
        dtypes, batch = self._engine.dtypes, next((len(each) for each in feed.values() if np.ndim(each) > 1), 1)
        for state in () if self._is_running else self._states:
            feed[state.input] = state.first(np.dtype(dtypes[state.input]), batch)
        with _explained():
            self._engine.upload(tensors.for_engine(feed, dtypes))
            self._engine.enqueue()
            outputs = self._engine.download(self.outputs)
        for state in self._states:
            self._engine.feed_back(state.output, state.input)
        self._is_running = True
        return tensors.arrays_of(outputs)
