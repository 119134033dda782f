"""What about a machine bears on the engines that it builds, found without loading TensorRT."""

from __future__ import annotations

import os
import platform
import sys
from typing import TypedDict

COMPILER_OPTIONS = "__LUNOWUD"  # The variable in which TensorRT's compiler looks for them.


class System(TypedDict):
    platform: list[str]
    is_limited: bool  # In its address space.
    compiler_options: str | None


def system() -> System:
    is_limited = False
    if sys.platform == "linux":
        import resource

        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    kind = [sys.platform, platform.machine(), platform.libc_ver()[0]]
    return {"platform": kind, "is_limited": is_limited, "compiler_options": os.environ.get(COMPILER_OPTIONS)}
