"""The plan: every decision of a build, as plain data. With the prepared graph it determines `model.onnx`."""

from dataclasses import dataclass, field

import numpy as np

from trtbuild.formats import FORMATS, NumberFormat


@dataclass(frozen=True)
class Choice:
    precision: str
    reason: str
    quantized: list[int] = field(default_factory=list)  # The node's activation inputs that get a Q/DQ pair.
    pinned: bool = False  # By an override, or by the source's own Q/DQ.
    required: bool = False  # Whether accuracy or an override needs this float precision, as opposed to a default.

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.precision]


@dataclass(frozen=True)
class Rescale:
    """Multiply a node's constant input by `factors`. Rescales come in sets that leave the outputs as they were."""

    node: str
    index: int
    factors: np.ndarray


@dataclass(frozen=True)
class Multiplier:
    """Smoothing that could not be folded: a tensor is quantized as `tensor * factors + offsets`."""

    factors: np.ndarray
    offsets: np.ndarray | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled = values * self.factors
        return scaled if self.offsets is None else np.add(scaled, self.offsets, out=scaled)


@dataclass(frozen=True)
class BiasShift:
    """Add `values` to a node's constant input, which is created if the node has none there."""

    node: str
    index: int
    values: np.ndarray


@dataclass(frozen=True)
class Tuned:
    """A layer's weight as recovery rounded it."""

    codes: np.ndarray  # See `weights.stored`.
    scales: np.ndarray  # See `weights.nearest_codes`.
    bias: BiasShift | None
    multiplied: bool  # Whether it reads its input through the plan's multiplier for that tensor.


@dataclass(frozen=True)
class Blocks:
    """How a layer with a 4-bit weight is written. Its input gets no Q/DQ pair."""

    size: int
    floating: str  # The precision of its input and its output.
    input_range: float = 0.0  # Where the format quantizes the input too.
    is_doubled: bool = False  # For 8 bits: a second product adds what the rounding of the first leaves.


@dataclass(frozen=True)
class Plan:
    layers: dict[str, Choice]  # By node name.
    scales: dict[str, float] = field(default_factory=dict)  # Tensor name to range / 127, a float32.
    rescales: list[Rescale] = field(default_factory=list)
    multipliers: dict[str, Multiplier] = field(default_factory=dict)  # By tensor.
    multiplied_scales: dict[str, float] = field(default_factory=dict)  # The scales of those tensors once multiplied.
    tuned: dict[str, Tuned] = field(default_factory=dict)
    scale_fields: dict[str, list[str]] = field(default_factory=dict)  # By op type, for INT8 plugins.
    unsigned: list[str] = field(default_factory=list)  # Tensors whose range is cut into 255 steps from 0 up.
    in_half: list[str] = field(default_factory=list)  # 8-bit layers with one weight scale, which give FP16.
    siblings: list[list[str]] = field(default_factory=list)  # INT8 convolutions that are written as one.
    passes: list[str] = field(default_factory=list)  # Of `graph.passes.PASSES`, in the order that they run.
    blocks: dict[str, Blocks] = field(default_factory=dict)  # By layer.


@dataclass(frozen=True)
class Timing:
    """The conditions in which a plan should be fast."""

    shapes: dict[str, list[int | None]]  # Of the inputs.
    capability: str | None
