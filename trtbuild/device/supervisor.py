"""The first process on the device. It starts the server in a temporary folder, and removes that however it ends.

TensorRT and plugins can abort the process that they are in. This file is sent alone, and imports no other.
"""

from __future__ import annotations

import errno
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

BEAT, BEAT_SECONDS = b"\0", 2  # On standard error, so that a dead connection can be told from a long build.
OUT_OF_SPACE = 28  # An exit code.
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FREE_BYTES = 1 << 20


def has_room(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_LEAST_FREE_BYTES))
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return True


def supervise(sources: dict[str, str], variables: list[tuple[str, str, str]]) -> int:
    """`variables` are added to the environment's: each a name, what joins two of its settings, and the setting."""
    try:
        with tempfile.TemporaryDirectory(prefix="trtbuild-") as name:
            folder = Path(name)
            for path, text in sources.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(text.encode())
            environment = {"CUDA_MODULE_LOADING": "LAZY", **os.environ, "PYTHONHASHSEED": "0"}
            for variable, joint, setting in [*variables, *_rtx_library(folder)]:
                environment[variable] = joint.join(filter(None, (environment.get(variable), setting)))
            code = _wait(subprocess.Popen([sys.executable, "-B", folder], env=environment))
            if code and not has_room(folder):
                return OUT_OF_SPACE
    except OSError as error:
        if error.errno in NO_SPACE:
            return OUT_OF_SPACE
        raise
    return 128 - code if code < 0 else code


def _rtx_library(folder: Path) -> list[tuple[str, str, str]]:
    """RTX's parser opens `libtensorrt_rtx.so` for a plugin, and aborts because the wheel has only `.so.1`."""
    spec = importlib.util.find_spec("tensorrt_rtx_libs")
    library = Path(spec.origin).with_name("libtensorrt_rtx.so.1") if spec and spec.origin else None
    if not (library and library.exists()):
        return []
    (folder / "lib").mkdir()
    (folder / "lib" / library.stem).symlink_to(library)
    return [("LD_LIBRARY_PATH", os.pathsep, str(folder / "lib"))]


def _wait(server: subprocess.Popen[bytes]) -> int:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: server.kill())
    threading.Thread(target=_beat, args=[server], daemon=True).start()
    return server.wait()


def _beat(server: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        while os.write(2, BEAT):
            time.sleep(BEAT_SECONDS)
    server.kill()  # Nobody listens.
