"""A release: a build that writes a lock."""

import os
from dataclasses import replace
from pathlib import Path

from trtbuild.recipe import privacy
from trtbuild.recipe.compose import Composer, Overrides, as_words
from trtbuild.recipe.schema import Recipe
from trtbuild.records import manifest
from trtbuild.records.diff import Diff
from trtbuild.releases import diff, drift, lockfile, patching, sides
from trtbuild.releases.locked import rebuild
from trtbuild.releases.lockfile import Lock
from trtbuild.releases.sides import Side
from trtbuild.report import diffs
from trtbuild.resolver import provenance
from trtbuild.resolver.attempt import speed_of
from trtbuild.resolver.resolve import Resolver
from trtbuild.resolver.result import BuildResult
from trtbuild.runtime import host
from trtbuild.support import files
from trtbuild.support.errors import AccuracyError, InputError, TrtbuildError, file_errors_explained

_PINNED_FILES = (manifest.MODEL, f"{manifest.MODEL}.data", manifest.TABLE, manifest.ENGINE)


def release(
    recipe: str | os.PathLike[str], overrides: Overrides = (), locked: bool = False, accept: bool = False
) -> BuildResult:
    """Build `recipe` and write `<stem>.lock` beside it; or with `locked`, rebuild from that lock.

    A build that is worse than the lock's raises an AccuracyError and replaces nothing, unless `accept` is set.
    """
    with file_errors_explained():
        composer = Composer(Path(recipe))
        typed, path = composer.recipe(as_words(overrides)), composer.file.with_suffix(".lock")
        if locked:
            return rebuild(typed, composer.file, path).result
        for other in map(composer.file.with_suffix, {".yaml", ".yml"} - {composer.file.suffix}):
            if other.is_file():
                raise InputError(f"{composer.file} and {other.name} would share {path.name}. Rename one of them.")
        return write_release(Resolver(typed, composer.file), path, accept)


def check_releasable(recipe: Recipe, lock: Path) -> None:
    if not recipe.validation.enabled:
        raise InputError(
            "A release must be checked, and validation.enabled is false. Remove that, or use `trtbuild build`."
        )
    if not (recipe.calibration.data or recipe.validation.data):
        raise InputError(
            "A release must be checked, and the recipe has no samples. Set calibration.data or validation.data."
        )
    lockfile.require_replaceable(lock)


class Regression(AccuracyError):
    """A release that is worse than the one before it."""

    def __init__(self, found: Diff) -> None:
        super().__init__(
            f"This build (B) would replace {found.a} (A). {diffs.headline(found)}\n"
            "Nothing was replaced. Mend it, or release with --accept."
        )
        self.diff = found


def _last_release(path: Path, accept: bool) -> Side | None:
    """A lock that cannot be read may hide a regression, so replacing it takes the same word as one does."""
    try:
        return sides.of_lock(lockfile.read(path), path, path.name) if path.exists() else None
    except TrtbuildError as error:
        if accept:
            return None
        raise type(error)(f"{error}\nTo replace it without a comparison, release with --accept.") from None


def write_release(resolver: Resolver, path: Path, accept: bool = False) -> BuildResult:
    check_releasable(resolver.recipe, path)
    before = _last_release(path, accept)
    resolver.check()
    chain, stages = resolver.chain, resolver.stages(resolver.data, "cpu")
    digests = provenance.digests(chain, stages)
    attempt = resolver.settle()
    if changed := [
        name for name, digest in provenance.digests(chain, attempt.stages).items() if digests.get(name) != digest
    ]:
        raise files.changed_meanwhile(f"The {changed[0]}")
    record, contents = resolver.publisher.contents(attempt)
    planned, timing = attempt.candidate.typed.planned.value, contents.get(manifest.TIMING_CACHE)
    can_patch = record.runtime.name == host.RTX and record.runtime.version in patching.SEEN_WITH
    lock = Lock(
        recipe=privacy.portable(resolver.recipe),
        digests=digests,
        versions=provenance.versions(),
        runtime=record.runtime,
        calibration_device=record.calibration_device,
        validation=record.validation,
        outputs={name: contents[name].sha256 for name in _PINNED_FILES if name in contents},
        samples=provenance.sample_digests(resolver.data),
        macs=planned.macs,
        notes=[*attempt.notes, *planned.notes],
        plan=planned.plan,
        withheld=drift.withheld(resolver.recipe),
        commits=resolver.commits,
        input_statistics=record.input_statistics,
        roles=record.roles,
        timing_cache=timing.joined() if timing else b"",
        engine_patch=patching.make(contents[manifest.ENGINE].joined()) if can_patch else b"",
        sizes={
            name: sum(piece.nbytes for piece in contents[name].pieces) for name in _PINNED_FILES if name in contents
        },
        speed=speed_of(replace(attempt, verified=None), chain),
    )
    found = None
    if before:
        now = replace(sides.of_lock(lock, path, "this build"), graph=attempt.candidate.typed.graph)
        if (found := diff.compared(before, now, resolver.recipe, fetched=resolver.fetched)).worse and not accept:
            raise Regression(found)
    unpatched = (
        f"A locked rebuild on another installation may give other bytes for an engine with dynamic shapes, because "
        f"restoring them has not been tried with TensorRT-RTX {record.runtime.version}. The graph is pinned."
    )
    result = resolver.publisher.publish(
        attempt, [unpatched] if record.runtime.name == host.RTX and not can_patch else []
    )
    lockfile.write(path, lock, chain.model.network)
    return replace(result, diff=found)
