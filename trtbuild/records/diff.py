"""What differs between two builds or locks, A and B, as `trtbuild diff --json` gives it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Change:
    group: str  # weights, data, code, settings, versions or precision.
    name: str
    a: str
    b: str


@dataclass(frozen=True)
class RangeChange:
    tensor: str
    layers: list[str]  # That read it quantized. Empty where neither graph is at hand.
    a: float | None  # None where it is not quantized.
    b: float | None
    sqnr_a_db: float | None = None  # What rounding and clipping alone leave of it, where that was measured.
    sqnr_b_db: float | None = None


@dataclass(frozen=True)
class Figure:
    name: str
    a: float | None
    b: float | None
    basis: str = ""  # paired or recorded, for accuracy; measured or estimated, for speed.
    loss: float | None = None  # Of B against A, in `unit`. None where the two cannot be compared.
    interval: list[float] | None = None  # Of the loss.
    limit: float | None = None  # B is worse beyond doubt if the whole interval lies over it.
    unit: str = ""

    @property
    def is_worse(self) -> bool:
        return self.interval is not None and self.limit is not None and self.interval[0] > self.limit


@dataclass(frozen=True)
class Diff:
    a: str
    b: str
    same_graph: bool
    worse: list[str]  # The names of the figures by which B is worse beyond doubt.
    figures: list[Figure]
    inputs: list[Change]
    precisions: list[Change]
    ranges: list[RangeChange]  # What harms B the most comes first.
    samples: int = 0  # On which both were run.
    notes: list[str] = field(default_factory=list)
