"""Using a finished build: checking it, and loading its engine."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtbuild import files, manifest
from trtbuild.accuracy import engine_check
from trtbuild.accuracy.gate import Verdict
from trtbuild.errors import DriftError, EngineError, InputError
from trtbuild.manifest import Latency, Manifest
from trtbuild.runtime import exchange, host

if TYPE_CHECKING:
    from trtbuild.runtime.engine import Engine


@dataclass(frozen=True)
class Verification:
    files: list[str]
    verdict: Verdict | None = None
    latency: Latency | None = None
    skipped: str = ""  # Why the engine was not run.


def opened(build: Path) -> tuple[Path, Manifest]:
    """A build's folder and manifest, once every file is known to be what the manifest says."""
    record, folder = manifest.read(build), build if build.is_dir() else build.parent
    faults = [
        f"{name} {'has changed' if (folder / name).is_file() else 'is missing'}"
        for name, digest in record.artifacts.items()
        if not (folder / name).is_file() or files.sha256_of_file(folder / name) != digest
    ]
    if faults:
        raise DriftError(f"{folder} is not what its manifest says: {'; '.join(faults)}. Copy or build it again.")
    return folder, record


def _obstacle(record: Manifest) -> str:
    if manifest.ENGINE not in record.artifacts:
        return "the build has no engine"
    if (ability := host.ability(record.runtime.name)) is None:
        return f"{record.runtime.name} is not installed"
    if ability.can_run and ability.version != record.runtime.version:
        return f"it needs {record.runtime.name} {record.runtime.version}, and {ability.version} is installed"
    return ability.obstacle


def verify(build: Path) -> Verification:
    """Check the digests, and where a GPU can, the engine on the samples kept in the folder. Runs no recipe's code."""
    folder, record = opened(build)
    names, gpu = list(record.artifacts), host.gpu()
    if any(plugin.library for plugin in record.plugins):
        return Verification(
            names, skipped="it needs plugin libraries, and `verify` loads no code. Build it on this machine"
        )
    if (obstacle := _obstacle(record)) or gpu is None:
        return Verification(names, skipped=obstacle)
    if manifest.SAMPLES not in record.artifacts:
        return Verification(names, skipped="the build keeps no samples (validation.keep_samples)")
    kept: dict[str, dict[str, Any]] = defaultdict(lambda: {"in": {}, "out": {}})
    for key, value in exchange.load(folder / manifest.SAMPLES).items():
        index, side, name = key.split(" ", 2)
        kept[index][side][name] = value
    pairs = [lambda each=each: (each["in"], each["out"]) for each in kept.values()]
    runner = engine_check.Runner(
        [(folder / manifest.ENGINE).read_bytes()], record.runtime.name, gpu.name, [vars(p) for p in record.plugins]
    )
    cases = engine_check.cases_for(pairs, record.profiles, None)
    least = record.min_sqnr - engine_check.SHAPE_ALLOWANCE_DB  # These are few samples.
    return Verification(names, *engine_check.check(runner, cases, record.unordered_outputs, least, measure=True))


def load(build: str | os.PathLike[str]) -> "Engine":
    """The build's engine, as a callable from NumPy arrays to a dictionary of NumPy arrays. Loads its plugins."""
    from trtbuild.runtime.engine import from_file

    folder, record = opened(Path(build))
    if manifest.ENGINE not in record.artifacts:
        raise InputError(f"{folder} has no engine. Build it with a target other than onnx.")
    if host.gpu() is None:
        raise EngineError("An engine runs on an NVIDIA GPU, and there is none here. `trtbuild doctor` says more.")
    return from_file(folder / manifest.ENGINE, record.runtime.name, [vars(plugin) for plugin in record.plugins])
