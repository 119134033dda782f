"""Writing a plan into a graph: Q/DQ pairs and casts, so that TensorRT has no precision left to choose.

Scales are FP32, and quantized layers are typed FP32 but for those with one weight scale. With FP16 scales for each
channel TensorRT-RTX narrows the integer sum to FP16 before it scales it, and the engine gives infinities.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbuild.calibration.table import SMOOTHED
from trtbuild.formats import FORMATS, INT8, NumberFormat
from trtbuild.graph import floats, passes, protos, rules
from trtbuild.graph.floats import ELEM_TYPES, FLOAT, HALVES, PRECISION_OF
from trtbuild.graph.layers import Layer, find_layers
from trtbuild.graph.model import DQ, TENSORRT_DOMAIN, Derived, Graph, Q, Weight, converted, edited, is_custom
from trtbuild.graph.names import Namer
from trtbuild.graph.passes import siblings, unsigned
from trtbuild.graph.plugins import standard_nms
from trtbuild.quantize import weights
from trtbuild.quantize.block_writer import BlockWriter
from trtbuild.quantize.plan import BiasShift, Choice, Plan


def typed_graph(prepared: Graph, plan: Plan) -> Graph:
    """Nodes and tensors keep their names. What is added is named `<the tensor that it serves>/<role>`."""
    graph = siblings.merged(unsigned.shifted(before_passes(prepared, plan)), plan.siblings)
    for name in plan.passes:
        graph = passes.module(name).rewrite(graph)
    graph = standard_nms.written_out(graph)
    if faults := rules.qdq_faults(graph):
        raise AssertionError(f"The typed graph breaks TensorRT's rules: {faults}")
    return graph


def before_passes(prepared: Graph, plan: Plan) -> Graph:
    """It gives the results of `typed_graph`, and each of its tensors still means what it does in the float model."""
    return _Writer(weights.rescaled(prepared, plan.rescales), plan).write()


class _Writer:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.types = protos.infer_types(graph)
        self.floats = floats.float_tensors(self.types)
        self.layers = find_layers(graph, self.types)
        self.namer = Namer.of(graph)
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Weight] = dict(graph.weights)
        self.forms: dict[str, dict[int, str]] = {}  # Tensor to its name in each type; the first is where it was made.
        self.made: dict[tuple[str, ...], str] = {}  # Added tensors that several nodes share.
        self.hints = {each.name: each for each in graph.hints}
        self.shifts: dict[str, list[BiasShift]] = defaultdict(list)
        self.block_writer = BlockWriter(self.namer, self.nodes, self.weights, {})
        for tuned in plan.tuned.values():
            if tuned.bias:
                self.shifts[tuned.bias.node].append(tuned.bias)

    def write(self) -> Graph:
        for source in self.graph.nodes:
            choice, node = self.plan.layers[source.name], edited(source)
            for shift in self.shifts[node.name]:
                self._shift_bias(node, shift)
            if is_custom(node) and choice.quantized:
                self._write_int8_plugin(node, choice)
            elif choice.quantized:
                self._write_quantized(node, choice)
            elif node.name in self.plan.blocks:
                self._write_in_blocks(node, choice.format)
            else:
                self._write_float(node, choice.precision)
        opsets = self.graph.opsets | ({TENSORRT_DOMAIN: 1} if self.block_writer.quantized_inputs else {})
        hints = list(self.hints.values())
        return self.graph.with_(nodes=self.nodes, weights=self.weights, hints=hints, opsets=opsets).pruned()

    def _write_in_blocks(self, node: NodeProto, form: NumberFormat) -> None:
        layer, blocks = self.layers[node.name], self.plan.blocks[node.name]
        elem, weight = ELEM_TYPES[blocks.floating], self.graph.weights[layer.weight]
        node.input[:] = [name if index == 1 else self._as(name, elem) for index, name in enumerate(node.input)]
        self.block_writer.write(node, layer, weight, form, blocks, self.plan.tuned.get(node.name))
        if elem != FLOAT:
            self._made_in_half(self.nodes[-1], 0, elem)

    def _write_float(self, node: NodeProto, precision: str) -> None:
        elem = ELEM_TYPES.get(precision, FLOAT)
        retyped = floats.retypable_inputs(node, self.floats, self.graph.opsets[""], precision) if elem != FLOAT else []
        elem = elem if retyped else FLOAT
        if node.op_type not in floats.ANY_TYPE_OPS:
            node.input[:] = [self._as(name, elem if i in retyped else FLOAT) for i, name in enumerate(node.input)]
        elif node.op_type == "Cast" and node.output[0] in self.floats:
            node = edited(node, to=elem)
        self.nodes.append(node)
        for index, name in enumerate(node.output):
            if elem != FLOAT and name in self.floats:
                self._made_in_half(node, index, elem)
        if node.op_type == "Cast" and (held := self.types[node.input[0]].tensor_type.elem_type) in HALVES:
            self.forms.setdefault(node.output[0], {FLOAT: node.output[0]})[held] = node.input[0]

    def _made_in_half(self, node: NodeProto, index: int, elem: int) -> None:
        name = node.output[index]
        if name in self.graph.exposed:
            node.output[index] = self.namer(f"{name}/{PRECISION_OF[elem]}")
            self.nodes.append(floats.cast(node.output[index], name, FLOAT, self.namer(f"{name}/fp32")))
        else:
            self.forms[name] = {elem: name}

    def _as(self, name: str, elem: int) -> str:
        """The name of the float tensor `name` in the type `elem`."""
        if name not in self.floats:
            return name
        forms = self.forms.setdefault(name, {FLOAT: name})
        if elem not in forms and name in self.weights:
            forms[elem] = self._own_name(name, PRECISION_OF[elem])
            self.weights[forms[elem]] = converted(self.weights[name], helper.tensor_dtype_to_np_dtype(elem))
        elif elem not in forms:
            source = next(iter(forms.values()))
            forms[elem] = self.namer(f"{name}/{PRECISION_OF[elem]}")
            self.nodes.append(floats.cast(source, forms[elem], elem))
        return forms[elem]

    def _own_name(self, weight: str, role: str) -> str:
        """A name for a changed weight: its own, unless something else still reads the original."""
        shared = len(self.graph.consumers[weight]) > 1 or weight in self.graph.exposed
        return self.namer(f"{weight}/{role}") if shared else weight

    def _constant(self, name: str, value: Weight) -> str:
        self.weights[name := self.namer(name)] = value
        return name

    def _shift_bias(self, node: NodeProto, shift: BiasShift) -> None:
        node.input.extend([""] * (shift.index + 1 - len(node.input)))
        old = node.input[shift.index]
        new = self._own_name(old, node.name) if old else self.namer(f"{node.name}/bias")
        self.weights[new] = np.asarray(self.weights[old]) + shift.values if old else shift.values
        self.floats.add(new)
        node.input[shift.index] = new

    def _write_quantized(self, node: NodeProto, choice: Choice) -> None:
        layer, tuned = self.layers.get(node.name), self.plan.tuned.get(node.name)
        if layer and tuned and tuned.multiplied:
            self._multiply(layer, node)
        elem = TensorProto.FLOAT16 if node.name in self.plan.in_half else FLOAT
        for index, name in enumerate(node.input):
            if index in choice.quantized:
                node.input[index] = self._dequantized(name, choice.precision, bool(tuned and tuned.multiplied))
            elif layer and index == layer.weight_index:
                node.input[index] = self._dequantized_weight(layer, choice.precision)
            else:
                node.input[index] = self._as(name, elem)
        if elem != FLOAT:
            node.input[:2] = [self._added("Cast", [name], f"{name}/fp16", to=elem) for name in node.input[:2]]
        self.nodes.append(node)
        if elem != FLOAT:
            self._made_in_half(node, 0, elem)

    def _parameters(self, tensor: str, scale: float, precision: str) -> list[str]:
        if ("scale", tensor, precision) not in self.made:
            is_unsigned = tensor in self.plan.unsigned
            step = unsigned.step_of(scale) if is_unsigned else scale
            value = np.array(np.float32(step) * np.float32(127 / FORMATS[precision].largest_code))
            self.made["scale", tensor, precision] = self._constant(f"{tensor}/{precision}_scale", value)
            # Always written: without a zero point ONNX means UINT8 and TensorRT INT8.
            role, dtype = (unsigned.ZERO, np.uint8) if is_unsigned else (f"{precision}_zero", FORMATS[precision].dtype)
            self.made["zero", tensor, precision] = self._constant(f"{tensor}/{role}", np.zeros((), dtype))
        return [self.made["scale", tensor, precision], self.made["zero", tensor, precision]]

    def _added(self, op: str, inputs: list[str], wanted: str, **attributes: int) -> str:
        if (op, *inputs) not in self.made:
            self.made[op, *inputs] = name = self.namer(wanted)
            self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return self.made[op, *inputs]

    def _quantized(self, tensor: str, precision: str, multiplied: bool = False) -> tuple[str, str, list[str]]:
        """The quantized tensor, the name that it is derived from, and its scale and zero point."""
        source = self._as(tensor, FLOAT)
        scale = (self.plan.multiplied_scales if multiplied else self.plan.scales)[tensor]
        if multiplied:
            tensor = source = self.made["smoothed", tensor]
        parameters = self._parameters(tensor, scale, precision)
        return self._added(Q, [source, *parameters], f"{tensor}/{precision}"), tensor, parameters

    def _multiply(self, layer: Layer, node: NodeProto) -> None:
        """Smooth the layer's input. Before an offset, the padding moves out of `node`, so that it is offset too."""
        tensor, multiplier = layer.activation, self.plan.multipliers[layer.activation]
        if ("smoothed", tensor) in self.made:
            return
        result, name = self._as(tensor, FLOAT), tensor + SMOOTHED
        if multiplier.offsets is not None and layer.is_padded:
            pads = next(each for each in node.attribute if each.name == "pads")
            amounts = np.pad(np.array(pads.ints, np.int64).reshape(2, -1), ((0, 0), (2, 0))).reshape(-1)
            result = self._added("Pad", [result, self._constant(f"{tensor}/pads", amounts)], f"{tensor}/padded")
            pads.ints[:] = [0] * len(pads.ints)
        factors = self._constant(f"{tensor}/factors", multiplier.factors)
        result = self._added("Mul", [result, factors], name if multiplier.offsets is None else f"{tensor}/scaled")
        if multiplier.offsets is not None:
            result = self._added("Add", [result, self._constant(f"{tensor}/offsets", multiplier.offsets)], name)
        self.made["smoothed", tensor] = result

    def _dequantized(self, tensor: str, precision: str, multiplied: bool) -> str:
        quantized, base, parameters = self._quantized(tensor, precision, multiplied)
        return self._added(DQ, [quantized, *parameters], f"{base}/{precision}_dequantized")

    def _dequantized_weight(self, layer: Layer, precision: str) -> str:
        tuned, weight = self.plan.tuned.get(layer.name), self.graph.weights[layer.weight]
        is_single = layer.name in self.plan.in_half
        scaled_along, owner = str(None if is_single else layer.output_axis), layer.name if tuned else ""
        form = ("weight", layer.weight, precision, scaled_along, owner)
        if form in self.made:
            return self.made[form]
        scales = tuned.scales if tuned else weights.channel_scales(layer, np.asarray(weight), FORMATS[precision])
        scales = np.asarray(scales.max()) if is_single else scales
        number = FORMATS[precision]
        codes: Weight = weights.from_stored(tuned.codes, number) if tuned else _rounded(layer, weight, scales, number)
        self.made[form] = name = self._own_name(layer.weight, layer.name)
        self.weights.pop(name, None)
        stored = {"": codes, "_scale": scales, "_zero": np.zeros(scales.shape, codes.dtype)}
        inputs = [self._constant(f"{name}/{precision}{role}", value) for role, value in stored.items()]
        axis = {} if scales.ndim == 0 else {"axis": layer.output_axis}
        self.nodes.append(helper.make_node(DQ, inputs, [name], self.namer(f"{name}/dequantize"), **axis))  # type: ignore[arg-type]
        return name

    def _write_int8_plugin(self, node: NodeProto, choice: Choice) -> None:
        """Q, the plugin, DQ. The plugin cannot see those scales, so it gets them as attributes too."""
        read = [node.input[index] for index in choice.quantized]
        made = [name for name in node.output if name in self.floats]
        scales = ([self.plan.scales[name] for name in names] for names in (read, made))
        fields: Mapping[str, float | list[float]] = {
            key: values if len(values) > 1 else values[0]
            for key, values in zip(self.plan.scale_fields[node.op_type], scales, strict=False)
            if values
        }
        inputs = [
            self._quantized(name, INT8.name)[0] if index in choice.quantized else self._as(name, FLOAT)
            for index, name in enumerate(node.input)
        ]
        raw = {name: name if self._only_int8_plugins_read(name) else self.namer(f"{name}/raw") for name in made}
        self.nodes.append(edited(node, inputs, [raw.get(name, name) for name in node.output], **fields))
        for name in made:
            self.hints[name] = helper.make_tensor_value_info(raw[name], TensorProto.INT8, protos.dims(self.types[name]))
            parameters = self._parameters(name, self.plan.scales[name], INT8.name)
            self.made[Q, name, *parameters], self.made[DQ, raw[name], *parameters] = raw[name], name  # For its readers.
            if raw[name] != name:
                self.nodes.append(
                    helper.make_node(DQ, [raw[name], *parameters], [name], self.namer(f"{name}/dequantize"))
                )

    def _only_int8_plugins_read(self, tensor: str) -> bool:
        readers = self.graph.consumers[tensor]
        return tensor not in self.graph.exposed and all(
            is_custom(each) and self.plan.layers[each.name].quantized for each in readers
        )


def _rounded(layer: Layer, weight: Weight, scales: np.ndarray, form: NumberFormat) -> Derived:
    def compute() -> np.ndarray:
        return weights.nearest_codes(layer, np.asarray(weight), scales, form)

    return Derived(weight.shape, np.dtype(form.dtype), compute)
