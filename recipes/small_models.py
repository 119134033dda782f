"""Small networks with random weights, for the examples that have no pretrained model to download."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

_SAME = "<pads=[1,1,1,1]>"
_HALVING = "<pads=[1,1,1,1], strides=[2,2]>"


def _save(path: str, signature: str, body: str, weights: dict[str, tuple[int, ...]], **constants: np.ndarray) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "example": 1]> g {signature} {{ {body} }}')
    drawn = {
        name: random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        for name, shape in weights.items()
    }
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in (drawn | constants).items())
    onnx.save(model, path)


def unet(path: str) -> None:
    body = f"""
        a = Conv{_SAME}(image, stem)  skip = Relu(a)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(skip)  c = Conv{_SAME}(b, down)  deep = Relu(c)
        d = ConvTranspose<strides=[2,2]>(deep, up)  joined = Concat<axis=1>(skip, d)
        e = Conv{_SAME}(joined, merge)  f = Relu(e)  logits = Conv(f, head)  mask = Sigmoid(logits)"""
    weights = {
        "stem": (32, 3, 3, 3),
        "down": (64, 32, 3, 3),
        "up": (64, 32, 2, 2),
        "merge": (32, 64, 3, 3),
        "head": (1, 32, 1, 1),
    }
    _save(path, "(float[batch,3,height,width] image) => (float[batch,1,height,width] mask)", body, weights)


_BACKBONE = f"""
    a = Conv{_HALVING}(image, stem)  a_gate = Sigmoid(a)  b = Mul(a, a_gate)
    c = Conv{_HALVING}(b, down)  c_gate = Sigmoid(c)  d = Mul(c, c_gate)
    e = Conv{_SAME}(d, block)  f = Add(e, d)  features = Relu(f)
    offsets = Conv(features, box_head)  shares = Sigmoid(offsets)  boxes = Mul(shares, side)
    logits = Conv(features, class_head)  scores = Sigmoid(logits)"""
_BACKBONE_WEIGHTS = {
    "stem": (32, 3, 3, 3),
    "down": (64, 32, 3, 3),
    "block": (64, 64, 3, 3),
    "box_head": (4, 64, 1, 1),
    "class_head": (20, 64, 1, 1),
}


def yolo(path: str) -> None:
    body = f"{_BACKBONE} joined = Concat<axis=1>(boxes, scores)  detections = Reshape(joined, flat)"
    signature = "(float[1,3,64,64] image) => (float[1,24,256] detections)"
    _save(path, signature, body, _BACKBONE_WEIGHTS, side=np.array(640, np.float32), flat=np.array([1, 24, 256]))


def detector(path: str) -> None:
    signature = "(float[1,3,64,64] image, float[1,3] im_info) => (float[1,4,16,16] clipped, float[1,20,16,16] scores)"
    body = f"{_BACKBONE} clipped = example.ClipBoxes(boxes, im_info)"
    _save(path, signature, body, _BACKBONE_WEIGHTS, side=np.array(80, np.float32))


def clip_boxes(boxes: np.ndarray, im_info: np.ndarray) -> np.ndarray:
    """The reference of the ClipBoxes plugin: boxes kept inside the picture, in the scale of the original."""
    height, width, scale = im_info[0]
    return np.minimum(boxes, np.array([width, height, width, height]).reshape(4, 1, 1)) / scale
