"""What tuning takes from the statistics pass, beside the statistics."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.calibration import observe, statistics
from trtbuild.calibration.observe import Recorder
from trtbuild.calibration.results import Needs
from trtbuild.calibration.statistics import Channels, Observation, Watch
from trtbuild.data.samples import Sample, SampleSet
from trtbuild.graph.executor import Values
from trtbuild.graph.layers import Layer
from trtbuild.graph.network import Network
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.recovery import smoothquant
from trtbuild.recovery.rows import Rows
from trtbuild.support import parallel

_ROWS = 4096  # Inputs sampled for each layer, memory allowing.
_SHALLOW = 256  # Layers with fewer inputs than this get more rows, which cost little and steady the bias correction.
_ROW_BYTES = 400 << 20
SKETCHED = 1 << 19  # Values of each tensor that may be smoothed.


@dataclass(frozen=True)
class Survey:
    layers: list[Layer]  # Those to tune.
    families: list[smoothquant.Family]
    rows: dict[Hashable, Rows]  # By `row_key`.
    sketches: dict[str, Rows]
    channels: dict[str, Channels]  # Of the tensors that may be smoothed, where the statistics have none.
    outputs: dict[str, Values]  # The float model's, by the sample's digest.


def row_key(layer: Layer) -> tuple[Hashable, ...]:
    """Layers that read one tensor in one way, as query, key and value do, share their rows."""
    window = [layer.shape[2:], *(each.SerializeToString() for each in layer.node.attribute)]
    return layer.activation, layer.axis_from_end, *(window if layer.has_window else ())


def take(
    network: Network,
    needs: Needs,
    samples: SampleSet,
    references: Mapping[str, Reference],
    workers: int,
    keep: Callable[[Sample, Observation], object] | None = None,
    tried: int = 0,
    room: int = 0,
) -> Survey:
    """One pass over `samples`. `keep` is given what the statistics pass would find in each.

    The outputs of the first `tried` are kept, where the pass gives them and they fit in `room` bytes.
    """
    watch, tuned = needs.watch, {*needs.int8_layers, *needs.fp8_layers}
    layers = [each for each in network.layers.values() if each.name in tuned and each.is_matrix]
    families, rows = smoothquant.find_families(network, needs), _allocated(layers, len(samples))
    axes, sketches = dict[str, int | None](), {}
    for family in families:
        for name, axis in family.axes.items():
            if name in watch.observed and watch.histograms.get(name) is None:
                axes[name] = axis
            if name in watch.histograms:
                width = family.readers[0].channels
                sketch = rows.get((name, axis)) or Rows(name, axis, width, None, SKETCHED // width + 1, len(samples))
                sketches[name] = rows[name, axis] = sketch
    readers: dict[Hashable, list[Rows]] = {}
    for key, each in rows.items():
        readers.setdefault(key[0], []).append(each)
    executor, more = observe.executor_for(network, watch, references), Watch([], axes)
    outputs = dict[str, Values]()

    def run(index: int) -> tuple[Observation, Values]:
        sample = samples.samples[index]
        whole, own = Recorder(watch, sample.where), Recorder(more, sample.where)

        def see(tensors: Values) -> None:
            if keep:
                whole(tensors)
            own({name: values for name, values in tensors.items() if name in axes})
            for name, values in tensors.items():
                for each in readers.get(name, ()):
                    each.record(index, values)

        made = executor.run(sample.load(), see)
        if keep:
            keep(sample, whole.observation())
        return own.observation(), {name: np.array(each) for name, each in made.items() if index < tried}

    def kept(sample: Sample, found: tuple[Observation, Values]) -> Observation:
        if found[1] and tried * sum(each.nbytes for each in found[1].values()) <= room:
            outputs[sample.digest] = found[1]
        return found[0]

    found = parallel.ordered_map(run, range(len(samples)), workers, "Calibrating")
    channels = statistics.merge(more, map(kept, samples.samples, found)).channels
    return Survey(layers, families, dict(rows.items()), sketches, channels, outputs)


def _allocated(layers: Sequence[Layer], samples: int) -> dict[tuple[Hashable, ...], Rows]:
    distinct = {row_key(layer): layer for layer in layers}
    width = sum(max(layer.channels * layer.taps, _SHALLOW) for layer in distinct.values())
    total = min(_ROWS, _ROW_BYTES // 2 // max(width, 1))
    allocated = {}
    for key, layer in distinct.items():
        wanted = max(int(total * np.clip(_SHALLOW / (layer.channels * layer.taps), 1, 4)), 1)
        window = layer if layer.has_window else None
        allocated[key] = Rows(layer.activation, layer.axis_from_end, layer.channels, window, wanted, samples)
    return allocated
