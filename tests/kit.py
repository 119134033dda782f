"""Small models, a project folder to build them in, and a judge that shares no code with trtbuild."""

import json
import os
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import yaml
from onnx import numpy_helper
from PIL import Image

import trtbuild
from trtbuild.cli.main import main
from trtbuild.pipeline.calibration import choose_scales
from trtbuild.pipeline.planning import planner_for
from trtbuild.recipe.compose import Composer
from trtbuild.resolver.resolve import Resolver

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "trtbuild"]
IMAGE = "(float[1,16,8,8] x) => (float[1,16,8,8] y)"
TRUNK = "a = Conv<pads=[1,1,1,1]>(x, wa)  b = Relu(a)  t = Conv<pads=[1,1,1,1]>(b, wb)"
REFERENCE = "import numpy as np\n\ndef run(x, gain=1.0):\n    return np.tanh(x * gain)\n"
PIXELS = {"divide": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "channels": "bgr"}
EXPORTER = """import pathlib, shutil
def write(path, **_):
    shutil.copy(pathlib.Path(__file__).with_name("source.onnx"), path)
"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weight(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def graph(signature, body, opset=17, ir=8, functions="", named=True, **weights):
    """A tuple among `weights` is the shape of a random one. Nodes are named `<op>_<output>`."""
    domains = "".join(f', "{domain}": 1' for domain in ("custom", "local") if f"{domain}." in body)
    model = onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]> g {signature} {{ {body} }} {functions}'
    )
    for node in model.graph.node if named else ():
        node.name = f"{node.op_type}_{node.output[0]}"
    for name, value in weights.items():
        array = weight(*value, seed=zlib.crc32(name.encode())) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def convnet(body="y = Relu(t)", signature=IMAGE, **more):
    return graph(signature, f"{TRUNK} {body}", **{"wa": (16, 16, 3, 3), "wb": (16, 16, 3, 3), **more})


def chain(depth, **replaced):
    """`depth` 1x1 convolutions that each keep the signal whole."""
    names = ["x", *(f"t{index}" for index in range(1, depth)), "y"]
    body = "  ".join(f"{names[i + 1]} = Conv({names[i]}, w{i})" for i in range(depth))
    rotations = {f"w{i}": np.linalg.qr(normal(16, 16, seed=i))[0].reshape(16, 16, 1, 1) for i in range(depth)}
    return graph(IMAGE, body, **{**rotations, **replaced})


def classifier(batch="1", side=16, classes=10):
    """From `image` to `logits`. It keeps each pixel's place, so that pictures of noise give varied answers."""
    body = "a = Conv<strides=[2,2]>(image, wa)  b = Relu(a)  c = Flatten(b)  logits = Gemm<transB=1>(c, wb)"
    signature = f"(float[{batch},3,{side},{side}] image) => (float[{batch},{classes}] logits)"
    return graph(signature, body, wa=(16, 3, 2, 2), wb=(classes, 4 * side * side))


def pyramid():
    """With a dynamic batch and five sizes, TensorRT-RTX has many variables to number in any order."""
    step = "c{0} = Conv<strides=[2,2]>(t{0}, w{0})  d{0} = Conv(c{0}, one)  e{0} = Add(c{0}, d{0})  t{1} = Relu(e{0})"
    steps = (step.format(index, index + 1) for index in range(5))
    weights = {"one": (64, 64, 1, 1), **{f"w{index}": (64, 64, 2, 2) for index in range(5)}}
    return graph("(float[n,64,32,32] t0) => (float[n,64,1,1] t5)", "  ".join(steps), **weights)


PYRAMID = {"t0": {"shape": {"min": [1, 64, 32, 32], "opt": [4, 64, 32, 32], "max": [16, 64, 32, 32]}}}


def pictures(folder, count=24, size=(20, 24), suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"picture {index}{suffix}" for index in range(count)]
    for index, file in enumerate(files):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (*size, 3), dtype=np.uint8)).save(file)
    return files


def run(model, feeds):
    """The model's outputs for each feed, with every node run as it is written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options)
    return [np.stack(each) for each in zip(*(session.run(None, feed) for feed in feeds), strict=True)]


def sqnr(truth, got):
    return 10 * np.log10(truth.astype(float).var(axis=0).mean() / (np.square(truth.astype(float) - got).mean() + 1e-30))


def constants(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def feeder_of(model, node, index=0):
    """The node that makes input `index` of the node named `node`."""
    tensor = next(each for each in model.graph.node if each.name == node).input[index]
    return next((each for each in model.graph.node if tensor in each.output), None)


def scale_of(model, tensor):
    quantizer = next(node for node in model.graph.node if node.op_type == "QuantizeLinear" and node.input[0] == tensor)
    return float(constants(model)[quantizer.input[1]])


def contents(folder, *names):
    return {name: (Path(folder) / name).read_bytes() for name in names or ("model.onnx", "calibration.table")}


def calibrated(project, *overrides):
    """A build's chain, its stages on the samples, and its calibration."""
    resolver = Resolver(Composer(project.recipe).recipe(overrides))
    stages = resolver.stages(resolver.data, resolver.recipe.calibration.device)
    return resolver.chain, stages, resolver.chain.calibration(stages, resolver.recipe.precision)


