"""The lock: a text file that pins a build, with its large arrays in one compressed file beside it."""

import codecs
import dataclasses
import glob
import io
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.graph.network import Network
from trtbuild.quantize import weights
from trtbuild.quantize.plan import Plan
from trtbuild.records import migrations, seal
from trtbuild.records.input_statistics import InputStatistics
from trtbuild.records.manifest import Runtime, Speed
from trtbuild.records.provenance import Provenance, Samples
from trtbuild.records.roles import Role
from trtbuild.records.verdict import Verdict
from trtbuild.runtime import exchange
from trtbuild.support import files, packing, yamlfile
from trtbuild.support.errors import DriftError, InputError
from trtbuild.support.secrets import hidden

FORMAT = 2
_HEADER = "# trtbuild lock. `trtbuild release RECIPE` writes it, and `--locked` rebuilds from it.\n"
_MOST_VALUES = 50_000_000
_BLOBS = ("timing_cache", "engine_patch")  # Fields that go with the arrays.


@dataclass(frozen=True)
class Withheld:
    """A value of the recipe that the lock does not hold."""

    keys: list[str]
    sha256: str | None  # None for a path or an exporter's argument: the digests of the files pin those.


@dataclass(frozen=True)
class Lock:
    recipe: dict[str, Any]
    digests: dict[str, str]  # Of the model, its external data, libraries, code and tables.
    versions: dict[str, str]
    runtime: Runtime
    calibration_device: str | None
    validation: Verdict
    outputs: dict[str, str]
    samples: dict[str, list[str]]  # For calibration and for validation: their digests.
    macs: dict[str, int]
    notes: list[str]
    plan: Plan
    withheld: list[Withheld] = field(default_factory=list)
    commits: dict[str, str] = field(default_factory=dict)  # Of `hf://` revisions: see `Fetched`.
    input_statistics: dict[str, InputStatistics] = field(default_factory=dict)
    roles: list[Role] = field(default_factory=list)  # Exports read them, and only samples can tell them.
    # Whether the model and the samples are taken as they were stored: annotations and the types of arrays count in
    # the digests, no op or axis is rewritten, and near-duplicates are not held out together.
    verbatim: bool = False
    timing_cache: bytes = b""  # Full TensorRT's.
    engine_patch: bytes = b""  # For TensorRT-RTX: see `patching`.
    sizes: dict[str, int] = field(default_factory=dict)  # Of the outputs, in bytes.
    speed: Speed | None = None  # As estimated: a measurement would not repeat.

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.digests, {role: Samples.of(each) for role, each in self.samples.items()}, self.versions)


