"""Publishing files in a folder that may also hold the user's own."""

import json
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from trtbuild import files, manifest
from trtbuild.errors import InputError
from trtbuild.resolver.values import File
from trtbuild.store import Store, key_of

LEDGER = ".trtbuild-files"


class OutputFolder:
    """A file is replaced or removed only if its content is what trtbuild wrote there, as a ledger records.

    The ledger lists old and new digests while files are renamed, so it is right wherever the process dies.
    """

    def __init__(self, path: Path, store: Store, sources: Collection[Path] = ()) -> None:
        self.path, self._store = path, store
        self._sources = {source.resolve() for source in sources}
        self._digests: dict[tuple[str, int, int, int], str] = {}

    def _ledger(self) -> dict[str, list[str]]:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return dict(json.loads((self.path / LEDGER).read_bytes()))
        with suppress(InputError):  # A copy of a build folder may lack its hidden files.
            known = {name: [digest] for name, digest in manifest.read(self.path / manifest.MANIFEST).artifacts.items()}
            return known | {manifest.MANIFEST: [str(self._digest(manifest.MANIFEST))]}
        return {}

    def own_names(self) -> list[str]:
        return list(self._ledger())

    def _digest(self, name: str) -> str | None:
        """None where there is no such file."""
        path = self.path / name
        if not path.exists() and not path.is_symlink():
            return None
        if not path.is_file():
            return "not a file"
        status = path.stat()
        state = (name, status.st_ino, status.st_size, status.st_ctime_ns)
        if state not in self._digests:
            self._digests[state] = files.sha256_of_file(path)
        return self._digests[state]

    def require_replaceable(self, names: Collection[str]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir {self.path} is a file. Choose a folder.")
        ledger = self._ledger()
        for name in names:
            if (digest := self._digest(name)) and (self.path / name).resolve() in self._sources:
                raise InputError(
                    f"{self.path / name} is an input of this build, and would be replaced. Choose another output_dir."
                )
            if digest and digest not in ledger.get(name, ()):
                why = "has changed since trtbuild wrote it" if name in ledger else "was not written by trtbuild"
                raise InputError(
                    f"{self.path / name} {why}, and would be replaced. Move it away, or choose another output_dir."
                )

    def publish(self, contents: Mapping[str, File], retire: Collection[str] = ()) -> None:
        """Put `contents` in place in their order, and remove those of `retire` that are ours and not among them."""
        with self._store.lock(key_of("folder", str(self.path.resolve()))), ExitStack() as stack:
            changed = {name: file for name, file in contents.items() if self._digest(name) != file.sha256}
            self.require_replaceable(changed)
            for abandoned in self.path.glob(f".*{files.PARTIAL}"):
                abandoned.unlink()
            ready = {
                name: stack.enter_context(files.staged(self.path / name, file.pieces)) for name, file in changed.items()
            }
            ledger = self._ledger()
            self._record(ledger | {name: [*ledger.get(name, ()), file.sha256] for name, file in contents.items()})
            stale = [name for name in retire if name not in contents and self._digest(name) in ledger.get(name, ())]
            # An engine must never stand beside another build's graph.
            stale += [manifest.ENGINE] * ({manifest.ENGINE, manifest.MODEL} <= changed.keys())
            for name in stale:
                if (self.path / name).resolve() not in self._sources:
                    (self.path / name).unlink(missing_ok=True)
            for name, partial in ready.items():
                partial.replace(self.path / name)
            kept = {name: digests for name, digests in ledger.items() if name not in stale}
            self._record(kept | {name: [file.sha256] for name, file in contents.items()})

    def _record(self, ledger: Mapping[str, list[str]]) -> None:
        files.write_atomically(self.path / LEDGER, [json.dumps(ledger, indent=1, sort_keys=True).encode()])
