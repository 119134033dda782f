"""Final boxes in place of a detector's head. Both forms give the outputs of TensorRT's EfficientNMS_TRT."""

import numpy as np
from onnx import TensorProto

from trtbuild.graph import yolox
from trtbuild.graph.builder import Builder
from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.graph.names import Namer
from trtbuild.graph.onnxfile import PLUGIN_DOMAIN
from trtbuild.graph.plugins import nms, stock
from trtbuild.recipe.model import MOST_CANDIDATES, Nms
from trtbuild.records.interface import Feed
from trtbuild.support.errors import InputError

OUTPUTS = ["num_detections", "detection_boxes", "detection_scores", "detection_classes"]
_LAYOUTS = {
    "yolox": "[batch, anchor, 5 + classes], with offsets from a grid, objectness and scores",
    "yolov5": "[batch, anchor, 5 + classes], with centres, sizes, objectness and scores",
    "yolov8": "[batch, 4 + classes, anchor], with centres, sizes and scores",
    None: "corners as [batch, anchor, 4] and scores as [batch, anchor, class]",
}
_LARGEST_OFFSET = 8  # A raw head's typical offset is under a cell or two. Decoded centres are pixels.


def apply(source: Graph, settings: Nms, bench: Bench) -> Edited:
    wanted = [settings.output] if settings.decoder else [settings.boxes, settings.scores]
    heads = [ports.output_named(source, name) for name in wanted]
    before, graph = list(bench.as_before(source, heads)), bench.modern(source)
    seen = [before[0].expected[name] for name in heads]
    if fault := misfit(settings, seen):
        shapes = " and ".join(f"{name!r} is {list(value.shape)}" for name, value in zip(heads, seen, strict=True))
        raise InputError(f"it takes {_LAYOUTS[settings.decoder]}. {shapes}, {fault}.")
    cells = _cells(source, seen[0].shape[1]) if settings.decoder == "yolox" else None
    ports.require_free(graph, OUTPUTS)
    add = Builder(Namer.of(graph), "nms")
    tensors = [
        n if v.dtype == np.float32 else add("Cast", n, to=TensorProto.FLOAT) for n, v in zip(heads, seen, strict=True)
    ]
    entering = _decoding(add, tensors[0], settings, cells) if settings.decoder else tensors

    def decoded(outputs: Feed) -> Feed:
        values = [outputs[name].astype(np.float32) for name in heads]
        return dict(zip(entering, _decoded(values[0], settings, cells) if settings.decoder else values, strict=True))

    cases = [Case(each.feed, decoded(each.expected)) for each in before]
    classes = cases[0].expected[entering[1]].shape[2]
    if (settings.background or 0) >= classes:
        raise InputError(f"background is {settings.background}, and the {classes} classes are numbered from 0.")
    fields = {
        "score_threshold": settings.score,
        "iou_threshold": settings.iou,
        "max_output_boxes": settings.most,
        "background_class": -1 if settings.background is None else settings.background,
    }
    if settings.form == "plugin":
        domain, own = PLUGIN_DOMAIN, {"plugin_version": "1", "score_activation": 0, "box_coding": 0}
    else:
        fewest = decoded(bench.runner(source, heads)(bench.feed(source, size="min")))[entering[1]][0].size
        if settings.most > fewest:
            raise InputError(f"most is {settings.most}, and the model has only {fewest} scores. Lower it.")
        domain, own = "trtbuild", {"classes": classes, "candidates": min(MOST_CANDIDATES, fewest)}
    add.node(op := stock.NMS_FORMS[settings.form], tuple(entering), [*OUTPUTS], domain=domain, **fields, **own)
    batch, most = ports.dims_seen(source, heads[0], seen[0])[0], settings.most
    kinds = ((np.int32, [1]), (np.float32, [most, 4]), (np.float32, [most]), (np.int32, [most]))
    found = [ports.declared(name, dtype, [batch, *dims]) for name, (dtype, dims) in zip(OUTPUTS, kinds, strict=True)]
    outputs = [*found, *(each for each in graph.outputs if each.name not in heads)]
    made = add.after(graph, outputs=outputs, hints=[*graph.hints, *found], opsets=graph.opsets | {domain: 1})
    form = op if settings.form == "plugin" else "standard ops"
    return Edited(made, f"up to {most} boxes of {classes} classes, by {form}", cases, classes)


