"""Telling from a build whether it classifies or detects, and where in its outputs the answers lie."""

import ast
import math
from dataclasses import dataclass

import numpy as np

from trtbuild.deploy.bundle import Bundle
from trtbuild.deploy.nvinfer.frames import Frames
from trtbuild.graph import protos
from trtbuild.graph.layers import origin
from trtbuild.graph.plugins import stock
from trtbuild.records.interface import Feed
from trtbuild.records.roles import Head, Role
from trtbuild.validation.kinds.boxes import grid_cells

_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")
_MOST_CLASSES = 2048  # Where nothing tells how many there are. nvinfer drops a class that it has no room for.
_THRESHOLD = 0.25


@dataclass(frozen=True)
class Scores:
    """An output with one score for each class."""

    output: str
    labels: list[str]
    are_logits: bool
    is_plain: bool  # Whether nvinfer's own parser reads it rightly.


@dataclass(frozen=True)
class Classifier:
    scores: list[Scores]
    is_plain: bool


@dataclass(frozen=True)
class Columns:
    """In one frame's part of `output`, a value is at first + row * row_step + column * column_step."""

    output: str
    first: int = 0
    row_step: int = 1
    column_step: int = 1


@dataclass(frozen=True)
class Detector:
    rows: int
    labels: list[str]
    boxes: Columns
    scores: Columns  # One for each class, or with `classes` one in all.
    classes: Columns | None = None
    count: Columns | None = None  # Of the rows that are filled.
    objectness: Columns | None = None
    coding: str = "corners"  # As `Head.boxes`.
    strides: tuple[int, ...] = ()  # Of a grid.
    squash: str = "none"  # What makes probabilities of the scores: none, sigmoid or softmax.
    background: int = -1
    is_final: bool = False  # Whether the model has done NMS.
    threshold: float = 0.0


def recognise(bundle: Bundle, frames: Frames, outputs: Feed) -> Classifier | Detector | None:
    """`outputs` are the graph's for made-up frames."""
    if detector := _after_nms(bundle, outputs):
        return detector
    if roles := [role for role in bundle.record.roles if role.kind == "detections"]:
        return _of_role(bundle, frames, roles[0], outputs) if len(roles) == len(roles[0].heads) == 1 else None
    scores = [each for name in outputs if (each := _class_scores(bundle, name, outputs[name]))]
    is_plain = len(scores) == len(outputs) and all(each.is_plain for each in scores)
    return Classifier(scores, is_plain) if scores else None


def _class_scores(bundle: Bundle, name: str, values: np.ndarray) -> Scores | None:
    rows = values.reshape(len(values), -1).astype(np.float64)
    if values.dtype.kind != "f" or sum(size > 1 for size in values.shape[1:]) != 1:
        return None
    sums_to_one = rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=0.01)
    stated = next((role.kind for role in bundle.record.roles if name in role.outputs), None)
    is_judged_so = any(each.name == name and each.kind == "classes" for each in bundle.record.validation.outputs)
    metric = bundle.record.validation.metric
    is_scored_so = metric is not None and metric.name in ("top1", "top5") and len(bundle.record.outputs) == 1
    if not (is_scored_so or (stated == "classes" if stated else is_judged_so or sums_to_one)):
        return None
    last = bundle.typed.producer.get(origin(bundle.typed, name, _RESHAPING))
    are_logits = not sums_to_one and (last is None or last.op_type != "Sigmoid")
    is_plain = not are_logits and values.dtype == np.float32 and values.shape[1] > 1
    return Scores(name, _labels(bundle, rows.shape[1]), are_logits, is_plain)


def _after_nms(bundle: Bundle, outputs: Feed) -> Detector | None:
    """The first four outputs, if they are a count, boxes, scores and classes, as TensorRT's NMS plugins give them."""
    four = [port.name for port in bundle.record.outputs[:4]]
    shapes = [outputs[name].shape[1:] for name in four]
    if len(four) < 4 or len(shapes[1]) != 2 or outputs[four[0]].dtype.kind != "i":
        return None
    rows = shapes[1][0]
    if math.prod(shapes[0]) != 1 or shapes[1:] != [(rows, 4), (rows,), (rows,)]:
        return None
    count, boxes, scores, classes = four
    labels = _labels(bundle, _classes_before_nms(bundle))
    return Detector(
        rows, labels, Columns(boxes, row_step=4), Columns(scores), Columns(classes), Columns(count), is_final=True
    )


def _classes_before_nms(bundle: Bundle) -> int | None:
    if bundle.record.nms:
        return bundle.record.nms.classes
    graph = bundle.typed
    plugins = [node for node in graph.nodes if node.op_type in stock.SHIPPED]
    dims = protos.dims(protos.infer_types(graph)[plugins[0].input[1]]) if len(plugins) == 1 else None
    return dims[2] if dims and len(dims) > 2 else None


def _of_role(bundle: Bundle, frames: Frames, role: Role, outputs: Feed) -> Detector | None:
    head = role.heads[0]
    rows = outputs[head.outputs[0]][0].size // head.widths[0]
    cells = grid_cells(tuple(frames.shape(1)), rows) if head.boxes == "grid" else None
    is_decodable = head.boxes in ("corners", "centres") or cells is not None
    boxes, fifth, sixth = (_columns(head, outputs, column) for column in (0, 4, 5))
    if not is_decodable or head.scoring == "product" or boxes is None or fifth is None:
        return None
    threshold, is_listed = role.threshold or _THRESHOLD, head.scoring == "listed"
    has_second = head.scoring == "objectness" or (is_listed and head.scores > 1)
    if has_second and sixth is None:
        return None
    if is_listed:
        labels, classes = _labels(bundle, None if has_second else 1), sixth if has_second else None
        return Detector(rows, labels, boxes, fifth, classes, coding=head.boxes, is_final=True, threshold=threshold)
    return Detector(
        rows,
        _labels(bundle, head.scores - has_second, head.background),
        boxes,
        sixth if has_second and sixth else fifth,
        objectness=fifth if has_second else None,
        coding=head.boxes,
        strides=() if cells is None else tuple(int(each) for each in np.unique(cells[:, 2])),
        squash="none" if not head.are_logits else "softmax" if head.scoring == "softmax" else "sigmoid",
        background=-1 if head.background is None else head.background,
        threshold=threshold,
    )


def _columns(head: Head, outputs: Feed, column: int) -> Columns | None:
    """Those from `column` on, of the table that the head's outputs make side by side."""
    for name, axis, width in zip(head.outputs, head.axes, head.widths, strict=True):
        if column < width:
            shape = outputs[name].shape
            step = math.prod(shape[axis % len(shape) + 1 :])
            if step == 1:
                return Columns(name, column, row_step=width)
            return Columns(name, column * step, column_step=step) if step * width == math.prod(shape[1:]) else None
        column -= width
    return None


def _labels(bundle: Bundle, count: int | None, background: int | None = None) -> list[str]:
    """The names that the model or its labels give, if they are as many as its classes, and otherwise their numbers."""
    own = _names_in_metadata(bundle)
    count = count or len(own) or _MOST_CLASSES
    for given in (bundle.record.class_names, own):
        if background is not None and len(given) == count - 1:
            return [*given[:background], "background", *given[background:]]
        if len(given) == count:
            return given
    return [str(index) for index in range(count)]


def _names_in_metadata(bundle: Bundle) -> list[str]:
    """As Ultralytics writes them: `{0: 'person', ...}`."""
    try:
        given = ast.literal_eval(bundle.typed.metadata.get("names", "[]"))
        return [str(given[index]) for index in range(len(given))] if isinstance(given, dict | list) else []
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        return []