def is_lock(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(256).removeprefix(codecs.BOM_UTF8).lstrip().startswith(_HEADER[:15].encode())


def require_replaceable(path: Path) -> None:
    if path.exists() and not is_lock(path):
        raise InputError(f"{path} is not a trtbuild lock, and would be replaced. Move it, or rename the recipe.")


def write(path: Path, lock: Lock, network: Network) -> None:
    """The arrays' file is named by its content and goes first, so an interrupted release leaves the old lock whole."""
    require_replaceable(path)
    arrays = {name: np.frombuffer(getattr(lock, name), np.uint8) for name in _BLOBS if getattr(lock, name)}

    def stored(value: Any, key: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[key] = value
            return {"array": key}
        if isinstance(value, dict | list):
            items = {
                k: stored(item, f"{key}/{k}")
                for k, item in (value.items() if isinstance(value, dict) else enumerate(value))
            }
            return items if isinstance(value, dict) else list(items.values())
        return value

    content = packing.to_plain(dataclasses.replace(lock, plan=_with_codes_moved(lock.plan, network, -1)), Lock)
    content = {key: value for key, value in content.items() if key not in _BLOBS}
    content["plan"] = stored(content["plan"], "plan")
    content["plan"]["layers"] = {name: _layer_line(each) for name, each in content["plan"]["layers"].items()}
    sidecar = None
    if arrays:
        # Huffman coding alone: the rounding choices are noise, in which a search for repeats finds nothing.
        packer = zlib.compressobj(wbits=31, strategy=zlib.Z_HUFFMAN_ONLY)
        raw = exchange.to_bytes(arrays)
        sidecar = files.sha256_of([raw])
        files.write_atomically(_sidecar(path, sidecar), [packer.compress(raw), packer.flush()])
    text = yamlfile.dump({"format": FORMAT, "seal": seal.of_lock(content), "arrays": sidecar, **content})
    files.write_atomically(path, [(_HEADER + text).encode()])
    for old in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.npz.gz"):
        if sidecar is None or old != _sidecar(path, sidecar):
            old.unlink()


def _sidecar(path: Path, digest: str) -> Path:
    return path.with_name(f"{path.name}.{digest[:8]}.npz.gz")


def _layer_line(choice: Mapping[str, Any]) -> list[Any]:
    """[precision, reason, whether pinned, whether required, the quantized inputs...]"""
    return [choice["precision"], choice["reason"], choice["pinned"], choice["required"], *choice["quantized"]]


def read(path: Path) -> Lock:
    """The plan's weight codes are still differences from nearest rounding: see `with_codes`."""
    if not path.is_file():
        raise InputError(f"There is no lock {path}. Run `trtbuild release` without --locked to write one.")
    try:
        content = yamlfile.read(path, _MOST_VALUES)
    except InputError as error:
        raise DriftError(f"The lock is damaged: {error} Restore it from version control, or release again.") from None

    def revived(value: Any) -> Any:
        if isinstance(value, dict):
            is_array = value.keys() == {"array"} and isinstance(value["array"], str)
            return arrays[value["array"]] if is_array else {key: revived(item) for key, item in value.items()}
        return [revived(item) for item in value] if isinstance(value, list) else value

    try:
        content = migrations.migrated(content, migrations.LOCK, path)
        is_sealed = content.get("seal") == seal.of_lock(content)
        arrays = _read_arrays(path, str(content["arrays"])) if content.get("arrays") else {}
        plan = revived(content["plan"])
        keys = ("precision", "reason", "pinned", "required")
        plan["layers"] = {
            name: {**dict(zip(keys, line, strict=False)), "quantized": line[4:]}
            for name, line in plan["layers"].items()
        }
        blobs = {name: arrays[name].tobytes() for name in _BLOBS if name in arrays}
        lock: Lock = packing.from_plain({**content, "plan": plan, **blobs}, Lock)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DriftError(
            f"{path} is damaged ({str(error)[:200]}). Restore it from version control, or release again."
        ) from None
    if not is_sealed or not lock.validation.passed:
        raise DriftError(
            f"The lock {path} was edited: its verdict is not the one that its recipe, inputs and graph were given. "
            "Restore it from version control, or release again."
        )
    return lock


def _read_arrays(path: Path, digest: str) -> dict[str, np.ndarray]:
    sidecar = _sidecar(path, digest)
    try:
        raw = zlib.decompress(sidecar.read_bytes(), wbits=31)
    except (FileNotFoundError, zlib.error):
        raw = b""
    if files.sha256_of([raw]) != digest:
        raise DriftError(
            f"{sidecar}, which holds the lock's arrays, is missing or has changed. Keep it beside the lock."
        )
    return exchange.load(io.BytesIO(raw))


def with_codes(plan: Plan, network: Network) -> Plan:
    return _with_codes_moved(plan, network, 1)


def _with_codes_moved(plan: Plan, network: Network, sign: int) -> Plan:
    """Add or take away each weight's nearest code. What is left is mostly 0, and holds little of the model itself."""
    graph = weights.rescaled(network.graph, plan.rescales)
    layers, tuned = Network(graph, network.plugins).layers, {}
    for name, each in plan.tuned.items():
        layer = layers[name]
        weight = weights.multiplied(graph, layer, plan.multipliers[layer.activation] if each.multiplied else None)
        nearest = weights.stored(weights.nearest_codes(layer, weight, each.scales, plan.layers[name].format))
        tuned[name] = dataclasses.replace(each, codes=each.codes + np.int8(sign) * nearest)
    return dataclasses.replace(plan, tuned=tuned)


def differences(was: Any, now: Any, at: str) -> Iterator[str]:
    """One line for each value that differs."""
    if (
        isinstance(was, list)
        and isinstance(now, list)
        and len(was) == len(now)
        and all(isinstance(each, dict) for each in was)
    ):
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict):
        for key in {**was, **now}:
            yield from differences(was.get(key), now.get(key), f"{at}.{key}" if at else str(key))
    elif was != now:
        yield f"{at}: {_brief(was)} in the lock, {_brief(now)} now"


def _brief(value: Any) -> str:
    if value is None:
        return "absent"
    return f"{value[:12]}..." if isinstance(value, str) and len(value) == 64 else hidden(repr(_given(value)))[:200]


def _given(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if item is not None}
    return list(map(_given, value)) if isinstance(value, list) else value