def misfit(settings: Nms, seen: list[np.ndarray]) -> str:
    """A wrong decoder would give wrong boxes in the float model too, where the gate cannot see them."""
    if any(each.ndim != 3 or each.dtype.kind != "f" for each in seen):
        return "which is another layout"
    if settings.decoder:
        rows = seen[0].swapaxes(1, 2) if settings.decoder == "yolov8" else seen[0]
        boxes, scores = rows[..., :4], rows[..., 4:]
        if scores.shape[2] < (1 if settings.decoder == "yolov8" else 2):
            return "which has too few columns"
    else:
        boxes, scores = seen
        if boxes.shape != (*scores.shape[:2], 4):
            return "which is another layout"
    if scores.min() < 0 or scores.max() > 1:
        return "and its scores are not all from 0 to 1. Check the layout: logits, masks and keypoints are not taken"
    is_raw = np.median(np.abs(boxes[..., :2])) < _LARGEST_OFFSET and boxes.min() < 0
    if settings.decoder == "yolox":
        return "" if is_raw else "and its boxes are decoded already: use `decoder: yolov5`"
    sizes = boxes[..., 2:] if settings.decoder else boxes[..., 2:] - boxes[..., :2]
    hint = ": use `decoder: yolox` for a raw head" if settings.decoder else ""
    return f"and its boxes have negative sizes{hint}" if np.mean(sizes < 0) > 0.01 else ""


def _cells(graph: Graph, anchors: int) -> np.ndarray:
    for dims in (dims for dims in map(ports.dims_of, graph.inputs) if len(dims) == 4):
        height, width = dims[2:] if dims[1] in (1, 3) else dims[1:3]
        if not (isinstance(height, int) and isinstance(width, int)):
            raise InputError("YOLOX's grid needs a fixed height and width. Export the model with those, or decoded.")
        if (cells := yolox.cells_of(height, width, anchors)) is not None:
            return cells
    raise InputError(f"no YOLOX head has {anchors} anchors for this model's input. Check `decoder`.")


def _decoding(add: Builder, head: str, settings: Nms, cells: np.ndarray | None) -> list[str]:
    """The tensors of corners and of scores."""
    if settings.decoder == "yolov8":
        scores = add.slice(head := add("Transpose", head, perm=[0, 2, 1]), 2, 4)
    else:
        scores = add("Mul", add.slice(head, 2, 4, 5), add.slice(head, 2, 5), output=add.namer("nms/scores"))
    centres, sizes = add.slice(head, 2, 0, 2), add.slice(head, 2, 2, 4)
    if cells is None:
        halves = add("Mul", sizes, [[[0.5]]])
    else:
        places, strides = np.ascontiguousarray(cells[None, :, :2]), np.ascontiguousarray(cells[None, :, 2:])
        centres, halves = add("Mul", add("Add", centres, places), strides), add("Mul", add("Exp", sizes), strides / 2)
    corners = add("Sub", centres, halves), add("Add", centres, halves)
    return [add("Concat", *corners, axis=2, output=add.namer("nms/boxes")), scores]


def _decoded(head: np.ndarray, settings: Nms, cells: np.ndarray | None) -> list[np.ndarray]:
    """The same in NumPy."""
    rows = head.swapaxes(1, 2) if settings.decoder == "yolov8" else head
    boxes = rows[..., :4] if cells is None else np.stack([yolox.from_grid(each[:, :4], cells) for each in rows])
    return [nms.corners(boxes), rows[..., 4:] if settings.decoder == "yolov8" else rows[..., 4:5] * rows[..., 5:]]
