"""Every edit but the batch's, from a recipe to a graph that an independent run judges."""

import shutil

import numpy as np
import onnx
import pytest
from kit import PIXELS, REFERENCE, TRUNK, classifier, contents, convnet, graph, normal, pictures, ran, run, weight
from PIL import Image

import trtbuild
from trtbuild.graph.plugins import nms

EXACT = {"calibration": {}, "precision": {"default": "fp32"}}
FOUND = ["num_detections", "detection_boxes", "detection_scores", "detection_classes"]


def edited(project, model, *edits, **recipe):
    return project.write(model, model_source={"path": "source.onnx", "edits": list(edits)}, **recipe)


def ports(project, side):
    return [(port["name"], port["dtype"], port["shape"]) for port in project.manifest[side]]


def test_a_cut_keeps_what_lies_between_its_tensors(project):
    edited(project, convnet(), {"outputs": ["Conv_t", "a"]}, **EXACT).build()
    feeds = [{"x": normal(1, 16, 8, 8)}]
    t, a = run(project.built, feeds)
    np.testing.assert_allclose(np.maximum(t, 0), run(project.model, feeds)[0], atol=1e-6)
    edited(project, convnet(), {"inputs": "a"}, **EXACT).build()
    assert ports(project, "inputs") == [("a", "float32", [1, 16, 8, 8])] and "Conv_a" not in project.precisions
    np.testing.assert_allclose(run(project.built, [{"a": a[0]}])[0], np.maximum(t, 0), atol=1e-6)


def test_a_cut_removes_ops_that_cannot_be_run(project):
    model = graph(
        "(uint8[n] file) => (uint8[m] y)",
        f"x = custom.Decode(file)  {TRUNK}  y = custom.Encode(t)",
        wa=(16, 16, 3, 3),
        wb=(16, 16, 3, 3),
    )
    edited(project, model, {"inputs": "x"}, {"outputs": "t"}, data={"x": normal(48, 16, 8, 8)})
    assert "Give its shape in inputs.x.shape" in project.refusal()
    assert project.build("inputs.x.shape=[1,16,8,8]").int8_share == 1
    assert ports(project, "outputs") == [("t", "float32", [1, 16, 8, 8])]
    assert ["not run" in each["summary"] for each in project.manifest["edits"]] == [True, False]


def test_the_recipe_uses_the_new_names_even_for_the_edits_before_them(project):
    model = graph("(float[1,n] x) => (float[1,4] y)", "y = MatMul(x, w)", w=(5, 4))
    edits = {"batch": 2}, {"rename": {"x": "y", "y": "scores"}}
    edited(project, model, *edits, inputs={"y*": {"shape": [2, 5]}}, **EXACT).build()
    np.testing.assert_allclose(
        run(project.built, [{"y": np.eye(2, 5, dtype="f")}])[0][0],
        onnx.numpy_helper.to_array(model.graph.initializer[0])[:2],
    )
    assert ports(project, "outputs") == [("scores", "float32", [2, 4])]


def test_softmax_argmax_and_topk_follow_the_scores(project):
    feeds = [{"image": normal(1, 3, 16, 16)}]
    logits = run(classifier(), feeds)[0][0, 0]
    edited(project, classifier(), {"softmax": "logits"}, {"topk": 3}, **EXACT).build()
    values, indices = (each[0, 0] for each in run(project.built, feeds))
    assert indices.dtype == np.int32 and list(indices) == list(np.argsort(-logits)[:3])
    np.testing.assert_allclose(values, (np.exp(logits) / np.exp(logits).sum())[indices], rtol=1e-5)
    assert edited(project, classifier(), {"argmax": {}}, target="tensorrt").build().engine.is_file()
    assert ports(project, "outputs") == [("logits_argmax", "int32", [1])]
    assert run(project.built, feeds)[0].item() == logits.argmax()


def test_softmax_in_an_old_opset_is_over_one_axis(project):
    edited(project, convnet(opset=9), {"softmax": {"axis": 1}}, **EXACT).build()
    np.testing.assert_allclose(run(project.built, [{"x": normal(1, 16, 8, 8)}])[0].sum(axis=2), 1, rtol=1e-5)


