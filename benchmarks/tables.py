"""The results of compare.py, as the Markdown tables of docs/benchmarks.md."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

# Those with a star came after recovery was developed.
MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv3": "MobileNetV3",
    "efficientnet_b0": "EfficientNet-B0",
    "yolox_nano": "YOLOX-nano",
    "distilbert_sst2": "DistilBERT",
    "vit_b16": "ViT-B/16",
    "densenet121": "DenseNet-121*",
    "detr": "DETR*",
    "whisper": "Whisper-tiny's encoder*",
    "bert_ner": "BERT for NER*",
    "tiny": "two tiny convolutions",
}
_PEERS = {"ModelOpt": "modelopt", "ORT entropy": "ort-entropy", "ORT min-max": "ort-minmax", "NNCF": "nncf"}
_TUNED = {"ModelOpt": "modelopt-tuned", "ORT": "ort-tuned", "NNCF": "nncf-tuned"}
_ENTROPY, _DEFAULT = "trtbuild-entropy", "trtbuild"


@dataclass
class Result:
    model: str
    tool: str
    samples: int
    seconds: float = 0.0
    gigabytes: float = 0.0
    pass_seconds: float = 0.0
    scored_on: int = 0
    figures: list[str] = field(default_factory=list)  # Those of `Scorer.figures`.
    failure: str = ""

    @property
    def cost(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.1f} GB" if self.seconds else self.failure

    @property
    def accuracy(self) -> str:
        metric, _, sqnr, share = self.figures
        return ", ".join(filter(None, [metric, f"{sqnr} dB", share]))


Cell = Callable[[dict[str, Result]], object]  # From a model's results by tool.


def _table(models: dict[str, dict[str, Result]], columns: dict[str, Cell]) -> str:
    def shown(cell: Cell, results: dict[str, Result]) -> object:
        try:
            return cell(results)
        except (LookupError, ValueError, ZeroDivisionError):  # It was not run, or not scored.
            return ""

    rows = [
        [MODELS.get(name, name), *(shown(cell, each) for cell in columns.values())] for name, each in models.items()
    ]
    lines = ["model", *columns], ["---"] * (len(columns) + 1), *rows
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _against(tool: str, detail: str) -> Cell:
    return lambda r: r[tool].failure or f"**{r[tool].seconds / r[_ENTROPY].seconds:.1f}x**: {getattr(r[tool], detail)}"


def _accuracy(tool: str) -> Cell:
    return lambda r: r[tool].failure or r[tool].accuracy


def of(results: list[Result]) -> Iterator[str]:
    models: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in results:
        models[result.model][result.tool] = result
    same_work = {
        "samples": lambda r: r[_ENTROPY].samples,
        "trtbuild": lambda r: r[_ENTROPY].cost,
        **{title: _against(tool, "cost") for title, tool in _PEERS.items()},
        "floor": lambda r: f"{r['floor'].seconds:.1f} s",
        "our pass / floor's": lambda r: f"{r[_ENTROPY].pass_seconds / r['floor'].pass_seconds:.2f}",
    }
    default_build = {
        "scored on": lambda r: r["floor"].scored_on,
        "float": lambda r: r["floor"].figures[0],
        "built, SQNR and INT8 share": _accuracy(_DEFAULT),
        "agreement": lambda r: r[_DEFAULT].figures[1],
        "time and memory": lambda r: r[_DEFAULT].cost,
        "of ModelOpt's time": lambda r: f"{r[_DEFAULT].seconds / r['modelopt'].seconds:.2f}",
    }
    all_int8 = {"trtbuild, all INT8": "trtbuild-int8", "trtbuild, entropy alone": _ENTROPY, **_PEERS}
    yield _table(models, same_work)
    yield _table(models, default_build)
    yield _table(models, {title: _accuracy(tool) for title, tool in all_int8.items()})
    yield _table(models, {title: _against(tool, "accuracy") for title, tool in _TUNED.items()})
