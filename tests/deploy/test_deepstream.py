"""The DeepStream export: what nvinfer feeds, and how it comes by an engine."""

import numpy as np
import onnx
import pytest
from exporting import ODD_INPUT, ODD_NODE, as_if_built, exported, odd_classifier, on_pictures, settings_of, written
from kit import classifier, graph, run, sqnr, viewer

from trtbuild.calibration import table
from trtbuild.deploy import deepstream


def as_nvinfer_feeds(settings, pixels):
    """`pixels` have their channels last, in the model's order."""
    values = float(settings["net-scale-factor"]) * (pixels - np.array(settings["offsets"].split(";"), float))
    return np.float32(values if settings["network-input-order"] == "1" else np.moveaxis(values, -1, -3))


def results(config, pixels, name="image"):
    settings = settings_of(config)
    onnx.checker.check_model(model := onnx.load(config.parent / settings["onnx-file"]), full_check=True)
    return run(model, [{name: each} for each in as_nvinfer_feeds(settings, pixels)])[0]


def test_deepstreams_preprocessing_and_graph_together_compute_the_source(project):
    folder = exported(odd_classifier(project), "deepstream")
    pixels = np.random.default_rng(0).integers(60, 190, (8, 1, 16, 16, 3))
    ours = np.float32(np.moveaxis((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], -1, -3))
    truth = run(project.model, [{ODD_INPUT: each} for each in ours])[0]
    assert sqnr(truth, results(folder / "config_infer.txt", pixels, ODD_INPUT)) > 30
    assert 30 < sqnr(truth, results(folder / "config_infer_trt8.txt", pixels, ODD_INPUT)) < 40  # With its Q/DQ pairs.
    assert sqnr(truth, results(folder / "config_infer_dla.txt", pixels, ODD_INPUT)) > 40
    fed = as_nvinfer_feeds(settings_of(folder / "config_infer.txt"), pixels)
    assert np.allclose(ours / deepstream.export(as_if_built(project)).input_factors[ODD_INPUT], fed, atol=1e-5)
    assert {ODD_INPUT, f"{ODD_INPUT}/over_std"} <= table.read(folder / "calibration.table").usable.keys()


def test_a_graph_that_takes_uint8_pixels_gets_them_as_fp32_with_dims_in_nvinfers_order(project):
    pixels, truth = viewer(project, "a = Conv<pads=[1,1,1,1]>(image, wa)")
    project.build("target=onnx")
    for config in (exported(project, "deepstream") / f"config_infer{route}.txt" for route in ("", "_trt8")):
        assert settings_of(config)["infer-dims"] == "3;20;24" and sqnr(truth, results(config, pixels)) > 25


def test_a_half_precision_input_gets_fp32(project):
    weights = np.random.default_rng(0).standard_normal((8, 3, 1, 1)).astype(np.float16)
    model = graph("(float16[1,3,8,8] image) => (float16[1,8,8,8] y)", "y = Conv(image, w)", w=weights)
    on_pictures(project, model, image={"divide": 255, "std": [1, 0.5, 0.25]})
    pixels = np.random.default_rng(1).integers(0, 256, (8, 1, 8, 8, 3))
    truth = np.einsum("snhwc,oc->snohw", pixels / 255 / [1, 0.5, 0.25], weights[..., 0, 0])
    for config in (exported(project, "deepstream") / f"config_infer{route}.txt" for route in ("", "_trt8")):
        assert sqnr(truth, results(config, pixels)) > 45


@pytest.mark.parametrize(
    ("interpolation", "expected"), [("nearest", ("0", None)), ("bilinear", ("1", None)), ("bicubic", ("2", "1"))]
)
def test_frames_are_scaled_with_the_recipes_filter(project, interpolation, expected):
    on_pictures(project, classifier(), image={"divide": 255, "interpolation": interpolation})
    settings = settings_of(exported(project, "deepstream") / "config_infer.txt")
    assert (settings["scaling-filter"], settings.get("scaling-compute-hw")) == expected


def test_each_config_names_the_engine_that_nvinfer_will_save_and_a_new_build_names_another(project):
    folder = exported(odd_classifier(project, pinned="fp16"), "deepstream")
    for route, ending in {"": "gpu0_fp32", "_trt8": "gpu0_int8", "_dla": "dla0_int8"}.items():
        settings = settings_of(folder / f"config_infer{route}.txt")
        assert settings["model-engine-file"] == f"{settings['onnx-file']}_b4_{ending}.engine"
    assert settings["layer-device-precision"] == f"{ODD_NODE}:fp32:gpu"  # INT8 mode has no FP16.
    project.build("algorithm=percentile")
    again = settings_of(exported(project, "deepstream") / "config_infer_dla.txt")
    assert again["model-engine-file"] != settings["model-engine-file"]


@pytest.mark.parametrize(("version", "route"), [("8.5.3.1", "_trt8"), ("10.14.1", "")])
def test_a_copied_engine_lies_where_nvinfer_would_replace_it(project, version, route):
    bundle = as_if_built(on_pictures(project, classifier()), version)
    folder = written(deepstream.export(bundle), project.folder / "export")
    settings = settings_of(folder / f"config_infer{route}.txt")
    assert [path.name for path in folder.glob("*.engine")] == [settings["model-engine-file"]]
    assert settings["model-engine-file"].startswith(settings["onnx-file"])


def test_an_engine_whose_input_nvinfer_cannot_feed_is_not_copied(project):
    on_pictures(project, classifier(), image={"preset": "torchvision"})
    assert not any(name.endswith(".engine") for name in deepstream.export(as_if_built(project, "10.14.1")).files)


@pytest.mark.parametrize(
    ("signature", "body", "said"),
    [
        ("(float[3,8,8] image) => (float[3,8,8] y)", "y = Relu(image)", "needs a batch axis"),
        ("(float[1,3,8,8] image) => (float[3,64] y)", "y = Flatten<axis=2>(image)", "is [3, 64] for a batch of 1"),
        (
            "(uint8[1,3,8,8] image) => (float[1,8,8,3] y)",
            "t = Transpose<perm=[0,2,3,1]>(image)  y = Cast<to=1>(t)",
            "float input",
        ),
    ],
    ids=["no batch", "rows that are not frames", "uint8 arithmetic"],
)
def test_a_model_that_nvinfer_would_misread_is_refused(project, signature, body, said):
    refusal = on_pictures(project, graph(signature, body), image={"divide": 1}).cli("export", project.out, "deepstream")
    assert refusal.code == 2 and said in refusal.err and not (project.out / "deepstream").exists()