def test_fp16_ports_need_no_cast_beside_fp16_layers(project):
    result = edited(project, convnet(), {"io": "fp16"}, target="tensorrt").build()
    assert [port[1] for side in ("inputs", "outputs") for port in ports(project, side)] == ["float16"] * 2
    x = normal(1, 16, 8, 8)
    truth, got = run(project.model, [{"x": x}])[0], run(project.built, [{"x": x.astype("e")}])[0]
    assert result.int8_share == 1 and np.abs(truth - got).max() < 0.1 * truth.max()
    project.build("precision.default=fp16")
    made = {node.output[0]: node for node in project.built.graph.node}
    assert made["a"].input[0] == "x"


def detector(decoder):
    """21 anchors on a picture of 32 by 32, with 3 classes."""
    columns = 7 if decoder == "yolov8" else 8
    levels = "".join(f"c{s} = Conv<strides=[{s},{s}]>(image, w{s})  f{s} = Reshape(c{s}, rows)  " for s in (8, 16, 32))
    boxes = "b = Mul(raw, spread)" if decoder == "yolox" else "e = Sigmoid(raw)  b = Mul(e, side)"
    end = "head = Identity(both)" if decoder == "yolov8" else "head = Transpose<perm=[0,2,1]>(both)"
    body = f"""{levels} all = Concat<axis=2>(f8, f16, f32)  raw, logits = Split<axis=1>(all, parts)  {boxes}
        scores = Sigmoid(logits)  both = Concat<axis=1>(b, scores)  {end}"""
    shape = f"{columns},21" if decoder == "yolov8" else f"21,{columns}"
    weights = {f"w{s}": weight(columns, 3, s, s) for s in (8, 16, 32)}
    constants = {
        "rows": np.int64([1, columns, -1]),
        "parts": np.int64([4, columns - 4]),
        "spread": np.float32(0.7),
        "side": np.float32(32),
    }
    return graph(f"(float[1,3,32,32] image) => (float[1,{shape}] head)", body, **weights, **constants)


