"""Rounding weights in blocks, one layer after another: scales are searched, and GPTQ makes up for each error.

Each layer sees what the rounded layers before it give. Only the tensors that are alive between two layers are held.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np
from threadpoolctl import threadpool_limits

from trtbuild.data.samples import SampleSet
from trtbuild.formats import FORMATS, FP8, NumberFormat
from trtbuild.graph.executor import Executor, Part, Values, advanced
from trtbuild.graph.layers import Layer
from trtbuild.graph.network import Network
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.kernels import loader
from trtbuild.quantize import blocks, weights
from trtbuild.quantize.plan import Tuned
from trtbuild.recovery import gptq
from trtbuild.recovery.results import Rounding
from trtbuild.support import parallel, progress

_SPAN = 4096  # The most inputs whose correlations are used together. Memory grows with its square.
_ROWS_A_TASK, _OUTPUTS_A_TASK = 2048, 384
_MOST_ROWS, _LIVE_BYTES = 1 << 15, 768 << 20
_WIDEST_ALIVE = 3  # About how many tensors as wide as the widest layer's input are alive at once.
_CLIPS = np.linspace(1.04, 0.6, 12, dtype=np.float32)  # Of the scale that clips nothing.
_FLOAT_CLIPS = np.linspace(1.5, 0.84, 12, dtype=np.float32)  # FP4's steps are coarsest at the top, so less may be more.


def round_in_blocks(
    network: Network,
    wanted: Mapping[str, tuple[str, int]],
    shapes: Mapping[str, list[int]],
    samples: SampleSet,
    references: Mapping[str, Reference],
    workers: int,
) -> Rounding:
    """`wanted` has each layer's format and block size, and `shapes` its input's shape in the first sample."""
    graph, layers, tuned = network.graph, [network.layers[name] for name in wanted], Rounding()
    ends = [each.node.output[0] for each in layers]
    executor = Executor(graph.with_(outputs=[]), references, ends, starts=set(wanted), loads=False)
    alive = _feeds(samples, layers, shapes)
    seen: tuple[str, list[gptq.Feedback]] = "", []  # Query, key and value read one tensor.
    with threadpool_limits(1), progress.task("Rounding weights", len(wanted)) as advance:
        for part in executor.parts:
            changed = graph
            if (name := part.nodes[0].name) in wanted:
                layer, (precision, size) = network.layers[name], wanted[name]
                if seen[0] != layer.activation:
                    seen = layer.activation, _feedbacks(layer, [each[layer.activation] for each in alive], workers)
                form, matrix = FORMATS[precision], blocks.columns(layer, graph.array(layer.weight))
                codes, scales = _rounded(matrix, seen[1], form, size, workers)
                tuned[name] = {
                    precision: Tuned(blocks.columns(layer, codes), blocks.columns(layer, scales), None, False)
                }
                if form.has_block_inputs:
                    tuned[name][FP8.name] = _in_fp8(layer, matrix, seen[1], workers)
                advance()
                if len(tuned) == len(wanted):
                    break
                values = blocks.dequantized(weights.from_stored(codes, form), scales)
                changed = graph.with_(weights=graph.weights | {layer.weight: blocks.columns(layer, values)})
            run = executor.runner(changed, part.nodes, part.inputs, part.outputs)
            list(parallel.ordered_map(partial(_step, alive, run, part), range(len(alive)), workers))
    return tuned


def _step(alive: list[Values], run: Callable[[Values], Values], part: Part, index: int) -> None:
    alive[index] = advanced(alive[index], run(alive[index]), part)


def _feeds(samples: SampleSet, layers: list[Layer], shapes: Mapping[str, list[int]]) -> list[Values]:
    """As many as memory allows. A sample's tensors are taken to grow as its first input does."""
    feeds, used, rows = list[Values](), 0.0, 0.0
    widest = max(int(np.prod(shapes[each.activation])) for each in layers)
    positions = min(each.positions(shapes[each.activation]) for each in layers)
    for sample in samples.samples:
        feeds.append(feed := dict(sample.load()))
        growth = next(iter(feed.values())).size / max(next(iter(feeds[0].values())).size, 1)
        used += sum(each.nbytes for each in feed.values()) + _WIDEST_ALIVE * 4 * widest * growth
        if used > _LIVE_BYTES or (rows := rows + positions * growth) >= _MOST_ROWS:
            break
    return feeds


