"""`trtbuild release`."""

from argparse import Namespace
from pathlib import Path

from trtbuild.cli import show
from trtbuild.releases.release import Regression, release


def run(arguments: Namespace) -> None:
    try:
        result = release(arguments.recipe, arguments.overrides, arguments.locked, arguments.accept)
    except Regression as refused:
        show.diff(refused.diff)
        raise
    if result.diff:
        show.diff(result.diff)
        print()
    show.build(result, ("Lock", Path(arguments.recipe).with_suffix(".lock")))
