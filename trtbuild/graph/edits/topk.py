"""The best scores and their int32 classes in place of all an output's scores."""

import numpy as np
from onnx import TensorProto

from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.edits.scores import ScoresOutput
from trtbuild.graph.model import Graph
from trtbuild.recipe.model import TopK
from trtbuild.support.errors import InputError


def apply(graph: Graph, settings: TopK, bench: Bench) -> Edited:
    scores, k = ScoresOutput(graph, settings, bench), settings.k
    axis = scores.axis
    if k > (classes := scores.values.shape[axis]):
        raise InputError(f"k is {k}, and {scores.name!r} has only {classes} classes. Lower it.")

    def best(values: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(-values, axis, kind="stable").take(range(k), axis)
        return [np.take_along_axis(values, order, axis), order.astype(np.int32)]

    top, places = scores.add.node("TopK", (scores.name, [k]), [scores.named("values"), None], axis=axis)
    indices = scores.add("Cast", places, to=TensorProto.INT32, output=scores.named("indices"))
    return scores.replaced([top, indices], [k], best)
