"""What a recipe asks of calibration, and the scales that it gets."""

from dataclasses import dataclass, field

from trtbuild.calibration.statistics import Watch


@dataclass(frozen=True)
class Needs:
    watch: Watch
    scaled: list[str]  # Tensors that get a Q/DQ pair.
    int8_layers: list[str]
    fixed: list[str]  # Tensors whose range is given, and which smoothing must leave as they are.
    fp8_layers: list[str] = field(default_factory=list)
    in_blocks: dict[str, tuple[str, int]] = field(default_factory=dict)  # Layer to its format and block size.


@dataclass(frozen=True)
class Scales:
    scales: dict[str, float]
    multiplied: dict[str, float]
    automatic: list[str]  # Tensors whose scale `auto` chose.
    ranges: dict[str, float] | None  # Measured.
    notes: list[str]
