"""What a build was made from, in digests that tell two builds apart and give nothing else away."""

from collections.abc import Collection
from dataclasses import dataclass

from trtbuild.support import files


@dataclass(frozen=True)
class Samples:
    count: int
    sha256: str

    @classmethod
    def of(cls, digests: Collection[str]) -> "Samples":
        return cls(len(digests), files.sha256_of(each.encode() for each in sorted(digests)))


@dataclass(frozen=True)
class Provenance:
    digests: dict[str, str]  # Of the model, its external data, libraries, code, tables and labels.
    samples: dict[str, Samples]  # For calibration and for validation.
    versions: dict[str, str]

    @property
    def model(self) -> dict[str, str]:
        return {name: digest for name, digest in self.digests.items() if name.startswith("model")}
