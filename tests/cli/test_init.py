"""From a model and a folder to a recipe."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import yaml
from kit import classifier, graph, pictures

from trtbuild.cli.init import Request, init


def test_init_check_and_build_take_a_model_and_a_folder_to_an_engine(project):
    pictures(project.folder / "my images", 32)
    onnx.save(classifier("batch"), model := project.folder / "tiny net.onnx")
    assert project.cli("init", model, "--data", project.folder / "my images", "--preset", "torchvision").code == 0
    for verb in ("check", "build"):
        assert project.cli(verb, "tiny net.yaml").code == 0
    assert "exists" in project.cli("init", model).err and Path("outputs/tiny net/model.engine").is_file()


def test_init_never_guesses_the_preprocessing(project):
    pictures(project.folder / "images", 8)
    onnx.save(classifier(), model := project.folder / "net.onnx")
    assert "inputs.image.image.divide" in project.cli("init", model, "--data", project.folder / "images").err
    said = project.cli("build", "net.yaml")
    assert said.code == 2 and "inputs.image.image.mean: it is still ???" in said.err
    recipe, open_keys = init(
        Request(str(model), str(project.folder / "images"), output="asked.yaml"), lambda *_: "caffe"
    )
    assert not open_keys and yaml.safe_load(recipe.read_text())["inputs"]["image"]["image"]["channels"] == "bgr"


def test_init_reads_a_preprocessor_file_and_finds_the_layout_and_custom_ops(project):
    config = {
        "size": {"shortest_edge": 256},
        "crop_size": {"height": 224, "width": 224},
        "resample": 3,
        "image_mean": [0.5] * 3,
        "image_std": [0.2] * 3,
    }
    onnx.save(
        graph('(float[n,h,w,3] "in:0") => (float[n] y)', 'y = custom.Odd("in:0")'), model := project.folder / "net.onnx"
    )
    recipe, open_keys = init(Request(str(model), preprocessor=str(project.file("p.json", json.dumps(config)))))
    entry = yaml.safe_load(recipe.read_text())["inputs"]["in:0"]
    assert entry["shape"]["max"] == [8, 224, 224, 3] and open_keys == ["calibration.data", "plugins.Odd.library"]
    assert [entry["image"][key] for key in ("layout", "crop_fraction", "interpolation", "divide")] == [
        "nhwc",
        0.875,
        "bicubic",
        255,
    ]


def test_init_suggests_edits_that_work_once_they_are_uncommented(project):
    body = "c = Conv(image, w)  r = Reshape(c, rows)  s = Sigmoid(r)  head = Mul(s, sizes)"
    sizes = np.float32([16] * 4 + [1] * 3)[:, None]
    model = graph(
        "(float[1,3,16,16] image) => (float[1,7,256] head)",
        body,
        w=(7, 3, 1, 1),
        rows=np.int64([1, 7, -1]),
        sizes=sizes,
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = "input.1"
    onnx.save(model, "net.onnx"), pictures(Path("images"), 8)
    recipe, _ = init(Request("net.onnx", "images", "yolo"))
    assert "edits" not in yaml.safe_load(recipe.read_text())["model"]
    edits = yaml.safe_load(re.sub(r"# (edits:|  - \{(?!layers))", r"\1", recipe.read_text()))["model"]["edits"]
    assert edits == [{"batch": "dynamic"}, {"nms": {"decoder": "yolov8"}}, {"rename": {"input.1": "input"}}]
    project.write(model, model_source={"path": "source.onnx", "edits": edits}, calibration={})
    assert project.build("precision.default=fp32").manifest.inputs[0].shape == ["batch", 3, 16, 16]
