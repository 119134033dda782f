"""The stages that make a plan, and estimate its speed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trtbuild.calibration.results import Scales
from trtbuild.pipeline.calibration import Calibration
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.reference import Testbed
from trtbuild.pipeline.stage import Stage
from trtbuild.quantize.plan import Plan, Timing
from trtbuild.records.diagnosis import Diagnosis
from trtbuild.support.errors import listed

if TYPE_CHECKING:
    from trtbuild.recovery.planner import Planner


@dataclass(frozen=True)
class Planned:
    plan: Plan
    macs: dict[str, int]
    notes: list[str] = field(default_factory=list)
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Goal:
    """What recovery's search aims at."""

    testbed: Testbed
    min_sqnr: float
    max_slowdown: float
    effort: int  # How many plans the gate has failed.


def planner_for(calibration: Calibration, scales: Scales, timing: Timing) -> "Planner":
    from trtbuild.recovery.planner import Planner

    asked, tuning = calibration.constraints, calibration.tuning.value if calibration.tuning else None
    found = calibration.needs.value, scales, tuning, calibration.measured()
    rounding = calibration.rounding.value if calibration.rounding else {}
    return Planner(asked.model.network, asked.precision, asked.pins, *found, timing, calibration.rtx_forms, rounding)


def make_plan(
    calibration: Calibration, scales: Stage[Scales], timing: Timing, floated: Mapping[str, str], goal: Goal | None
) -> Planned:
    """`floated` are layers that must not be quantized, each with the reason."""
    from trtbuild.recovery import mixed_precision, widening
    from trtbuild.recovery.moves import Choices

    planner, floating = planner_for(calibration, scales.value, timing), calibration.constraints.precision.floating
    demotions, notes = {name: (floating, reason) for name, reason in floated.items()}, list(scales.value.notes)
    for reason in dict.fromkeys(floated.values()):
        notes.append(f"Back in float: {listed([name for name in floated if floated[name] == reason], 4)} ({reason}).")
    if goal is None:
        return Planned(planner.plan(demotions), planner.macs, notes)

    def plan_with(choices: Choices) -> Plan:
        return planner.plan(choices.demotions | demotions, choices.multiplied, choices.widened)

    if planner.precision.is_default_in_blocks:
        widened = widening.Widening(goal.testbed.simulator(), plan_with, floating, goal.min_sqnr, goal.effort).run()
        return Planned(widened.plan, planner.macs, notes, widened.diagnosis)
    simulator = goal.testbed.simulator(planner.tuning.outputs if planner.tuning else None)
    recovered = mixed_precision.Search(
        simulator=simulator if goal.effort else simulator.on_few(),
        plan_with=plan_with,
        macs=planner.macs,
        costs=planner.costs,
        gains=planner.tuning.gains if planner.tuning else {},
        max_slowdown=goal.max_slowdown,
        floating=floating,
        min_sqnr=goal.min_sqnr,
        effort=goal.effort,
    ).run()
    return Planned(recovered.plan, planner.macs, notes, recovered.diagnosis)


def estimate(model: Model, planned: Stage[Planned], calibration: Calibration | None, timing: Timing) -> list[float]:
    """The plan's time over its FP16 twin's, in full TensorRT and in TensorRT-RTX."""
    from trtbuild.quantize import speed

    seen = measured.shapes if calibration and (measured := calibration.measured()) else {}
    return list(speed.ratios(model.network, planned.value.plan, timing, seen))
