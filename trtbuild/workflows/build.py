"""One build."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtbuild.errors import file_errors_explained
from trtbuild.recipe.compose import Composer, as_words
from trtbuild.resolver.resolve import Resolver
from trtbuild.resolver.result import BuildResult

Overrides = Sequence[str] | Mapping[str, Any]


def build(recipe: str | os.PathLike[str], overrides: Overrides = ()) -> BuildResult:
    """Build `recipe`, as `trtbuild build` does.

    `overrides` are Hydra's, such as `["algorithm=entropy"]`, or a mapping such as `{"calibration.samples": 64}`.
    Raises a TrtbuildError, whose `exit_code` is that of the command.
    """
    with file_errors_explained():
        composer = Composer(Path(recipe))
        return Resolver(composer.recipe(as_words(overrides)), composer.file).run()
