"""The speed and accuracy of INT8 engines in full TensorRT 8.5, beside their peers' and beside the estimate.

Usage: latency.py peer                     writes ModelOpt's graph. Needs PyPI and no GPU.
       latency.py build [ENGINE ...]       builds engines, each named MODEL-KIND by a glob. Those that exist are kept.
       latency.py report [ENGINE ...]      times them in turns in one process, and scores their outputs.
       latency.py fit [ENGINE ...]         prints the cost model's rates, as fitted to that report.

TARGET_PYTHON is the path of a Python that has TensorRT 8.5. A model's engines share their kernel timings, so that like
layers get like kernels.
"""

import dataclasses
import fnmatch
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import HERE, PEER_MODEL, SAMPLES, WORK, peer, prepare, recipe_named, resolver_for, row
from scoring import UNSEEN, Scorer

from trtbuild.deploy.export import export
from trtbuild.pipeline import verification
from trtbuild.quantize.cost_model import Costs
from trtbuild.quantize.plan import Plan
from trtbuild.quantize.rates import FITTED, Rates
from trtbuild.quantize.speed import costs_for
from trtbuild.records import manifest
from trtbuild.report import summary
from trtbuild.resolver.resolve import Resolver
from trtbuild.runtime import host
from trtbuild.runtime.loaded import Loaded
from trtbuild.runtime.worker import Session
from trtbuild.support import parallel
from trtbuild.support.errors import TrtbuildError
from trtbuild.validation.comparison import decibels

# Each model's batch, and its kinds of engine. A kind that ends in 1 has a batch of 1.
MODELS = {
    "resnet50": (64, ["trtbuild", "fp16", "modelopt", "pixels", "export", "table", "trtbuild1", "modelopt1"]),
    "resnet18": (64, ["trtbuild", "fp16", "calibrator"]),
    "yolox_nano": (1, ["trtbuild", "fp16", "calibrator"]),
    "mobilenetv3": (64, ["trtbuild", "fp16"]),
}
FOLDER, PYTHON = WORK / "latency", os.environ.get("TARGET_PYTHON", "")
_ROUNDS = 3
_ENGINE_WEIGHT = 12
_PROFILER_US = 3.0  # What timing a layer alone adds to it.


def _chosen(globs: tuple[str, ...]) -> list[list[str]]:
    names = [f"{model}-{kind}" for model, (_, kinds) in MODELS.items() for kind in kinds]
    return [name.split("-") for glob in globs or "*" for name in fnmatch.filter(names, glob)]


def _batch(model: str, kind: str) -> int:
    return 1 if kind.endswith("1") else MODELS[model][0]


def resolver(model: str, kind: str, *words: str) -> Resolver:
    port = resolver_for(recipe_named(model), "target=onnx").chain.source.interface.inputs[0]
    own = [f"inputs.{port.name}.shape={[_batch(model, kind), *port.shape[1:]]}", f"output_dir={FOLDER / model}-{kind}"]
    own += [f"inputs.{port.name}.image.in_graph=true"] if kind == "pixels" else []
    own += [f"target.python={PYTHON}", f"target.measure={kind == 'trtbuild'}"] if PYTHON else ["target=onnx"]
    return resolver_for(recipe_named(model), *own, *words)


def write_peer() -> None:
    peer("modelopt-max", prepare(recipe_named("resnet50")), SAMPLES)
    shutil.copyfile(PEER_MODEL, FOLDER / "resnet50-modelopt.onnx")


