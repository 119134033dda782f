"""Limits on an engine's error as plain numbers, for a device that has no NumPy to apply the gate with."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from trtbuild.device.agreement import Limit
from trtbuild.validation.comparison import Comparison, as_rows, batch_of
from trtbuild.validation.engine_check import UNORDERED_ALLOWANCE_DB, quantiles
from trtbuild.validation.without_samples import ROUNDING_DB, ROUNDING_POINTS, Expected


def limits_for(expected: Expected, unordered: Collection[str]) -> Iterator[Limit]:
    """Each group of channels must reach the gate's SQNR, or come near the simulation where that does not."""
    ordered, as_sets, first = Comparison(), Comparison(), expected.cases[0]
    for case, got in zip(expected.cases, expected.simulated, strict=True):
        ordered.add(case.truth, {name: got[name] for name in case.truth}, batch_of(case.feed), unordered=unordered)
        sets = [name for name in case.truth if name in unordered and got[name].dtype.kind == "f"]
        as_sets.add({n: quantiles(case.truth[n]) for n in sets}, {n: quantiles(got[n]) for n in sets}, 1)
    for name, output in (ordered.outputs | as_sets.outputs).items():
        is_set = name in unordered
        whole = Limit(output=name, part="", axis=None, channels=[], signal=0.0, noise=math.inf, is_unordered=is_set)
        if not output.is_float:
            yield whole | {"noise": 1 - output.equal / output.values + ROUNDING_POINTS / 100}
        least = expected.least - UNORDERED_ALLOWANCE_DB * is_set
        rank = as_rows(np.asarray(first.truth[name]), batch_of(first.feed)).ndim
        for group in output.groups():
            noise = max(group.signal * 10 ** (-least / 10), group.noise * 10 ** (ROUNDING_DB / 10))
            if group.axis is None:
                yield whole | {"signal": group.signal, "noise": noise}
            elif not is_set:
                axis, channels = group.axis - rank, group.channels.tolist()
                part = whole | {"part": f", in {group},", "axis": axis, "channels": channels}
                yield part | {"signal": group.signal, "noise": noise}
