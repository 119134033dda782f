"""The verdict on a build, from its comparison with the float model."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trtbuild.records.roles import PLAIN
from trtbuild.records.verdict import OutputFigures, Verdict
from trtbuild.support.errors import listed
from trtbuild.validation.comparison import Comparison, Group, OutputComparison, decibels
from trtbuild.validation.measure import AT_LIMIT_DB, CEILING_DB, Loss, Measure

# A group of channels may be this much noisier than a whole output: rare classes' scores are exponentials of logits.
GROUP_ALLOWANCE_DB = 6.0
CHANNEL_ALLOWANCE_DB = 13.0  # One channel must keep more signal than noise, which a dead one does not.
LEAST_EQUAL = 0.95  # Of integer and boolean outputs.
# Class scores within this much of the gate must also keep this share of top classes.
CLASS_DOUBT_DB, LEAST_AGREEMENT = 12.0, 0.965
LEAST_CONFIDENCE_KEPT = 0.85
FEW_SAMPLES = 16
NOT_FINITE = "values that are NaN or infinite"


def wilson(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = (successes + z * z / 2) / (trials + z * z)
    half = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4) / (trials + z * z)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def allowance(group: Group) -> float:
    return 0.0 if group.axis is None else GROUP_ALLOWANCE_DB


def quality(comparison: Comparison, leading_offset: float) -> float:
    """One figure for recovery to raise: the lowest SQNR of any output or group, on the scale of whole outputs.

    Class scores count by their leading classes, less `leading_offset`, and other kinds by their own losses.
    """
    if not all(output.is_sound for output in comparison.outputs.values()):
        return -math.inf
    figures = [math.inf, *(loss.quality for measure in comparison.measures for loss in measure.losses())]
    figures += [figure for figure, _ in _drifts(comparison, 0)]
    for output in comparison.plain.values():
        if not output.is_float:
            figures.append(Loss("", 1 - output.equal / output.values, 1 - LEAST_EQUAL).quality)
        groups = [group.sqnr + allowance(group) for group in output.groups()]
        figures += [_leading_sqnr(output) - leading_offset] if output.classes.are_recognised else groups
    return min(figures)


def _drifts(comparison: Comparison, min_sqnr: float) -> Iterator[tuple[float, str]]:
    """Figures for the last calls of sequences, each with its fault. The signal is that of all calls."""
    if (late := comparison.late) is None:
        return
    for measure in late.measures:
        yield from ((loss.quality, f"{measure.name} {loss.fault(min_sqnr)}") for loss in measure.losses())
    for name, output in comparison.plain.items():
        if name in late.outputs and (own := next(late.outputs[name].groups(), None)):
            sqnr = decibels(next(output.groups()).signal, own.noise)
            yield sqnr, f"{name} is {sqnr:.1f} dB from the float model's, and needs {min_sqnr:g} (validation.min_sqnr)"


def _leading_sqnr(output: OutputComparison) -> float:
    return decibels(output.classes.signal, output.classes.noise)


def verdict_on(comparison: Comparison, min_sqnr: float) -> Verdict:
    plain, outputs = comparison.plain, comparison.outputs.items()
    by_name = {name: _figures(name, output) for name, output in outputs}
    faults = [f"{name} {fault}" for name, output in outputs for fault in _faults(output, min_sqnr, name not in plain)]
    for measure in comparison.measures:
        by_name |= {each.name: each for each in _of_measure(measure, by_name)}
        which = f"{listed(measure.role.outputs, 3)} ({measure.role.kind})"
        faults += [f"{which} {loss.fault(min_sqnr)}" for loss in measure.losses() if loss.quality < min_sqnr]
    drifts = (fault for figure, fault in _drifts(comparison, min_sqnr) if figure < min_sqnr)
    faults += [f"on its own state, in the last quarter of each sequence, {fault}" for fault in drifts]
    figures, notes = sorted(by_name.values(), key=lambda each: each.name not in plain and not each.measures), []
    if comparison.samples < FEW_SAMPLES:
        notes.append(
            f"Only {comparison.samples} samples were checked: too few to tell a small loss from none. Give more data."
        )
    for role in comparison.roles:
        if role.is_4_bit:
            notes.append(
                f"{listed(role.outputs, 3)}: 4-bit weights may have 4 times the usual KL divergence. "
                f"For the usual limits, with more layers in 8 bits, set validation.min_sqnr={AT_LIMIT_DB + 6:g}."
            )
        if role.kind not in PLAIN and role.outputs[0] in plain:
            notes.append(
                f"{listed(role.outputs, 3)}: judged as values, because the float model finds too little in these "
                f"samples to judge {role.kind} by. Give samples that hold more of what it looks for."
            )
    return Verdict(
        checked=True,
        passed=not faults,
        samples=comparison.samples,
        sqnr_db=min((each.sqnr_db for each in figures if each.sqnr_db is not None), default=None),
        agreement=min((each.agreement for each in figures if each.agreement is not None), default=None),
        outputs=figures,
        faults=faults,
        notes=notes,
        quality_db=round(float(np.clip(quality(comparison, 0), -CEILING_DB, CEILING_DB)), 2),
    )


def _of_measure(measure: Measure, figures: dict[str, OutputFigures]) -> Iterator[OutputFigures]:
    for name in measure.role.outputs:
        own = {key: float(value) for key, value in measure.figures().items()} if name == measure.name else {}
        base = figures.get(name, OutputFigures(name))
        yield replace(base, kind=measure.role.kind, measures=own, agreement=None, agreement_interval=None)


def _figures(name: str, output: OutputComparison) -> OutputFigures:
    if not output.is_float:
        return OutputFigures(name, agreement=round(100 * output.equal / output.values, 2))
    if not (groups := list(output.groups())):
        return OutputFigures(name)
    worst = min(groups[1:], key=lambda group: group.sqnr, default=None)
    same, total = sum(output.classes.same), len(output.classes.same)
    is_classes = output.classes.are_recognised
    return OutputFigures(
        name,
        round(groups[0].sqnr, 2),
        str(worst) if worst else None,
        round(worst.sqnr, 2) if worst else None,
        round(100 * same / total, 2) if total else None,
        [round(100 * end, 1) for end in wilson(same, total)] if total else None,
        round(_leading_sqnr(output), 2) if is_classes else None,
        "classes" if is_classes else "values",
        {"drift of confidence": round(float(np.diff(output.classes.confidences)[0]), 3)} if is_classes else {},
    )


def _faults(output: OutputComparison, min_sqnr: float, is_measured: bool) -> Iterator[str]:
    if output.wrong_shapes:
        yield f"has another shape than the float model's in {output.wrong_shapes} samples"
    if output.not_finite:
        yield f"has {output.not_finite:,} {NOT_FINITE}"
        return
    if is_measured:
        return
    if not output.is_float and wilson(output.equal, output.values)[1] < LEAST_EQUAL:
        yield f"equals the float model's in only {output.equal / output.values:.1%} of its values"
    if not (groups := list(output.groups())):
        return
    if (kept := output.variation_kept()) < 0.1:
        yield f"is constant: it no longer varies with the input ({kept:.1%} of the float model's spread)"
    elif output.classes.are_recognised:
        yield from _class_faults(output, min_sqnr)
    elif low := [group for group in groups if group.sqnr + allowance(group) < min_sqnr]:
        worst = min(low, key=lambda group: group.sqnr + allowance(group))
        needed = min_sqnr - allowance(worst)
        yield f"{worst} is {worst.sqnr:.1f} dB from the float model's, and needs {needed:g} (validation.min_sqnr)"
    elif dead := next(_dead_channels(output, groups, min(min_sqnr - CHANNEL_ALLOWANCE_DB, 2.0)), None):
        yield dead
    truth, got = np.mean(output.tops, axis=0)
    if groups[0].is_probability and truth > 0.05 and got < LEAST_CONFIDENCE_KEPT * truth:
        yield f"has squeezed confidences: the top score averages {got:.2f}, and the float model's {truth:.2f}"


def _class_faults(output: OutputComparison, min_sqnr: float) -> Iterator[str]:
    sqnr, classes = _leading_sqnr(output), output.classes
    agreement = min(classes.expected_agreement, wilson(sum(classes.same), len(classes.same))[1])
    if sqnr < min_sqnr:
        yield (
            f"is {sqnr:.1f} dB from the float model's in its leading classes, "
            f"and needs {min_sqnr:g} (validation.min_sqnr)"
        )
    elif sqnr < min_sqnr + CLASS_DOUBT_DB and agreement < LEAST_AGREEMENT:
        yield f"would keep the float model's top class in only about {agreement:.0%} of samples ({sqnr:.1f} dB)"
    truth, got = classes.confidences
    if not LEAST_CONFIDENCE_KEPT * truth <= got <= truth / LEAST_CONFIDENCE_KEPT and sqnr < min_sqnr + CLASS_DOUBT_DB:
        yield f"has confidences that drift: the top class averages {got:.2f}, and in the float model {truth:.2f}"


def _dead_channels(output: OutputComparison, groups: list[Group], least: float) -> Iterator[str]:
    """Channels that carry a fair share of their group's signal and have lost it. The group's mean would hide one."""
    for axis, sums in output.sums.items():
        if axis is None or sums.count < FEW_SAMPLES:
            continue
        signal, noise = output.channels(axis)
        for channels in [group.channels for group in groups if group.axis == axis] or [np.arange(len(signal))]:
            for channel in channels[signal[channels] > 0.05 * signal[channels].mean()]:
                if (sqnr := decibels(signal[channel], noise[channel])) < least:
                    yield f"has lost channel {channel} of axis {axis}: {sqnr:.1f} dB from the float model's"
