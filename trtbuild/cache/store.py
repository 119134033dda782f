"""The stage cache: one checksummed file for each key, published by rename, computed under a lock."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs
import xxhash

from trtbuild.support import files, packing
from trtbuild.support.amounts import BYTES, amount
from trtbuild.support.progress import log

if TYPE_CHECKING:
    from filelock import BaseFileLock

T = TypeVar("T")

_ENTRY = re.compile(r"[0-9a-f]{64}")
_MAP_FROM_BYTES = 1 << 22  # Each map holds a file descriptor, so small entries are read instead.
_ABANDONED_AFTER_SECONDS = 3600
_LIMIT, DEFAULT_LIMIT = "TRTBUILD_CACHE_LIMIT", "20G"
_SLACK = 0.05  # The share of the limit that may be added between two trims.
_TALLY_BYTES = 1 << 16  # What each byte of the tally stands for.


@cache
def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def _own_code() -> str:
    sources = sorted(path for path in Path(__file__).parents[1].rglob("*.*") if path.suffix in (".py", ".cu", ".html"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sources))


def key_of(*reads: Any) -> str:
    """A digest of trtbuild's code and of `reads`: plain data, recipe sections, dataclasses, and what has a `key`."""
    return lasting_key_of(_own_code(), reads)


def lasting_key_of(*reads: Any) -> str:
    """For what another program makes, and an upgrade of trtbuild leaves true."""
    return hashlib.sha256(json.dumps(reads, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(read: Any) -> Any:
    if is_dataclass(read) and not hasattr(type(read), "key"):
        return [getattr(read, each.name) for each in fields(read)]
    return read.model_dump(mode="json") if hasattr(read, "model_dump") else read.key


@dataclass(frozen=True)
class Entry:
    stage: str
    path: Path
    size: int
    last_used: float


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.limit = amount(os.environ.get(_LIMIT) or DEFAULT_LIMIT, BYTES, _LIMIT)
        self.guard: Callable[[], None] = lambda: None  # Raises if what has just been computed must not be stored.

    @classmethod
    def at(cls, folder: str | None) -> "Store":
        """In `folder`, or else in $TRTBUILD_CACHE_DIR, or else in the user's cache folder."""
        default = os.environ.get("TRTBUILD_CACHE_DIR") or platformdirs.user_cache_dir("trtbuild")
        return cls(Path(folder or default).absolute())

    def _path(self, stage: str, key: str) -> Path:
        return self.folder / "stages" / stage / key

    def has(self, stage: str, key: str) -> bool:
        return self._path(stage, key).exists()

    def get(self, stage: str, key: str, kind: type[T]) -> T | None:
        """The stored value, or None where there is none or it is damaged."""
        path = self._path(stage, key)
        try:
            value: T = packing.unpack(_contents(path), kind)
        except FileNotFoundError:
            return None
        except packing.DamagedError:
            log.warning(f"The cached {stage} stage was damaged, and is being rebuilt.")
            path.unlink(missing_ok=True)
            return None
        files.release_mapped()
        with suppress(OSError):  # The time stamp only guides `trim`; another user may own the file.
            os.utime(path)
        return value

    def put(self, stage: str, key: str, kind: type[T], value: T) -> None:
        with files.staged(path := self._path(stage, key), packing.pack(value, kind)) as partial:
            self.guard()  # After writing, which reads whatever the value maps.
            size = partial.stat().st_size
            partial.replace(path)
        with suppress(OSError):  # In a shared cache, other users' files may not be ours to remove.
            self._keep_within_limit(size)

    def _keep_within_limit(self, added: int) -> None:
        """Listing the entries is slow, so all builds keep one tally of what they add, and trim when it is due."""
        with (self.folder / "tally").open("ab") as tally:
            tally.write(bytes(added // _TALLY_BYTES + 1))
            if tally.tell() * _TALLY_BYTES >= _SLACK * self.limit:
                tally.truncate(0)
                self.trim((1 - _SLACK) * self.limit, math.inf)

    def lock(self, key: str) -> "BaseFileLock":
        """Excludes other threads and processes. The system frees it when its holder dies."""
        from filelock import FileLock

        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / key)

    def fetch(self, stage: str, key: str, kind: type[T], compute: Callable[[], T]) -> T:
        """The stored value. Of all who find it missing at once, one computes it and the others wait."""
        if (value := self.get(stage, key, kind)) is not None:
            return value
        with self.lock(key):
            if (value := self.get(stage, key, kind)) is not None:
                return value
            value = compute()
            self.put(stage, key, kind, value)
            # The copy on disk is mapped, so the system can page out large arrays.
            return self.get(stage, key, kind) or value

    def entries(self) -> Iterator[Entry]:
        for path in sorted(self.folder.glob("stages/*/*")):
            if _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield Entry(path.parent.name, path, status.st_size, status.st_mtime)

    def drop_damaged(self) -> list[Entry]:
        damaged = []
        for entry in self.entries():
            try:
                packing.verify(_contents(entry.path))
            except packing.DamagedError:
                entry.path.unlink(missing_ok=True)
                damaged.append(entry)
        return damaged

    def trim(self, max_bytes: float, max_age_seconds: float) -> list[Entry]:
        """Remove the least recently used entries past either limit, and what killed builds left behind."""
        removed, kept, now = [], 0, time.time()
        for entry in sorted(self.entries(), key=lambda entry: -entry.last_used):
            kept += entry.size
            if kept > max_bytes or now - entry.last_used > max_age_seconds:
                entry.path.unlink(missing_ok=True)
                (self.folder / "locks" / entry.path.name).unlink(missing_ok=True)
                removed.append(entry)
        for partial in self.folder.glob(f"stages/*/.*{files.PARTIAL}"):
            with suppress(FileNotFoundError):
                if now - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    partial.unlink()
        return removed


def _contents(path: Path) -> Any:
    return path.read_bytes() if path.stat().st_size < _MAP_FROM_BYTES else files.mapped(path)
