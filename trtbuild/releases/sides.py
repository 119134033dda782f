"""One side of a comparison: what a build folder and a lock both tell."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild.calibration import table
from trtbuild.graph import onnxfile
from trtbuild.graph.model import Graph
from trtbuild.records import currency, manifest
from trtbuild.records.manifest import Latency, Runtime, Speed
from trtbuild.records.provenance import Provenance
from trtbuild.records.verdict import Verdict
from trtbuild.releases import lockfile
from trtbuild.releases.lockfile import Lock
from trtbuild.support import yamlfile
from trtbuild.support.errors import DriftError, InputError

GRAPH_FILES = (manifest.MODEL, f"{manifest.MODEL}.data")


@dataclass(frozen=True)
class Side:
    label: str
    recipe: dict[str, Any]  # As `privacy.portable` gives it.
    provenance: Provenance | None  # None for a build from before manifests had it.
    runtime: Runtime
    precisions: dict[str, str]  # By node.
    scales: dict[str, float]  # By tensor, whether or not it is quantized.
    int8_share: float
    verdict: Verdict
    digests: dict[str, str]  # Of its files.
    sizes: dict[str, int]
    speed: Speed | None
    latency: Latency | None = None
    recipe_file: Path | None = None  # One that may tell where its model and its data lie.
    graph: Callable[[], Graph] | None = None
    lock: Lock | None = None  # As it was read, to write the graph from.
    lock_file: Path = Path()

    @property
    def graph_digests(self) -> list[str | None]:
        return [self.digests.get(name) for name in GRAPH_FILES]


def read(path: Path) -> Side:
    if path.is_dir() or path.name == manifest.MANIFEST:
        if warning := currency.superseded(path if path.is_dir() else path.parent):
            raise DriftError(warning)
        return of_build(path)
    if not path.is_file() or not lockfile.is_lock(path):
        found = "neither a build folder nor a lock" if path.exists() else "not there"
        raise InputError(f"{path} is {found}. Name an output_dir, or a .lock that `trtbuild release` wrote.")
    return of_lock(lockfile.read(path), path, str(path))


def of_build(path: Path) -> Side:
    folder, record = manifest.opened(path)
    return Side(
        str(path),
        yamlfile.read(folder / manifest.RECIPE),
        record.provenance,
        record.runtime,
        {name: layer.precision for name, layer in record.layers.items()},
        dict(table.read(folder / manifest.TABLE).scales) if manifest.TABLE in record.artifacts else {},
        record.int8_share,
        record.validation,
        record.artifacts,
        {name: (folder / name).stat().st_size for name in record.artifacts},
        record.speed,
        record.latency,
        folder / manifest.RECIPE,
        lambda: onnxfile.read(folder / manifest.MODEL).graph,
    )


def of_lock(lock: Lock, path: Path, label: str) -> Side:
    plan, beside = lock.plan, (path.with_suffix(suffix) for suffix in (".yaml", ".yml"))
    precisions = {name: choice.precision for name, choice in plan.layers.items()}
    int8 = sum(count for name, count in lock.macs.items() if precisions.get(name) == "int8")
    return Side(
        label,
        lock.recipe,
        lock.provenance,
        lock.runtime,
        precisions,
        plan.scales | {name + table.SMOOTHED: scale for name, scale in plan.multiplied_scales.items()},
        int8 / (sum(lock.macs.values()) or 1),
        lock.validation,
        lock.outputs,
        lock.sizes,
        lock.speed,
        recipe_file=next((each for each in beside if each.is_file()), None),
        lock=lock,
        lock_file=path,
    )
