"""`trtbuild verify`."""

import sys
from argparse import Namespace
from pathlib import Path

from trtbuild.cli.doctor import python_of
from trtbuild.deploy.verify import verify
from trtbuild.report import summary
from trtbuild.support.errors import AccuracyError, EngineError


def run(arguments: Namespace) -> None:
    engine = arguments.engine and Path(arguments.engine)
    is_required = arguments.require_engine or engine or arguments.python
    found = verify(Path(arguments.build), engine, python_of(arguments))
    print(f"Digests: all {len(found.record.artifacts)} files match the manifest.")
    print(f"Engine: {summary.describe_verdict(found.verdict) if found.verdict else 'NOT CHECKED'}.")
    warnings = [f"{name} is not this build's, and was not checked." for name in found.strangers]
    if not found.record.validation.checked:
        warnings.append("this build is UNCHECKED: it was not compared with the source model.")
    if found.skipped and not is_required:
        warnings.append(f"the engine check was skipped, because {found.skipped}. --require-engine makes that an error.")
    for warning in warnings:
        print(f"trtbuild: warning: {warning}", file=sys.stderr)
    if found.skipped and is_required:
        raise EngineError(f"The engine check is required, and was skipped because {found.skipped}.")
    if found.verdict and found.verdict.faults:
        headline = "The engine is wrong on this GPU. Do not deploy it; build here to find the layer:"
        raise AccuracyError("\n- ".join([headline, *found.verdict.faults]))
    if found.latency:
        print(f"Latency: {summary.describe_latency(found.latency)}.")
