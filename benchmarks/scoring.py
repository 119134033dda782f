"""Scoring any tool's graph in one way, on samples that no tool saw."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from common import resolver_for

from trtbuild.graph import onnxfile, protos
from trtbuild.graph.layers import dequantizer, find_layers
from trtbuild.graph.plugins import nms
from trtbuild.validation import metrics

Outputs = list[np.ndarray]
_IMAGENET, _COCO = "{DATA}/imagenet/validation.csv", "{DATA}/coco/validation/images"
# Recipe to its unseen samples, their metric and how many are used.
UNSEEN = {
    "resnet50": (_IMAGENET, "top1", 500),
    "resnet18": (_IMAGENET, "top1", 500),
    "mobilenetv3": (_IMAGENET, "top1", 500),
    "densenet121": (_IMAGENET, "top1", 128),
    "vit_b16": (_IMAGENET, "top1", 64),
    "yolox_nano": (_COCO, "map", 128),
    "detr": (_COCO, "map", 48),
    "distilbert_sst2": ("{DATA}/sst2/validation.npz", "top1", 256),
    "bert_ner": ("{MODELS}/names_validation.txt", "tags", 32),
    "whisper": ("{MODELS}/speech_validation.npy", "tokens", 16),
    "tiny": (_IMAGENET, "null", 256),
}
_FIRST_SPECIAL_TOKEN = 50257
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def _session(model: onnx.ModelProto) -> ort.InferenceSession:
    """Q/DQ pairs round where they stand, and are not fused into integer kernels."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return ort.InferenceSession(model.SerializeToString(), options)


def _detr_boxes(logits: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    scores = np.exp(logits[0] - logits[0].max(axis=1, keepdims=True))
    scores = np.delete((scores / scores.sum(axis=1, keepdims=True))[:, :-1], _UNUSED_COCO_IDS, axis=1)
    return np.column_stack([nms.corners(384 * boxes[0]), scores.max(axis=1), scores.argmax(axis=1)])


def _next_tokens(results: list[Outputs]) -> float:
    """The percentage of the transcripts' tokens that Whisper's float decoder gets right, given those before them."""
    folder, right = Path(os.environ["MODELS"]), []
    decoder = ort.InferenceSession(folder / "whisper_decoder.onnx")
    for (hidden,), tokens in zip(results, np.load(folder / "speech_transcripts.npy"), strict=True):
        guesses = decoder.run(None, {"hidden": hidden, "tokens": tokens[None]})[0][0]
        right += list((guesses[:-1] == tokens[1:])[tokens[1:] < _FIRST_SPECIAL_TOKEN])
    return 100 * np.mean(right)


def _same_tags(feeds: list[dict[str, np.ndarray]], truth: list[Outputs], results: list[Outputs]) -> float:
    """The percentage of equal tags, among the tokens that either model takes for part of a name."""
    is_text = np.concatenate([feed["attention_mask"] for feed in feeds]) > 0
    wanted, got = (np.concatenate([each[0] for each in side]).argmax(-1) for side in (truth, results))
    return 100 * np.mean((wanted == got)[is_text & (wanted + got > 0)])


@dataclass
class Scorer:
    recipe: Path
    source: Path

    def __post_init__(self) -> None:
        data, self.metric, count = UNSEEN.get(self.recipe.stem, (_IMAGENET, "top1", 256))
        words = (
            f"data={data.format(**os.environ)}",
            f"samples={count}",
            *[f"metric={self.metric}"] * (self.metric in ("top1", "map")),
        )
        resolver = resolver_for(self.recipe, *(f"validation.{word}" for word in words))
        self.feeds = [sample.load() for sample in resolver.data.validation.samples]
        self.labels = [labels[0] for labels in resolver.stages(resolver.data, "cpu").gate.scorer.labels]
        if self.metric == "tokens":  # In the order of their transcripts.
            self.feeds = [{"mel": clip[None]} for clip in np.load(data.format(**os.environ))]

    def _run(self, model: Path) -> list[Outputs]:
        session = _session(onnx.load(model))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(lambda feed: session.run(None, feed), self.feeds))

    @cached_property
    def truth(self) -> list[Outputs]:
        return self._run(self.source)

    def points(self, results: list[Outputs]) -> str:
        if self.metric == "top1":
            return (
                f"{100 * np.mean([r[0].argmax() == label for r, label in zip(results, self.labels, strict=True)]):.1f}"
            )
        if self.metric == "tokens":
            return f"{_next_tokens(results):.1f}"
        if self.metric == "tags":
            return f"{_same_tags(self.feeds, self.truth, results):.1f}"
        if self.metric == "null":
            return ""
        decode: Callable[..., np.ndarray] = (
            _detr_boxes if len(results[0]) == 2 else lambda head: metrics.detections(head, "yolox", (416, 416))
        )
        return f"{metrics.mean_ap([(decode(*r), boxes) for r, boxes in zip(results, self.labels, strict=True)]):.1f}"

    def _int8_share(self, model: Path) -> float:
        graph = onnxfile.read(model).graph
        layers = find_layers(graph, protos.infer_types(graph)).values()
        shaped = onnx.load(model)
        names = {layer.activation: f"{layer.activation} shape" for layer in layers}
        shaped.graph.node.extend(onnx.helper.make_node("Shape", [name], [shape]) for name, shape in names.items())
        shaped.graph.output.extend(onnx.ValueInfoProto(name=shape) for shape in names.values())
        shapes = dict(zip(names, _session(shaped).run(list(names.values()), self.feeds[0]), strict=True))
        macs = [layer.macs(shapes[layer.activation].tolist()) for layer in layers]
        return np.average(
            [all(dequantizer(graph, name) for name in each.node.input[:2]) for each in layers], weights=macs
        )

    def figures(self, model: Path | None) -> list[str]:
        """The metric, the agreement of top classes, the worst output's SQNR and the INT8 share. None is the source."""
        if model is None:
            return [self.points(self.truth)]
        results = self._run(model)
        pairs = [
            [np.concatenate(each).astype(float) for each in zip(*side, strict=True)] for side in (self.truth, results)
        ]
        sqnr = min(10 * np.log10(a.var(axis=0).mean() / np.square(a - b).mean()) for a, b in zip(*pairs, strict=True))
        same = np.mean(pairs[0][0].argmax(-1) == pairs[1][0].argmax(-1))
        return [
            self.points(results),
            f"{same:.1%}" * (self.metric == "top1"),
            f"{sqnr:.1f}",
            f"{self._int8_share(model):.0%}",
        ]
