"""Checking a finished build."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from trtbuild.deploy import truths
from trtbuild.records import currency, manifest
from trtbuild.records.manifest import Latency, Manifest
from trtbuild.records.verdict import Verdict
from trtbuild.runtime import host, worker
from trtbuild.support.content import File
from trtbuild.support.errors import DriftError
from trtbuild.validation import engine_check

_RTX_PLAN = b"vtrt"  # How its plans begin.


@dataclass(frozen=True)
class Verification:
    record: Manifest
    verdict: Verdict | None = None
    latency: Latency | None = None
    skipped: str = ""  # Why the engine was not checked.
    strangers: list[str] = field(default_factory=list)  # Files under a build's names that this build did not write.


def _runner(folder: Path, record: Manifest, other: Path | None, python: worker.Python) -> engine_check.Runner | str:
    """For the `other` engine or the build's own; or why it cannot be run."""
    if not other and manifest.ENGINE not in record.artifacts:
        return "the build has no engine"
    if any(plugin.library for plugin in record.plugins):
        return "it needs plugin libraries, and `verify` loads no code. Use an export's runner.pyz"
    engine = File.of((other or folder / manifest.ENGINE).read_bytes())
    runtime = record.runtime.name if not other else host.RTX if bytes(engine.pieces[0][:4]) == _RTX_PLAN else host.FULL
    if (ability := host.ability(runtime, python)) is None:
        return f"{runtime} is not installed"
    if ability.can_run and not other and ability.version != record.runtime.version:
        return f"it needs {runtime} {record.runtime.version}, and {ability.version} is installed"
    if ability.obstacle or (gpu := host.machine(python).gpu) is None:
        return ability.obstacle
    plugins = [vars(each) for each in record.plugins]
    return engine_check.Runner(engine, runtime, gpu.name, plugins, python=python, trusted=bool(other))


def verify(build: Path, engine: Path | None = None, python: worker.Python = ()) -> Verification:
    """Check the digests, that all in the folder is current, and where a GPU can, the engine. Runs no recipe's code.

    `engine` is judged in place of the build's own, and `python` is as `target.python`.
    """
    folder, record = manifest.opened(build)
    if fault := currency.superseded(folder):
        raise DriftError(fault)
    if faults := list(currency.outdated_exports(folder, record)):
        raise DriftError("\n- ".join([f"The build in {folder} is whole, but not all beside it is current:", *faults]))
    names = (manifest.ENGINE, manifest.TABLE)
    found = Verification(record, strangers=[n for n in names if n not in record.artifacts and (folder / n).exists()])
    if isinstance(runner := _runner(folder, record, engine, python), str):
        return replace(found, skipped=runner)
    check = _on_kept_samples if manifest.SAMPLES in record.artifacts else _on_made_up_samples
    verdict, latency = check(runner, folder, record)
    if not verdict.checked:
        return replace(found, latency=latency, skipped=verdict.notes[0].rstrip("."))
    return replace(found, verdict=verdict, latency=latency)


def _on_made_up_samples(runner: engine_check.Runner, folder: Path, record: Manifest) -> tuple[Verdict, Latency | None]:
    from trtbuild.graph import onnxfile
    from trtbuild.validation import without_samples

    typed = onnxfile.read(folder / manifest.MODEL).graph
    return without_samples.check(runner, typed, truths.references(record), record, measure=True)


def _on_kept_samples(runner: engine_check.Runner, folder: Path, record: Manifest) -> tuple[Verdict, Latency | None]:
    pairs = [lambda pair=pair: pair for pair in truths.kept_samples(folder, record)]
    cases = engine_check.cases_for(pairs, record.profiles, None)
    least = record.min_sqnr - engine_check.SHAPE_ALLOWANCE_DB  # These are few samples.
    return engine_check.check(runner, cases, record.unordered_outputs, least, measure=True, roles=record.roles)
