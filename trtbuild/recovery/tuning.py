"""The part of recovery that costs no inference time: SmoothQuant, GPTQ and bias correction."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from trtbuild.calibration import algorithms
from trtbuild.calibration.results import Needs
from trtbuild.calibration.statistics import Histogram, Statistics
from trtbuild.formats import FP8, INT8, NumberFormat
from trtbuild.graph.layers import Layer, bias_site
from trtbuild.graph.model import Graph
from trtbuild.graph.network import Network
from trtbuild.graph.passes import unsigned
from trtbuild.quantize import weights
from trtbuild.quantize.plan import Choice, Multiplier, Tuned
from trtbuild.quantize.rectified import unsigned_tensors
from trtbuild.quantize.regions import Regions
from trtbuild.recipe.schema import Algorithm
from trtbuild.recovery import bias_correction, gptq, smoothed, smoothquant
from trtbuild.recovery.results import Rounded, Tuning
from trtbuild.recovery.rows import by_column
from trtbuild.recovery.survey import SKETCHED, Survey, row_key
from trtbuild.support import parallel


@dataclass(frozen=True)
class _Form:
    """One way in which a layer may be written."""

    layer: Layer
    number: NumberFormat
    multiplier: Multiplier | None
    steps: list[float]  # Those that its input may get.
    one_scale: bool


def tune(
    network: Network, needs: Needs, measured: Statistics, survey: Survey, workers: int, one_scale: bool = False
) -> Tuning:
    """Tune the INT8 and FP8 layers. The result suits any algorithm.

    With `one_scale` a weight has a single scale where its channels allow. FP8 is not smoothed: its steps grow with
    the values.
    """
    quantized = set(needs.int8_layers)
    layers_alone = {name: Choice(INT8.name, "", [1 - network.layers[name].weight_index]) for name in quantized}
    choices = (regions := Regions(network)).completed(layers_alone, (), measured.histograms, set(needs.fixed))
    rectified = unsigned_tensors(network, choices)
    smoothing = smoothquant.smooth(network, survey.families, measured.channels, quantized, rectified, workers)
    graph = weights.rescaled(network.graph, smoothing.rescales)
    after, multiplied = _after(smoothing, measured, survey, workers)
    found = Network(graph, network.plugins).layers.values()
    wanted = {each.name for each in survey.layers if measured.peaks.get(each.activation) != 0}
    layers = sorted((each for each in found if each.name in wanted), key=lambda each: -each.depth * each.outputs)

    centred = {name for name, each in smoothing.multipliers.items() if each.offsets is not None}
    repadded = {each.activation for each in layers if each.is_padded} & centred
    gains = {n: gain for n, gain in smoothing.gains.items() if n in repadded or not network.takes_in_quantizer(n)}
    own = {name: algorithms.choose_scale(each, Algorithm()) for name, each in after.histograms.items()}
    other = regions.shared(choices, own) | {name: unsigned.step_of(own[name]) for name in rectified}
    tasks: dict[tuple[Hashable, int], list[_Form]] = {}
    for layer in layers:
        tensor, forms = layer.activation, tasks.setdefault((row_key(layer), layer.groups), [])
        if layer.name not in quantized:
            forms.append(_Form(layer, FP8, None, [], one_scale and layer.is_product))
            continue
        if tensor in multiplied:
            step = algorithms.choose_scale(multiplied[tensor], Algorithm())
            forms.append(_Form(layer, INT8, smoothing.multipliers[tensor], [step], one_scale))
        if tensor in gains or tensor not in multiplied:
            steps = list(dict.fromkeys([own[tensor], other.get(tensor, own[tensor])]))
            forms.append(_Form(layer, INT8, None, steps, one_scale))

    @cache
    def room(_thread: int) -> np.ndarray:
        """Fresh memory for each layer would cost more than filling it."""
        return np.empty(max(each.size for each in survey.rows.values()), np.float32)

    def tune_forms(forms: list[_Form]) -> list[tuple[str, Rounded]]:
        rows = survey.rows[row_key(forms[0].layer)].floats(room=room(threading.get_ident()))
        return _tune_readers(graph, forms, rows, smoothing.folded.get(forms[0].layer.activation))

    with threadpool_limits(1):  # Sums must not depend on the number of threads.
        done = parallel.ordered_map(tune_forms, list(tasks.values()), workers, "Rounding weights")
        results = [each for readers in done for each in readers]
    plain, smooth = ({name: each for name, each in results if each.tuned.multiplied == kind} for kind in (False, True))
    return Tuning(smoothing.rescales, smoothing.multipliers, multiplied, gains, plain, smooth, after, survey.outputs)


def _after(
    smoothing: smoothquant.Smoothing, measured: Statistics, survey: Survey, workers: int
) -> tuple[Statistics, dict[str, Histogram]]:
    """The statistics of the graph with its smoothing folded in, and the histogram after each multiplier."""
    channels, changes = measured.channels | survey.channels, smoothing.folded | smoothing.multipliers

    def histogram(name: str) -> Histogram:
        return smoothed.histogram(survey.sketches[name].floats(2 * SKETCHED)[..., 0], channels[name], changes[name])

    sketched = [name for name in changes if name in survey.sketches]
    found = dict(zip(sketched, parallel.ordered_map(histogram, sketched, workers), strict=True))
    multiplied = {name: found.pop(name) for name in smoothing.multipliers}
    peaks = {
        n: float(smoothed.extremes(channels[n], each).max()) for n, each in smoothing.folded.items() if n in channels
    }
    return Statistics(measured.peaks | peaks, measured.histograms | found, {}, measured.shapes), multiplied


def _tune_readers(
    graph: Graph, forms: list[_Form], rows: np.ndarray, folded: Multiplier | None
) -> list[tuple[str, Rounded]]:
    """The layers of `forms` all multiply `rows`, which are from before any smoothing, and so share most of the work."""
    first = forms[0].layer
    rows = rows.reshape(-1, first.groups, first.depth)
    mean = rows.mean(axis=0)
    rows -= mean
    products = gptq.Products.of(rows, first.taps)

    def columns(is_multiplied: bool) -> tuple[np.ndarray, np.ndarray]:
        return by_column(first, next(each.multiplier for each in forms if each.multiplier) if is_multiplied else folded)

    @cache
    def feedbacks(is_multiplied: bool, has_bias: bool) -> list[gptq.Feedback]:
        """Where a bias takes up the mean error, rounding need only mind the variation."""
        return products.feedbacks(columns(is_multiplied)[0], None if has_bias else mean)

    @cache
    def drift(is_multiplied: bool, step: float, top: int) -> np.ndarray:
        factors, offsets = columns(is_multiplied)
        return bias_correction.drift(rows, factors, mean * factors + offsets, step, top)

    def rounded(form: _Form) -> Rounded:
        layer, number, is_multiplied = form.layer, form.number, form.multiplier is not None
        weight, site = weights.multiplied(graph, layer, form.multiplier), bias_site(graph, layer)
        scales = weights.channel_scales(layer, weight, number)
        scales = np.asarray(scales.max()) if form.one_scale and weights.suits_one_scale(scales) else scales
        exact = layer.as_matrix(weight / layer.along_outputs(scales))
        codes = gptq.compensated_codes(exact, feedbacks(is_multiplied, bool(site)), number)
        bias, shifts = None, list[np.ndarray]()
        if site:
            values = codes if number.is_integer else weights.from_stored(codes, number).astype(np.float32)
            drifts = [drift(is_multiplied, s, 127 if s >= form.steps[0] else unsigned.LEVELS) for s in form.steps]
            factors, offsets = columns(is_multiplied)
            bias, shifts = bias_correction.shifts(site, exact, values, scales, mean * factors, offsets, drifts)
        return Rounded(Tuned(layer.from_matrix(codes), scales, bias, is_multiplied), form.steps, shifts)

    return [(form.layer.name, rounded(form)) for form in forms]