def greedy(head, decoder, score, iou, most):
    """Rows of a box, its score and its class, by the plainest loops."""
    rows = head.T if decoder == "yolov8" else head
    cells = [(x, y, s) for s in (8, 16, 32) for y in range(32 // s) for x in range(32 // s)]
    found, kept = [], []
    for (x, y, w, h, *rest), (column, row, stride) in zip(rows, cells, strict=True):
        if decoder == "yolox":
            x, y, w, h = (x + column) * stride, (y + row) * stride, np.exp(w) * stride, np.exp(h) * stride
        scores = rest if decoder == "yolov8" else [rest[0] * each for each in rest[1:]]
        found += [(x - w / 2, y - h / 2, x + w / 2, y + h / 2, s, c) for c, s in enumerate(scores) if s >= score]

    def overlap(a, b):
        common = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)

    for box in sorted(found, key=lambda each: -each[4]):
        kept += [box] if all(box[5] != other[5] or overlap(box, other) <= iou for other in kept) else []
    assert 0 < len(kept) < len(found)
    return np.array(kept[:most])


@pytest.mark.parametrize("decoder", ["yolox", "yolov5", "yolov8"])
def test_nms_gives_what_a_plain_loop_does(project, decoder):
    settings = {"decoder": decoder, "score": 0.3, "iou": 0.05, "most": 16, "form": "standard"}
    edited(project, detector(decoder), {"batch": 3}, {"nms": settings}, **EXACT).build()
    images = normal(3, 3, 32, 32)
    counts, *found = (each[0] for each in run(project.built, [{"image": images}]))
    for index, head in enumerate(run(project.model, [{"image": each[None]} for each in images])[0]):
        wanted, got = greedy(head[0], decoder, 0.3, 0.05, 16), np.column_stack([each[index] for each in found])
        assert counts[index, 0] == len(wanted) and not got[len(wanted) :].any()
        np.testing.assert_allclose(got[: len(wanted)], wanted, atol=1e-3)


def test_the_standard_form_equals_the_plugins_reference_on_crowded_boxes(project):
    model = graph("(float[1,600,4] a, float[1,600,2] b) => (float[1,600,4] boxes, float[1,600,2] scores)",
                  "m = Abs(a)  low, size = Split<axis=2>(m)  high = Add(low, size)  boxes = Concat<axis=2>(low, high)  scores = Sigmoid(b)")  # fmt: skip
    settings = {"boxes": "boxes", "scores": "scores", "background": 0, "iou": 0.4, "most": 300, "form": "standard"}
    edited(project, model, {"nms": settings}, **EXACT).build()
    feeds = [{"a": normal(1, 600, 4), "b": normal(1, 600, 2)}]
    fields = {"score_threshold": 0.25, "iou_threshold": 0.4, "max_output_boxes": 300, "background_class": 0}
    wanted = nms.efficient_nms(*(each[0] for each in run(model, feeds)), **fields)
    assert 100 < wanted[0].item() < 300
    for right, got in zip(wanted, run(project.built, feeds), strict=True):
        np.testing.assert_array_equal(got[0], right)


def yolo(project, **recipe):
    pictures(project.folder / "images", 32, size=(32, 32))
    shape = {"min": [1, 3, 32, 32], "opt": [2, 3, 32, 32], "max": [16, 3, 32, 32]}
    inputs = {"image": {"shape": shape, "image": {**PIXELS, "in_graph": True}}}
    edits = {"batch": "dynamic"}, {"nms": {"decoder": "yolox", "most": 20}}, {"io": "fp16"}
    return edited(project, detector("yolox"), *edits, inputs=inputs, calibration={"data": "images"}, **recipe)


def test_nms_takes_the_form_that_the_target_runs_and_has_the_same_outputs_in_both(project):
    pins = {"overrides": [{"layers": "Conv_c8", "precision": "int8"}]}
    assert yolo(project, precision=pins).build().manifest.nms.classes == 3
    assert [each["op"] for each in project.manifest["plugins"]] == ["EfficientNMS_TRT"]
    assert [node.op_type for node in project.built.graph.node if node.domain] == ["EfficientNMS_TRT"]
    with_plugin = ports(project, "outputs")
    assert [name for name, *_ in with_plugin] == FOUND and with_plugin[1][1:] == ("float16", ["batch", 20, 4])
    assert project.build("target=tensorrt").engine.is_file() and project.precisions["Conv_c8"] == "int8"
    assert ports(project, "outputs") == with_plugin and not project.manifest["plugins"]
    frames = np.stack([np.asarray(Image.open(file)) for file in sorted((project.folder / "images").iterdir())[:5]])
    assert run(project.built, [{"image": frames}])[0].min() > 0


def test_the_lock_of_an_edited_model_rebuilds_its_bytes_without_the_data(project, tmp_path):
    released = contents(
        trtbuild.release(yolo(project, target="tensorrt").recipe).output_dir, "model.onnx", "model.engine"
    )
    other = shutil.copytree(project.folder, tmp_path / "other", ignore=shutil.ignore_patterns("out", "images"))
    assert (
        contents(trtbuild.release(other / "net.yaml", ["cache_dir=empty"], locked=True).output_dir, *released)
        == released
    )
    said = project.cli("release", project.recipe, "--locked", "model.edits.1.nms.iou=0.5")
    assert said.code == 4 and "model.edits.1.nms.iou: 0.65 in the lock, 0.5 now" in said.err


def test_an_edit_is_in_the_cache_key(project):
    first = contents(edited(project, convnet(), {"outputs": "t"}).build().output_dir)
    assert ran(project.build()) == set()
    assert contents(project.build("model.edits.0.outputs=b").output_dir) != first


SURGERY = """import numpy as np, onnx, pathlib
def edit(model):
    gain = float(pathlib.Path(__file__).with_name("gain.txt").read_text())
    {}
"""
SCALED = """model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(gain), "gain"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["y", "gain"], ["z"]))
    model.graph.output[0].name = "z"
"""


def operated(project, body):
    project.file("surgery.py", SURGERY.format(body)), project.file("gain.txt", "2")
    return edited(project, convnet(), {"call": "surgery:edit"}, **EXACT)


def test_a_function_may_add_to_the_model_and_is_never_stale(project):
    feeds = [{"x": normal(1, 16, 8, 8)}]
    operated(project, SCALED)
    for gain in (2, 3):
        project.file("gain.txt", str(gain)), project.build()
        np.testing.assert_allclose(run(project.built, feeds)[0], gain * run(project.model, feeds)[0], atol=1e-5)
    assert ran(project.build()) == set()


def test_check_runs_no_function_and_a_lock_pins_its_code(project):
    assert "does not run" in operated(project, "raise SystemExit").cli("check", project.recipe).err
    operated(project, SCALED)
    words = [f"calibration.data={project.folder / 'data.npz'}"]
    np.savez(project.folder / "data.npz", x=normal(16, 16, 8, 8))
    trtbuild.release(project.recipe, words)
    project.file("surgery.py", SURGERY.format(SCALED) + "# changed\n")
    assert "code surgery" in project.cli("release", project.recipe, *words, "--locked").err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('model.graph.node[1].op_type = "Softplus"', "changes the model's results: 'y', which the node 'Relu_y' gives"),
        ('model.graph.node[-1].output[0] = model.graph.output[0].name = "z"', "its output 'z' is neither"),
        ('model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"', "changes the input 'x'"),
        ("return model.graph", "returned GraphProto"),
        ("1 / 0", "surgery:edit failed with ZeroDivisionError"),
    ],
)
def test_a_function_that_changes_results_is_refused(project, body, words):
    assert words in (message := operated(project, body).refusal()) and "model.edits.0.call" in message


