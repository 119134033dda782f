"""What a build's graph really gives, found by running it on made-up inputs. Exporters often declare something else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from trtbuild.deploy import truths
from trtbuild.deploy.bundle import Bundle
from trtbuild.graph.executor import Executor
from trtbuild.graph.simulate import float_twin
from trtbuild.records.input_statistics import made_up_feeds
from trtbuild.records.interface import Feed
from trtbuild.support.errors import InputError

Shapes = Mapping[str, Sequence[int]]  # Of the dynamic inputs.


class Unrunnable(Exception):
    """Its text says why. An export then claims less."""


@contextmanager
def _as_unrunnable() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Unrunnable(str(error).splitlines()[0].rstrip(".")) from error


class Probe:
    """Runs the graph in float, and none of the recipe's code."""

    def __init__(self, bundle: Bundle) -> None:
        self._record = bundle.record
        if isinstance(references := truths.references(bundle.record), str):
            raise Unrunnable("an export does not run the recipe's plugins")
        with _as_unrunnable():
            self._executor = Executor(float_twin(bundle.typed), references)

    def feeds(self, shapes: Shapes, count: int = 1) -> list[Feed]:
        ports = self._record.inputs
        if shapeless := [port.name for port in ports if port.is_dynamic and port.name not in shapes]:
            raise Unrunnable(f"the recipe has no inputs.{shapeless[0]}.shape")
        profile = {name: [shape] * 3 for name, shape in shapes.items()}
        return made_up_feeds(ports, profile, self._record.input_statistics, count)

    def run(self, feed: Feed) -> Feed:
        with _as_unrunnable():
            return self._executor.run(feed)
