"""INT4 and NVFP4: what is written, how well it is rounded, and what recovery does about a layer that suffers."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from kit import constants, convnet, feeder_of, graph, normal, run, sqnr

import trtbuild
from trtbuild.formats import FP8, INT4, NVFP4
from trtbuild.graph import onnxfile, protos
from trtbuild.graph.executor import Executor
from trtbuild.graph.simulate import simulated
from trtbuild.quantize import weights
from trtbuild.recovery import gptq

SIGNATURE = "(float[1,8,128] x) => (float[1,8,{}] y)"


def correlated(count, seed):
    """As activations are: most of their energy lies in a few directions."""
    return {"x": normal(count, 8, 12, seed=seed) @ normal(12, 128) / 3 + normal(count, 8, 128, seed=seed) / 10}


def perceptron(project, outputs=64, precision="int4", **recipe):
    body = "a = MatMul(x, wa)  b = Relu(a)  y = MatMul(b, wb)"
    model = graph(SIGNATURE.format(outputs), body, wa=(128, 192), wb=(192, outputs))
    settings = precision if isinstance(precision, dict) else {"default": precision}
    return project.write(model, correlated(96, 1), precision=settings, **recipe)


def simulated_sqnr(project):
    data = correlated(16, 2)["x"]
    execute = Executor(simulated(onnxfile.read(project.out / "model.onnx").graph)).run
    truth = run(project.model, [{"x": each[None]} for each in data])[0]
    return sqnr(truth, np.stack([execute({"x": each[None]})["y"] for each in data]))


def block_size_of(model, node):
    return next(each.i for each in feeder_of(model, node, 1).attribute if each.name == "block_size")


def test_int4_has_whole_blocks_of_weights_and_no_pairs_on_activations(project):
    perceptron(project).build()
    built = project.built
    assert project.precisions["MatMul_a"] == project.precisions["MatMul_y"] == "int4"
    assert [block_size_of(built, name) for name in ("MatMul_a", "MatMul_y")] == [128, 64]
    codes, scales = (constants(built)[name] for name in feeder_of(built, "MatMul_a", 1).input)
    assert (codes.dtype, codes.shape, scales.dtype, scales.shape) == (ml_dtypes.int4, (128, 192), np.float16, (1, 192))
    assert not any(node.op_type == "QuantizeLinear" for node in built.graph.node)
    assert not (project.out / "calibration.table").exists()
    assert project.worst_sqnr(correlated(16, 2)) == pytest.approx(simulated_sqnr(project), abs=0.2)


@pytest.mark.parametrize(("fallback", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp32", np.float32)])
def test_int4_layers_compute_in_the_fallback(project, fallback, dtype):
    perceptron(project, target="ada").build(f"precision.fallback={fallback}")
    assert constants(project.built)[feeder_of(project.built, "MatMul_a", 1).input[1]].dtype == dtype
    assert project.manifest["validation"]["sqnr_db"] > 20 and project.cli("explain", project.out).code == 0


def test_the_block_size_is_a_setting(project):
    perceptron(project).build("precision.block_size=32")
    assert block_size_of(project.built, "MatMul_a") == 32


@pytest.mark.parametrize(("precision", "gain"), [("int4", 6), ("nvfp4", 1), ("fp8", 1)])
def test_compensated_rounding_beats_nearest(project, precision, gain):
    figures = []
    for recovers in ("false", "true"):
        words = [f"recovery.enabled={recovers}", "recovery.max_slowdown=0", "validation.min_sqnr=5"]
        perceptron(project, precision=precision).build(*words)
        assert project.precisions["MatMul_a"] == project.precisions["MatMul_y"] == precision
        figures.append(simulated_sqnr(project))
    assert figures[1] > figures[0] + gain


@pytest.mark.parametrize("form", [INT4, NVFP4, FP8], ids=lambda form: form.name)
def test_without_correlations_the_kernel_rounds_as_the_format_does(form):
    steps = normal(1, 64, 500) * np.float32(form.largest_code) * np.geomspace(1e-4, 1, 500, dtype=np.float32)
    codes = gptq.Feedback.of(np.eye(64, dtype=np.float32)[None], 64).codes(steps, form)
    expected = weights.rounded(steps.copy(), form).astype(np.float32)
    assert np.array_equal(weights.from_stored(codes, form).astype(np.float32), expected)


@pytest.mark.parametrize("transposed", [0, 1])
def test_an_odd_number_of_outputs_is_padded_and_cut_again(project, transposed):
    shape = (61, 128) if transposed else (128, 61)
    model = graph(
        "(float[1,128] x) => (float[1,61] y)", f"y = Gemm<transB={transposed}>(x, w, b)", w=shape, b=normal(61)
    )
    project.write(model, precision={"default": "int4"}).build()
    assert constants(project.built)[feeder_of(project.built, "Gemm_y", 1).input[0]].shape == (128, 64)
    assert project.worst_sqnr() > 15


@pytest.mark.parametrize(("precision", "least", "wider"), [("int4", 27, "int4"), ("nvfp4", 19, "fp8")])
def test_the_layer_that_suffers_most_gets_8_bits(project, precision, least, wider):
    body = "a = MatMul(x, loud)  b = MatMul(x, quiet)  y = Add(a, b)"
    model = graph(SIGNATURE.format(64), body, loud=normal(128, 64), quiet=normal(128, 64, seed=1) / 10)
    project.write(model, precision={"default": precision}).build(f"validation.min_sqnr={least}")
    layers = project.manifest["layers"]
    assert layers["MatMul_a"]["precision"] == wider and "8 bits" in layers["MatMul_a"]["reason"]
    assert (layers["MatMul_b"]["precision"], layers["MatMul_b"]["reason"]) == (precision, "precision.default")
    assert project.manifest["validation"]["sqnr_db"] > least


def test_where_8_bits_are_too_few_a_layer_gets_16(project):
    body = "a = MatMul(x, loud)  b = MatMul(x, quiet)  y = Add(a, b)"
    model = graph(SIGNATURE.format(64), body, loud=normal(128, 64), quiet=normal(128, 64, seed=1) / 300)
    project.write(model, precision={"default": "int4"}).build("validation.min_sqnr=50")
    assert (project.precisions["MatMul_a"], project.precisions["MatMul_b"]) == ("fp16", "int4")
    assert project.worst_sqnr() > 50


@pytest.mark.parametrize("default", ["int8", "fp16"])
def test_an_override_gives_one_layer_4_bits(project, default):
    overrides = [{"layers": "MatMul_y", "precision": "int4"}]
    perceptron(project, precision={"default": default, "overrides": overrides}).build("recovery.max_slowdown=0")
    assert (project.precisions["MatMul_a"], project.precisions["MatMul_y"]) == (default, "int4")
    assert project.worst_sqnr(correlated(16, 2)) > 20


def test_nvfp4_inputs_are_simulated_as_the_format_defines_them(project):
    model = graph(SIGNATURE.format(128), "y = MatMul(x, w)", w=np.eye(128, dtype=np.float32) * 6)
    project.write(model, precision={"default": "nvfp4"}, recovery={"enabled": False}).build()
    x, unit = normal(1, 8, 128, seed=3), constants(project.built)["x/unit"]
    rows = x.reshape(-1, 16)
    scales = (np.abs(rows).max(1, keepdims=True) / 6 / unit).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * unit
    expected = (rows / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    got = Executor(simulated(onnxfile.read(project.out / "model.onnx").graph)).run({"x": x})["y"]
    assert np.allclose(got, 6 * expected.reshape(x.shape))


@pytest.mark.parametrize(("precision", "target"), [("int4", "a10"), ("nvfp4", "blackwell")])
def test_tensorrt_builds_it_and_a_lock_repeats_it(project, precision, target):
    perceptron(project, 61, precision, target=target, validation={"min_sqnr": 12})
    trtbuild.release(project.recipe)
    released = (project.out / "model.onnx").read_bytes()
    assert (project.out / "model.engine").exists() and project.precisions["MatMul_y"] == precision
    trtbuild.release(project.recipe, [f"cache_dir={project.folder / 'other'}", "workers=1"], locked=True)
    assert (project.out / "model.onnx").read_bytes() == released


def test_the_graph_does_not_depend_on_workers(project):
    graphs = []
    for workers in (1, 3):
        perceptron(project, 1000).build(f"workers={workers}", f"cache_dir={project.folder / str(workers)}")
        graphs.append((project.out / "model.onnx").read_bytes())
    assert graphs[0] == graphs[1]


def test_a_graph_too_large_for_one_file_keeps_4_bit_weights_packed_beside_it(project, monkeypatch):
    monkeypatch.setattr(protos, "MAX_SINGLE_FILE_BYTES", 1000)
    perceptron(project).build()
    assert (project.out / "model.onnx.data").stat().st_size < 0.6 * (128 * 192 + 192 * 64)
    assert any(each.data_type == onnx.TensorProto.INT4 for each in project.built.graph.initializer)
    assert project.worst_sqnr(correlated(16, 2)) > 20


@pytest.mark.parametrize(("precision", "target", "remedy"), [("int4", "t4", "int8"), ("nvfp4", "ada", "int4")])
def test_a_target_that_lacks_the_format_refuses_it(project, precision, target, remedy):
    said = perceptron(project, precision=precision, target=target).refusal()
    assert f"cannot compute in {precision.upper()}. Use precision.default={remedy}" in said


def test_a_model_without_matrix_products_is_refused(project):
    assert "4 bits need a MatMul or Gemm" in project.write(convnet(), precision={"default": "int4"}).refusal()
