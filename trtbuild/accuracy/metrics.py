"""Task metrics, for validation data that has labels."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.accuracy.gate import MetricFigures
from trtbuild.data.labels import IGNORED
from trtbuild.errors import InputError, nearest
from trtbuild.graph import nms
from trtbuild.recipe.schema import Validation

DEFAULT_MAX_DROP = 1.0
_RESAMPLES = 400
_FOLDS = 8  # For metrics that are too slow to bootstrap.

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Metric:
    name: str
    reduce: Callable[[Outputs, Any], Any]  # One sample's outputs and label, to what the score needs of them.
    score: Callable[[Sequence[Any]], float]  # In points.
    chance: Callable[[Outputs], float] | None = None
    is_slow: bool = False


def metric_for(settings: Validation, outputs: list[str], frame: tuple[int, int] | None, custom: Any) -> Metric:
    """`frame` is the image input's width and height; `custom` is the user's callable, if the metric names one."""
    name, output = str(settings.metric), settings.output or outputs[0]
    if output not in outputs:
        raise InputError(f"validation.output: the model has no output {output!r}.{nearest(output, outputs)}")
    if name in ("top1", "top5"):
        rank = int(name[3:])
        return Metric(
            name,
            lambda got, label: _is_among_best(got[output], label, rank),
            _percent,
            lambda got: 100 * rank / got[output].size,
        )
    if name == "miou":
        return Metric(name, lambda got, mask: _overlaps(got[output], mask), _mean_iou)
    if name == "map":
        if settings.decoder is None or frame is None:
            raise InputError(
                "validation.metric: map needs an image input and validation.decoder: yolox, yolov5 or yolov8."
            )
        decoder = settings.decoder
        return Metric(
            name, lambda got, boxes: (detections(got[output], decoder, frame), boxes), mean_ap, lambda _: 0.5, True
        )
    return Metric(name, lambda got, label: float(custom(dict(got), label)), lambda values: float(np.mean(values)))


def evaluate(
    metric: Metric, before: Sequence[Any], after: Sequence[Any], max_drop: float | None
) -> tuple[MetricFigures, list[str]]:
    """The figures, and the gate's faults. Without `max_drop`, only a loss that is beyond doubt is a fault."""
    reference, built, count = metric.score(before), metric.score(after), len(before)

    def drop_on(chosen: Sequence[int] | np.ndarray) -> float:
        return metric.score([before[i] for i in chosen]) - metric.score([after[i] for i in chosen])

    drop = reference - built
    if metric.is_slow:
        folds = min(_FOLDS, count)
        half = 2.36 * float(np.std([drop_on(range(k, count, folds)) for k in range(folds)], ddof=1)) / folds**0.5
        low, high = drop - half, drop + half
    else:
        draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
        low, high = np.quantile([drop_on(draw) for draw in draws], [0.025, 0.975]).tolist()
        if metric.name.startswith("top"):  # No flip among n samples still leaves room for 3 / n.
            low, high = min(low, drop - 300 / count), max(high, drop + 300 / count)
    limit = DEFAULT_MAX_DROP if max_drop is None else max_drop
    rounded = [round(value, 2) for value in (reference, built, drop, low, high)]
    figures = MetricFigures(metric.name, rounded[0], rounded[1], rounded[2], rounded[3:], not low <= limit < high)
    if not (low if max_drop is None else drop) <= limit + 1e-9:
        return figures, [
            f"{metric.name} falls from {reference:.2f} to {built:.2f}, by more than {limit:g} (validation.max_drop)"
        ]
    return figures, []


def require_better_than_chance(metric: Metric, before: Sequence[Any], chance: float) -> None:
    score = metric.score(before)
    doubt = 0.0 if metric.is_slow else 2 * (chance * (100 - min(chance, 100)) / len(before)) ** 0.5
    if len(before) >= 30 and chance < 100 and score <= chance + max(doubt, 2.0):
        raise InputError(
            f"The float model scores {score:.1f} {metric.name} on the validation data, which is near chance. The "
            "preprocessing or the labels are wrong: check divide, mean, std and channels, and the numbering of classes."
        )


