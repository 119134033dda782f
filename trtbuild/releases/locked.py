"""Rebuilding from a lock."""

from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

from trtbuild.data.samples import Data
from trtbuild.pipeline.engine import Built
from trtbuild.pipeline.fetching import Fetched
from trtbuild.pipeline.planning import Planned
from trtbuild.pipeline.stage import Known, Stage
from trtbuild.pipeline.verification import Verified, runner_for
from trtbuild.recipe.schema import Recipe
from trtbuild.records import manifest
from trtbuild.releases import drift, lockfile, patching
from trtbuild.releases.lockfile import Lock
from trtbuild.resolver import provenance
from trtbuild.resolver.attempt import Attempt, manifest_of
from trtbuild.resolver.resolve import Resolver
from trtbuild.resolver.result import BuildResult
from trtbuild.resolver.settling import Settler
from trtbuild.support import files
from trtbuild.support.content import File
from trtbuild.support.errors import DriftError

_MOST_LINES = 40


class Rebuilt(NamedTuple):
    resolver: Resolver
    data: Data  # As far as it is here.
    result: BuildResult


def rebuild(recipe: Recipe, file: Path, path: Path) -> Rebuilt:
    lock = lockfile.read(path)
    fetched = Fetched(commits=dict(lock.commits))
    resolver = Resolver(recipe, file, fetched, lock.verbatim, lock.timing_cache, lock.runtime.name)
    differences, data = drift.differences(resolver, lock)
    _require_same(
        differences, f"The build has drifted from {path}", "Undo the change, or release again without --locked."
    )
    resolver.check(needs_data=False)
    attempt = released(resolver, data, lock, path)
    notes = [f"Rebuilt from {path.name}: the graph is the released one byte for byte, and the accuracy is the lock's."]
    if recipe.target.engine:
        built, tools, was = _engine(resolver, attempt, lock), resolver.chain.tensorrt.toolchain, lock.runtime
        if built.files[manifest.ENGINE].sha256 != lock.outputs.get(manifest.ENGINE):
            builders = f"{tools.name} {tools.version} built it, and {was.name} {was.version} the released one"
            notes.append(f"The engine is new: {builders}.")
        attempt = resolver.publisher.unless_failed(_verified(resolver, attempt, built))
    made_from = replace(lock.provenance, versions=provenance.versions())
    return Rebuilt(resolver, data, resolver.publisher.publish(attempt, notes, made_from))


def released(resolver: Resolver, data: Data, lock: Lock, path: Path) -> Attempt:
    """With the lock's plan and verdict. Raises unless that gives the released graph."""
    chain, stages = resolver.chain, resolver.stages(data, "cpu")
    stages = replace(stages, inputs=Known(lock.input_statistics)) if lock.input_statistics else stages
    if lock.roles or not chain.recipe.validation.keep_samples:
        stages = replace(stages, search=replace(stages.search, roles=Known(lock.roles)))

    def plan() -> Planned:
        return Planned(lockfile.with_codes(lock.plan, chain.model.network), lock.macs, lock.notes)

    planned = Stage(resolver.context, "plan", Planned, [chain.model, files.sha256_of_file(path)], plan)
    candidate = replace(chain.candidate(stages, planned, None), verdict=Known(lock.validation))
    pinned = {name: digest for name, digest in lock.outputs.items() if name != manifest.ENGINE}
    versions = ", ".join(f"{name} {version}" for name, version in lock.versions.items())
    remedy = f"The lock was edited, or a library differs: it was written with {versions}."
    try:
        made = {name: file.sha256 for name, file in candidate.typed.written.value.files.items()}
    except (KeyError, ValueError, IndexError) as error:
        raise DriftError(f"The plan in {path} does not fit the model ({error!r}). {remedy}") from error
    _require_same(
        list(lockfile.differences(pinned, made, "")), "The rebuilt files differ from the released ones", remedy
    )
    return Attempt(chain.recipe.in_each_precision()[0], stages, candidate, lock.calibration_device)


def _engine(resolver: Resolver, attempt: Attempt, lock: Lock) -> Built:
    built, tools = resolver.chain.engine(attempt.candidate.typed).value, resolver.chain.tensorrt.toolchain
    engine, pinned = built.files[manifest.ENGINE], lock.outputs.get(manifest.ENGINE)
    is_alike = (tools.name, tools.version, tools.gpus) == astuple(lock.runtime)
    if not (is_alike and lock.engine_patch) or engine.sha256 == pinned:
        return built
    patched = File.of(patching.apply(lock.engine_patch, engine.joined()))
    return Built({manifest.ENGINE: patched}) if patched.sha256 == pinned else built


def _verified(resolver: Resolver, attempt: Attempt, built: Built) -> Attempt:
    chain = resolver.chain
    if attempt.stages.data.validation or chain.tensorrt.toolchain.cannot_run or chain.cpu.needing_gpu:
        return Settler(chain, attempt.stages).verified(attempt, built)
    from trtbuild.validation import without_samples

    runner, graph = runner_for(chain.tensorrt, built.files[manifest.ENGINE]), attempt.candidate.typed.graph()
    record = manifest_of(attempt.with_engine(built, None), chain)
    verdict, latency = without_samples.check(runner, graph, chain.cpu.references, record, chain.recipe.target.measure)
    return attempt.with_engine(built, Verified(verdict, latency) if verdict.checked else None)


def _require_same(differences: list[str], headline: str, remedy: str) -> None:
    if differences:
        more = [f"and {len(differences) - _MOST_LINES} more"] if len(differences) > _MOST_LINES else []
        raise DriftError("\n- ".join([f"{headline}:", *differences[:_MOST_LINES], *more]) + f"\n{remedy}")
