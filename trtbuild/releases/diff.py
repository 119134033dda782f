"""What changed between two builds or locks, and whether the second is worse."""

import os
from collections.abc import Sequence
from pathlib import Path

from trtbuild.pipeline.fetching import Fetched
from trtbuild.recipe.compose import Composer, Overrides, as_words
from trtbuild.recipe.schema import Recipe
from trtbuild.records.diff import Diff
from trtbuild.releases import changes, figures, ranges, sides
from trtbuild.releases.sides import Side
from trtbuild.releases.trial import Outcome, Trial
from trtbuild.support.errors import file_errors_explained

Location = str | os.PathLike[str]


def diff(a: Location, b: Location, recipe: Location | None = None, overrides: Overrides = (), run: bool = True) -> Diff:
    """Compare two build folders or locks, as `trtbuild diff` does.

    With `run`, both are run on the validation samples of `recipe`, by default B's own, where those are present.
    """
    with file_errors_explained():
        first, second, words = sides.read(Path(a)), sides.read(Path(b)), as_words(overrides)
        given = Composer(Path(recipe)).recipe(words) if recipe and run else None
        return compared(first, second, given, words, run=run)


def compared(
    a: Side,
    b: Side,
    recipe: Recipe | None,
    overrides: Sequence[str] = (),
    fetched: Fetched | None = None,
    run: bool = True,
) -> Diff:
    is_same, inputs = a.graph_digests == b.graph_digests, changes.of_inputs(a, b)
    is_fed_alike = not any(each.name.startswith(("inputs.", "tokenizer")) for each in inputs)
    if run and not (is_same and is_fed_alike):
        outcome = Trial(a, b, recipe, overrides, fetched or Fetched()).run()
    else:
        outcome = Outcome([side.graph() if side.graph and not is_same else None for side in (a, b)])
    scales = [a.scales, b.scales]
    readers = [
        ranges.readers_in(graph, own) if graph else None for graph, own in zip(outcome.graphs, scales, strict=True)
    ]
    moved = [] if is_same else ranges.changed(scales, readers, [each.harm for each in outcome.scores])
    found = figures.of(a, b, outcome)
    if is_same and is_fed_alike:  # The recorded figures can then differ only by their samples.
        found = [figures.unjudged(each) if each.basis.startswith("recorded") else each for each in found]
    first, second = ({**each.noise, **each.labelled} for each in outcome.scores)
    unrecorded = (name for name, side in zip("AB", (a, b), strict=True) if side.provenance is None)
    return Diff(
        a.label,
        b.label,
        is_same and is_fed_alike,
        [each.name for each in found if each.is_worse],
        found,
        inputs,
        changes.of_precisions(a, b, {layer: None for each in moved for layer in each.layers}),
        moved,
        len(figures.shared(first, second)),
        [
            *outcome.notes,
            *(f"{n} is from an older trtbuild, which did not record its weights and data." for n in unrecorded),
        ],
    )