def _percent(hits: Sequence[bool]) -> float:
    return 100 * float(np.mean(hits))


def _is_among_best(scores: np.ndarray, label: int, rank: int) -> bool:
    scores = scores.reshape(-1)
    if label >= scores.size:
        raise InputError(
            f"A label is {label}, but the output has {scores.size} classes, numbered from 0. Check the labels."
        )
    return label in np.argsort(-scores.astype(np.float32), kind="stable")[:rank]


def _overlaps(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """[intersection, union] for each class. One channel means a probability or a logit of the foreground."""
    scores, mask = scores.reshape(-1, *scores.shape[-2:]), mask.reshape(-1, mask.shape[-1])
    if len(scores) > 1:
        classes, found = len(scores), scores.argmax(axis=0)
    elif scores.dtype.kind in "iu":
        classes, found = IGNORED, scores[0].clip(0, IGNORED - 1)
    else:
        classes, found = 2, (scores[0] > (0.5 if scores.min() >= 0 and scores.max() <= 1 else 0)).astype(int)
    rows, columns = (np.arange(len(mask)), np.arange(mask.shape[-1]))
    rows, columns = rows * len(found) // len(rows), columns * found.shape[-1] // len(columns)
    counted = (mask >= 0) & (mask < classes)
    found, mask = found[np.ix_(rows, columns)][counted], mask[counted].astype(int)
    common = np.bincount(mask[found == mask], minlength=classes)
    return np.stack([common, np.bincount(mask, minlength=classes) + np.bincount(found, minlength=classes) - common])


def _mean_iou(overlaps: Sequence[np.ndarray]) -> float:
    common, union = np.sum(overlaps, axis=0)
    return 100 * float(np.mean(common[union > 0] / union[union > 0])) if union.any() else 0.0


def detections(head: np.ndarray, decoder: str, frame: tuple[int, int]) -> np.ndarray:
    """Rows of (x1, y1, x2, y2, score, class) from one image's YOLO head, after NMS."""
    raw = head.reshape(head.shape[-2:]).astype(np.float32)
    raw = raw.T if decoder == "yolov8" else raw
    boxes, scores = raw[:, :4], raw[:, 4:] if decoder == "yolov8" else raw[:, 4:5] * raw[:, 5:]
    if decoder == "yolox":
        cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(frame[1] // s) for x in range(frame[0] // s)])
        if len(cells) != len(raw):
            raise InputError(f"validation.decoder: a YOLOX head has {len(cells)} rows at this size, not {len(raw)}.")
        boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=20))]) * cells[:, 2:]
    best, classes = scores.max(axis=1), scores.argmax(axis=1)
    order = np.argsort(-best, kind="stable")[: np.count_nonzero(best > 0.01)]
    found = np.column_stack([nms.corners(boxes[order]), best[order], classes[order]])
    return found[nms.suppress(found[:, :4], found[:, 5], 0.65, 300)]


def mean_ap(images: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise InputError("validation.metric: map needs pycocotools: run `pip install pycocotools`.") from None

    def entry(image: int, row: list[float], label: float, **more: float) -> dict[str, Any]:
        width, height = row[2] - row[0], row[3] - row[1]
        return {
            "image_id": image,
            "category_id": int(label),
            "bbox": [*row[:2], width, height],
            "area": width * height,
            **more,
        }

    found = [entry(i, row, row[5], score=row[4]) for i, (rows, _) in enumerate(images) for row in rows.tolist()]
    truths = [entry(i, row, row[4], iscrowd=int(row[5])) for i, (_, rows) in enumerate(images) for row in rows.tolist()]
    if not found or not truths:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": label} for label in sorted({truth["category_id"] for truth in truths})],
            "annotations": [{**truth, "id": index} for index, truth in enumerate(truths, 1)],
        }
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(found), "bbox")
        scoring.params.areaRng, scoring.params.maxDets = scoring.params.areaRng[:1], [100]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"]
    return 100 * float(precision[precision >= 0].mean())
