"""In TensorRT's process on this machine: seeing what Python plugins read, for the cache."""

from collections.abc import Sequence
from functools import partial

from trtbuild.cache.watching import Reads, Watcher
from trtbuild.device.server import Server
from trtbuild.support.usercode import UserCode

_read = Reads()


def begin(server: Server, python_path: Sequence[str]) -> None:
    server.around_plugins = partial(Watcher(UserCode(python_path)).watching, _read)


def reads(server: Server) -> Reads:
    return {name: digest for name, digest in _read.items() if not name.startswith(str(server.folder))}
