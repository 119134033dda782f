"""The command and the first line that start trtbuild's server in any Python, however far away."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path, PurePath

from trtbuild import device

# Run the first line of standard input. It means the same after a shell has read it, as one may in a user's own script:
# that takes the first two quotes for a backslash, which joins the lines.
_BOOT = "'\\''\nexec(__import__(\"sys\").stdin.readline())#'"
_TOO_OLD = "trtbuild needs Python 3.8 or later there"
_SSH_VALUE_FOLLOWS = re.compile(r"-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]")


def command(python: Sequence[str]) -> list[str]:
    return _through_shells([*(python or [sys.executable]), "-c", _BOOT])


def _through_shells(words: list[str]) -> list[str]:
    """ssh joins its words for a shell to split again, so each word after the host is quoted, but for a leading `~/`."""
    start = next((index + 1 for index, word in enumerate(words) if PurePath(word).stem == "ssh"), None)
    if start is None:
        return words
    start = _past_options(words, _past_options(words, start) + 1)
    far = (re.split(r"(?<=^~/)", word) for word in _through_shells(words[start:]))
    return [*words[:start], *("".join([*home, shlex.quote(rest)]) for *home, rest in far)]


def _past_options(words: list[str], index: int) -> int:
    while index < len(words) and words[index].startswith("-"):
        index += 2 if _SSH_VALUE_FOLLOWS.fullmatch(words[index]) else 1
    return index


def sources(entry: str) -> dict[str, str]:
    """The files of a program that runs `main` in that module of `trtbuild.device`."""
    files = sorted(Path(device.__file__).parent.glob("*.py"))
    modules = {f"trtbuild/device/{file.name}": file.read_text(encoding="utf-8") for file in files}
    return {**modules, "trtbuild/__init__.py": "", "__main__.py": f"from trtbuild.device.{entry} import main\nmain()\n"}


def first_line(variables: Sequence[tuple[str, str, str]]) -> bytes:
    files = sources("server")
    steps = (
        f"import sys; sys.version_info < (3, 8) and sys.exit({_TOO_OLD!a})",
        "del sys.path[0]",  # The working folder, whose files must not hide the library's.
        f"exec({files['trtbuild/device/supervisor.py']!a})",
        f"sys.exit(supervise({files!a}, {[*variables]!a}))\n",
    )
    return "; ".join(steps).encode()
