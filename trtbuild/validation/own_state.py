"""Checking an engine with state over whole sequences, in which it is fed what it gave itself."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trtbuild.data.samples import Sample, SampleSet
from trtbuild.data.state import Loop
from trtbuild.records.interface import Feed
from trtbuild.records.manifest import Latency
from trtbuild.validation.engine_check import Case, Profile, Runs, cases_for


@dataclass(frozen=True)
class OnOwnState:
    """Runs the sequences in the place of the single calls that were taken from them, and then all other cases."""

    runner: Runs
    loop: Loop
    sequences: SampleSet
    truths: Callable[[Sample], list[Feed]]
    profiles: Sequence[Profile]
    outputs: Sequence[str]  # The engine's.

    def run(self, cases: Iterable[Case], see: Callable[[Case, Feed], None], measure: bool) -> Latency | None:
        given: dict[str, Feed] = {}  # The engine's last outputs. A case is seen before the next is drawn.

        def seen(case: Case, got: Feed) -> None:
            given["last"] = got
            see(case, got)

        def drawn() -> Iterator[Case]:
            for sequence in self.sequences.samples:
                yield from self._calls(sequence, lambda: given["last"])
            has_run = bool(given)  # Not if the engine takes only larger batches.
            yield from (replace(e, truth=self.loop.judged(e.truth)) for e in cases if e.label or not has_run)

        return self.runner.run(drawn(), seen, measure)

    def _calls(self, sequence: Sample, last: Callable[[], Feed]) -> Iterator[Case]:
        for index, (step, truth) in enumerate(zip(sequence.steps(), self.truths(sequence), strict=True)):
            feed = {**step, **(self.loop.after(last()) if index else self.loop.start(step))}
            pair = feed, {name: values for name, values in truth.items() if name in self.outputs}
            case = next(cases_for([lambda: pair], self.profiles, None), None)  # noqa: B023 (called at once)
            if case is None or case.feed is not feed:
                return
            yield case