def _by_peer(model: str, kind: str) -> bytes:
    own, graph, table = resolver(model, kind), FOLDER / f"{model}-modelopt.onnx", FOLDER / f"{model}.table"
    if kind == "calibrator":
        graph, samples = Path(own.recipe.model.path), FOLDER / f"{model}.raw"
        np.concatenate([next(iter(each.load().values())) for each in own.data.calibration.samples]).tofile(samples)
        subprocess.run([PYTHON, HERE / "calibrator.py", graph, samples, table], check=True)
    timings = FOLDER / f"{model}-trtbuild{'1' * kind.endswith('1')}" / manifest.TIMING_CACHE
    implicit = kind == "calibrator"
    weakly = {"half": True, "int8": True, "pins": {}, "implicit": implicit, "table": str(table) if implicit else None}
    with Session((PYTHON,)) as session:
        session.start(host.FULL)
        settings = {"profiles": own.chain.tensorrt.profiles, "weakly": weakly, "timings": timings.read_bytes()}
        return session.ask("build", model=str(graph), **settings)[0]


def _built(model: str, kind: str) -> bytes:
    if kind.startswith(("modelopt", "calibrator")):
        return _by_peer(model, kind)
    if kind in ("export", "table"):
        folder, _ = export(FOLDER / f"{model}-trtbuild", "trtexec", FOLDER / f"{model}-{kind}")
        shutil.copy(FOLDER / f"{model}-trtbuild" / manifest.TIMING_CACHE, folder)
        subprocess.run([PYTHON, folder / "runner.pyz", *["--from-table"] * (kind == "table")], check=True)
        return (folder / manifest.ENGINE).read_bytes()
    if kind == "fp16":
        typed = (own := resolver(model, "trtbuild")).settle().candidate.typed
        return verification.twin(own.chain.tensorrt, typed, typed.half_twin()).engine.joined()
    result = resolver(model, kind).run()
    print(*(f"  {name}: {fact}" for name, fact in summary.facts(result.manifest)), sep="\n")
    return result.engine.read_bytes()


def build(*globs: str) -> None:
    for model, kind in _chosen(globs):
        if not (path := FOLDER / f"{model}-{kind}.engine").exists():
            started = time.perf_counter()
            try:
                path.write_bytes(_built(model, kind))
            except (TrtbuildError, subprocess.CalledProcessError, OSError) as error:
                print(error)
            print(f"{path.stem}: {'built' if path.exists() else 'FAILED'} in {time.perf_counter() - started:.0f} s")


def _pixels(model: str) -> list[dict]:
    own = resolver(model, "pixels", f"validation.data={UNSEEN[model][0].format(**os.environ)}")
    return list(parallel.ordered_map(lambda each: each.load(), own.data.validation.samples, own.context.workers))


def _scores(model: str, engines: dict[str, Loaded]) -> dict[str, dict]:
    """Of each engine's own outputs, on pictures that no build saw."""
    scorer, found = Scorer(recipe_named(model), Path(resolver(model, "fp16").recipe.model.path)), {}
    truth = np.concatenate([each[0] for each in scorer.truth])
    print(f"{model}: {scorer.metric} {scorer.points(scorer.truth)} in float")
    for kind, engine in engines.items():
        (port,), batch = engine.inputs, _batch(model, kind)
        inputs = np.concatenate([each[port] for each in (_pixels(model) if kind == "pixels" else scorer.feeds)])
        batches = (inputs.take(range(start, start + batch), 0, mode="wrap") for start in range(0, len(inputs), batch))
        got = np.concatenate([engine.run({port: each})[engine.outputs[0]] for each in batches])[: len(truth)]
        sqnr = decibels(float(truth.var(axis=0).mean()), float(np.square(got - truth).mean()))
        agreement = f", {np.mean(got.argmax(1) == truth.argmax(1)):.1%}" if truth.ndim == 2 else ""
        found[kind] = {"accuracy": f"{scorer.points([[each[None]] for each in got])}, {sqnr:.1f} dB{agreement}"}
    return found