def planner_of(chain, calibration):
    return planner_for(calibration, choose_scales(calibration, chain.recipe.algorithm), chain.timing)


def with_plugin(project, *edits, body="p = custom.Squash<gain=0.5>(t)  y = Conv(p, wc)", **settings):
    """The example plugin under another name, with `edits` made to its source."""
    source = (ROOT / "recipes/clip_boxes_plugin.py").read_text().replace("ClipBoxes", "Squash")
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    project.file("plugin.py", source), project.file("squash.py", REFERENCE)
    plugin = {"library": "plugin.py", "reference": "squash:run", **settings}
    return project.write(convnet(body, wc=(16, 16, 1, 1)), plugins={"Squash": plugin}, target="tensorrt")


def mixed(project, target):
    """Convolutions in FP32, FP16, FP16 and INT8."""
    body = """a = Conv(x, wa)  b = Conv(a, wb)  r = Relu(b)  c = Conv(r, wc)  p = MaxPool<kernel_shape=[2,2]>(c)
        d = Conv(p, wd)  y = Sigmoid(d)"""
    weights = {f"w{name}": (32, 32, 1, 1) for name in "abcd"}
    overrides = [{"layers": "Conv_a", "precision": "fp32"}, {"layers": "Conv_[bc]", "precision": "fp16"}]
    model = graph("(float[1,32,8,8] x) => (float[1,32,7,7] y)", body, **weights)
    return project.write(model, precision={"overrides": overrides}, target=target)


def viewer(project, first, shape="n,3,20,24", **weights):
    body = f"{first}  r = Relu(a)  y = Conv(r, wb)"
    model = graph(f"(float[{shape}] image) => (float[n,8,h,w] y)", body, wa=(16, 3, 3, 3), wb=(8, 16, 1, 1), **weights)
    sizes = [int(size) for size in shape.split(",")[1:]]
    entry = {
        "image": {**PIXELS, "in_graph": True},
        "shape": {"min": [1, *sizes], "opt": [2, *sizes], "max": [4, *sizes]},
    }
    project.write(model, calibration={"data": "pictures"}, inputs={"image": entry}, target="tensorrt")
    pixels = np.stack([np.asarray(Image.open(file))[None, ..., ::-1] for file in pictures(project.folder / "pictures")])
    values = ((pixels / 255 - PIXELS["mean"]) / PIXELS["std"]).astype(np.float32)
    return pixels, run(model, [{"image": each.transpose(0, 3, 1, 2) if sizes[0] == 3 else each} for each in values])[0]


def ran(result):
    return {name for name, stage in result.manifest.stages.items() if not stage.cached}


def rewrite_in_place(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@dataclass
class Said:
    code: int
    out: str
    err: str


class Project:
    def __init__(self, folder, capsys=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.recipe, self.out, self._capsys = folder, folder / "net.yaml", folder / "out", capsys

    def write(self, model=None, data=None, model_source=None, **recipe):
        """By default a small convnet on 48 random samples, stopping before the engine."""
        self.model = model or convnet()
        onnx.save(self.model, self.folder / "source.onnx")
        if "calibration" not in recipe or data is not None:
            self.data = data or self.random_data(48, seed=1)
            np.savez(self.folder / "data.npz", **self.data)
        content = {
            "model": model_source or {"path": "source.onnx"},
            "calibration": {"data": "data.npz"},
            "target": "onnx",
            "output_dir": "out",
        }
        self.recipe.write_text(yaml.safe_dump({**content, **recipe}, sort_keys=False))
        return self

    def random_data(self, count, seed):
        weights = {tensor.name for tensor in self.model.graph.initializer}
        inputs = [each for each in self.model.graph.input if each.name not in weights]
        return {
            each.name: normal(count, *(dim.dim_value for dim in each.type.tensor_type.shape.dim[1:]), seed=seed)
            for each in inputs
        }

    def file(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.folder / name

    def build(self, *overrides):
        return trtbuild.build(self.recipe, overrides)

    def cli(self, *words):
        self._capsys.readouterr()
        code = main([str(word) for word in words])
        return Said(code, *self._capsys.readouterr())

    def process(self, *words, **options):
        return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)

    def refusal(self, *overrides, code=2):
        """The message of a build that must stop with `code`, leaving no model."""
        said = self.cli("build", self.recipe, *overrides)
        assert said.code == code, said.err
        assert not (self.out / "model.onnx").exists() and not (self.out / "model.engine").exists()
        return said.err.replace(str(self.folder), "")

    @property
    def built(self):
        return onnx.load(self.out / "model.onnx")

    @property
    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())

    @property
    def precisions(self):
        return {name: layer["precision"] for name, layer in self.manifest["layers"].items()}

    def worst_sqnr(self, data=None):
        """Of any output, on samples that the build never saw."""
        data = data or self.random_data(16, seed=2)
        feeds = [{name: rows[i : i + 1] for name, rows in data.items()} for i in range(len(next(iter(data.values()))))]
        return min(sqnr(*pair) for pair in zip(run(self.model, feeds), run(self.built, feeds), strict=True))
