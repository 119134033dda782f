"""A TensorRT plugin in Python that takes FP32 alone. trtbuild imports this file in the process that builds."""

from typing import Any

import tensorrt as trt  # With TensorRT-RTX, trtbuild provides that under this name.

NAME = "ClipBoxes"


class ClipBoxes(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self) -> None:
        for base in ClipBoxes.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace, self.num_outputs = NAME, "1", "", 1

    def get_capability_interface(self, kind: Any) -> Any:
        return self

    def get_output_data_types(self, input_types: Any) -> Any:
        return [input_types[0]]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> Any:
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
        described = tensors[position].desc
        return described.type == trt.float32 and described.format == trt.TensorFormat.LINEAR

    def get_fields_to_serialize(self) -> Any:
        return trt.PluginFieldCollection([])

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        pass

    def clone(self) -> "ClipBoxes":
        return ClipBoxes()

    def attach_to_context(self, context: Any) -> "ClipBoxes":
        return ClipBoxes()

    def enqueue(self, described: Any, _: Any, inputs: Any, outputs: Any, workspace: int, stream: int) -> None:
        import cupy

        def view(address: int, shape: Any) -> Any:
            memory = cupy.cuda.UnownedMemory(address, 4 * trt.volume(shape), self)
            return cupy.ndarray(tuple(shape), cupy.float32, cupy.cuda.MemoryPointer(memory, 0))

        with cupy.cuda.ExternalStream(stream):
            boxes, info = (view(address, each.dims) for address, each in zip(inputs, described, strict=False))
            limits = info[0, [1, 0, 1, 0]].reshape(4, 1, 1)
            view(outputs[0], boxes.shape)[...] = cupy.minimum(boxes, limits) / info[0, 2]


class Creator(trt.IPluginCreatorV3One):
    def __init__(self) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = NAME, "1", ""
        self.field_names = trt.PluginFieldCollection([])

    def create_plugin(self, name: str, fields: Any, phase: Any) -> ClipBoxes:
        return ClipBoxes()


CREATOR = Creator()
trt.get_plugin_registry().register_creator(CREATOR, "")