def report(*globs: str) -> None:
    built = [each for each in _chosen(globs) if (FOLDER / f"{'-'.join(each)}.engine").exists()]
    there, figures = host.machine((PYTHON,)), {}
    print(f"{there.gpu.name}, TensorRT {there.versions[host.FULL]}")
    row("", "ms", "from the host", "kernels, reformats", "score, SQNR, agreement", "of FP16's, estimated")
    for model in dict(built):
        with Session((PYTHON,)) as session:
            session.start(host.FULL)
            plans = {kind: (FOLDER / f"{model}-{kind}.engine").read_bytes() for each, kind in built if each == model}
            engines = {kind: Loaded(session, plan, kind) for kind, plan in plans.items()}
            found = _scores(model, engines)
            for key, with_copies in (("device_ms", False), ("host_ms", True)):
                rounds = [[each.latency(with_copies)["median_ms"] for each in engines.values()] for _ in range(_ROUNDS)]
                for kind, *times in zip(engines, *rounds, strict=True):
                    found[kind][key] = statistics.median(times)
            for kind, each in found.items():
                figures[f"{model}-{kind}"] = each | {"layers": engines[kind].layers()}
                _print(model, kind, figures[f"{model}-{kind}"], found.get("fp16"))
    (FOLDER / "figures.json").write_text(json.dumps(figures))


def _print(model: str, kind: str, engine: dict, twin: dict | None) -> None:
    kinds, ratios = [layer["LayerType"] for layer in engine["layers"] if layer["LayerType"] != "NoOp"], ""
    if twin and kind == "trtbuild":
        estimate = resolver(model, kind, "target.engine=false").settle().candidate.estimates.value[0]
        ratios = f"{engine['device_ms'] / twin['device_ms']:.2f}, {estimate:.2f}"
    times = (f"{engine[key]:.3f}" for key in ("device_ms", "host_ms"))
    row(f"{model}-{kind}", *times, f"{len(kinds)}, {kinds.count('Reformat')}", engine["accuracy"], ratios)


def _misses(engine: dict, plan: Plan, costs: Costs) -> list[float]:
    """The estimate's relative error for the whole engine, which counts most, and for each convolution."""
    misses = [_ENGINE_WEIGHT * (costs.of(plan) / (1e3 * engine["device_ms"]) - 1)]
    for layer in engine["layers"]:
        heads = [each for each in layer["Name"].split(" + ") if each in costs.regions.network.layers]
        if len(heads) == 1 and layer["LayerType"].endswith("Convolution"):
            int8, half = costs.kernel_times[heads[0]]
            misses.append((int8 if plan.layers[heads[0]].quantized else half) / (1e3 * layer["ms"] - _PROFILER_US) - 1)
    return misses


def fit(*globs: str) -> None:
    """Least squares, by Gauss-Newton. A rate that the engines say nothing of stays as it is."""
    engines, cases = json.loads((FOLDER / "figures.json").read_text()), []
    for model, kind in _chosen(globs or ("*-trtbuild", "*-fp16")):
        own = resolver(model, kind, "target.engine=false", *(["precision.default=fp16"] if kind == "fp16" else []))
        chain, candidate = own.chain, own.settle().candidate
        costs = costs_for(chain.model.network, chain.timing, candidate.calibration.measured().shapes)
        cases.append((engines[f"{model}-{kind}"], candidate.typed.planned.value.plan, costs))
    today = np.array(dataclasses.astuple(FITTED))

    def misses(logs: np.ndarray) -> np.ndarray:
        rates = Rates(*today * np.exp(logs))
        each = (_misses(engine, plan, dataclasses.replace(costs, rates=rates)) for engine, plan, costs in cases)
        return np.concatenate([logs, *each])

    logs = np.zeros(len(today))
    for _ in range(8):
        now = misses(logs)
        slopes = np.array([(misses(logs + 1e-4 * step) - now) / 1e-4 for step in np.eye(len(logs))])
        logs -= np.linalg.lstsq(slopes.T, now)[0]
    print(Rates(*(float(f"{each:.3g}") for each in today * np.exp(logs))))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    {"peer": write_peer, "build": build, "report": report, "fit": fit}[sys.argv[1]](*sys.argv[2:])
