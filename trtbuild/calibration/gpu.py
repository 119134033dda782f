"""The statistics pass on a GPU. It gives the same Statistics as the CPU's, for the same code to turn into scales."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.calibration import statistics
from trtbuild.calibration.statistics import Channels, Histogram, Statistics, Watch
from trtbuild.data.samples import SampleSet
from trtbuild.graph import protos
from trtbuild.graph.network import Network
from trtbuild.records.manifest import MODEL
from trtbuild.runtime import exchange, reduction, worker
from trtbuild.support import parallel, progress
from trtbuild.support.errors import EngineError

_BATCH_VALUES = 10_000_000  # Input values in one batch: 64 ImageNet pictures.
_MOST_BATCH = 64


def measure(network: Network, watch: Watch, samples: SampleSet, loads: Mapping[str, Any], workers: int) -> Statistics:
    """`loads` names the runtime and its plugins. Raises EngineError where the GPU cannot do it."""
    given = [each.name for each in network.graph.inputs]
    wanted = [name for name in (*watch.peaks, *watch.histograms) if name not in given]
    first = samples.samples[0].load()
    has_batch = all((protos.dims(network.types[name]) or [1])[0] is None for name in given)
    batch = int(np.clip(_BATCH_VALUES // sum(each.size for each in first.values()), 1, _MOST_BATCH)) if has_batch else 1
    request: dict[str, Any] = {"shapes": {name: first[name].shape for name in given}, **vars(watch)}
    with worker.scratch() as folder, worker.Session() as session, ThreadPoolExecutor(1) as pool:
        session.put(protos.to_files(protos.giving(network.graph, wanted), MODEL))
        session.start(**loads)
        shapes = pool.submit(session.ask_local, "reduction:prepare", batch=batch, **request)
        _write_inputs(folder, samples, given, workers)
        with progress.task("Calibrating on the GPU"):
            reply = {"shapes": shapes.result()}
            reply |= session.ask_local("reduction:measure", folder=str(folder), names=given)
        progress.log.info(f"The pass over {len(samples)} samples took {reply['seconds']:.2f} s on the GPU.")
        return _statistics(watch, exchange.load(folder / reduction.RESULT), reply)


def _write_inputs(folder: Path, samples: SampleSet, names: list[str], workers: int) -> None:
    first = samples.samples[0].load()
    stores = {}
    for index, name in enumerate(names):
        shape = (len(samples), *first[name].shape)
        stores[name] = np.lib.format.open_memmap(folder / f"input{index}.npy", "w+", first[name].dtype, shape)

    def write(index: int) -> None:
        for name, value in samples.samples[index].load().items():
            if value.shape != first[name].shape:
                raise EngineError("the samples differ in shape")
            stores[name][index] = value

    list(parallel.ordered_map(write, range(len(samples)), workers, "Decoding samples"))


def _statistics(watch: Watch, found: Mapping[str, np.ndarray], reply: Mapping[str, Any]) -> Statistics:
    channels = {}
    for name, count in reply["counts"].items():
        *extremes, squares = found[f"channels {name}"]
        tops, seconds, dips = (each.astype(np.float32) for each in extremes)
        channels[name] = Channels(tops, seconds, dips, squares, count)
    peaks = {
        name: float(channels[name].peaks.max() if name in channels else found[f"peak {name}"].view(np.float32)[0])
        for name in (*watch.peaks, *watch.histograms)
    }
    histograms = {}
    for name in watch.histograms:
        counts = found[f"histogram {name}"]
        if counts[statistics.INFINITY_BIN :].any():
            raise EngineError(f"{name!r} is not finite there")  # The CPU's pass will name the sample.
        least = max(statistics.bin_of(peaks[name]) - statistics.WINDOW, 0) + 1
        histograms[name] = Histogram.of(counts, least, peaks[name])
    return Statistics(peaks, histograms, channels, reply["shapes"])
