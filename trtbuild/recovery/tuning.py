"""The part of recovery that costs no inference time: SmoothQuant, GPTQ and bias correction."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper
from threadpoolctl import threadpool_limits

from trtbuild.calibration import algorithms, skips, statistics
from trtbuild.calibration.observe import Recorder
from trtbuild.calibration.results import Needs
from trtbuild.calibration.statistics import Observation, Statistics, Watch
from trtbuild.data.samples import SampleSet
from trtbuild.formats import FP8, INT8, NumberFormat
from trtbuild.graph.executor import Executor, Values
from trtbuild.graph.layers import Layer
from trtbuild.graph.model import Graph
from trtbuild.graph.names import Namer
from trtbuild.graph.network import Network
from trtbuild.graph.passes import unsigned
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.quantize import weights
from trtbuild.quantize.plan import Choice, Multiplier, Tuned
from trtbuild.quantize.rectified import unsigned_tensors
from trtbuild.quantize.regions import Regions
from trtbuild.recipe.schema import Algorithm
from trtbuild.recovery import gptq, smoothquant
from trtbuild.recovery.bias_correction import BiasCorrection
from trtbuild.recovery.results import Rounded, Tuning
from trtbuild.support import parallel

_ROWS = 4096  # Inputs sampled for each layer, memory allowing.
_SHALLOW = 256  # Layers with fewer inputs than this get more rows, which cost little and steady the bias correction.
_ROW_SAMPLES = 128
_ROW_BYTES = 400 << 20
_MULTIPLIED = "\0multiplied"  # Tells a tensor after its multiplier from the tensor itself.


@dataclass(frozen=True)
class _Rows:
    """Inputs that a weight matrix multiplies, sampled evenly from all samples. As int16, to halve the memory."""

    layer: Layer
    values: np.ndarray  # [sample, row, channel, tap]
    steps: np.ndarray  # The value of 1, for each sample.
    counts: np.ndarray  # The rows that each sample had.

    def record(self, sample: int, activation: np.ndarray, multiplier: Multiplier | None) -> None:
        """After any multiplier, whose channels are even and so lose least as integers."""
        positions = self.layer.positions(activation.shape)
        generator = np.random.default_rng([sample, zlib.crc32(self.layer.activation.encode())])
        chosen = np.sort(generator.choice(positions, min(positions, self.values.shape[1]), replace=False))
        rows = self.layer.rows(activation, chosen)
        if multiplier:  # After the padding, as in the graph.
            offsets = None if multiplier.offsets is None else multiplier.offsets.reshape(-1, 1)
            rows = Multiplier(multiplier.factors.reshape(-1, 1), offsets)(rows)
        self.steps[sample] = step = max(float(weights.largest_magnitude(rows)), 1e-30) / 32767 if rows.size else 1
        self.values[sample, : len(rows)] = np.rint(rows * np.float32(1 / step))
        self.counts[sample] = len(rows)

    def floats(self) -> np.ndarray:
        rows = self.values * self.steps[:, None, None, None]
        is_filled = np.arange(rows.shape[1]) < self.counts[:, None]
        return (rows if is_filled.all() else rows[is_filled]).reshape(-1, self.layer.groups, self.layer.depth)


def tune(
    network: Network,
    needs: Needs,
    measured: Statistics,
    samples: SampleSet,
    references: Mapping[str, Reference],
    workers: int,
    on_gpu: Callable[[Network, Watch, SampleSet], Statistics] | None = None,
    one_scale: bool = False,
) -> Tuning:
    """Tune the INT8 and FP8 layers, in one more pass over `samples`. The result suits any algorithm.

    With `on_gpu` that pass is the GPU's, and the CPU only takes rows from the first samples. With `one_scale` a
    weight has a single scale where its channels allow. FP8 is not smoothed: its steps grow with the values.
    """
    watch, quantized, fixed = needs.watch, set(needs.int8_layers), set(needs.fixed)
    layers_alone = {name: Choice(INT8.name, "", [1 - network.layers[name].weight_index]) for name in quantized}
    choices = (regions := Regions(network)).completed(layers_alone, (), measured.histograms, fixed)
    rectified = unsigned_tensors(network, choices)
    smoothed = smoothquant.smooth(network, measured.channels, quantized, fixed, rectified, workers)
    graph = weights.rescaled(network.graph, smoothed.rescales)
    found, forms = Network(graph, network.plugins).layers.values(), dict.fromkeys(quantized, INT8)
    forms |= dict.fromkeys(needs.fp8_layers, FP8)
    layers = [each for each in found if each.name in forms and each.is_matrix]
    layers = [each for each in layers if measured.peaks.get(each.activation) != 0]  # No sample reaches the others.
    on_cpu, cpu_watch = (samples.first(_ROW_SAMPLES), Watch([], {})) if on_gpu else (samples, watch)
    rows = _allocate(layers, measured, len(on_cpu))
    observed = skips.with_passing(network, graph)
    after = _observe(observed.with_(outputs=[]), cpu_watch, smoothed.multipliers, rows, on_cpu, references, workers)
    if on_gpu:
        exposed, names = _with_multiplied(observed, smoothed.multipliers)
        after = on_gpu(
            Network(exposed, network.plugins), Watch(watch.peaks, dict.fromkeys([*watch.histograms, *names])), samples
        )
        after.histograms.update({tensor + _MULTIPLIED: after.histograms.pop(name) for name, tensor in names.items()})
    multiplied = {name: after.histograms.pop(name + _MULTIPLIED) for name in smoothed.multipliers}
    after = replace(after, peaks={name: after.peaks[name] for name in (*watch.peaks, *watch.histograms)})

    centred = {name for name, each in smoothed.multipliers.items() if each.offsets is not None}
    repadded = {each.activation for each in layers if each.is_padded} & centred
    gains = {n: gain for n, gain in smoothed.gains.items() if n in repadded or not network.takes_in_quantizer(n)}
    own = {name: algorithms.choose_scale(each, Algorithm()) for name, each in after.histograms.items()}
    other = regions.shared(choices, own) | {name: unsigned.step_of(own[name]) for name in rectified}
    steps = {name: list(dict.fromkeys([step, other.get(name, step)])) for name, step in own.items()}

    def tune_layer(task: tuple[Layer, bool]) -> Rounded:
        layer, is_multiplied = task
        tensor, sampled = layer.activation, rows[_row_key(layer)].floats()
        multiplier = smoothed.multipliers.get(tensor)
        if is_multiplied:
            step = algorithms.choose_scale(multiplied[tensor], Algorithm())
            return _tune_layer(graph, layer, multiplier, sampled, [step], one_scale, INT8)
        if multiplier:
            sampled -= 0 if multiplier.offsets is None else _by_column(layer, multiplier.offsets)
            sampled /= _by_column(layer, multiplier.factors)
        if forms[layer.name] is FP8:
            return _tune_layer(graph, layer, None, sampled, [], one_scale and layer.is_product, FP8)
        return _tune_layer(graph, layer, None, sampled, steps[tensor], one_scale, INT8)

    layers.sort(key=lambda layer: -layer.depth * layer.outputs)
    smoothed_layers = {each.name for each in layers if each.activation in multiplied and each.name in quantized}
    tasks = [(each, True) for each in layers if each.name in smoothed_layers]
    tasks += [(each, False) for each in layers if each.activation in gains or each.name not in smoothed_layers]
    with threadpool_limits(1):  # Sums must not depend on the number of threads.
        results = list(zip(tasks, parallel.ordered_map(tune_layer, tasks, workers, "Rounding weights"), strict=True))
    plain, smooth = ({layer.name: each for (layer, form), each in results if form == kind} for kind in (False, True))
    return Tuning(smoothed.rescales, smoothed.multipliers, multiplied, gains, plain, smooth, after)


def _by_column(layer: Layer, by_channel: np.ndarray) -> np.ndarray:
    return by_channel.repeat(layer.taps).reshape(layer.groups, -1)


def _with_multiplied(graph: Graph, multipliers: Mapping[str, Multiplier]) -> tuple[Graph, dict[str, str]]:
    """The graph with a further tensor for each multiplier's result, and the tensor that each of those is made from."""
    namer, nodes, constants, names = Namer.of(graph), list(graph.nodes), dict(graph.weights), {}
    for tensor, multiplier in multipliers.items():
        result = tensor
        for op, operand in (("Mul", multiplier.factors), ("Add", multiplier.offsets)):
            if operand is not None:
                constants[constant := namer(f"{tensor}/{op} operand")] = operand
                nodes.append(helper.make_node(op, [result, constant], [result := namer(f"{tensor}/{op}")], result))
        names[result] = tensor
    return graph.with_(nodes=nodes, weights=constants), names


