"""Task metrics, for validation data that has labels."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.data.labels import IGNORED
from trtbuild.data.planes import channel_axis, planes
from trtbuild.graph.plugins import nms
from trtbuild.graph.yolox import cells_of, from_grid
from trtbuild.recipe.schema import Output, Recipe
from trtbuild.records.verdict import MetricFigures
from trtbuild.support.errors import InputError, nearest
from trtbuild.validation.kinds.detections import score_columns
from trtbuild.validation.kinds.mask import class_axis
from trtbuild.validation.kinds.picture import peak_of
from trtbuild.validation.kinds.tokens import log_probabilities

_RESAMPLES = 400
_FOLDS = 8  # For metrics that are too slow to bootstrap.

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Metric:
    name: str
    reduce: Callable[[Outputs, Any], Any]  # One sample's outputs and label, to what the score needs of them.
    score: Callable[[Sequence[Any]], float]
    chance: Callable[[Outputs], float] | None = None
    is_slow: bool = False
    limit: float = 1.0  # The default of validation.max_drop.
    unit: str = " points"  # Of a loss. A loss in percent is a rise of the score.

    def loss(self, before: Sequence[Any], after: Sequence[Any]) -> float:
        was, now = self.score(before), self.score(after)
        return 100 * (now / was - 1) if self.unit == "%" else was - now


def metric_for(recipe: Recipe, outputs: list[str], frame: tuple[int, int] | None, custom: Any) -> Metric:
    """`frame` is the image input's width and height; `custom` is the user's callable, if the metric names one."""
    settings = recipe.validation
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
    if name == "psnr":
        return Metric(name, lambda got, sharp: _psnr(got[output], sharp), _mean, limit=0.2, unit=" dB")
    if name == "perplexity":
        return Metric(name, lambda got, text: _surprise(got[output], text), _perplexity, limit=3.0, unit="%")
    if name == "spearman":
        return Metric(name, lambda got, label: (_one_number(got[output]), label), _spearman)
    if name == "map" and any(edit.nms for edit in recipe.model.edits):
        return Metric(name, lambda got, boxes: (_listed(got, outputs[:4]), boxes), mean_ap, lambda _: 0.5, True)
    if name == "map":
        decoder = settings.decoder or recipe.outputs.get(output, Output()).decoder
        if decoder is None or frame is None:
            raise InputError(
                "validation.metric: map needs an image input and validation.decoder: yolox, yolov5 or yolov8."
            )
        return Metric(
            name, lambda got, boxes: (detections(got[output], decoder, frame), boxes), mean_ap, lambda _: 0.5, True
        )
    return Metric(name, lambda got, label: float(custom(dict(got), label)), _mean)


def evaluate(
    metric: Metric, before: Sequence[Any], after: Sequence[Any], max_drop: float | None
) -> tuple[MetricFigures, list[str]]:
    """The figures, and the gate's faults. Without `max_drop`, only a loss that is beyond doubt is a fault."""
    reference, built, count = metric.score(before), metric.score(after), len(before)

    def drop_on(chosen: Sequence[int] | np.ndarray) -> float:
        return metric.loss([before[i] for i in chosen], [after[i] for i in chosen])

    drop = metric.loss(before, after)
    if metric.is_slow:
        folds = min(_FOLDS, count)
        half = 2.36 * float(np.std([drop_on(range(k, count, folds)) for k in range(folds)], ddof=1)) / folds**0.5
        low, high = drop - half, drop + half
    else:
        draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
        low, high = np.quantile([drop_on(draw) for draw in draws], [0.025, 0.975]).tolist()
        if metric.name.startswith("top"):  # No flip among n samples still leaves room for 3 / n.
            low, high = min(low, drop - 300 / count), max(high, drop + 300 / count)
    limit = metric.limit if max_drop is None else max_drop
    rounded = [round(value, 2) for value in (reference, built, drop, low, high)]
    is_conclusive, rises = not low <= limit < high, metric.unit == "%"
    figures = MetricFigures(metric.name, rounded[0], rounded[1], rounded[2], rounded[3:], is_conclusive, rises)
    if not (low if max_drop is None else drop) <= limit + 1e-9:
        return figures, [
            f"{metric.name} {'rises' if rises else 'falls'} from {reference:.2f} to {built:.2f}, "
            f"by more than {limit:g}{metric.unit} (validation.max_drop)"
        ]
    return figures, []


def require_better_than_chance(metric: Metric, before: Sequence[Any], first: Outputs) -> None:
    if metric.name == "map" and not any(len(boxes) for _, boxes in before):
        raise InputError(
            f"validation.metric: map found no label for any of the {len(before)} validation images. A YOLO label file "
            "has its image's name with .txt: check validation.labels, and the names of the files in it."
        )
    if metric.chance is None:
        return
    score, chance = metric.score(before), metric.chance(first)
    doubt = 0.0 if metric.is_slow else 2 * (chance * (100 - min(chance, 100)) / len(before)) ** 0.5
    if (
        (len(before) >= 30 or (metric.name == "map" and score <= chance))
        and chance < 100
        and score <= chance + max(doubt, 2.0)
    ):
        raise InputError(
            f"The float model scores {score:.1f} {metric.name} on the validation data, which is near chance. The "
            "preprocessing or the labels are wrong: check divide, mean, std and channels, and the numbering of classes."
        )


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values))


