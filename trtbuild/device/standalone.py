"""Build the exported model's engine on this device, check it against the graph that passed the gate, and time it.

Exit codes: 0 right, 2 bad input, 3 wrong, 5 TensorRT failed or the check could not be made.
"""

from __future__ import annotations

import argparse
import os
import sys
import zipfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.device import backend, builder, cuda, errors, generations, timing, wire
from trtbuild.device.agreement import Agreement, retyped
from trtbuild.device.engine import Engine
from trtbuild.device.errors import Failure

JOB = "job"  # In the archive that this runs from.
_WRONG = "wrong"
_EXIT_CODES = {errors.INPUT: 2, _WRONG: 3}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, metavar="FILE", help="where a right engine goes (default: model.engine)")
    parser.add_argument("--engine", type=Path, metavar="FILE", help="build nothing, and check this engine")
    parser.add_argument("--from-table", action="store_true", help="TensorRT 8: take scales from calibration.table")
    parser.add_argument("--dla-core", type=int, metavar="N", help="build for this DLA core")
    return parser.parse_args()


def _built(tensorrt: backend.Backend, folder: Path, job: Any, arguments: argparse.Namespace) -> memoryview:
    options = {**job["options"], **({} if arguments.dla_core is None else {"dla_core": arguments.dla_core})}
    is_weak, wants_table = tensorrt.api.is_weakly_typed("dla_core" in options), arguments.from_table
    if wants_table and not is_weak:
        raise Failure(f"{tensorrt.api} builds from the graph's own scales. Leave out --from-table.", errors.INPUT)
    form = "typed" if not is_weak else "table" if wants_table or "dla_core" in options else "weak"
    if isinstance(settings := job["forms"][form], str):
        raise Failure(settings, errors.INPUT)
    if form == "table" and not (folder / settings["model"]).exists():
        raise Failure("This export has no table. Use the trtexec export.", errors.INPUT)
    print(f"Building {settings['model']} with {tensorrt.api}", flush=True)
    cache = folder / "timing.cache"
    known = cache.read_bytes() if cache.exists() else b""
    model, weakly = folder / settings["model"], settings["weakly"]
    plan, timings = builder.build(tensorrt, model, job["profiles"], None, options, weakly, known)
    if timings:
        _write(cache, timings)
    return plan


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with suppress(FileNotFoundError):
            partial.unlink()


def judged(engine: Any, job: Any) -> tuple[list[str], float | None]:
    """The faults, and the least SQNR. The engine is left with the inputs to time it on."""

    def whole(tensors: Any) -> Any:
        return {key: {**each, "data": b"".join(rows[i] for i in each["data"])} for key, each in tensors.items()}

    rows = job["rows"]
    agreements: dict[str, Agreement] = defaultdict(lambda: Agreement(job["limits"]))
    if unknown := [name for name in engine.inputs if name not in job["cases"][0]["feed"]]:
        return [f"it takes an input {unknown[0]!r}, which the model has not"], None
    for case in job["cases"]:
        given = whole(case["feed"])
        feed = {name: retyped(given[name], engine.dtypes[name]) for name in engine.inputs}
        agreements[case["label"]].add(whole(case["truth"]), engine.run(feed, case["profile"]))
    faults = [f"{each}{f' at {at}' if at else ''}" for at, found in agreements.items() for each in found.faults()]
    return faults, next(iter(agreements.values())).least_decibels()


def _run(archive: Path, arguments: argparse.Namespace) -> None:
    with zipfile.ZipFile(archive) as files, files.open(JOB) as stream:
        job = wire.receive(stream)
    given = arguments.engine and arguments.engine.read_bytes()
    if cuda.gpu() is None:
        raise Failure("There is no NVIDIA GPU here, or no driver for it. Run this on the device.")
    tensorrt, folder = backend.Backend(next(iter(backend.installed()), generations.FULL)), archive.parent
    tensorrt.load_plugins(
        [{**each, "library": each["library"] and folder / each["library"]} for each in job["plugins"]]
    )
    plan = given if arguments.engine else _built(tensorrt, folder, job, arguments)
    output = arguments.output or folder / "model.engine"
    if job["obstacle"]:
        unchecked = "" if arguments.engine else f" It is in {output}.unchecked."
        if unchecked:
            _write(Path(f"{output}.unchecked"), plan)
        raise Failure(f"The engine was NOT CHECKED, because {job['obstacle']}.{unchecked}")
    engine = Engine(tensorrt, plan)
    faults, decibels = judged(engine, job)
    if faults:
        raise Failure("\n- ".join(["The engine is wrong on this GPU. Do not deploy it:", *faults]), _WRONG)
    print(f"Engine: passed on {job['inputs']}{'' if decibels is None else f', at {decibels:.1f} dB'}.")
    if job["unjudged"]:
        print(f"Those inputs say little of {', '.join(job['unjudged'])}.")
    times, shapes = timing.latency(engine), ", ".join(f"{name} {engine.shapes[name]}" for name in engine.inputs)
    print(f"Latency: {times['median_ms']:.3f} ms, 99th percentile {times['p99_ms']:.3f} ms, at {shapes}.")
    if not arguments.engine:
        _write(output, plan)
        print(f"Wrote {output}")


def main() -> None:
    try:
        _run(Path(sys.argv[0]).absolute(), _arguments())
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_EXIT_CODES.get(getattr(error, "kind", errors.INPUT), 5))