def _row_key(layer: Layer) -> tuple[object, ...]:
    """Layers that read one tensor in one way, as query, key and value do, share their rows."""
    window = [each.SerializeToString() for each in layer.node.attribute] if layer.op == "Conv" else []
    return layer.activation, layer.channel_axis, layer.shape[2:], layer.groups, *window


def _allocate(layers: list[Layer], measured: Statistics, samples: int) -> dict[tuple[object, ...], _Rows]:
    distinct = {_row_key(layer): layer for layer in layers}
    width = sum(max(layer.channels * layer.taps, _SHALLOW) for layer in distinct.values())
    total = min(_ROWS, _ROW_BYTES // 2 // max(width, 1))
    allocated = {}
    for key, layer in distinct.items():
        wanted = int(total * np.clip(_SHALLOW / (layer.channels * layer.taps), 1, 4))
        each = max(min(-(-wanted // samples), layer.positions(measured.shapes[layer.activation])), 1)
        values = np.zeros((samples, each, layer.channels, layer.taps), np.int16)
        allocated[key] = _Rows(layer, values, np.ones(samples, np.float32), np.zeros(samples, int))
    return allocated


def _observe(
    graph: Graph,
    watch: Watch,
    multipliers: Mapping[str, Multiplier],
    rows: Mapping[tuple[object, ...], _Rows],
    samples: SampleSet,
    references: Mapping[str, Reference],
    workers: int,
) -> Statistics:
    """Fill `rows`, and measure what `watch` names of the smoothed graph."""
    watched = {*watch.peaks, *watch.histograms}
    multiplied = {name: name + _MULTIPLIED for name in multipliers if name in watched}
    watch = Watch(watch.peaks, dict.fromkeys([*watch.histograms, *multiplied.values()]))
    readers: dict[str, list[_Rows]] = {}
    for each in rows.values():
        readers.setdefault(each.layer.activation, []).append(each)
    executor = Executor(graph, references, watched.union(readers))

    def observe(index: int) -> Observation:
        sample = samples.samples[index]
        recorder = Recorder(watch, sample.where)

        def see(tensors: Values) -> None:
            recorder(
                {name: values for name, values in tensors.items() if name in watched}
                | {multiplied[name]: multipliers[name](tensors[name]) for name in tensors if name in multiplied}
            )
            for name, values in tensors.items():
                for each in readers.get(name, ()):
                    each.record(index, values, multipliers.get(name))

        executor.run(sample.load(), see)
        return recorder.observation()

    return statistics.merge(watch, parallel.ordered_map(observe, range(len(samples)), workers, "Smoothing channels"))


def _tune_layer(
    graph: Graph,
    layer: Layer,
    multiplier: Multiplier | None,
    rows: np.ndarray,
    input_steps: list[float],
    one_scale: bool,
    form: NumberFormat,
) -> Rounded:
    weight = weights.multiplied(graph, layer, multiplier)
    scales = weights.channel_scales(layer, weight, form)
    scales = np.asarray(scales.max()) if one_scale and weights.suits_one_scale(scales) else scales
    steps = layer.as_matrix(weight / layer.along_outputs(scales))
    correction = BiasCorrection.begin(graph, layer, rows, input_steps)
    codes = gptq.compensated_codes(steps, rows, layer.taps, form)
    values = codes if form.is_integer else weights.from_stored(codes, form).astype(np.float32)
    offsets = None if multiplier is None or multiplier.offsets is None else _by_column(layer, multiplier.offsets)
    bias, shifts = correction.shifts(steps, values, scales, offsets) if correction else (None, [])
    return Rounded(Tuned(layer.from_matrix(codes), scales, bias, multiplier is not None), input_steps, shifts)
