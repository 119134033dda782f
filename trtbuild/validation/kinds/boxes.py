"""Boxes with scores. Nearly all anchors are background, whose noise changes nothing, so only the others count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data.planes import channel_axis
from trtbuild.graph.plugins import nms
from trtbuild.graph.yolox import cells_of, from_grid
from trtbuild.records.interface import Feed
from trtbuild.records.roles import Head
from trtbuild.validation.measure import Loss, Measure, beyond_doubt

THRESHOLDS = (0.25, 0.5, 0.7, 0.9)
MOST_LOST = 0.05  # Of the float model's detections; and as many may be false.
MOST_DRIFT = 0.07  # Of the anchors over a threshold.
MOST_SCORE_NOISE = 0.04
MOST_BOX_NOISE = 0.035  # 1 - IoU.
_IOU_PER_SPREAD = 0.3  # What offsets from unknown anchors are taken to lose, for noise as large as their spread.
MOST_EXTRA_NOISE = 0.18  # Of the spread of a column, or of a quarter of the box's side.
_SLACK = 0.1  # A score that ends within this of its threshold is a near thing, and neither lost nor false.
_SOFTNESS = 0.025  # Of the step with which anchors are counted.
_FLOOR = 0.05
_SAME, _SUPPRESSED = 0.5, 0.65  # IoU.
_MOST_CANDIDATES, _MOST_FOUND = 1000, 100
_LEAST_FOUND = 8
# The places in a tally. After these come the counts of anchors: the float model's, the build's, and their difference.
_FOUND, _LOST, _FALSE, _WEIGHT, _SCORE, _BOX, _EXTRA, _SHIFT, _COUNTS = range(9)


def table_of(values: np.ndarray, axis: int, width: int) -> np.ndarray:
    """As float [picture, anchor, column]."""
    pictures = max(len(values), 1) if values.ndim > 2 or (values.ndim == 2 and width == 1 < values.shape[1]) else 1
    moved = np.moveaxis(np.atleast_1d(values), axis, -1)
    return moved.reshape(pictures, values.size // pictures // width, width).astype(np.float32, copy=False)


def grid_cells(picture: tuple[int, ...], anchors: int) -> np.ndarray | None:
    """YOLOX's, for an input of that shape."""
    height, width = picture[-3:-1] if channel_axis(picture) == -1 else picture[-2:]
    return cells_of(height, width, anchors)


