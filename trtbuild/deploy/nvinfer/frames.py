"""How nvinfer turns a video frame into the first input, and what the graph must do to make up the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from trtbuild.data import shapes
from trtbuild.deploy.bundle import Bundle
from trtbuild.graph import floats, names
from trtbuild.graph.model import Graph, edited
from trtbuild.recipe.compose import inputs_of_build
from trtbuild.recipe.schema import Image
from trtbuild.records import manifest
from trtbuild.records.interface import Port
from trtbuild.support.errors import InputError

_FILTERS = ["nearest", "bilinear", "bicubic", "area", "lanczos"]  # By nvinfer's numbers, on the GPU.
_SCALED = "/over_std"


@dataclass(frozen=True)
class Frames:
    """nvinfer writes net-scale-factor * (pixel - offsets) as FP32, whatever the input's type, with one factor."""

    port: Port
    spec: Image
    size: tuple[int, int]  # Width and height.
    channels_first: bool
    batch: int

    @classmethod
    def of(cls, bundle: Bundle) -> "Frames":
        recipe, port = inputs_of_build(bundle.folder / manifest.RECIPE), bundle.record.inputs[0]
        if (spec := recipe.input(port.name).image) is None:
            raise InputError(
                f"nvinfer feeds the first input with video frames, and the recipe has no inputs.{port.name}.image."
            )
        if len(best := shapes.best_shape(recipe, port)) != 4:
            raise InputError(f"nvinfer needs a batch axis, and {port.name!r} is {port}. Export the model with one.")
        return cls(port, spec.as_fed, *shapes.image_frame(recipe, port), best[0] or 1)

    def shape(self, batch: int) -> list[int]:
        (width, height), depth = self.size, self.spec.depth
        return [batch, depth, height, width] if self.channels_first else [batch, height, width, depth]

    @property
    def settings(self) -> dict[str, object]:
        spec, (width, height) = self.spec, self.size
        number = _FILTERS.index(spec.interpolation)
        return {
            "net-scale-factor": repr(1 / (spec.divide * spec.std[0])),
            "offsets": ";".join(f"{mean * spec.divide:.9g}" for mean in np.broadcast_to(spec.mean, spec.depth)),
            "model-color-format": ["rgb", "bgr", "gray"].index(spec.channels),
            "maintain-aspect-ratio": int(spec.resize == "letterbox"),
            "symmetric-padding": int(spec.resize == "letterbox" and spec.align == "center"),
            "scaling-filter": number,
            **({"scaling-compute-hw": 1} if number > 1 else {}),  # A Jetson's VIC has other filters by those numbers.
            "infer-dims": f"{spec.depth};{height};{width}",  # In this order for any layout.
            "network-input-order": int(not self.channels_first),
            "batch-size": self.batch,
        }

    def caveats(self) -> Iterator[str]:
        spec = self.spec
        if spec.resize == "center_crop":
            yield (
                "nvinfer cannot crop: it stretches the frame. Crop the central "
                f"{spec.crop_fraction:.1%} before it to match the recipe."
            )
        if spec.resize == "letterbox" and spec.pad:
            yield (
                f"nvinfer pads with black, and the recipe with {spec.pad}. "
                "`preset: deepstream` calibrates as nvinfer runs."
            )

    @property
    def _rest(self) -> np.ndarray | None:
        """The factors that are left where the channels' deviations differ."""
        std = np.array(self.spec.std)
        along_channels = (-1, 1, 1) if self.channels_first else (-1,)
        return None if len(set(std)) == 1 else (std[0] / std).reshape(along_channels).astype(np.float32)

    @property
    def is_direct(self) -> bool:
        """Whether what nvinfer writes is the build's own input."""
        return self._rest is None and self.port.dtype == "float32"

    @property
    def factors(self) -> dict[str, np.ndarray]:
        """What the adapted graph multiplies its input by."""
        return {} if self._rest is None else {self.port.name: self._rest}

    def adapted(self, graph: Graph) -> Graph:
        """`graph`, taking what nvinfer writes."""
        name, namer, weights = self.port.name, names.Namer.of(graph), dict(graph.weights)
        was = next(each for each in graph.inputs if each.name == name)
        steps, tensor = list[NodeProto](), name
        if self._rest is not None:
            weights[factors := namer(f"{name}{_SCALED}_factors")] = self._rest
            steps.append(helper.make_node("Mul", [name, factors], [tensor := namer(name + _SCALED)], tensor))
        is_cast = all(node.op_type in ("Cast", "Shape") for node in graph.consumers[name])
        if was.type.tensor_type.elem_type != floats.FLOAT and (not is_cast or name in graph.exposed):
            if self.port.dtype == "uint8":  # TensorRT has that type only at a graph's ends.
                raise InputError(
                    f"nvinfer feeds FP32, and the model computes with {name!r} as uint8. Export it with a float input."
                )
            steps.append(floats.cast(tensor, tensor := namer(f"{name}/cast"), was.type.tensor_type.elem_type))
        nodes = [edited(node) for node in graph.nodes]
        names.rename_tensors(nodes, {name: tensor})
        port = ValueInfoProto.FromString(was.SerializeToString())
        port.type.tensor_type.elem_type = floats.FLOAT
        inputs = [port if each is was else each for each in graph.inputs]
        return graph.with_(nodes=[*steps, *nodes], weights=weights, inputs=inputs)

    def scales(self, own: dict[str, float]) -> dict[str, float]:
        """A calibration table's, for the adapted graph."""
        if self._rest is None or (name := self.port.name) not in own:
            return own
        return own | {name + _SCALED: own[name], name: own[name] / float(self._rest.min())}
