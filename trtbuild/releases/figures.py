"""Accuracy, speed and size of two sides, with how far each loss can be trusted."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from trtbuild.recipe.schema import Recipe
from trtbuild.records import manifest
from trtbuild.records.diff import Figure
from trtbuild.releases.sides import GRAPH_FILES, Side
from trtbuild.releases.trial import Outcome
from trtbuild.validation import metrics

CLOSENESS = "closeness to the float model, dB"
LIMIT_DB = 3.0  # Twice the noise. Another seed moves a build by less.
LEAST_PAIRS = 4
_EXACT_DB = 40.0  # Past this a build is as good as its float model, and more is no gain.
_RECORDED_DOUBT_DB = 3.0
_SLOWER_PERCENT = 10.0
_RESAMPLES = 2000
_SHARES = ("top1", "top5", "map", "miou")  # Metrics that are a percentage of the samples, or vary no more than one.


def _figure(name: str, a: float, b: float, basis: str, loss: list[float], limit: float, unit: str) -> Figure:
    """`loss` is its best guess, and then its ends."""
    best, *interval = (round(float(each), 2) + 0.0 for each in loss)
    return Figure(name, round(a, 3), round(b, 3), basis, best, interval, limit, unit)


def shared(a: Collection[str], b: Collection[str]) -> list[str]:
    names = [name for name in a if name in b]
    return names if len(names) >= LEAST_PAIRS else []


def _closeness(a: Side, b: Side, outcome: Outcome) -> Figure:
    first, second = (each.noise for each in outcome.scores)
    if names := shared(first, second):
        noise = np.array([[each[name] for name in names] for each in (first, second)])
        draws = np.random.default_rng(0).integers(len(names), size=(_RESAMPLES, len(names)))
        whole, drawn = (-10 * np.log10(np.maximum(each.mean(axis=-1), 1e-15)) for each in (noise, noise[:, draws]))
        loss, losses = (np.subtract(*np.minimum(each, _EXACT_DB)) for each in (whole, drawn))
        return _figure(
            CLOSENESS, whole[0], whole[1], "paired", [loss, *np.quantile(losses, [0.025, 0.975])], LIMIT_DB, " dB"
        )
    was, now = a.verdict.quality_db, b.verdict.quality_db
    was, now = (a.verdict.sqnr_db, b.verdict.sqnr_db) if was is None or now is None else (was, now)
    if was is None or now is None:
        return Figure(CLOSENESS, was, now, "recorded")
    loss = min(was, _EXACT_DB) - min(now, _EXACT_DB)
    return _figure(
        CLOSENESS, was, now, "recorded", [loss, loss - _RECORDED_DOUBT_DB, loss + _RECORDED_DOUBT_DB], LIMIT_DB, " dB"
    )


def _limit(side: Side, metric: metrics.Metric) -> float:
    given = side.recipe.get("validation", {}).get("max_drop")
    return given if isinstance(given, int | float) else metric.limit


def _labelled(a: Side, b: Side, outcome: Outcome) -> Iterator[Figure]:
    first, second = (each.labelled for each in outcome.scores)
    was, now = a.verdict.metric, b.verdict.metric
    if (metric := outcome.metric) and (names := shared(first, second)):
        before, after = ([record for name in names for record in each[name]] for each in (first, second))
        found = metrics.evaluate(metric, before, after, None)[0]
        ends = [found.drop, *found.drop_interval]
        yield _figure(metric.name, found.float_model, found.built, "paired", ends, _limit(b, metric), metric.unit)
    elif was and now and was.name == now.name:
        plain = {"name": "any", "model": {"path": "any"}, "validation": {"metric": now.name, "decoder": "yolov8"}}
        metric = metrics.metric_for(Recipe.model_validate(plain), ["any"], (1, 1), None)
        loss = 100 * (now.built / was.built - 1) if now.less_is_better else was.built - now.built
        doubts = [(each.drop_interval[1] - each.drop_interval[0]) / 2 for each in (was, now)]
        if was.float_model != now.float_model and now.name in _SHARES:  # Other models, or other samples.
            counted = ((was.built, a.verdict.samples), (now.built, b.verdict.samples))
            doubts += [1.96 * math.sqrt(share * (100 - share) / max(count, 1)) for share, count in counted]
        elif not (
            a.provenance and b.provenance and a.provenance.samples["validation"] == b.provenance.samples["validation"]
        ):
            yield Figure(now.name, was.built, now.built, "recorded, on other samples")
            return
        doubt = math.hypot(*doubts)
        yield _figure(
            now.name,
            was.built,
            now.built,
            "recorded",
            [loss, loss - doubt, loss + doubt],
            _limit(b, metric),
            metric.unit,
        )
    elif known := was or now:
        yield Figure(known.name, known.built if was else None, None if was else known.built, "recorded")


def _speed(a: Side, b: Side) -> Iterator[Figure]:
    was, now = a.latency, b.latency
    if was and now and (was.gpu, was.shapes) == (now.gpu, now.shapes):
        ratios = (now.median_ms / was.median_ms, now.median_ms / was.p99_ms, now.p99_ms / was.median_ms)
        loss = [100 * (each - 1) for each in ratios]
        yield _figure("latency, ms", was.median_ms, now.median_ms, f"measured on {now.gpu}", loss, _SLOWER_PERCENT, "%")
    elif was or now:
        where = " and ".join(dict.fromkeys(each.gpu for each in (was, now) if each))
        yield Figure(
            "latency, ms", was.median_ms if was else None, now.median_ms if now else None, f"measured on {where}"
        )
    if a.speed or b.speed:
        basis = " and ".join(dict.fromkeys(f"{s.basis} for {s.runtime} on {s.gpu}" for s in (a.speed, b.speed) if s))
        yield Figure("time over FP16's", a.speed.ratio if a.speed else None, b.speed.ratio if b.speed else None, basis)


def of(a: Side, b: Side, outcome: Outcome) -> list[Figure]:
    found = [_closeness(a, b, outcome), *_labelled(a, b, outcome), *_speed(a, b)]
    found.append(Figure("INT8 share, %", round(100 * a.int8_share, 1), round(100 * b.int8_share, 1)))
    for title, names in (("graph, MB", GRAPH_FILES), ("engine, MB", [manifest.ENGINE])):
        was, now = (sum(each.sizes.get(name, 0) for name in names) / 1e6 or None for each in (a, b))
        found += [Figure(title, was, now)] if was or now else []
    return found


def unjudged(figure: Figure) -> Figure:
    return Figure(figure.name, figure.a, figure.b, figure.basis)
