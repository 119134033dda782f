"""What each output is for, as plain data that a manifest can hold."""

from dataclasses import dataclass, field

# Each is a module of `validation.kinds`. They claim outputs in this order.
KINDS = ("detections", "tokens", "picture", "mask", "embedding")
# These are judged by `comparison.OutputComparison`, which also tells them apart where an output has no role.
PLAIN = ("classes", "values")


@dataclass(frozen=True)
class Head:
    """Outputs that, side by side, have a row for each anchor: four columns of box, then scores, then the rest."""

    outputs: list[str]
    axes: list[int]  # Of each output's columns.
    widths: list[int]  # A raw YOLO head has several anchors along its axis.
    scores: int  # How many columns.
    scoring: str  # plain, objectness, product, softmax, or listed: a score and a class, as NMS gives them.
    boxes: str  # corners, centres, grid (YOLOX's) or offsets from anchors that are not known.
    are_logits: bool = False
    background: int | None = None  # Among the scores.


@dataclass(frozen=True)
class Role:
    """Outputs that are judged together."""

    kind: str
    outputs: list[str]
    axis: int | None = None  # Of classes or channels.
    threshold: float | None = None
    peak: float = 1.0  # The span of a picture's values.
    input: str | None = None  # The picture that goes in, or what tells text from padding.
    heads: list[Head] = field(default_factory=list)
    is_4_bit: bool = False  # Tokens then have wider limits.