def _feedbacks(layer: Layer, inputs: list[np.ndarray], workers: int) -> list[gptq.Feedback]:
    """For each span of the layer's inputs."""
    rows = np.concatenate([each.reshape(-1, layer.depth) for each in inputs])

    def product(span: slice, start: int) -> np.ndarray:
        some = rows[start : start + _ROWS_A_TASK, span]
        return some.T @ some

    found = []
    for span in (slice(start, start + _SPAN) for start in range(0, layer.depth, _SPAN)):
        products = parallel.ordered_map(partial(product, span), range(0, max(len(rows), 1), _ROWS_A_TASK), workers)
        found.append(gptq.Feedback.of(reduce(np.add, products)[None], max(len(rows), 1)))
    return found


def _rounded(
    matrix: np.ndarray, feedbacks: list[gptq.Feedback], form: NumberFormat, size: int, workers: int
) -> tuple[np.ndarray, np.ndarray]:
    """Stored codes and scales, as columns."""
    energies = np.concatenate([each.energies[0] for each in feedbacks])
    clips = _CLIPS if form.is_integer else _FLOAT_CLIPS
    largest = float(weights.largest_magnitude(matrix) * clips[0] / form.largest_code)

    def best_scales(some: np.ndarray) -> np.ndarray:
        plain = blocks.peaks(some, size) / np.float32(form.largest_code)
        tried = blocks.storable(clips[:, None, None] * plain, form, largest)
        errors = np.zeros_like(tried)
        loader.call("block_errors", some, energies, tried, errors, gptq.grid_of(form), *tried.shape, size)
        return np.take_along_axis(tried, errors.argmin(axis=0)[None], 0)[0]

    return _compensated(matrix, feedbacks, form, best_scales, workers)


def _in_fp8(layer: Layer, matrix: np.ndarray, feedbacks: list[gptq.Feedback], workers: int) -> Tuned:
    """For recovery to raise the layer to. Without compensation, FP8 can be worse than 4 bits with it."""

    def by_channel(some: np.ndarray) -> np.ndarray:
        return np.maximum(blocks.peaks(some, len(some)) / np.float32(FP8.largest_code), weights.LEAST_SCALE)

    codes, scales = _compensated(matrix, feedbacks, FP8, by_channel, workers)
    return Tuned(blocks.columns(layer, codes), scales[0], None, False)


def _compensated(
    matrix: np.ndarray,
    feedbacks: list[gptq.Feedback],
    form: NumberFormat,
    scales_for: Callable[[np.ndarray], np.ndarray],
    workers: int,
) -> tuple[np.ndarray, np.ndarray]:
    def of_outputs(start: int) -> tuple[np.ndarray, np.ndarray]:
        scales = scales_for(some := np.ascontiguousarray(matrix[:, start : start + _OUTPUTS_A_TASK]))
        spread, spans = scales.repeat(len(some) // len(scales), axis=0), range(0, len(some), _SPAN)
        codes = [
            each.codes(some[None, first : first + _SPAN], form, spread[None, first : first + _SPAN])[0]
            for first, each in zip(spans, feedbacks, strict=True)
        ]
        return np.concatenate(codes), scales

    results = parallel.ordered_map(of_outputs, range(0, matrix.shape[1], _OUTPUTS_A_TASK), workers)
    codes, scales = (np.concatenate(each, axis=1) for each in zip(*results, strict=True))
    return codes, scales
