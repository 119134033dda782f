"""`trtbuild diff`."""

import dataclasses
import json
from argparse import Namespace

from trtbuild.cli import show
from trtbuild.releases.diff import diff
from trtbuild.report import diffs
from trtbuild.support.errors import AccuracyError, InputError


def run(arguments: Namespace) -> int:
    found = diff(arguments.a, arguments.b, arguments.recipe, arguments.overrides, not arguments.recorded)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(found), indent=1))
    elif arguments.markdown:
        print(diffs.as_markdown(found, arguments.all), end="")
    else:
        show.diff(found, arguments.all)
    if arguments.check and found.worse:
        raise AccuracyError(diffs.headline(found))
    if arguments.check and not (found.same_graph or any(each.interval for each in found.figures)):
        raise InputError(f"{diffs.headline(found)} Name a recipe with samples in --recipe, or build both with a check.")
    return 0
