"""The stages that judge a typed graph: the gate's verdict, and the layers that cost the most."""

from dataclasses import dataclass, replace

from trtbuild.pipeline.planning import Planned
from trtbuild.pipeline.reference import Testbed
from trtbuild.pipeline.scoring import Scorer
from trtbuild.pipeline.stage import Known, Stage
from trtbuild.pipeline.typed import Typed
from trtbuild.records.diagnosis import Diagnosis
from trtbuild.records.verdict import Verdict

_DIAGNOSIS_PASSES = {True: 32, False: 200}  # By whether the gate passed.


@dataclass(frozen=True)
class Gate:
    testbed: Testbed
    scorer: Scorer
    min_sqnr: float


def unchecked(is_enabled: bool) -> Known[Verdict]:
    why = "the recipe gives no data" if is_enabled else "validation.enabled is false"
    return Known(
        Verdict(checked=False, notes=[f"UNCHECKED: nothing was compared with the source model, because {why}."])
    )


def judge(gate: Gate, typed: Typed) -> Verdict:
    from trtbuild.validation.comparison import Comparison, batch_of
    from trtbuild.validation.gate import verdict_on

    simulator, scorer, graph = gate.testbed.simulator(), gate.scorer, typed.graph()
    comparison, has_selections, scores = Comparison(simulator.roles), bool(simulator.network.chosen), []
    if simulator.samples.sequences:
        return verdict_on(
            replace(simulator.compare(graph, "Checking accuracy"), samples=simulator.samples.count), gate.min_sqnr
        )
    for index, (truth, got, feed) in enumerate(simulator.outputs(graph, "Checking accuracy")):
        comparison.add(truth, got, batch_of(feed), feed)
        scores += scorer.reduced(got, index) if scorer.metric and not has_selections else []
    comparison.samples = simulator.samples.count
    verdict = verdict_on(comparison, gate.min_sqnr)
    if scorer.metric is None:
        return verdict
    if has_selections:  # The metric must see the build's own choices.
        for index, (_, got, _) in enumerate(simulator.outputs(graph, "Scoring", guided=False)):
            scores += scorer.reduced(got, index)
    return scorer.added_to(verdict, scores)


def diagnose(testbed: Testbed, planned: Stage[Planned], verdict: Stage[Verdict]) -> Diagnosis:
    """Recovery's own ranking where there is one and the gate passed; otherwise one of this very plan."""
    from trtbuild.recovery.sensitivity import Sensitivity

    plan, own, passed = planned.value.plan, planned.value.diagnosis, bool(verdict.value.passed)
    if own and (passed or not any(choice.quantized for choice in plan.layers.values())):
        return own
    simulator = testbed.simulator()
    return Sensitivity(simulator).of(plan, simulator.signals(), _DIAGNOSIS_PASSES[passed])
