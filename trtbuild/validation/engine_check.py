"""Applying the gate to an engine's own outputs, at the smallest, best and largest shapes of each profile."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trtbuild.records.diagnosis import Diagnosis, PartError
from trtbuild.records.interface import Feed
from trtbuild.records.manifest import Latency
from trtbuild.records.roles import Role
from trtbuild.records.verdict import Verdict
from trtbuild.runtime import worker
from trtbuild.runtime.loaded import Loaded, times_by_node
from trtbuild.support import progress
from trtbuild.support.content import File
from trtbuild.support.errors import AccuracyError, EngineError
from trtbuild.validation import gate
from trtbuild.validation.comparison import Comparison, batch_of, decibels

Profile = Mapping[str, Sequence[Sequence[int]]]  # Input to (min, opt, max).
Pair = tuple[Feed, Feed]  # A call, and the float model's outputs for it.

# Outputs of NMS and the like are compared as sorted values, and which boxes make the cut is noisy.
UNORDERED_ALLOWANCE_DB = 12.0
SHAPE_ALLOWANCE_DB = 3.0  # Each extreme shape is judged on few samples, cut or repeated to fit.
_SAMPLES_A_SHAPE = 16


@dataclass(frozen=True)
class Case:
    label: str  # Cases with one label are judged together.
    profile: int
    feed: Feed
    truth: Feed
    is_best: bool = False


class Runs(Protocol):
    def run(self, cases: Iterable[Case], see: Callable[[Case, Feed], None], measure: bool) -> Latency | None: ...


@dataclass(frozen=True)
class Runner:
    """An engine, and what a process needs to load it."""

    engine: File
    runtime: str
    gpu: str
    plugins: Sequence[Mapping[str, Any]] = ()
    python_path: Sequence[str] = ()
    python: worker.Python = ()
    trusted: bool = True  # Whether the engine may run code of its own.

    def run(self, cases: Iterable[Case], see: Callable[[Case, Feed], None], measure: bool) -> Latency | None:
        """Each case is seen before the next is drawn. The first at a profile's best shape is timed, or the first."""
        timed: Case | None = None
        with progress.task("Running the engine"), worker.Session(self.python) as session:
            session.start(self.runtime, self.plugins, self.python_path)
            engine = Loaded(session, self.engine.joined(), trusted=self.trusted)
            for case in cases:
                _require_ports(engine, case)
                see(case, engine.run(case.feed, case.profile))
                timed = case if timed is None or (case.is_best and not timed.is_best) else timed
            if timed is None:
                raise EngineError(
                    "No sample fits the engine's shape profiles, so it cannot be checked. Check `inputs`."
                )
            if not measure:
                return None
            engine.run(timed.feed, timed.profile)
            times, shapes = engine.latency(), {name: list(value.shape) for name, value in timed.feed.items()}
            rate = round(1000 * batch_of(timed.feed) / times["median_ms"], 1)
            return Latency(self.gpu, shapes, samples_per_second=rate, layers_ms=times_by_node(engine.layers()), **times)


def _require_ports(engine: Loaded, case: Case) -> None:
    faults = [f"takes an input {name!r}" for name in engine.inputs if name not in case.feed]
    if faults := faults + [f"has no output {name!r}" for name in case.truth if name not in engine.outputs]:
        raise AccuracyError(f"The engine is not this model's: it {', and '.join(faults)}.")


def cases_for(
    pairs: Sequence[Callable[[], Pair]],
    profiles: Sequence[Profile],
    reference: Callable[[list[Feed]], list[Feed]] | None,
) -> Iterator[Case]:
    """Every sample as it is, then each profile's three shapes. Without `reference`, only the batch size can vary."""
    has_fitted = False
    for load in pairs:
        feed, truth = load()
        fitting = (index for index, profile in enumerate(profiles or [{}]) if _fits(feed, profile))
        if (index := next(fitting, None)) is not None:
            has_fitted = True
            yield Case("", index, feed, truth)
    if profiles and not has_fitted:  # They are single samples, and the engine takes only larger batches.
        shapes = {name: tuple(best) for name, (_, best, _) in profiles[0].items()}
        step = max(next(iter(shapes.values()))[0], 1)
        for start in range(0, len(pairs), step):
            group = [load() for load in pairs[start : start + step]]
            yield from (Case("", 0, *pair) for pair in _at_shapes(group, shapes, reference))
    loaded = (load() for load in pairs[:_SAMPLES_A_SHAPE])
    few = [pair for pair in loaded if all(each.size for each in pair[0].values())]  # Nothing repeats an empty cache.
    for index, profile in enumerate(profiles if few else ()):
        distinct = {
            str(shapes): shapes for which in (1, 0, 2) for shapes in [{n: tuple(r[which]) for n, r in profile.items()}]
        }
        for order, shapes in enumerate(distinct.values()):
            label = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            yield from (Case(label, index, *pair, is_best=not order) for pair in _at_shapes(few, shapes, reference))


