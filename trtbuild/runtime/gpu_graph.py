"""Running a float graph on this machine's GPU, one call after another."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbuild.records.manifest import MODEL
from trtbuild.runtime.loaded import Loaded
from trtbuild.runtime.worker import Session
from trtbuild.support.content import Files

_KEPT_ENGINES = 4


class GpuGraph:
    """A callable from a feed to the outputs, for any number of threads. Its process ends when it is dropped."""

    def __init__(self, graph_files: Files, **request: Any) -> None:
        self._session, self._turn, self._engines = Session(), threading.Lock(), dict[str, Loaded]()
        weakref.finalize(self, self._session.close)
        self._session.put(graph_files)
        self._session.start(**request)

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each set of shapes gets an engine of its own, so that no result depends on the calls before it."""
        profile = {name: [value.shape] * 3 for name, value in feed.items()}
        with self._turn:
            if (engine := self._engines.pop(key := str(profile), None)) is None:
                if len(self._engines) == _KEPT_ENGINES:
                    self._engines.pop(next(iter(self._engines))).unload()
                engine = Loaded(self._session, self._session.ask("build", model=MODEL, profiles=[profile])[0], key)
            self._engines[key] = engine
            return engine.run(feed)
