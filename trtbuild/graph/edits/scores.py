"""What the edits that follow an output of class scores have in common."""

from collections.abc import Callable, Sequence

import numpy as np

from trtbuild.graph.builder import Builder
from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.graph.names import Namer
from trtbuild.recipe.model import Scores
from trtbuild.records.interface import Dim
from trtbuild.support.errors import InputError


class ScoresOutput:
    """The output that `settings` names, and a builder for what is to follow it."""

    def __init__(self, graph: Graph, settings: Scores, bench: Bench) -> None:
        self.graph, self.name = bench.modern(graph), ports.output_named(graph, settings.output)
        self._before = list(bench.as_before(graph, [self.name]))
        self.values = self._before[0].expected[self.name]
        self.dims = ports.dims_seen(graph, self.name, self.values)
        self.add, rank = Builder(Namer.of(self.graph), self.name), self.values.ndim
        long = [axis for axis, dim in enumerate(self.dims) if dim != 1 and (axis or rank == 1)]
        axis = long[0] if settings.axis is None and len(long) == 1 else settings.axis
        if self.values.dtype.kind != "f" or axis is None or not -rank <= axis < rank or axis % rank not in long:
            raise InputError(
                f"it takes float scores with an axis of classes, and {self.name!r} is {self.values.dtype} "
                f"{[dim or '?' for dim in self.dims]}. Give that axis in `axis`, or name another `output`."
            )
        self.axis = axis % rank

    def named(self, role: str) -> str:
        ports.require_free(self.graph, [name := f"{self.name}_{role}"])
        return name

    def replaced(
        self, names: Sequence[str], length: list[Dim], compute: Callable[[np.ndarray], Sequence[np.ndarray]]
    ) -> Edited:
        """By `names`, which NumPy's `compute` gives too. `length` takes the place of the axis in their shapes."""
        cases = [Case(c.feed, dict(zip(names, compute(c.expected[self.name]), strict=True))) for c in self._before]
        dims = [*self.dims[: self.axis], *length, *self.dims[self.axis + 1 :]]
        new = [ports.declared(name, cases[0].expected[name].dtype, dims) for name in names]
        graph = self.add.after(self.graph, outputs=ports.replacing(self.graph, self.name, new))
        return Edited(graph, f"{' and '.join(names)} in place of {self.name}", cases)
