"""Every stage of a build, in order, with all that it reads: `stage(name, function, *arguments)`."""

from dataclasses import replace

from trtbuild.calibration.results import Needs
from trtbuild.data import shapes
from trtbuild.data.samples import Data, SampleSet
from trtbuild.pipeline import (
    calibration,
    data,
    engine,
    gate,
    onnx_file,
    planning,
    reporting,
    sequences,
    typed,
    verification,
)
from trtbuild.pipeline.bundles import Candidate, DataStages
from trtbuild.pipeline.calibration import Calibration
from trtbuild.pipeline.constraints import Constraints, needs_of
from trtbuild.pipeline.devices import Cpu, Devices, Gpu
from trtbuild.pipeline.libraries import Libraries
from trtbuild.pipeline.model import Model, Source, prepare, traits_of
from trtbuild.pipeline.planning import Goal, Planned
from trtbuild.pipeline.reference import FloatOutputs, Testbed, infer_roles
from trtbuild.pipeline.scoring import Scorer
from trtbuild.pipeline.stage import Known, Stage
from trtbuild.quantize.plan import Timing
from trtbuild.recipe.schema import Precisions, Recipe
from trtbuild.records.diagnosis import Diagnosis
from trtbuild.records.manifest import Manifest
from trtbuild.runtime import host
from trtbuild.support.content import File


