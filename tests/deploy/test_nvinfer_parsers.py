"""The DeepStream export's reading of outputs. Its parsers are compiled, and called as nvinfer calls them."""

import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from exporting import as_if_built, exported, needs_compiler, on_pictures, settings_of, written
from kit import classifier, graph, pictures
from onnx import helper

from trtbuild.deploy import deepstream
from trtbuild.deploy.bundle import Bundle
from trtbuild.records.roles import Head, Role

STAND_IN = Path(__file__).with_name("nvinfer")
TYPES = {"float32": 0, "float16": 1, "int32": 3, "int64": 4}
WIDTH, HEIGHT = 64, 32
pytestmark = needs_compiler


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    caller = tmp_path_factory.mktemp("nvinfer") / "caller"
    subprocess.run(
        ["g++", "-std=c++17", f"-I{STAND_IN}/includes", STAND_IN / "caller.cpp", "-ldl", "-o", caller], check=True
    )

    def parsed(config, outputs, code=0):
        settings, folder = settings_of(config), config.parent
        if not (library := folder / settings["custom-lib-path"]).exists():
            words = ["sh", folder / "build_parser.sh", "-O0", "-Wall", "-Werror"]
            subprocess.run(words, env={**os.environ, "DEEPSTREAM": str(STAND_IN)}, check=True)
        if settings["network-type"] == "0":
            function, classes = settings["parse-bbox-func-name"], settings["num-detected-classes"]
            threshold = settings_of(config, "class-attrs-all")["pre-cluster-threshold"]
        else:
            function, classes, threshold = settings["parse-classifier-func-name"], 0, settings["classifier-threshold"]
        words = [caller, library, function, *settings["infer-dims"].split(";")[:0:-1], classes, threshold]
        for index, (name, values) in enumerate(outputs.items()):
            values.tofile(file := caller.with_name(str(index)))
            words += [name, TYPES[values.dtype.name], values.size, file]
        result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result.stderr if code else [line.split("\t") for line in result.stdout.splitlines()]

    return parsed


def giving(**shapes):
    """A model whose outputs have those shapes for each frame."""
    body = "".join(f"{n}_flat = MatMul(flat, {n}_w)  {n} = Reshape({n}_flat, {n}_shape)  " for n in shapes)
    weights = {f"{name}_w": (3, int(np.prod(shape))) for name, shape in shapes.items()}
    weights |= {f"{name}_shape": np.array([1, *shape]) for name, shape in shapes.items()}
    outputs = ", ".join(f"float[1,{','.join(map(str, shape))}] {name}" for name, shape in shapes.items())
    signature = f"(float[1,3,{HEIGHT},{WIDTH}] image) => ({outputs})"
    return graph(signature, f"mean = GlobalAveragePool(image)  flat = Flatten(mean)  {body}", **weights)


def detector(project, head, names=(), **shapes):
    bundle = as_if_built(on_pictures(project, giving(**shapes), validation={"enabled": False}))
    roles = [Role("detections", head.outputs, heads=[head])]
    record = dataclasses.replace(bundle.record, roles=roles, class_names=list(names))
    return written(deepstream.export(Bundle(bundle.folder, record)), project.folder / "export") / "config_detector.txt"


def table(rows, columns, filled, rest=0):
    values = np.full((rows, columns), rest, np.float32)
    for row, content in filled.items():
        values[row] = content
    return values


def test_logits_become_the_best_class_with_its_probability_and_its_name(project, parse):
    model = classifier(classes=3)
    model.graph.output[0].name = model.graph.node[-1].output[0] = odd = 'lo"gits??/\\n'
    helper.set_model_props(model, {"names": "{0: 'ant', 1: 'bee; wasp', 2: 'cat'}"})
    config = (
        exported(on_pictures(project, model, outputs={odd: {"kind": "classes"}}), "deepstream")
        / "config_classifier.txt"
    )
    for dtype in (np.float32, np.float16):
        [(index, confidence, label)] = parse(config, {odd: np.log([1, 6, 3]).astype(dtype) - 2})
        assert (index, float(confidence), label) == ("1", pytest.approx(0.6, abs=1e-3), "bee, wasp")
    assert "not this export's" in parse(config, {odd: np.zeros(2, np.float32)}, code=1)
    raw = settings_of(config.with_name("config_infer.txt"))
    assert raw["network-type"] == "100" and "custom-lib-path" not in raw and "build_parser.sh" in project.notes


