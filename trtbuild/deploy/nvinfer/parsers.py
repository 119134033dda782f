"""The settings, labels and C++ parser with which nvinfer turns a task's outputs into metadata."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from trtbuild.deploy import text
from trtbuild.deploy.bundle import text_file
from trtbuild.deploy.nvinfer.tasks import Classifier, Columns, Detector
from trtbuild.support import files
from trtbuild.support.content import File, Files

SCRIPT, LABELS = "build_parser.sh", "labels.txt"
_IOU = 0.45
_CLUSTER_BY_NMS, _NO_CLUSTERING = 2, 4


@dataclass(frozen=True)
class Reading:
    name: str
    settings: dict[str, object]
    files: Files
    summary: str
    for_each_class: dict[str, object]


def of(task: Classifier | Detector, plugins: list[str]) -> Reading:
    """nvinfer loads one library, so a parser opens the `plugins` itself."""
    return _of_classifier(task, plugins) if isinstance(task, Classifier) else _of_detector(task, plugins)


def _of_classifier(task: Classifier, plugins: list[str]) -> Reading:
    settings: dict[str, object] = {"network-type": 1, "labelfile-path": LABELS, "classifier-threshold": 0}
    made = {LABELS: text_file(*(";".join(_written(each.labels)) for each in task.scores))}
    if not task.is_plain or len(plugins) > 1:
        rows = (f"{{{text.quoted(each.output)}, {len(each.labels)}, {int(each.are_logits)}}}" for each in task.scores)
        library, sources = _parser("classes.cpp", [f"const Scores kScores[] = {{{', '.join(rows)}}};"], plugins)
        made |= sources
        settings |= {"custom-lib-path": library, "parse-classifier-func-name": "ParseClasses"}
    summary = "the best class of " + " and of ".join(repr(each.output) for each in task.scores)
    return Reading("classifier", settings, made, summary, {})


def _of_detector(task: Detector, plugins: list[str]) -> Reading:
    library, sources = _parser("boxes.cpp", list(_layout(task)), plugins)
    settings = {
        "network-type": 0,
        "labelfile-path": LABELS,
        "num-detected-classes": len(task.labels),
        "cluster-mode": _NO_CLUSTERING if task.is_final else _CLUSTER_BY_NMS,
        "custom-lib-path": library,
        "parse-bbox-func-name": "ParseBoxes",
    }
    made = {LABELS: text_file(*_written(task.labels)), **sources}
    each_class: dict[str, object] = {"pre-cluster-threshold": task.threshold}
    each_class |= {} if task.is_final else {"nms-iou-threshold": _IOU}
    coding = "YOLOX's grid offsets" if task.coding == "grid" else task.coding
    summary = f"{task.rows} boxes from {task.boxes.output!r}, as {coding} with x before y"
    return Reading("detector", settings, made, summary + ", and does NMS" * (not task.is_final), each_class)


def _written(labels: list[str]) -> list[str]:
    """nvinfer splits at semicolons and skips empty lines."""
    return [text.one_line(label).replace(";", ",") or str(index) for index, label in enumerate(labels)]


def _layout(task: Detector) -> Iterator[str]:
    def placed(at: Columns | None) -> str:
        return "{}" if at is None else f"{{{text.quoted(at.output)}, {at.first}, {at.row_step}, {at.column_step}}}"

    yield f"const size_t kRows = {task.rows};"
    for name in ("boxes", "scores", "classes", "count", "objectness"):
        yield f"const Columns k{name.title()} = {placed(getattr(task, name))};"
    yield f"const size_t kScoresInRow = {1 if task.classes else len(task.labels)};"
    yield f"const int kBackground = {task.background};"
    yield f"const Squash kSquash = Squash::{task.squash};"
    yield f"const Coding kCoding = Coding::{task.coding};"
    yield f"const std::vector<size_t> kStrides = {{{', '.join(map(str, task.strides))}}};"
    yield "const bool kYFirst = false;  // TensorFlow's detectors need true."


def _parser(source: str, constants: list[str], plugins: list[str]) -> tuple[str, Files]:
    """The library is named for its sources, so that one left from another model is never loaded."""
    opened = f"const Plugins kPlugins(Names{{{', '.join(map(text.quoted, plugins))}}});"
    made = {f"parser/{n}": File.of((resources.files(__package__) / n).read_bytes()) for n in (source, "outputs.h")}
    made["parser/model.h"] = text_file("// This model's outputs and plugin libraries.", *constants, opened)
    library = f"libparser_{files.sha256_of([each.joined() for each in made.values()])[:8]}.so"
    home = '"${DEEPSTREAM:-/opt/nvidia/deepstream/deepstream}"'
    includes = [f"-I{home}/sources/includes", f"-I{home}/includes", '-I"${CUDA_HOME:-/usr/local/cuda}"/include']
    command = ['"${CXX:-g++}" -std=c++17 -O2 -shared -fPIC', *includes, f"parser/{source} -ldl -o {library}"]
    comment = "Builds nvinfer's parser. Set DEEPSTREAM and CUDA_HOME where they are not in their usual places."
    return library, made | {SCRIPT: text.shell_script(comment, command)}