def test_a_plugin_is_run_by_its_reference(project):
    model = convnet("y = custom.Squash(t)")
    project.file("squash.py", REFERENCE)
    edited(project, model, {"batch": 2}, plugins={"Squash": {}}, **EXACT)
    assert "'Squash_y' is a Squash, which needs plugins.Squash.reference" in project.refusal()
    assert project.build("plugins.Squash.reference=squash:run").manifest.outputs[0].shape == [2, 16, 8, 8]


@pytest.mark.parametrize(
    ("model", "edits", "words"),
    [
        (convnet(), [{"batch": 0}], "give `dynamic` or a number"),
        (convnet(), [{"bacth": 2}], "Did you mean 'batch'"),
        (convnet(), [{"batch": 2, "io": "fp16"}], "this one has batch and io"),
        (convnet(), [{"nms": {"decoder": "yolox"}}, {"batch": 2}], "put `batch` before it"),
        (convnet(), [{"nms": {"boxes": "y"}}], "both `boxes` and `scores`"),
        (convnet(), [{"outputs": "Relu_bb"}], "Did you mean 'Relu_b'"),
        (convnet(), [{"outputs": "x"}], "is an input"),
        (convnet("y = Add(t, a)"), [{"inputs": ["a", "b", "t"]}], "cannot start at 'b'"),
        (convnet(), [{"rename": {"y": "t"}}], "already has something named 't'"),
        (convnet(), [{"rename": {"t": "z"}}], "no input or output 't'"),
        (convnet(), [{"softmax": "y"}], "Give that axis in `axis`"),
        (
            classifier(),
            [{"softmax": {}}, {"softmax": {}}],
            "model.edits.1.softmax: 'logits_softmax' holds probabilities",
        ),
        (classifier(), [{"topk": 11}], "only 10 classes"),
        (convnet("y = Mul(t, much)", much=np.float32(1e6)), [{"io": "fp16"}], "FP16 ends at 65504"),
        (convnet("r = RandomNormalLike(t)  y = Add(t, r)"), [{"batch": 2}], "'RandomNormalLike_r'"),
        (convnet(), [{"nms": {"decoder": "yolov8"}}], "another layout"),
        (detector("yolox"), [{"nms": {"decoder": "yolov5"}}], "use `decoder: yolox`"),
        (detector("yolov5"), [{"nms": {"decoder": "yolox"}}], "use `decoder: yolov5`"),
        (detector("yolov5"), [{"nms": {"decoder": "yolov8"}}], "not all from 0 to 1"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_edit_says_what_to_do(project, model, edits, words):
    assert words in edited(project, model, *edits, **EXACT).refusal()
