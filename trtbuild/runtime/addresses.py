"""Making TensorRT-RTX's engines repeat.

For dynamic shapes it numbers its variables in the order of their addresses, so with address randomisation every engine
of a CNN differs in a few hundred bytes. On Linux the build therefore runs on a heap of its own, at a fixed address,
which no other thread touches.
"""

from trtbuild.device.system import COMPILER_OPTIONS, System

SEEN_WITH = ("1.6.1.120", "1.7.1.116")  # The releases whose engines it was seen to make repeat.
# The new thread gets a heap of its own, and freed chunks merge at once. Otherwise it would reuse what it frees of the
# main heap, and short-lived strings of varying length would move what follows them.
TUNABLES = "glibc.malloc.arena_max=256:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_SERIAL = "-thread_pool_serialize=on"  # The compiler's pool would race the builder to free each task.


def variables() -> list[tuple[str, str, str]]:
    """For the process that builds: each variable, what joins two settings in it, and ours, to follow the user's own."""
    return [("GLIBC_TUNABLES", ":", TUNABLES), (COMPILER_OPTIONS, " ", _SERIAL)]


def obstacle(version: str, system: System) -> str:
    """Why this release of TensorRT-RTX cannot be given the fixed heap there, or nothing."""
    if version not in SEEN_WITH:
        return f"trtbuild's fixed heap has not been tried with TensorRT-RTX {version}"
    if system["platform"] != ["linux", "x86_64", "glibc"]:
        return "trtbuild's fixed heap needs Linux on x86-64, with glibc"
    if system["is_limited"]:
        return "the address space is limited (`ulimit -v`), which leaves no room for trtbuild's fixed heap"
    return ""
