"""The Triton export."""

import numpy as np
import onnx
import pytest
from exporting import FP32, ODD_INPUT, arguments_of, as_if_built, exported, odd_classifier, written
from google.protobuf import text_format
from kit import graph, normal, run, with_plugin
from tritonclient.grpc import model_config_pb2 as schema

from trtbuild import InputError
from trtbuild.deploy import triton

ONE_TO_EIGHT = {"min": [1, 6], "opt": [2, 6], "max": [8, 6]}


def config_in(folder):
    return text_format.Parse((folder / "repository/net/config.pbtxt").read_text(), schema.ModelConfig())


def unchecked(project, signature, body, inputs, **weights):
    settings = {"calibration": {}, "validation": {"enabled": False}, "precision": FP32}
    shapes = {name: {"shape": shape} for name, shape in inputs.items()}
    project.write(graph(signature, body, **weights), inputs=shapes, **settings).build()
    return project


def test_tritons_config_fits_its_own_schema(project):
    config = config_in(folder := exported(odd_classifier(project), "triton"))
    assert (config.platform, config.max_batch_size, config.input[0].name) == ("tensorrt_plan", 8, ODD_INPUT)
    assert (config.input[0].dims, config.output[0].dims) == ([3, 16, 16], [10])
    assert config.output[0].data_type == schema.TYPE_FP32 and config.HasField("dynamic_batching")
    assert "--saveEngine=repository/net/1/model.plan" in arguments_of(project, folder / "build_plan.sh")


def test_a_static_model_has_no_triton_batch_axis(project):
    project.write().build("precision.default=fp32")
    config = config_in(exported(project, "triton"))
    assert (config.max_batch_size, config.input[0].dims) == (0, [1, 16, 8, 8])
    assert not config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("declared", "body", "batch", "dims"),
    [
        ("float[1,9]", "y = Relu(x)", 8, [6]),
        ("float[other,unknown]", "y = Relu(x)", 8, [6]),
        ("float[n,6]", "y = Transpose(x)", 0, [6, -1]),
        ("float[n,6]", "y = Concat<axis=0>(x, x)", 0, [-1, 6]),
        ("float[n,6]", "y = Softmax<axis=0>(x)", 0, [-1, 6]),
        ("float[n,n]", "t = Transpose(x)  y = MatMul(x, t)", 0, [-1, -1]),
        ("float[n,6]", "y = ReduceMax<axes=[0]>(x)", 0, [1, 6]),
        ("int64[2,12]", "e = Exp(x)  y = NonZero(e)", 0, [2, -1]),
    ],
    ids=["stale", "unnamed", "transposed", "two rows", "mixed", "pairs", "pooled", "by values"],
)
def test_dims_and_batch_are_what_the_graph_gives_and_not_what_it_declares(project, declared, body, batch, dims):
    unchecked(project, f"(float[n,6] x) => ({declared} y)", body, {"x": ONE_TO_EIGHT})
    config = config_in(exported(project, "triton"))
    assert (config.max_batch_size, config.output[0].dims) == (batch, dims)
    assert config.HasField("dynamic_batching") == bool(batch) != ("will not join" in project.notes)


def test_a_size_that_made_up_inputs_never_move_is_not_taken_to_be_fixed(project):
    unchecked(project, "(float[1,6] x) => (int64[2,6] y)", "e = Exp(x)  y = NonZero(e)", {})
    assert config_in(exported(project, "triton")).output[0].dims == [2, -1]


@pytest.mark.parametrize(("longest", "batch"), [(8, 8), (2, 0)])
def test_requests_are_joined_only_if_every_batch_fits_a_profile(project, longest, batch):
    profiles = [{"min": [1, 4], "opt": [2, 4], "max": [8, 6]}, {"min": [1, 7], "opt": [2, 8], "max": [longest, 9]}]
    unchecked(project, "(float[n,t] x) => (float[n,4] y)", "y = Relu(x)", {"x": profiles})
    config = config_in(exported(project, "triton"))
    assert (config.max_batch_size, config.output[0].dims[-1]) == (batch, -1)
    assert config.instance_group[0].profile == ["0", "1"]


def test_one_number_for_each_sample_is_reshaped_by_triton(project):
    unchecked(project, "(float[n,6] x) => (float[n] y)", "y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": ONE_TO_EIGHT})
    output = (config := config_in(exported(project, "triton"))).output[0]
    assert (config.max_batch_size, output.dims, output.HasField("reshape"), output.reshape.shape) == (8, [1], True, [])


def test_scalar_ports_get_an_axis_in_the_graph(project):
    body = "y = Mul(x, gain)  top = ReduceMax<keepdims=0>(y)"
    unchecked(project, "(float[1,6] x, float gain) => (float[1,6] y, float top)", body, {})
    folder = written(triton.export(as_if_built(project, "10.3.0")), project.folder / "export")
    config, model = config_in(folder), onnx.load(folder / "model_triton.onnx")
    assert [(port.dims, port.HasField("reshape")) for port in (config.input[1], config.output[1])] == [([1], False)] * 2
    onnx.checker.check_model(model, full_check=True)
    y, top = run(model, [{"x": (x := normal(1, 6)), "gain": np.float32([3])}])
    assert np.array_equal(y[0], 3 * x) and top.tolist() == [[y.max()]]
    assert "--onnx=model_triton.onnx" in arguments_of(project, folder / "build_plan.sh")
    assert not list(folder.rglob("*.plan"))


@pytest.mark.parametrize(
    ("version", "kind", "model"),
    [("8.5.3.1", schema.TYPE_INT32, "model_float.onnx"), ("10.3.0", schema.TYPE_INT64, "model.onnx")],
)
def test_a_copied_engine_has_its_version_its_types_and_a_script(project, version, kind, model):
    body = "rows = Gather(table, ids)  y = ArgMax<axis=2, keepdims=0>(rows)"
    unchecked(project, "(int64[n,6] ids) => (int64[n,6] y)", body, {"ids": ONE_TO_EIGHT}, table=(5, 4))
    folder = written(export := triton.export(as_if_built(project, version)), project.folder / "export")
    config, text = config_in(folder), (folder / "repository/net/config.pbtxt").read_text()
    assert (config.input[0].data_type, config.output[0].data_type) == (kind, kind)
    assert (folder / "repository/net/1/model.plan").read_bytes() == b"an engine"
    assert f"TensorRT {version} on Orin" in text and version in export.notes[0]
    assert f"--onnx={model}" in arguments_of(project, folder / "build_plan.sh") and (folder / model).exists()


def test_nothing_is_claimed_of_what_follows_a_plugin_that_cannot_be_run(project):
    with_plugin(project, library=None).build("target=onnx", "precision.default=fp32")
    config = config_in(exported(project, "triton"))
    assert (config.input[0].dims, config.output[0].dims) == ([1, 16, 8, 8], [-1] * 4)


def test_a_library_that_triton_cannot_register_is_refused(project):
    project.write().build("precision.default=fp32")
    both = as_if_built(project, libraries={"a b.so": b"\0getCreators\0getPluginRegistry\0"})
    assert "'--backend-config=tensorrt,plugins=./a b.so'" in triton.export(both).notes[-1]
    with pytest.raises(InputError, match="REGISTER_TENSORRT_PLUGIN"):
        triton.export(as_if_built(project, libraries={"new.so": b"\0getCreators\0"}))
