"""The closing summaries of a build and of a group of jobs."""

import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from trtbuild.cli.terminal import print_table
from trtbuild.report import summary

if TYPE_CHECKING:
    from trtbuild.records.diff import Diff
    from trtbuild.resolver.result import BuildResult
    from trtbuild.sweeps.jobs import GroupResult


def build(result: "BuildResult", *more: tuple[str, object]) -> None:
    record = result.manifest
    rows = [("Built", f"{record.name}, {record.precision.upper()}"), *summary.facts(record)]
    print_table(["", ""], [*rows, ("Files", f"{result.output_dir}: {', '.join(record.artifacts)}"), *more])
    if not record.validation.checked:
        print("trtbuild: warning: this build is UNCHECKED: it was not compared with the source model.", file=sys.stderr)


def diff(found: "Diff", is_whole: bool = False) -> None:
    from trtbuild.report import diffs

    print(f"A: {found.a}\nB: {found.b}\n{diffs.headline(found)}")
    for table in diffs.tables(found, is_whole):
        print(f"\n{table.title}")
        print_table(table.columns, table.rows)
    for note in found.notes:
        print(f"Note: {note}")


def jobs(group: "GroupResult") -> int:
    """Returns the worst exit code."""
    for job in group.jobs:
        if job.diff:
            print(f"{job.name}:")
            diff(job.diff)
            print()
    columns: dict[str, Callable[[summary.JobResult], object]] = {
        ">of FP16's time": lambda job: job.time_ratio and f"{job.time_ratio:.2f}",
        ">gate dB": lambda job: job.quality_db,
        ">SQNR dB": lambda job: job.sqnr_db,
        ">agreement": lambda job: job.agreement,
        ">metric": lambda job: job.metric,
        ">INT8": lambda job: None if job.int8_share is None else f"{job.int8_share:.1%}",
        ">MB": lambda job: job.size_bytes and f"{job.size_bytes / 1e6:.2f}",
        ">ms": lambda job: job.latency_ms and f"{job.latency_ms:.3f}",
    }
    shown = {title: cell for title, cell in columns.items() if any(cell(job) is not None for job in group.jobs)}
    ordered = sorted(group.jobs, key=lambda job: (job.rank is None, job.recipe, job.judged_on or "", job.rank))
    rows = []
    for job in ordered:
        mark, ending = "*" if job.pareto else "", f"exit {job.exit_code}" if job.exit_code else ""
        rows.append([job.rank, mark, job.name, *(cell(job) for cell in shown.values()), ending])
    print_table([">rank", "", "job", *shown, ""], rows)
    print("* on the Pareto front. Jobs are ranked among those of one model that were judged on the same samples.")
    for job in ordered:
        if job.rank == 1 and sum(other.judged_on == job.judged_on for other in ordered) > 1:
            print(f"Best for {job.recipe}: {shlex.join(job.overrides)}")
    print(f"Files: {group.output_dir}")
    for job in group.jobs:
        if job.exit_code:
            print(f"trtbuild: {job.name} failed (exit {job.exit_code}): {job.error}", file=sys.stderr)
    return group.exit_code