def _psnr(picture: np.ndarray, sharp: np.ndarray) -> float:
    """`sharp` is in the output's own scale, or is bytes."""
    batched = (each.reshape((1,) * (4 - each.ndim) + each.shape) for each in (picture, sharp))
    made, wanted = (planes(each, channel_axis(each.shape) or -3) for each in batched)
    if made.shape != wanted.shape:
        raise InputError(
            f"validation.metric: psnr compares an output of shape {list(picture.shape)} with a label of shape "
            f"{list(sharp.shape)}. Give each sample its true picture, with the output's size and channels."
        )
    peak = 255.0 if sharp.dtype == np.uint8 else peak_of(wanted)
    if sharp.dtype == np.uint8 and picture.dtype.kind == "f" and np.abs(made).max() < 8:
        made = 255 * ((made + 1) / 2 if made.min() < -0.5 else made)
    return 10 * float(np.log10(peak**2 / max(np.square(made - wanted).mean(dtype=np.float64), 1e-10 * peak**2)))


def _surprise(scores: np.ndarray, text: np.ndarray) -> np.ndarray:
    """The sum of -log p over the tokens that follow another, and their count. `text` has -1 for padding."""
    if scores.shape[:-1] != text.shape or text.max() >= scores.shape[-1]:
        raise InputError(
            f"validation.metric: perplexity needs scores over the vocabulary for each of {list(text.shape)} tokens, "
            f"and the output is {list(scores.shape)}. Set validation.output."
        )
    counted = (text[:, :-1] >= 0) & (text[:, 1:] >= 0)
    wanted = text[:, 1:][counted]
    chances = log_probabilities(scores[:, :-1][counted])[np.arange(len(wanted)), wanted]
    return np.array([-chances.sum(dtype=np.float64), len(wanted)])


def _perplexity(surprises: Sequence[np.ndarray]) -> float:
    total, count = np.sum(surprises, axis=0)
    return float(np.exp(min(total / max(count, 1), 100)))


def _one_number(score: np.ndarray) -> float:
    if score.size != 1:
        raise InputError(
            f"validation.metric: spearman needs one score for each sample, and the output is {list(score.shape)}. "
            "Set validation.output."
        )
    return float(score.item())


def _spearman(pairs: Sequence[tuple[float, float]]) -> float:
    def ranks(values: np.ndarray) -> np.ndarray:
        ordered = np.sort(values)  # Ties share the mean of their ranks.
        return np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - len(values)

    scores, labels = (ranks(each).astype(np.float64) for each in np.transpose(pairs))
    return 100 * float(scores @ labels) / max(float(np.linalg.norm(scores) * np.linalg.norm(labels)), 1e-30)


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
    mask = np.atleast_2d(mask.squeeze())
    if class_axis(scores.shape, mask.shape[-2:]) == -1:
        scores = np.moveaxis(scores, -1, 1)
    scores = scores.reshape(-1, *scores.shape[-2:])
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
    if count := score_columns((np.abs(raw - 0.5) < 0.52).all(axis=0)):
        raw = raw[:, : 4 + max(count, 1 if decoder == "yolov8" else 2)]
    boxes, scores = raw[:, :4], raw[:, 4:] if decoder == "yolov8" else raw[:, 4:5] * raw[:, 5:]
    if decoder == "yolox":
        if (cells := cells_of(frame[1], frame[0], len(raw))) is None:
            raise InputError(f"validation.decoder: no YOLOX head has {len(raw)} rows for an input of {list(frame)}.")
        boxes = from_grid(boxes, cells)
    best, classes = scores.max(axis=1), scores.argmax(axis=1)
    order = np.argsort(-best, kind="stable")[: np.count_nonzero(best > 0.01)]
    found = np.column_stack([nms.corners(boxes[order]), best[order], classes[order]])
    return found[nms.suppress(found[:, :4], found[:, 5], 0.65, 300)]


def _listed(got: Outputs, names: list[str]) -> np.ndarray:
    """The same rows, from the outputs of the NMS edit."""
    (count,), *columns = (got[name][0] for name in names)
    return np.column_stack(columns).astype(np.float32)[:count]


def mean_ap(images: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise InputError("validation.metric: map needs pycocotools: run `pip install pycocotools`.") from None

    def entry(image: int, row: list[float], label: float, **more: float) -> dict[str, Any]:
        width, height = row[2] - row[0], row[3] - row[1]
        box = {"bbox": [*row[:2], width, height], "area": width * height}
        return {"image_id": image, "category_id": int(label), **box, **more}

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
