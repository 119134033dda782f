"""The best class in place of an output's scores, as int32, which every TensorRT has."""

import numpy as np
from onnx import TensorProto

from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.edits.scores import ScoresOutput
from trtbuild.graph.model import Graph
from trtbuild.recipe.model import Scores


def apply(graph: Graph, settings: Scores, bench: Bench) -> Edited:
    scores = ScoresOutput(graph, settings, bench)
    best = scores.add("ArgMax", scores.name, axis=scores.axis, keepdims=0)
    name = scores.add("Cast", best, to=TensorProto.INT32, output=scores.named("argmax"))
    return scores.replaced([name], [], lambda values: [np.asarray(values.argmax(scores.axis), np.int32)])
