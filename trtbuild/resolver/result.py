"""What a finished build gives its caller."""

from dataclasses import dataclass
from pathlib import Path

from trtbuild.records import manifest
from trtbuild.records.diff import Diff
from trtbuild.records.manifest import Manifest
from trtbuild.records.verdict import Verdict


@dataclass(frozen=True)
class BuildResult:
    output_dir: Path
    manifest: Manifest
    diff: Diff | None = None  # Of a release: from the lock that it replaced.

    def _artifact(self, name: str) -> Path | None:
        return self.output_dir / name if name in self.manifest.artifacts else None

    @property
    def model(self) -> Path:
        """The typed ONNX graph."""
        return self.output_dir / manifest.MODEL

    @property
    def engine(self) -> Path | None:
        return self._artifact(manifest.ENGINE)

    @property
    def table(self) -> Path | None:
        return self._artifact(manifest.TABLE)

    @property
    def int8_share(self) -> float:
        """The share of the weighted layers' multiply-accumulates that are INT8, from 0 to 1."""
        return self.manifest.int8_share

    @property
    def validation(self) -> Verdict:
        return self.manifest.validation