class Chain:
    def __init__(self, recipe: Recipe, file: onnx_file.OnnxFile, timings: bytes = b"") -> None:
        context, opset = file.context, max(each.opset for each in recipe.precision.used)
        self.recipe, self.stage = recipe, context.stage
        self.source = Source(file, self.stage("model", onnx_file.interface_of, file), recipe)
        self.model = Model(self.source, self.stage("prepared", prepare, self.source, opset))
        self.traits = self.stage("traits", traits_of, self.model)
        self.libraries = Libraries(context, self.source, self.traits)
        self.gpu = Gpu(context, recipe, self.libraries)
        self.cpu = Cpu(context, self.model, self.gpu)
        self.tensorrt = engine.TensorRt(context, recipe, self.source, self.libraries, timings)

    def on(self, chosen: Data, devices: Devices) -> DataStages:
        chosen = sequences.unrolled(chosen, self.model, self.cpu)
        if self.source.interface.states:
            devices = replace(devices, failure="the model has state")
        recipe, interface, validation = self.recipe, self.source.interface, devices.place(chosen.validation)
        tried = data.for_search(chosen.calibration, interface, is_narrow := recipe.precision.is_default_in_blocks)
        search = devices.place(tried if recipe.searches else SampleSet())
        reference, sets = FloatOutputs(self.model, validation), (validation.samples, search.samples)
        roles = self.stage("roles", infer_roles, self.model, reference, sets, recipe.outputs, is_narrow)
        judged = gate.Gate(Testbed(validation, reference, roles), Scorer(reference, recipe), recipe.validation.min_sqnr)
        few = (chosen.calibration or chosen.validation).first(data.SAMPLES_FOR_STATISTICS)
        few = few if recipe.target.engine or recipe.validation.enabled else SampleSet()
        inputs = self.stage("inputs", data.describe_inputs, few, interface)
        return DataStages(chosen, devices, Testbed(search, reference, roles), judged, inputs)

    def samples_check(self, chosen: Data) -> Stage[bool]:
        chosen = sequences.unrolled(chosen, self.model, self.cpu)
        sets, profiles = [chosen.calibration, chosen.validation], shapes.profiles(self.recipe, self.source.interface)
        checks_scale = self.recipe.validation.enabled and self.recipe.validation.check_data
        return self.stage("data", data.check_samples, self.model, self.cpu, sets, profiles, checks_scale)

    def labels_check(self, on: DataStages) -> Stage[bool]:
        return self.stage("labels", data.check_labels, on.gate.scorer)

    def needs(self, precision: Precisions) -> tuple[Constraints, Stage[Needs]]:
        constraints = Constraints(self.model, precision, self.recipe.calibration)
        return constraints, self.stage("needs", needs_of, constraints)

    def calibration(self, on: DataStages, precision: Precisions, rtx_forms: bool = False) -> Calibration:
        (constraints, needs), workload = self.needs(precision), on.devices.place(on.data.calibration)
        statistics = tuning = rounding = None
        rtx_forms = rtx_forms and not precision.is_default_in_blocks
        if workload.samples and not precision.is_exact:
            statistics = self.stage("statistics", calibration.measure, self.model, needs.value.watch, workload)
        if statistics and self.recipe.recovery.enabled and (needs.value.int8_layers or needs.value.fp8_layers):
            tried = 0 if workload.samples.sequences else len(on.search.workload.samples)
            tuning = self.stage(
                "tuning", calibration.tune, self.model, needs.value, statistics, workload, rtx_forms, tried
            )
        if statistics and self.recipe.recovery.enabled and needs.value.in_blocks:
            unseen = on.search.workload.samples if precision.is_default_in_blocks else SampleSet()
            reads = (
                self.model,
                needs.value,
                statistics,
                tuning,
                replace(workload, samples=workload.samples.after(unseen)),
            )
            rounding = self.stage("rounding", calibration.round_in_blocks, *reads)
        return Calibration(constraints, needs, rtx_forms, statistics, tuning, rounding)

    def coverage(self, on: DataStages, found: Calibration) -> Stage[dict[str, str]] | Known[dict[str, str]]:
        workload = on.devices.place(on.data.calibration)
        if found.statistics is None:
            return Known({})
        return self.stage("coverage", data.unexercised, self.model, workload, found)

    @property
    def timing(self) -> Timing:
        return Timing(shapes.best_shapes(self.recipe, self.source.interface), self.recipe.target.compute_capability)

    def plan(self, found: Calibration, floated: dict[str, str], goal: Goal | None) -> Stage[Planned]:
        scales = self.stage("scales", calibration.choose_scales, found, self.recipe.algorithm)
        return self.stage("plan", planning.make_plan, found, scales, self.timing, floated, goal)

    def candidate(self, on: DataStages, planned: Stage[Planned], found: Calibration | None) -> Candidate:
        written = self.stage("graph", typed.write, self.model, planned, self.recipe.calibration.table_header)
        graph = typed.Typed(self.model, planned, written)
        estimates = self.stage("speed", planning.estimate, self.model, planned, found, self.timing)
        made = Candidate(graph, found, estimates, gate.unchecked(self.recipe.validation.enabled), Known(Diagnosis()))
        if not (on.data.validation and found):
            return made
        verdict = self.stage("validation", gate.judge, on.gate, graph)
        diagnosis = self.stage("diagnosis", gate.diagnose, on.gate.testbed, planned, verdict)
        is_exact = found.constraints.precision.is_exact
        return replace(made, verdict=verdict, diagnosis=made.diagnosis if is_exact else diagnosis)

    def engine(self, graph: typed.Typed, floating: str | None = None) -> Stage[engine.Built]:
        if floating:
            return self.stage("engine", engine.build_or_blame, self.tensorrt, graph, floating)
        written = graph.written.value
        return self.stage("engine", engine.build_as_given, self.tensorrt, written.files, written.pins)

    def verification(self, on: DataStages, graph: typed.Typed, built: File) -> Stage[verification.Verified]:
        reads = self.tensorrt, built, graph, on.gate, self.traits, str(host.gpu()), self.recipe.target.measure
        return self.stage("verification", verification.verify, *reads)

    def kept_samples(self, on: DataStages) -> Stage[File]:
        few = on.data.validation.first(self.recipe.validation.keep_samples)
        return self.stage("kept", verification.keep_samples, on.gate.testbed.reference, few)

    def report(self, on: DataStages, candidate: Candidate, record: Manifest) -> Stage[File]:
        count = self.recipe.validation.keep_samples
        samples = on.data.calibration.first(count), on.gate.testbed if count else None, count
        return self.stage("report", reporting.page, record, candidate.typed, candidate.calibration, *samples)
