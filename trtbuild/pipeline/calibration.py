"""The stages from samples to scales."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trtbuild.calibration import algorithms
from trtbuild.calibration.results import Needs, Scales
from trtbuild.calibration.statistics import PASSING, Observation, Statistics, Watch, merge
from trtbuild.data.samples import Sample
from trtbuild.formats import FORMATS
from trtbuild.pipeline.constraints import Constraints
from trtbuild.pipeline.devices import Cpu, Workload
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.per_sample import PerSample, room_for
from trtbuild.pipeline.stage import Stage
from trtbuild.recipe.schema import Algorithm
from trtbuild.recovery.results import Rounding, Tuning

_SURVEYED_BESIDE_GPU = 128  # Samples.


@dataclass(frozen=True)
class Calibration:
    """All that the samples tell, for a recipe in one precision and for any algorithm."""

    constraints: Constraints
    needs: Stage[Needs]
    rtx_forms: bool  # Whether layers are wanted as TensorRT-RTX fuses them.
    statistics: Stage[Statistics] | None
    tuning: Stage[Tuning] | None
    rounding: Stage[Rounding] | None  # Of the weights in blocks.

    def measured(self) -> Statistics | None:
        """The statistics of the graph that is built: after smoothing, if there is any."""
        if self.tuning:
            return self.tuning.value.statistics
        return self.statistics.value if self.statistics else None


def _observations(model: Model, watch: Watch, cpu: Cpu) -> PerSample[Observation]:
    def prepare() -> Callable[[Sample], Observation]:
        from trtbuild.calibration.observe import Recorder, executor_for

        executor = executor_for(model.network, watch, cpu.references)

        def observe(sample: Sample) -> Observation:
            executor.run(sample.load(), recorder := Recorder(watch, sample.where))
            return recorder.observation()

        return observe

    return PerSample(model.source, "observations", Observation, [model, cpu, watch], prepare)


def measure(model: Model, watch: Watch, workload: Workload) -> Statistics:
    from trtbuild.calibration.skips import with_passing
    from trtbuild.graph.network import Network

    if workload.gpu:
        observed = Network(with_passing(model.network, model.network.graph), model.network.plugins)
        return workload.gpu.statistics(observed, watch, workload.samples)
    return merge(watch, _observations(model, watch, workload.cpu).values(workload.samples, "Calibrating"))


def tune(
    model: Model, needs: Needs, statistics: Stage[Statistics], workload: Workload, one_scale: bool, tried: int
) -> Tuning:
    """On the CPU its pass finds the statistics too, so they cost no second one. The search tries `tried` samples."""
    from trtbuild.recovery import survey, tuning

    cpu, samples, keep = workload.cpu, workload.samples, None
    if workload.gpu:
        _, samples = statistics.value, samples.first(_SURVEYED_BESIDE_GPU)
    elif (observations := _observations(model, needs.watch, cpu)).missing(samples):
        keep = partial(observations.offer, samples)
    found = survey.take(model.network, needs, samples, cpu.references, cpu.workers, keep, tried, room_for(model.source))
    return tuning.tune(model.network, needs, statistics.value, found, cpu.workers, one_scale)


def round_in_blocks(
    model: Model, needs: Needs, statistics: Stage[Statistics], tuning: Stage[Tuning] | None, workload: Workload
) -> Rounding:
    from trtbuild.graph.network import Network
    from trtbuild.quantize import weights
    from trtbuild.recovery import block_rounding

    network, cpu = model.network, workload.cpu
    if tuning:
        network = Network(weights.rescaled(network.graph, tuning.value.rescales), network.plugins)
    shapes = statistics.value.shapes
    return block_rounding.round_in_blocks(
        network, needs.in_blocks, shapes, workload.samples, cpu.references, cpu.workers
    )


def _ranges(calibration: Calibration) -> dict[str, float] | None:
    from trtbuild.quantize import ranges

    if calibration.statistics is None:
        return None
    network, peaks = calibration.constraints.model.network, calibration.statistics.value.peaks
    if tuning := calibration.tuning:
        rescaled = [each.node for each in tuning.value.rescales]
        peaks = ranges.before_rescaling(network, peaks, rescaled) | tuning.value.statistics.peaks
    return ranges.all_ranges(network, peaks)


def choose_scales(calibration: Calibration, default: Algorithm) -> Scales:
    """Each source overrules the one before: the measured peak, the algorithm, the table, an override."""
    constraints, measured, peaks = calibration.constraints, calibration.measured(), _ranges(calibration)
    settings, match, precision = constraints.pins.tensors, constraints.match, constraints.precision
    if not precision.quantizes:
        return Scales({}, {}, [], peaks, [])
    if default.name == "auto" and precision.is_default_quantized and not FORMATS[precision.default].is_integer:
        default = Algorithm(name="minmax")  # A float's steps grow with the value, so clipping gains nothing.

    def algorithm(tensor: str) -> Algorithm:
        return setting if isinstance(setting := settings.get(tensor), Algorithm) else default

    weights = constraints.model.network.graph.weights
    imported = {name: scale for name, scale in match.scales.items() if name not in weights} if match else {}
    scales = {name: algorithms.scale_of_range(peak) for name, peak in (peaks or {}).items()} | imported
    seen = measured.histograms if measured else {}
    histograms = {name: each for name, each in seen.items() if name not in imported or name in settings}
    for name, each in histograms.items():
        measured_part = histograms.get(name + PASSING, each) if algorithm(name).name == "auto" else each
        scales[name] = algorithms.choose_scale(measured_part, algorithm(name))
    fixed = {name: algorithms.scale_of_range(limit) for name, limit in settings.items() if isinstance(limit, float)}
    multiplied = calibration.tuning.value.multiplied if calibration.tuning else {}
    return Scales(
        scales=scales | fixed,
        multiplied={name: algorithms.choose_scale(each, algorithm(name)) for name, each in multiplied.items()},
        automatic=[name for name in histograms if algorithm(name).name == "auto" and name not in fixed],
        ranges=peaks,
        notes=constraints.table_notes(calibration.needs.value.scaled),
    )
