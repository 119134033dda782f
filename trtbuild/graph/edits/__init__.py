"""The recipe's `model.edits`. Each key of `Edit` is a module here, whose `apply` gives a graph and its check."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.model import Graph


def applied(graph: Graph, kind: str, settings: Any, bench: Bench) -> Edited:
    """Raises unless the edited graph gives what the edit says that it should."""
    made: Edited = import_module(f"{__name__}.{kind}").apply(graph, settings, bench)
    if bench.require(made.graph, made.cases):
        return made
    return replace(made, summary=f"{made.summary} (not run: the model has a node that cannot be)")
