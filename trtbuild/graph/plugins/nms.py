"""NumPy references for TensorRT's stock NMS plugins."""

from typing import Any

import numpy as np

Detections = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # Counts, boxes, scores, classes.

_EFFICIENT_CANDIDATES = 5000  # EfficientNMS looks at no more than this many of the best scores.


def suppress(boxes: np.ndarray, classes: np.ndarray, threshold: float, most: int, edge: float = 0.0) -> list[int]:
    """Greedy NMS over corner boxes that are sorted best first. Only boxes of one class suppress each other."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:]) + edge
    area = (high - low).prod(axis=1)
    kept: list[int] = []
    rest = np.arange(len(boxes))
    while rest.size and len(kept) < most:
        best, rest = rest[0], rest[1:]
        kept.append(int(best))
        common = (np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])).clip(0).prod(axis=1)
        overlaps = common > threshold * (area[rest] + area[best] - common)
        rest = rest[~overlaps | (classes[rest] != classes[best])]
    return kept


def corners(boxes: np.ndarray) -> np.ndarray:
    """Centre and size to two corners."""
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def efficient_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    anchors: np.ndarray | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
    candidates: int = _EFFICIENT_CANDIDATES,
    **_: Any,
) -> Detections:
    boxes = boxes.reshape(*boxes.shape[:2], -1, 4)
    scores = scores[..., 0] if scores.ndim == 4 else scores
    if anchors is not None:
        anchors = anchors.reshape(-1, boxes.shape[1], 1, 4)
        if box_coding:
            centres = boxes[..., :2] * anchors[..., 2:] + anchors[..., :2]
            boxes = np.concatenate([centres, np.exp(boxes[..., 2:]) * anchors[..., 2:]], axis=-1)
        else:
            boxes = boxes + anchors
    scores = 1 / (1 + np.exp(-scores)) if score_activation else scores
    eligible = (scores >= score_threshold) & (np.arange(scores.shape[-1]) != background_class)
    boxes = corners(boxes) if box_coding else boxes
    return _detect(boxes, scores, eligible, iou_threshold, max_output_boxes, candidates, bool(class_agnostic))


def batched_nms(boxes: np.ndarray, scores: np.ndarray, **fields: Any) -> Detections:
    """`fields` are the plugin's own: topK, keepTopK, scoreThreshold, iouThreshold and so on."""
    boxes = boxes.reshape(*boxes.shape[:2], -1, 4)
    scores = scores[..., 0] if scores.ndim == 4 else scores
    rank = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    eligible = (scores > fields["scoreThreshold"]) & (rank < fields["topK"])
    eligible &= np.arange(scores.shape[-1]) != fields.get("backgroundLabelId", -1)
    edge = 0.0 if fields.get("isNormalized", 1) or not fields.get("caffeSemantics", 1) else 1.0
    counts, found, best, classes = _detect(
        boxes, scores, eligible, fields["iouThreshold"], fields["keepTopK"], scores[0].size, False, edge
    )
    classes = np.where(np.arange(classes.shape[1]) < counts, classes, -1).astype(np.float32)
    return counts, found.clip(0, 1) if fields.get("clipBoxes", 1) else found, best, classes


def _detect(
    boxes: np.ndarray,
    scores: np.ndarray,
    eligible: np.ndarray,
    threshold: float,
    most: int,
    candidates: int,
    across_classes: bool,
    edge: float = 0.0,
) -> Detections:
    batch = len(scores)
    counts, classes = np.zeros((batch, 1), np.int32), np.zeros((batch, most), np.int32)
    found, best = np.zeros((batch, most, 4), np.float32), np.zeros((batch, most), np.float32)
    for image in range(batch):
        anchor, label = np.nonzero(eligible[image])
        order = np.argsort(-scores[image, anchor, label], kind="stable")[:candidates]
        anchor, label = anchor[order], label[order]
        chosen = boxes[image, anchor, label % boxes.shape[2]]
        kept = suppress(chosen, label * (not across_classes), threshold, most, edge)
        counts[image] = count = len(kept)
        found[image, :count], classes[image, :count] = chosen[kept], label[kept]
        best[image, :count] = scores[image, anchor[kept], label[kept]]
    return counts, found, best, classes
