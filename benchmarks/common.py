"""Timing whole processes, and setting up the other tools' environments."""

import compileall
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtbuild.recipe.compose import Composer
from trtbuild.resolver.resolve import Resolver

HERE = Path(__file__).absolute().parent
WORK = Path(os.environ.get("BENCHMARK_WORK", HERE / "work")).absolute()
PEERS_WORK = ("algorithm=entropy", "target=onnx", "validation.enabled=false", "recovery.enabled=false")
SAMPLES, PEER_MODEL = WORK / "samples.npz", WORK / "peer.onnx"
ON_ARRAYS = (*PEERS_WORK, f"calibration.data={SAMPLES}")
WORK.mkdir(parents=True, exist_ok=True)
compileall.compile_dir(HERE.parent / "trtbuild", quiet=1)  # As pip has done for the peers.

# A small process in between, because a child's peak memory starts at the size of the process that made it.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, file=open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""
_REQUIREMENTS = {
    "modelopt": ["nvidia-modelopt[onnx]==0.49.0"],
    "nncf": ["nncf==3.5.0", "onnxruntime==1.32.0", "onnx"],
    "ort": ["onnxruntime==1.32.0", "onnx", "sympy"],
}


class Failed(Exception):
    """A command did not end with 0."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float  # The peak resident memory of the largest process.

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes:.2f} GB"


def timed(*command: object) -> Cost:
    with (WORK / "last.log").open("w") as log:
        wrapped = [sys.executable, "-S", "-c", _MEASURE, WORK / "cost", *command]
        code = subprocess.run(list(map(str, wrapped)), stdout=log, stderr=log, cwd=WORK, check=False).returncode
    if code:
        raise Failed(f"exit {code}", *command, (WORK / "last.log").read_text()[-2000:])
    return Cost(*map(float, (WORK / "cost").read_text().split()))


def trtbuild(*words: object, cold: bool = True) -> Cost:
    for folder in ("cache", "out") if cold else ():
        shutil.rmtree(WORK / folder, ignore_errors=True)
    return timed(sys.executable, "-m", "trtbuild", *words, f"cache_dir={WORK / 'cache'}", f"output_dir={WORK / 'out'}")


def manifest() -> dict:
    return json.loads((WORK / "out/manifest.json").read_text())


def median(run: Callable[[], Cost], repeats: int = 3) -> Cost:
    return sorted((run() for _ in range(repeats)), key=lambda cost: cost.seconds)[repeats // 2]


def recipe_named(name: str) -> Path:
    return Path(name).absolute() if name.endswith(".yaml") else HERE / "recipes" / f"{name}.yaml"


def resolver_for(recipe: Path, *overrides: str) -> Resolver:
    return Resolver(Composer(recipe).recipe([f"cache_dir={WORK / 'own-cache'}", *overrides]))


def prepare(recipe: Path, *overrides: str) -> Path:
    """Write the recipe's calibration samples to SAMPLES, preprocessed, and return its model file."""
    resolver = resolver_for(recipe, *overrides)
    feeds = [sample.load() for sample in resolver.data.calibration.samples]
    np.savez(SAMPLES, **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    with resolver.chain.source.file.on_disk() as model:
        return Path(shutil.copyfile(model, WORK / "source.onnx"))  # Some peers write beside their input.


def peer(tool: str, model: Path, samples: Path, count: int = 0) -> Cost:
    name = tool.partition("-")[0].replace("floor", "ort")
    environment = WORK / f"venv-{name}"
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", *_REQUIREMENTS[name]], check=True)
        (environment / "ready").touch()
    return timed(environment / "bin/python", HERE / "peers.py", tool, model, samples, PEER_MODEL, count)


def row(label: str, *cells: object) -> None:
    print(f"{label:52}", *(f"{cell!s:22}" for cell in cells), flush=True)