def test_probabilities_need_no_parser_and_have_the_names_of_the_metrics_classes(project):
    model = classifier(classes=2)
    model.graph.node.append(helper.make_node("Softmax", ["logits"], ["shares"], "last"))
    model.graph.output[0].name = "shares"
    for index, file in enumerate(pictures(project.folder / "all", 40)[24:]):
        (place := project.folder / "labelled" / ("Cat", "Dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        shutil.move(file, place)
    on_pictures(project, model, validation={"data": "labelled", "metric": "top1", "check_data": False})
    settings = settings_of((folder := exported(project, "deepstream")) / "config_classifier.txt")
    assert settings["network-type"] == "1" and "custom-lib-path" not in settings
    assert (folder / settings["labelfile-path"]).read_text() == "Cat;Dog\n"


@pytest.mark.parametrize(
    ("head", "outputs", "expected"),
    [
        (
            Head(["y"], [1], [7], 3, "plain", "centres"),
            {"y": table(20, 7, {5: [20, 10, 8, 4, 0.1, 0.3, 0.9], 6: [9, 9, 4, 4, 0.2, 0.1, 0]}).T},
            [2, 0.9, 16, 8, 8, 4],
        ),
        (
            Head(["y"], [-1], [7], 3, "objectness", "centres"),
            {"y": table(20, 7, {19: [60, 10, 20, 4, 0.5, 0.1, 0.8], 6: [9, 9, 4, 4, 0.2, 1, 0]})},
            [1, 0.4, 50, 8, 14, 4],
        ),
        (
            Head(["y"], [-1], [7], 3, "objectness", "grid"),
            {"y": table(42, 7, {32 + 6: [0.5, -0.25, 0, np.log(0.5), 1, 0.7, 0.1]})},
            [0, 0.7, 32, 8, 16, 8],
        ),
        (
            Head(["boxes", "scores"], [-1, -1], [4, 3], 3, "softmax", "corners", are_logits=True, background=0),
            {
                "scores": np.log(table(20, 3, {3: [5, 1, 4]}, [98, 1, 1])),
                "boxes": table(20, 4, {3: [0.25, 0.5, 0.5, 1]}),
            },
            [2, 0.4, 16, 16, 16, 16],
        ),
        (
            Head(["boxes", "scores"], [-1, -1], [4, 2], 2, "plain", "centres", are_logits=True),
            {"scores": table(20, 2, {3: [-1, 0]}, -9), "boxes": table(20, 4, {3: [0.5, 0.5, 0.5, 0.5]})},
            [1, 0.5, 16, 8, 32, 16],
        ),
        (
            Head(["y"], [-1], [6], 2, "listed", "corners"),
            {"y": table(20, 6, {0: [1, 2, 11, 22, 0.8, 79]})},
            [79, 0.8, 1, 2, 10, 20],
        ),
    ],
    ids=["YOLOv8", "YOLOv5, cut at the edge", "YOLOX", "softmax and shares", "sigmoid", "listed"],
)
def test_a_head_becomes_boxes_in_pixels(project, parse, head, outputs, expected):
    config = detector(project, head, **{name: values.shape for name, values in outputs.items()})
    assert np.array(parse(config, outputs), float).tolist() == [pytest.approx(expected, abs=1e-4)]
    assert settings_of(config)["cluster-mode"] == ("4" if head.scoring == "listed" else "2")


def test_the_background_keeps_its_place_among_the_labels(project):
    head = Head(["boxes", "scores"], [-1, -1], [4, 3], 3, "softmax", "corners", background=0)
    config = detector(project, head, ["cat", "dog"], boxes=(20, 4), scores=(20, 3))
    assert config.with_name("labels.txt").read_text().split() == ["background", "cat", "dog"]


def test_offsets_from_unknown_anchors_are_left_raw(project):
    config = detector(project, Head(["y"], [-1], [7], 3, "plain", "offsets"), y=(20, 7))
    assert not config.exists() and settings_of(config.with_name("config_infer.txt"))["network-type"] == "100"


def test_the_outputs_of_nms_are_read_up_to_their_count(project, parse):
    model = giving(corners=(20, 4), classes=(20, 3))
    names = ["count", "boxes", "scores", "labels"]
    fields = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_output_boxes": 5}
    model.graph.node.append(helper.make_node("EfficientNMS_TRT", ["corners", "classes"], names, "nms", **fields))
    del model.graph.output[:]
    kinds = [(6, [1, 1]), (1, [1, 5, 4]), (1, [1, 5]), (6, [1, 5])]
    model.graph.output.extend(
        helper.make_tensor_value_info(name, *kind) for name, kind in zip(names, kinds, strict=True)
    )
    on_pictures(project, model, plugins={"EfficientNMS_TRT": {}}, validation={"enabled": False})
    config = exported(project, "deepstream") / "config_detector.txt"
    assert (settings_of(config)["num-detected-classes"], settings_of(config)["cluster-mode"]) == ("3", "4")
    for floats, integers in ((np.float32, np.int32), (np.float16, np.int64)):
        boxes, scores = floats([[1, 2, 11, 22], *[[4, 4, 8, 8]] * 4]), floats([0.75, 0.125, 1, 1, 1])
        outputs = dict(zip(names, (integers([2]), boxes, scores, integers([2, 0, 1, 1, 1])), strict=True))
        assert np.array(parse(config, outputs), float).tolist() == [[2, 0.75, 1, 2, 10, 20], [0, 0.125, 4, 4, 4, 4]]


@pytest.mark.parametrize("form", ["plugin", "standard"])
def test_the_nms_edit_is_read_in_either_form_under_any_names(project, parse, form):
    model = giving(raw=(7, 20))
    model.graph.node.append(helper.make_node("Sigmoid", ["raw"], ["head"], "last"))
    model.graph.output[0].name = "head"
    edits = [{"nms": {"decoder": "yolov8", "most": 5, "form": form}}, {"rename": {"detection_boxes": "where"}}]
    on_pictures(project, model, model_source={"path": "source.onnx", "edits": edits}, validation={"enabled": False})
    config = exported(project, "deepstream") / "config_detector.txt"
    assert (settings_of(config)["num-detected-classes"], settings_of(config)["cluster-mode"]) == ("3", "4")
    outputs = {
        "num_detections": np.int32([1]),
        "where": table(5, 4, {0: [1, 2, 11, 22]}),
        "detection_scores": np.float32([0.5, 0, 0, 0, 0]),
        "detection_classes": np.int32([2, 0, 0, 0, 0]),
    }
    assert np.array(parse(config, outputs), float).tolist() == [[2, 0.5, 1, 2, 10, 20]]


def test_the_parser_opens_the_plugin_libraries(project, parse):
    source = project.file("plugin.cpp", '#include <cstdio>\nstatic int said = puts("registered");\n')
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library := project.folder / "plugin.so"], check=True)
    settings = {"outputs": {"logits": {"kind": "classes"}}, "validation": {"keep_samples": 1}, "target": "tensorrt"}
    on_pictures(project, classifier(classes=3), **settings)
    export = deepstream.export(as_if_built(project, libraries={"my $plugin.so": library.read_bytes()}))
    config = written(export, project.folder / "export") / "config_classifier.txt"
    assert parse(config, {"logits": np.float32([0, 0, 99])}) == [["registered"], ["2", "1.000000", "2"]]
