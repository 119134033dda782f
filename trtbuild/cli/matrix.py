"""`trtbuild matrix`."""

from argparse import Namespace
from pathlib import Path

from trtbuild.cli import show
from trtbuild.sweeps.matrix import Matrix


def run(arguments: Namespace) -> int:
    whole = Matrix.read(
        Path(arguments.matrix), arguments.overrides, arguments.release, arguments.locked, arguments.accept
    )
    chosen = whole.select(arguments.filter, arguments.shard)
    if not arguments.list:
        return show.jobs(chosen.run())
    for job in chosen.jobs:
        print(job.name)
    return 0
