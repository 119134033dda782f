"""Running many builds: all are checked first, a failure stops no other, and one summary ranks them."""

import csv
import dataclasses
import gc
import hashlib
import io
import json
import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild.cache import store
from trtbuild.data.samples import Data
from trtbuild.pipeline.fetching import Fetched
from trtbuild.recipe.compose import Composer
from trtbuild.recipe.schema import Recipe
from trtbuild.records import ledger, manifest
from trtbuild.records.diff import Diff
from trtbuild.records.folder import OutputFolder
from trtbuild.report import diffs, summary
from trtbuild.report.summary import JobResult
from trtbuild.resolver.resolve import Resolver
from trtbuild.resolver.result import BuildResult
from trtbuild.support import progress
from trtbuild.support.content import File
from trtbuild.support.errors import InputError, TrtbuildError, file_errors_explained
from trtbuild.support.progress import log
from trtbuild.support.secrets import hidden, shareable

MAX_JOBS = 10_000
SUMMARY_FILES = ("summary.json", "summary.csv", manifest.REPORT)
_COLLECT_AFTER_SECONDS = 0.3  # A quicker job holds little, and collecting would slow it.
_FP32_TIME = 2.0  # Of FP16's, where nothing is measured: it moves twice the bytes.
_KEPT_RESOLVERS = 256  # Checked jobs that keep their state until they run. Each may hold a file open.


@dataclass(frozen=True)
class Job:
    name: str  # Also its folder within the group's.
    recipe: Path
    overrides: list[str]  # Those that tell it from the other jobs.
    words: list[str]  # Every override that it is built with.
    top: Path
    cwd: Path
    lock: Path | None = None  # Set for a release.
    locked: bool = False
    accept: bool = False  # A release that is worse than its lock.

    @property
    def output_dir(self) -> Path:
        return self.top / self.name


def require_few_enough(count: int) -> None:
    if count > MAX_JOBS:
        raise InputError(
            f"That makes {count:,} jobs, and the limit is {MAX_JOBS:,}. Sweep fewer values, or use Optuna."
        )


def folder_name(parts: Sequence[str]) -> str:
    """Readable, safe on every file system, and different for different parts."""
    text = ",".join(part.lstrip("+") for part in parts) or "default"
    safe = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII).lstrip(".")[:100]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


class Runner:
    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers  # For jobs that set none.
        self._composers: dict[Path, Composer] = {}
        self._checked: dict[str, Resolver] = {}
        self._fetched = Fetched()

    def recipe(self, job: Job) -> Recipe:
        if job.recipe not in self._composers:
            self._composers[job.recipe] = Composer(job.recipe, job.cwd)
        recipe = self._composers[job.recipe].recipe(job.words)
        local = {"output_dir": str(job.output_dir), "workers": recipe.workers or self.workers}
        return recipe.model_copy(update=local)

    def _resolver(self, job: Job) -> Resolver:
        return Resolver(self.recipe(job), job.recipe, self._fetched)

    def check(self, job: Job) -> JobResult | None:
        """The job's failure, if one shows without building."""

        def attempt() -> None:
            if job.locked:  # Its other faults are drift, which its rebuild lists.
                self.recipe(job)
                return
            resolver = self._resolver(job)
            if job.lock:
                from trtbuild.releases.release import check_releasable

                check_releasable(resolver.recipe, job.lock)
            resolver.check()
            if len(self._checked) < _KEPT_RESOLVERS:
                self._checked[job.name] = resolver

        return _guarded(job, attempt)

    def run(self, job: Job) -> JobResult:
        def attempt() -> JobResult:
            started = time.perf_counter()
            resolver, data, result = self._build(job)
            judged_on = store.key_of(resolver.chain.source.digests, data.validation, resolver.recipe.validation.metric)
            return _figures(job, result, judged_on[:12], time.perf_counter() - started)

        ended = _guarded(job, attempt)
        assert ended is not None
        if ended.exit_code or ended.seconds > _COLLECT_AFTER_SECONDS:
            gc.collect()  # A resolver's stages refer to each other, and hold whole models.
        return ended

    def _build(self, job: Job) -> tuple[Resolver, Data, BuildResult]:
        if job.lock:
            from trtbuild.releases import locked, release
        if job.lock and job.locked:
            return locked.rebuild(self.recipe(job), job.recipe, job.lock)
        resolver = self._checked.pop(job.name) if job.name in self._checked else self._resolver(job)
        result = release.write_release(resolver, job.lock, job.accept) if job.lock else resolver.run()
        return resolver, resolver.data, result