def _fits(feed: Feed, profile: Profile) -> bool:
    axes = (zip(low, feed[name].shape, high, strict=True) for name, (low, _, high) in profile.items())
    return all(least <= size <= most for each in axes for least, size, most in each)


def _at_shapes(
    pairs: list[Pair], shapes: Mapping[str, tuple[int, ...]], reference: Callable[[list[Feed]], list[Feed]] | None
) -> list[Pair]:
    own, batch = batch_of(pairs[0][0]), next(iter(shapes.values()))[0]
    count = max(-(-batch // own), 1)
    groups = [[pairs[(start + i) % len(pairs)] for i in range(count)] for start in range(0, len(pairs), count)]
    feeds = [
        {name: _joined([feed[name] for feed, _ in group], shapes.get(name)) for name in group[0][0]} for group in groups
    ]
    is_batch = own in (1, batch)  # A longer first axis may count time steps, whose outputs cannot be cut or joined.
    only_batch_differs = (
        is_batch
        and shapes.keys() == pairs[0][0].keys()
        and all(
            all(shapes[name] == (batch, *value.shape[1:]) and len(value) == own for name, value in feed.items())
            and all(
                value.shape[:1] == (own,) and value.shape == pairs[0][1][name].shape for name, value in truth.items()
            )
            for feed, truth in pairs
        )
    )
    if only_batch_differs:
        truths: list[Feed] = [
            {name: np.concatenate([t[name] for _, t in group])[:batch] for name in group[0][1]} for group in groups
        ]
        return list(zip(feeds, truths, strict=True))
    return list(zip(feeds, reference(list(feeds)), strict=True)) if reference else []


def _joined(values: list[np.ndarray], shape: tuple[int, ...] | None) -> np.ndarray:
    """`values` along the first axis, each cut or repeated along the others, to make `shape`."""
    if shape is None:
        return values[0]
    fitted = []
    for value in values:
        tiled = (np.arange(size) % have for size, have in zip(shape[1:], value.shape[1:], strict=True))
        fitted.append(value[np.ix_(range(len(value)), *tiled)])
    joined = np.concatenate(fitted)
    return joined[np.arange(shape[0]) % len(joined)]


def check(
    runner: Runs,
    cases: Iterable[Case],
    unordered: Collection[str],
    min_sqnr: float,
    measure: bool,
    judge: Callable[[Comparison, float], Verdict] = gate.verdict_on,
    roles: Sequence[Role] = (),
) -> tuple[Verdict, Latency | None]:
    ordered: dict[str, Comparison] = {}
    sorted_values = Comparison()

    def see(case: Case, got: Feed) -> None:
        batch = batch_of(case.feed)
        known = {name: value for name, value in got.items() if name in case.truth}
        ordered.setdefault(case.label, Comparison(roles)).add(case.truth, known, batch, case.feed, unordered)
        sets = [name for name in known if name in unordered and known[name].dtype.kind == "f"]
        sorted_values.add({n: quantiles(case.truth[n]) for n in sets}, {n: quantiles(known[n]) for n in sets}, 1)

    latency = runner.run(cases, see, measure)
    verdicts = {label: judge(each, min_sqnr - SHAPE_ALLOWANCE_DB * bool(label)) for label, each in ordered.items()}
    faults = [
        f"{fault}{f' at {label}' if label else ''}" for label, verdict in verdicts.items() for fault in verdict.faults
    ]
    as_sets = judge(sorted_values, min_sqnr - UNORDERED_ALLOWANCE_DB)
    faults += [f"{fault} (its values compared in sorted order)" for fault in as_sets.faults]
    main = next(iter(verdicts.values()))
    if not main.outputs and not as_sets.outputs:
        return Verdict(checked=False, notes=["The engine ran, but none of its outputs has a float reference."]), latency
    notes = [f"Checked also at {label}." for label in verdicts if label]
    outputs = main.outputs + [each for each in as_sets.outputs if all(each.name != one.name for one in main.outputs)]
    return dataclasses.replace(main, passed=not faults, faults=faults, outputs=outputs, notes=notes), latency


def quantiles(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return np.zeros(33, np.float32)
    return np.quantile(values.astype(np.float32), np.linspace(0, 1, 33)).astype(np.float32)


def departures(layers: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Diagnosis:
    """From each layer's simulated and found output. Its cost is the noise that it adds to that of those before."""
    parts, worst = [], 0.0
    for name, (expected, found) in layers.items():
        with np.errstate(all="ignore"):
            error = found - expected.astype(np.float32)
            signal, noise = (float(np.square(each, dtype=np.float64).sum()) for each in (expected, error))
        sqnr = round(decibels(signal, noise), 1)
        relative = min(10 ** (-sqnr / 10), 1.0)
        parts.append(PartError([name], max(relative - worst, 0.0), sqnr, sqnr))
        worst = max(worst, relative)
    return Diagnosis(parts, 1)
