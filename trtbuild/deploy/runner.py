"""`runner.pyz`: the program in each export that builds its engine on the device, checks it and times it."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.deploy import truths
from trtbuild.deploy.bundle import Bundle, Export
from trtbuild.device import standalone, wire
from trtbuild.records import manifest
from trtbuild.records.interface import Feed
from trtbuild.runtime import launch
from trtbuild.support.content import File, Files
from trtbuild.validation import engine_check, limits, without_samples

RUNNER = "runner.pyz"


def added_to(export: Export, bundle: Bundle) -> Export:
    forms, graphs = _forms(export, bundle)
    job = {
        "forms": forms,
        "profiles": bundle.record.profiles,
        "options": bundle.builder_options,
        "plugins": [{**vars(p), "library": p.library and Path(p.library).name} for p in bundle.record.plugins],
        **_check(export, bundle),
    }
    wire.send(content := io.BytesIO(), job)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for name, text in launch.sources("standalone").items():
            zipped.writestr(zipfile.ZipInfo(name), text)  # With no date, so that exports repeat.
        zipped.writestr(zipfile.ZipInfo(standalone.JOB), content.getvalue())
    note = f"On the device, `python3 {RUNNER}` builds the engine, checks it and times it."
    note = f"{RUNNER} cannot check an engine, because {job['obstacle']}." if job["obstacle"] else note
    return replace(
        export, files=export.files | graphs | {RUNNER: File.of(archive.getvalue())}, notes=[*export.notes, note]
    )


def _forms(export: Export, bundle: Bundle) -> tuple[dict[str, Any], Files]:
    """For each way to build, its settings or why it cannot be had; and any graph that the export lacks for those."""
    forms: dict[str, Any] = {"typed": {"model": export.model, "weakly": None}}
    if obstacle := bundle.legacy_obstacle:
        return forms | dict.fromkeys(("weak", "table"), f"{obstacle}."), {}
    model, graphs, weakly = bundle.weak(export.graph, export.model)
    table = manifest.TABLE if bundle.is_int8 else None
    from_table = weakly | {"pins": bundle.float_layers, "implicit": True, "table": table}
    forms["weak"] = {"model": model, "weakly": weakly}
    # Even where this export lacks its files, so that formats can share one runner.
    forms["table"] = {"model": export.float_model, "weakly": from_table}
    return forms, graphs


def _check(export: Export, bundle: Bundle) -> dict[str, Any]:
    """The cases' tensors list their rows by number, since the larger batches repeat them."""
    record, factors, rows = bundle.record, export.input_factors, dict[bytes, int]()
    kept, references = truths.kept_samples(bundle.folder, record), truths.references(record)
    expected = without_samples.expected_of(bundle.typed, references, record, kept)
    if isinstance(expected, str) or not expected.told:
        return {"obstacle": without_samples.untold(expected if isinstance(expected, str) else None).notes[0]}

    def stored(feed: Feed) -> dict[str, Any]:
        def numbered(values: np.ndarray) -> list[int]:
            return [rows.setdefault(row.tobytes(), len(rows)) for row in np.atleast_1d(values)] if values.size else []

        shaped = {name: each.reshape(1) if name in export.widened_scalars else each for name, each in feed.items()}
        return {n: {"dtype": v.dtype.name, "shape": v.shape, "data": numbered(v)} for n, v in shaped.items()}

    def as_fed(feed: Feed) -> Feed:
        return {
            name: (each / factors[name]).astype(each.dtype) if name in factors else each for name, each in feed.items()
        }

    def widened(truth: Feed) -> Feed:
        return {name: each if each.dtype.kind in "iub" else each.astype(np.float32) for name, each in truth.items()}

    cases = sorted(engine_check.cases_for(expected.pairs, record.profiles, None), key=_order)
    return {
        "obstacle": "",
        "inputs": "kept samples" if kept else "made-up inputs",
        "unjudged": [port.name for port in record.outputs if port.name not in expected.told],
        "limits": list(limits.limits_for(expected, record.unordered_outputs)),
        "cases": [
            {"label": c.label, "profile": c.profile, "feed": stored(as_fed(c.feed)), "truth": stored(widened(c.truth))}
            for c in cases
        ],
        "rows": list(rows),
    }


def _order(case: engine_check.Case) -> bool:
    """The last case is the one that is timed."""
    return case.is_best and case.profile == 0