@dataclass
class _Anchors:
    """Of one picture."""

    scores: np.ndarray  # [anchor, class]
    boxes: np.ndarray | None  # Corners, where they can be decoded.
    raw: np.ndarray  # The boxes as the model gives them.
    extras: np.ndarray

    def __post_init__(self) -> None:
        anchors, classes = np.unravel_index(np.flatnonzero(self.scores > _FLOOR), self.scores.shape)
        scores = self.scores[anchors, classes]
        order = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
        self.candidates = anchors[order], classes[order], scores[order]  # Best first.
        self.tops = self.scores[np.unique(anchors)].max(axis=1, initial=0)  # Of the anchors that are over the floor.

    def found(self, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The candidates over `least` that NMS keeps."""
        anchors, classes, scores = self.candidates
        kept = np.flatnonzero(scores > least)
        if self.boxes is not None:
            kept = kept[nms.suppress(self.boxes[anchors[kept]], classes[kept], _SUPPRESSED, _MOST_FOUND)]
        return anchors[kept], classes[kept], scores[kept]


def _scores(head: Head, columns: np.ndarray) -> np.ndarray:
    if head.scoring == "listed":
        labels = columns[:, 1:].sum(axis=1).astype(np.int64).clip(0, 2047)
        return columns[:, :1] * (labels[:, None] == np.arange(labels.max(initial=0) + 1))
    if head.are_logits and head.scoring == "softmax":
        columns = np.exp(columns - columns.max(axis=1, keepdims=True))
        columns = columns / columns.sum(axis=1, keepdims=True)
    elif head.are_logits:
        columns = 1 / (1 + np.exp(-columns))
    if head.scoring == "objectness":
        return columns[:, :1] * columns[:, 1:]
    if head.scoring == "product":
        return np.sqrt(columns.clip(0).prod(axis=1, keepdims=True))
    return columns if head.background is None else np.delete(columns, head.background, axis=1)


def _decoded(head: Head, outputs: Feed, picture: np.ndarray | None) -> list[_Anchors]:
    parts = zip(head.outputs, head.axes, head.widths, strict=True)
    tables = [table_of(outputs[name], axis, width) for name, axis, width in parts]
    tables, decoded = [each.reshape(*tables[0].shape[:2], each.shape[2]) for each in tables], []
    for rows in np.concatenate(tables, axis=2) if len(tables) > 1 else tables[0]:
        raw = np.asfortranarray(rows[:, :4])  # NumPy is slow along rows of two.
        extras, boxes = rows[:, 4 + head.scores :], None
        if head.boxes in ("corners", "centres"):
            boxes = raw if head.boxes == "corners" else nms.corners(raw)
        elif head.boxes == "grid" and picture is not None:
            cells = grid_cells(picture.shape, len(rows))
            boxes = None if cells is None else nms.corners(from_grid(raw, cells))
        decoded.append(_Anchors(_scores(head, rows[:, 4 : 4 + head.scores]), boxes, raw, extras))
    return decoded


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each of `first` with each of `second`."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    common, areas = (high - low).clip(0).prod(axis=2), [(b[:, 2:] - b[:, :2]).prod(axis=1) for b in (first, second)]
    is_equal = (first[:, None] == second).all(axis=2)  # Even if they have no area.
    return np.where(is_equal, 1, common / np.maximum(areas[0][:, None] + areas[1] - common, 1e-20))


def _partners(own: _Anchors, anchors: np.ndarray, classes: np.ndarray, other: _Anchors) -> tuple[np.ndarray, ...]:
    """For each detection, what `other` makes of the same object: the score, the anchor and the IoU."""
    if own.boxes is None or other.boxes is None:
        noise = np.square(other.raw[anchors] - own.raw[anchors]) / (own.raw.var(axis=0) + 1e-12)
        return other.scores[anchors, classes], anchors, 1 - _IOU_PER_SPREAD * np.sqrt(noise.mean(axis=1))
    theirs, labels, scores = other.candidates
    if not len(theirs):
        return np.zeros(len(anchors)), np.full(len(anchors), -1), np.ones(len(anchors))
    overlaps = _overlaps(own.boxes[anchors], other.boxes[theirs]) * (classes[:, None] == labels)
    best = np.where(overlaps >= _SAME, scores, 0).max(axis=1, keepdims=True)
    nearest = np.where(scores >= np.minimum(best, own.scores[anchors, classes, None]) / 2, overlaps, 0).argmax(axis=1)
    is_met = best[:, 0] > 0
    overlap = overlaps[range(len(anchors)), nearest]
    return best[:, 0], np.where(is_met, theirs[nearest], -1), np.where(is_met, overlap, 1)


def _extra_noise(right: _Anchors, anchors: np.ndarray, built: _Anchors, partners: np.ndarray) -> np.ndarray:
    if not right.extras.size or not built.extras.size:
        return np.zeros(len(anchors))
    spread = right.extras.var(axis=0)
    spread = np.maximum(spread, 0.01 * np.median(spread) + 1e-12)
    if right.boxes is not None and np.abs(right.boxes).max() > 4:  # Pixels: a keypoint must stay on its spot.
        areas = (right.boxes[anchors, 2:] - right.boxes[anchors, :2]).prod(axis=1, keepdims=True)
        spread = np.minimum(spread, np.maximum(areas, 256) / 16)
    return (np.square(built.extras[partners] - right.extras[anchors]) / spread).mean(axis=1) * (partners >= 0)


def _missed(scores: np.ndarray, others: np.ndarray, thresholds: Sequence[float]) -> int:
    levels = np.array(thresholds)[:, None]
    return int(((scores >= levels) & (others < levels - _SLACK) & (others < scores - 1.5 * _SLACK)).any(axis=0).sum())


class Detections(Measure):
    @property
    def _thresholds(self) -> Sequence[float]:
        return THRESHOLDS if self.role.threshold is None else sorted({self.role.threshold, *THRESHOLDS})

    def _pictures(self, outputs: Feed, feed: Feed) -> list[_Anchors]:
        picture = feed.get(self.role.input or "")
        return [each for head in self.role.heads for each in _decoded(head, outputs, picture)]

    def tally(self, truth: Feed, got: Feed, feed: Feed) -> np.ndarray:
        pairs = zip(self._pictures(truth, feed), self._pictures(got, feed), strict=True)
        return np.sum([self._of_picture(*pair) for pair in pairs], axis=0)

    def _of_picture(self, right: _Anchors, built: _Anchors) -> np.ndarray:
        levels, tally = self._thresholds, np.zeros(_COUNTS)
        least = max(levels[0] - _SLACK, _FLOOR)
        anchors, classes, scores = right.found(least)
        again, partners, overlaps = _partners(right, anchors, classes, built)
        theirs, their_classes, their_scores = built.found(levels[0])
        tally[_FOUND], tally[_LOST] = np.sum(scores >= levels[0]), _missed(scores, again, levels)
        tally[_FALSE] = _missed(their_scores, _partners(built, theirs, their_classes, right)[0], levels)
        # What has no partner is counted as lost. It would swamp the noise of all the others.
        before = _partners(right, anchors, classes, right)[0]
        shifts = np.where(partners >= 0, again - before, 0).clip(-2 * _SLACK, 2 * _SLACK)
        tally[_WEIGHT], tally[_SHIFT], tally[_SCORE] = scores.sum(), scores @ shifts, scores @ shifts**2
        tally[_BOX] = scores @ (1 - overlaps) ** 2
        tally[_EXTRA] = scores @ _extra_noise(right, anchors, built, partners)
        tops = right.tops, built.tops
        counts = [(0.5 + np.tanh((top[:, None] - levels) / (2 * _SOFTNESS)) / 2).sum(axis=0) for top in tops]
        return np.concatenate([tally, *counts, (counts[1] - counts[0]) ** 2])

    @property
    def is_telling(self) -> bool:
        return sum(each[_FOUND] for each in self.tallies) >= _LEAST_FOUND

    def _drift(self) -> tuple[float, float]:
        """The largest share, beyond doubt, by which the count of anchors over a threshold moves; and that threshold."""
        right, built, scatter = np.sum(self.tallies, axis=0)[_COUNTS:].reshape(3, -1)
        drifts = (np.abs(built - right) - np.sqrt(scatter) - 1).clip(0) / np.maximum(right, _LEAST_FOUND)
        return float(drifts.max()), self._thresholds[int(drifts.argmax())]

    def losses(self) -> list[Loss]:
        total, (drift, level) = np.sum(self.tallies, axis=0), self._drift()
        score, box, extra = np.sqrt(total[[_SCORE, _BOX, _EXTRA]] / total[_WEIGHT])
        lost, false = (beyond_doubt(total[which], total[_FOUND]) for which in (_LOST, _FALSE))
        return [
            Loss("loses {} of the float model's detections", lost, MOST_LOST),
            Loss("adds false detections, {} of the float model's number", false, MOST_LOST),
            Loss(f"has scores that drift: the number over {level:g} changes by {{}}", drift, MOST_DRIFT),
            Loss("has scores that are off by {}", score, MOST_SCORE_NOISE, style=".3f"),
            Loss("has boxes that lose {} of IoU with the float model's", box, MOST_BOX_NOISE),
            Loss("has keypoints or masks that are off by {} of their spread", extra, MOST_EXTRA_NOISE),
        ]

    def figures(self) -> dict[str, float]:
        total = np.sum(self.tallies, axis=0)
        return {
            "found in float": int(total[_FOUND]),
            "found again, %": round(100 - 100 * total[_LOST] / total[_FOUND], 1),
            "false, %": round(100 * total[_FALSE] / total[_FOUND], 1),
            "drift of scores": round(total[_SHIFT] / total[_WEIGHT], 3),
        }

    def noise(self, tally: np.ndarray) -> float:
        limits = np.array([MOST_SCORE_NOISE, MOST_BOX_NOISE, MOST_EXTRA_NOISE])
        squares = tally[[_SCORE, _BOX, _EXTRA]] @ limits**-2 + (tally[_LOST] + tally[_FALSE]) / 2 / MOST_LOST
        return float(squares / np.mean([each[_WEIGHT] for each in self.tallies]))

    def shown(self, outputs: Feed, feed: Feed) -> str:
        found = []
        for each in self._pictures(outputs, feed):
            for anchor, label, score in zip(*each.found(self._thresholds[0]), strict=True):
                where = "" if each.boxes is None else " at " + " ".join(f"{edge:.3g}" for edge in each.boxes[anchor])
                found.append((score, label, where))
        best = (f"class {label} ({score:.2f}){box}" for score, label, box in sorted(found, reverse=True)[:6])
        return "; ".join([f"{len(found)} found", *best])
