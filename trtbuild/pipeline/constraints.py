"""The recipe's precisions, overrides and table, resolved against the graph. Their faults show with no data."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trtbuild.calibration import matching, table
from trtbuild.calibration.results import Needs
from trtbuild.formats import FP8, INT8
from trtbuild.pipeline.model import Model
from trtbuild.recipe import schema
from trtbuild.support import files
from trtbuild.support.errors import InputError

if TYPE_CHECKING:
    from trtbuild.quantize.overrides import Pins
    from trtbuild.quantize.plan import Choice


@dataclass(frozen=True)
class Constraints:
    model: Model
    precision: schema.Precisions
    settings: schema.Calibration

    @property
    def key(self) -> Any:
        imported = self._table and [self._table.scales, self.settings.table_names, bool(self.settings.data)]
        return [self.model, self.precision, imported]

    @cached_property
    def pins(self) -> "Pins":
        from trtbuild.quantize import overrides

        return overrides.resolve(self.model.network, self.precision.overrides)

    @cached_property
    def _table(self) -> table.Table | None:
        if not (self.settings.table and self.precision.quantizes):
            return None
        return table.read(files.local_file(self.settings.table, "calibration.table"))

    @cached_property
    def match(self) -> matching.Match | None:
        if self._table is None:
            return None
        network = self.model.network
        constants = network.graph.weights  # A table may name them, and is then known to be this graph's.
        tensors = {name: None for name in network.types if network.is_activation(name) or name in constants}
        return matching.match(self._table, tensors, self.settings.table_names)

    def table_notes(self, scaled: list[str]) -> list[str]:
        wanted = [name for name in scaled if not isinstance(self.pins.tensors.get(name), float)]
        return matching.require_fit(self.match, wanted, bool(self.settings.data)) if self.match else []


def needs_of(constraints: Constraints) -> Needs:
    from trtbuild.quantize import precision, ranges

    network, pins = constraints.model.network, constraints.pins
    asked = precision.quantized_nodes(network, constraints.precision, pins)
    inputs = {name: choice.quantized for name, choice in asked.items()}
    constraints.table_notes(scaled := ranges.scaled_tensors(network, inputs))
    fixed = {name for name, setting in pins.tensors.items() if isinstance(setting, float)}
    # An INT8 plugin's tensors have one scale for the plugin and its neighbours alike.
    plugins = {name: each for name, each in inputs.items() if network.graph.by_name[name].op_type in network.plugins}
    fixed.update(ranges.scaled_tensors(network, plugins), constraints.match.scales if constraints.match else ())
    int8, fp8 = ([n for n, each in asked.items() if each.format is f and n in network.layers] for f in (INT8, FP8))
    return Needs(ranges.watch_for(network, inputs), scaled, int8, sorted(fixed), fp8, _in_blocks(constraints, asked))


def _in_blocks(constraints: Constraints, asked: dict[str, "Choice"]) -> dict[str, tuple[str, int]]:
    from trtbuild.quantize import blocks, placement

    network, precision = constraints.model.network, constraints.precision
    found = {
        name: (each.precision, size)
        for name, each in asked.items()
        if each.format.block and (size := blocks.block_size(network.layers[name], each.format, precision.block_size))
    }
    if precision.is_default_in_blocks and not found and not network.carries_qdq:
        raise InputError(
            f"No layer of this model can be {precision.default.upper()}: {placement.BLOCKS_NEED} "
            "Use precision.default=int8 or fp16."
        )
    if found and constraints.settings.table and not constraints.settings.data:
        raise InputError("4-bit weights are rounded on samples, and a table has none. Set calibration.data.")
    return found
