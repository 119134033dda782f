"""`manifest.json`: what a build folder holds, and how it came to be."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from trtbuild.formats import FORMATS, NumberFormat
from trtbuild.records import ledger, migrations, seal
from trtbuild.records.diagnosis import Diagnosis
from trtbuild.records.edits import EditRecord
from trtbuild.records.input_statistics import InputStatistics
from trtbuild.records.interface import Port, State
from trtbuild.records.provenance import Provenance
from trtbuild.records.roles import Role
from trtbuild.records.verdict import Verdict
from trtbuild.support import files, packing
from trtbuild.support.errors import DriftError, InputError

FORMAT = 2
LEAST_GAIN = 0.97  # Of FP16's time. Two builds of one graph differ by as much.
_BY_RECIPE = ("precision.default", "precision.fallback")
MANIFEST, FAILURE, UNFINISHED = "manifest.json", "failure.json", "trtbuild-unfinished.txt"
MODEL, ENGINE, TABLE, RECIPE = "model.onnx", "model.engine", "calibration.table", "recipe.yaml"
REPORT, FAILURE_REPORT, SAMPLES, TIMING_CACHE = "report.html", "failure.html", "samples.npz", "timing.cache"


@dataclass(frozen=True)
class Runtime:
    name: str  # tensorrt, tensorrt-rtx, or onnx where there is no engine.
    version: str
    gpus: str = ""  # What the engine is built for.


@dataclass(frozen=True)
class StageRecord:
    cached: bool
    seconds: float


@dataclass(frozen=True)
class LayerRecord:
    precision: str
    reason: str
    op: str
    macs: int = 0  # Multiply-accumulates with weights, for one call.
    required: bool = False  # A float precision that accuracy or an override needs.

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.precision]


def share_of(form: NumberFormat, layers: dict[str, LayerRecord]) -> float:
    """Of the multiply-accumulates."""
    total = sum(layer.macs for layer in layers.values())
    return round(sum(layer.macs for layer in layers.values() if layer.format is form) / (total or 1), 6)


def pins_of(layers: dict[str, LayerRecord]) -> dict[str, str]:
    """The layers that a weakly typed TensorRT must be told to keep in their float precision."""
    asked = (name for name, layer in layers.items() if layer.precision == "fp32" and layer.reason in _BY_RECIPE)
    pinned = {*asked, *(name for name, layer in layers.items() if layer.required)}
    return {name: layer.precision for name, layer in layers.items() if name in pinned}


@dataclass(frozen=True)
class Overhead:
    """What was added to the graph that may cost time on a GPU."""

    casts: int = 0
    multiplies: int = 0
    offsets: int = 0  # Adds that follow some of those multiplies.
    pairs: int = 0  # Q/DQ pairs on activations.
    unfused_pairs: int = 0  # Those whose Q does not follow a quantized layer that it can be folded into.
    unfused_adds: int = 0  # Residual adds whose skip input recovery left in float.


@dataclass(frozen=True)
class Latency:
    gpu: str
    shapes: dict[str, list[int]]
    median_ms: float
    p99_ms: float
    samples_per_second: float
    memory_bytes: int
    layers_ms: dict[str, float] = field(default_factory=dict)  # By source node. Fused nodes share their layer's time.
    fp16_median_ms: float | None = None  # Of the same model without quantization.


@dataclass(frozen=True)
class Speed:
    ratio: float  # The engine's time over its FP16 twin's, at the first profile's `opt` shape.
    basis: str  # measured or estimated.
    runtime: str  # An estimate is for the TensorRT that the graph is written for.
    gpu: str
    rtx_ratio: float | None = None  # Estimated, where that is full TensorRT and the folder's engine is TensorRT-RTX's.

    @property
    def pays(self) -> bool:
        return self.ratio < LEAST_GAIN


@dataclass(frozen=True)
class PluginRecord:
    op: str
    version: str
    namespace: str
    library: str | None  # From the build folder.


@dataclass(frozen=True)
class Manifest:
    name: str
    precision: str
    runtime: Runtime
    layers: dict[str, LayerRecord]
    int8_share: float
    fp8_share: float
    validation: Verdict
    inputs: list[Port]
    outputs: list[Port]
    format: int = FORMAT
    trtbuild: str = ""
    artifacts: dict[str, str] = field(default_factory=dict)
    stages: dict[str, StageRecord] = field(default_factory=dict)
    engine_verified: bool = False
    engine_validation: Verdict | None = None
    engine_note: str = ""  # Why the engine was not run.
    latency: Latency | None = None
    speed: Speed | None = None  # Of a quantized build.
    overhead: Overhead = Overhead()
    diagnosis: Diagnosis = Diagnosis()
    profiles: list[dict[str, list[list[int]]]] = field(default_factory=list)
    plugins: list[PluginRecord] = field(default_factory=list)
    unordered_outputs: list[str] = field(default_factory=list)
    edits: list[EditRecord] = field(default_factory=list)
    provenance: Provenance | None = None
    roles: list[Role] = field(default_factory=list)  # For `verify` to judge kept samples by, and for exports to read.
    class_names: list[str] = field(default_factory=list)  # Those of the metric's labels, by index.
    min_sqnr: float = 0.0
    calibration_device: str | None = None
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    input_statistics: dict[str, InputStatistics] = field(default_factory=dict)  # For `verify` to make up inputs from.
    states: list[State] = field(default_factory=list)

    @property
    def nms(self) -> EditRecord | None:
        """With this edit, the first four outputs are the counts, boxes, scores and classes of what was found."""
        return next((each for each in self.edits if each.kind == "nms"), None)

    @property
    def fingerprint(self) -> str:
        """Of all that an export is made from."""
        used = sorted((name, digest) for name, digest in self.artifacts.items() if name not in (REPORT, SAMPLES))
        return files.sha256_of([json.dumps(used).encode()])

    def to_json(self) -> bytes:
        plain = packing.to_plain(self, Manifest)
        content = {"format": plain.pop("format"), **plain, "seal": seal.of_manifest(plain)}
        return json.dumps(content, indent=1).encode() + b"\n"


def read(build: Path, prefer_failure: bool = False) -> Manifest:
    """The manifest of a build folder. With `prefer_failure`, that of a later build that failed, if there was one."""
    folder = build if build.is_dir() else build.parent
    path = folder / (FAILURE if prefer_failure and (folder / FAILURE).exists() else MANIFEST)
    if not build.exists() or not path.is_file():
        failed = (folder / FAILURE).exists()
        remedy = f"Its last build failed: see `trtbuild explain {folder}`." if failed else "Name an output_dir."
        raise InputError(f"{build} is not a finished build: it has no {MANIFEST}. {remedy}")
    try:
        content = migrations.migrated(json.loads(files.read_text(path)), migrations.MANIFEST, path)
        manifest: Manifest = packing.from_plain(content, Manifest)
        is_sealed = content.get("seal") == seal.of_manifest(content)
        _require_consistent(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is damaged or not trtbuild's ({reason}). Build again.") from None
    if not is_sealed:
        raise DriftError(f"{path} was edited: its verdict is not the one that its graph was given. Build again.")
    return manifest


def opened(build: Path) -> tuple[Path, Manifest]:
    """A build's folder and manifest, once every file is known to be what the manifest says."""
    record, folder = read(build), build if build.is_dir() else build.parent
    faults = [
        f"{name} {'has changed' if (folder / name).is_file() else 'is missing'}"
        for name, digest in record.artifacts.items()
        if not (folder / name).is_file() or files.sha256_of_file(folder / name) != digest
    ]
    if faults:
        raise DriftError(f"{folder} is not what its manifest says: {'; '.join(faults)}. Copy or build it again.")
    return folder, record


def _require_consistent(record: Manifest) -> None:
    if not all(map(ledger.is_inside, record.artifacts)):
        raise ValueError("it lists a file outside its folder")
    if not all(layer.precision in FORMATS for layer in record.layers.values()):
        raise ValueError("it names an unknown precision")
    if not all(part.nodes and record.layers.keys() >= set(part.nodes) for part in record.diagnosis.parts):
        raise ValueError("it ranks a layer that it does not list")