def _result(job: Job, exit_code: int, **figures: Any) -> JobResult:
    return JobResult(job.name, job.recipe.stem, job.overrides, exit_code, str(job.output_dir), **figures)


def _guarded(job: Job, attempt: Callable[[], JobResult | None]) -> JobResult | None:
    try:
        with file_errors_explained():
            return attempt()
    except TrtbuildError as error:
        return _result(job, error.exit_code, error=str(error), diff=getattr(error, "diff", None))
    except Exception:  # A fault of ours in one job is no reason to drop the others.
        return _result(job, 1, error=hidden(traceback.format_exc()))


def _figures(job: Job, result: BuildResult, judged_on: str, seconds: float) -> JobResult:
    verdict, latency, speed = result.validation, result.manifest.latency, result.manifest.speed
    return _result(
        job,
        0,
        sqnr_db=verdict.sqnr_db,
        agreement=verdict.agreement,
        metric=verdict.metric.built if verdict.metric else None,
        int8_share=result.int8_share,
        size_bytes=(result.engine or result.model).stat().st_size,
        latency_ms=latency.median_ms if latency else None,
        seconds=round(seconds, 3),
        judged_on=judged_on,
        quality_db=verdict.quality_db,
        time_ratio=round(speed.ratio, 2) if speed else _FP32_TIME if result.manifest.precision == "fp32" else 1.0,
        less_is_better=bool(verdict.metric and verdict.metric.less_is_better),
        diff=result.diff,
    )


def run_all(jobs: Sequence[Job], launch: Callable[[Sequence[Job]], list[JobResult]] | None) -> list[JobResult]:
    """Check every job, then run the sound ones: here in turn, or through `launch`."""
    runner, results = Runner(), {}
    with progress.task("Checking jobs", len(jobs)) as advance, progress.reporting(None):
        for job in jobs:
            if failure := runner.check(job):
                results[job.name] = failure
                log.error(f"{job.name} will not run: {failure.error}")
            advance()
    sound = [job for job in jobs if job.name not in results]
    if launch and sound:
        results |= {result.name: result for result in launch(sound)}
    else:
        for number, job in enumerate(sound, 1):
            results[job.name] = result = runner.run(job)
            log.info(
                f"[{number}/{len(sound)}] {job.name}: {f'exit {result.exit_code}' if result.exit_code else 'done'}"
            )
    return [results[job.name] for job in jobs]


def portable(results: Sequence[JobResult]) -> list[JobResult]:
    """For the files that sum a group up, which are handed on with it."""

    def shared(job: JobResult) -> JobResult:
        overrides, error = list(map(shareable, job.overrides)), job.error and shareable(job.error)
        return dataclasses.replace(job, output_dir=job.name, overrides=overrides, error=error)

    return list(map(shared, results))


def publish(
    folder: OutputFolder, origin: Path, title: str, results: Sequence[JobResult], more: Mapping[str, bytes] = {}
) -> None:
    """`origin` is the recipe or the matrix."""
    from trtbuild.report.pages import jobs_page

    rows = [dataclasses.asdict(result) for result in results]
    contents = dict(
        zip(SUMMARY_FILES, (json.dumps(rows, indent=1).encode(), _csv(results), jobs_page(title, results)), strict=True)
    )
    if (folder.path / manifest.MANIFEST).is_file():  # A single build lies here too. It stays whole, but for its page.
        record = manifest.read(folder.path)
        artifacts = {name: digest for name, digest in record.artifacts.items() if name != manifest.REPORT}
        contents[manifest.MANIFEST] = dataclasses.replace(record, artifacts=artifacts).to_json()
    with folder.editing() as written:
        folder.replace(written, {name: File.of(content) for name, content in {**contents, **more}.items()})
        written.origin = ledger.origin_of(folder.path, origin)


def _csv(results: Sequence[JobResult]) -> bytes:
    def cell(value: Any) -> Any:
        value = diffs.headline(value) if isinstance(value, Diff) else value
        value = " ".join(value) if isinstance(value, list) else value
        # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    writer = csv.writer(text := io.StringIO())
    writer.writerow(field.name for field in dataclasses.fields(JobResult))
    writer.writerows(map(cell, vars(each).values()) for each in results)
    return text.getvalue().encode(errors="replace")


@dataclass(frozen=True)
class GroupResult:
    output_dir: Path
    jobs: list[JobResult]

    @classmethod
    def of(cls, output_dir: Path, results: Sequence[JobResult]) -> "GroupResult":
        return cls(output_dir, summary.ranked(results))

    @property
    def exit_code(self) -> int:
        return max((job.exit_code for job in self.jobs), default=0)
