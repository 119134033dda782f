"""The child's side of `worker.Job`."""

import importlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path

from trtbuild.errors import InputError, TrtbuildError
from trtbuild.runtime.worker import Refusal


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    module, _, name = request["target"].partition(":")
    try:
        reply = {
            "result": getattr(importlib.import_module(f"trtbuild.runtime.{module}"), name)(
                folder, **request["arguments"]
            )
        }
    except TrtbuildError as error:
        kind = "input" if isinstance(error, InputError) else "refusal" if isinstance(error, Refusal) else "engine"
        reply = {"error": str(error), "kind": kind}
    except Exception as error:  # From CUDA, TensorRT's bindings or a plugin.
        traceback.print_exc()
        is_memory = "memory" in f"{type(error).__name__}{error}".lower()
        remedy = "Free the GPU's memory, or lower the largest shape." if is_memory else "`trtbuild doctor` may say why."
        reply = {
            "error": f"TensorRT or the GPU failed with {type(error).__name__}: {error}. {remedy}",
            "kind": "engine",
        }
    (folder / "reply.json").write_text(json.dumps(reply))
    os._exit(0)  # TensorRT's destructors can crash on Python plugins.
