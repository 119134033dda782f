"""Probabilities in place of an output's scores."""

import numpy as np

from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.edits.scores import ScoresOutput
from trtbuild.graph.model import Graph
from trtbuild.recipe.model import Scores
from trtbuild.support.errors import InputError


def apply(graph: Graph, settings: Scores, bench: Bench) -> Edited:
    scores = ScoresOutput(graph, settings, bench)
    axis = scores.axis
    if scores.values.min() >= 0 and np.allclose(scores.values.sum(axis), 1, atol=1e-3):
        raise InputError(f"{scores.name!r} holds probabilities already, which it would flatten. Remove the edit.")

    def softmax(values: np.ndarray) -> list[np.ndarray]:
        powers = np.exp(values.astype(float) - values.max(axis, keepdims=True))
        return [(powers / powers.sum(axis, keepdims=True)).astype(values.dtype)]

    name = scores.add("Softmax", scores.name, axis=axis, output=scores.named("softmax"))
    return scores.replaced([name], [scores.dims[axis]], softmax)
