"""What a model takes and gives, as plain data that needs no ONNX to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

Feed = Mapping[str, np.ndarray]
Dim = int | str  # A size, or the name of a dynamic axis ("" where it has none).


def batch_of(feed: Feed) -> int:
    first = next(iter(feed.values()))
    return len(first) if first.ndim > 1 else 1


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: list[Dim] | None  # None where even the rank is unknown.

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or any(isinstance(dim, str) for dim in self.shape)

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(want, str) or want == got for want, got in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        dims = "of unknown shape" if self.shape is None else f"[{', '.join(str(dim or '?') for dim in self.shape)}]"
        return f"{self.dtype} {dims}"


@dataclass(frozen=True)
class State:
    """An input that is fed what an output gave in the call before."""

    input: str
    output: str
    shape: list[int]  # Of the first state, which is zeros. A cache has a 0 in it.
    batch_axis: int | None = None  # That axis is as long as the call's batch.

    def first(self, dtype: DTypeLike, batch: int) -> np.ndarray:
        return np.zeros([batch if axis == self.batch_axis else size for axis, size in enumerate(self.shape)], dtype)


@dataclass(frozen=True)
class Interface:
    inputs: list[Port]
    outputs: list[Port]
    custom_ops: dict[str, str]  # Op type to the first node of that type.
    external_files: list[str]  # Relative to the model's folder.
    carries_qdq: bool
    custom_domains: dict[str, str] = field(default_factory=dict)  # By op type.
    deciding_shapes: list[str] = field(default_factory=list)  # Inputs on whose values a shape depends.
    uses_float64: bool = False
    deciding_branches: list[str] = field(default_factory=list)  # Inputs on whose values an If depends.
    states: list[State] = field(default_factory=list)  # A recipe names them.
