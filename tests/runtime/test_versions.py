"""What each generation of TensorRT is given, and what it is refused."""

import io

import numpy as np
import onnx
import pytest
from kit import chain, contents, graph, mixed, normal, run, sqnr, weight

from trtbuild.device.agreement import values_of
from trtbuild.device.generations import FULL, RTX, generation
from trtbuild.graph import onnxfile, protos
from trtbuild.graph.passes import older
from trtbuild.records import manifest
from trtbuild.runtime import exchange, host
from trtbuild.runtime.loaded import times_by_node
from trtbuild.runtime.tensors import arrays_of, for_engine
from trtbuild.runtime.weak_form import weak_form
from trtbuild.support.errors import InputError

ALL = {
    "workspace": 1 << 30, "sparsity": True, "optimization_level": 0, "version_compatible": True,
    "hardware_compatibility": "same_compute_capability", "dla_core": 1,
}  # fmt: skip


@pytest.mark.parametrize(
    ("runtime", "version", "cores", "refused"),
    [
        (FULL, "8.5.2.2", 2, ["optimization_level", "version_compatible", "hardware_compatibility"]),
        (FULL, "8.6.1.post1", 1, ["hardware_compatibility", "dla_core"]),
        (FULL, "10.3.0", 2, ["hardware_compatibility"]),
        (FULL, "10.13.0.35", 2, ["dla_core"]),
        (FULL, "11.4.1", 2, []),
        (RTX, "1.7.1.116", 0, ["version_compatible", "hardware_compatibility", "dla_core"]),
    ],
)
def test_builder_settings_are_refused_by_name(runtime, version, cores, refused):
    faults = generation(runtime, version).refusals(ALL, cores)
    assert [each.partition(":")[0] for each in faults] == [f"target.builder.{name}" for name in refused]


def test_builder_settings_reach_the_real_builder(project):
    first = contents(project.write(target="tensorrt").build().output_dir, "model.engine")
    result = project.build(
        "target.builder.workspace=1G", "target.builder.sparsity=true", "target.builder.optimization_level=0"
    )
    assert not result.manifest.stages["engine"].cached and contents(project.out, "model.engine") != first


@pytest.mark.parametrize(("setting", "said"), [("dla_core=0", "only full TensorRT"), ("workspace=much", "units")])
def test_a_setting_that_cannot_be_had_stops_the_build(project, setting, said):
    message = project.write(target="tensorrt").refusal(f"target.builder.{setting}")
    assert said in message and setting.partition("=")[0] in message


def test_auto_builds_no_engine_that_the_gpu_at_hand_cannot_run(project, monkeypatch):
    unable = host.Ability(host.installed(RTX), True, False, "it is outside the support matrix")
    monkeypatch.setattr(host, "gpu", lambda: host.Gpu("Card", "9.0", 1, "13.0"))
    monkeypatch.setattr(host, "ability", lambda name, _: unable if name == RTX else None)
    assert "Card, could not run the engine" in project.write(target="tensorrt").refusal(code=5)
    assert project.build("target=rtx").engine.is_file() and project.build("target=a10").engine.is_file()


def newer_model(axis=-1, approximate="none"):
    body = f"""h = MatMul(x, wa)  l = LayerNormalization<axis={axis}>(h, gain, shift)  g = Gelu<approximate="{approximate}">(l)
        m = Mish(g)  s = ReduceMax(m, last)  c = Sub(m, s)  a, b = Split<axis=2, num_outputs=2>(c)  y = Add(a, b)"""
    shape = (8, 64)[-1 if axis == -1 else 0 :]
    weights = {"wa": 300 * weight(64, 64), "gain": 1 + normal(*shape) / 8, "shift": normal(*shape, seed=1) / 8}
    return graph("(float[1,8,64] x) => (float[1,8,32] y)", body, opset=20, ir=9, last=np.int64([-1]), **weights)


def written(graph):
    return onnx.load_from_string(protos.to_files(graph, "m")["m"].joined())


@pytest.mark.parametrize(
    ("axis", "approximate", "precision"), [(-1, "none", "fp32"), (1, "tanh", "fp32"), (-1, "none", "fp16")]
)
def test_what_tensorrt_8_cannot_parse_is_written_out(project, axis, approximate, precision):
    project.write(newer_model(axis, approximate)).build(f"precision.default={precision}")
    typed, feeds = onnxfile.read(project.out / "model.onnx").graph, [{"x": normal(1, 8, 64, seed=i)} for i in range(8)]
    form, weakly = weak_form(typed, {"Mish_m": "fp32"}, (8, 5, 3), from_table=False)
    onnx.checker.check_model(model := written(form), full_check=True)
    assert form.opsets[""] == 17 and not {"LayerNormalization", "Gelu", "Mish"} & {n.op_type for n in form.nodes}
    assert sqnr(run(project.model, feeds)[0], run(model, feeds)[0]) > (100 if precision == "fp32" else 45)
    assert {"Pow", "ReduceMean", "Softplus"} <= {form.by_name[name].op_type for name in weakly["pins"]}
    assert weakly["half"] == (precision == "fp16") and not weakly["int8"]
    assert "LayerNormalization" in {node.op_type for node in older.for_parser(typed, (8, 6))[0].nodes}
    assert older.for_parser(typed, (10, 3))[0] is typed


def test_what_opset_17_cannot_say_is_refused(project):
    body = 'y = Resize<antialias=1, mode="linear">(x, , scales)'
    model = graph("(float[1,16,8,8] x) => (float[1,16,4,4] y)", body, opset=18, scales=np.float32([1, 1, 0.5, 0.5]))
    onnx.save(model, project.folder / "m.onnx")
    with pytest.raises(InputError, match=r"Resize_y.*antialias"):
        older.for_parser(onnxfile.read(project.folder / "m.onnx").graph, (8, 5))


def test_a_weakly_typed_network_is_pinned_to_the_plan(project):
    overrides = [{"layers": "Conv_t2", "precision": "fp32"}, {"layers": "Conv_t3", "precision": "fp16"}]
    record = project.write(chain(5), precision={"overrides": overrides}).build().manifest
    typed, pins = onnxfile.read(project.out / "model.onnx").graph, manifest.pins_of(record.layers)
    assert weak_form(typed, {}, (8, 5), False)[0] is typed
    form, weakly = weak_form(typed, pins, (8, 5), False)
    assert weakly == {"half": True, "int8": True, "pins": {"Conv_t2": "fp32"}, "implicit": False, "table": None}
    assert "Cast" not in {node.op_type for node in form.nodes}
    feeds = [{"x": normal(1, 16, 8, 8, seed=seed)} for seed in range(4)]
    assert sqnr(run(written(typed), feeds)[0], run(written(form), feeds)[0]) > 35
    form, weakly = weak_form(typed, pins, (10, 3), True)
    assert weakly["pins"] == {"Conv_t2": "fp32", "Conv_t3": "fp16"} and weakly["table"] == "calibration.table"
    assert {node.op_type for node in form.nodes} == {"Conv"}


def test_a_float_graph_for_dla_is_implicit_though_it_has_no_table(project):
    typed = onnxfile.read(project.write().build("precision.default=fp16").output_dir / "model.onnx").graph
    weakly = weak_form(typed, {"Conv_a": "fp32"}, (8, 5), True)[1]
    assert weakly["implicit"] and weakly["table"] is None and weakly["pins"] == {"Conv_a": "fp32"}


def test_no_pin_stands_where_tensorrt_8_computes_in_int8(project):
    typed = onnxfile.read(mixed(project, "onnx").build().output_dir / "model.onnx").graph
    pins = weak_form(typed, dict.fromkeys(["Conv_a", "MaxPool_p", "Sigmoid_y"], "fp32"), (8, 5), False)[1]["pins"]
    assert pins == {"Conv_a": "fp32", "Conv_b": "fp16", "Relu_r": "fp16"}


def test_int64_is_narrowed_for_tensorrt_8_only_where_it_fits():
    assert arrays_of(for_engine({"ids": np.int64([[1, 2]]).T}, {"ids": "int32"}))["ids"].tolist() == [[1], [2]]
    with pytest.raises(InputError, match="do not fit"):
        for_engine({"ids": np.int64([1 << 40])}, {"ids": "int32"})


def test_bf16_survives_being_kept_and_being_sent():
    values = normal(2, 3).astype("bfloat16")
    kept = exchange.load(io.BytesIO(exchange.to_bytes({"x": values})))
    sent = for_engine(kept, {"x": "bfloat16"})
    assert np.array_equal(arrays_of(sent)["x"], values)
    assert list(values_of(sent["x"] | {"data": bytes(sent["x"]["data"])})) == values.astype(float).ravel().tolist()


def test_a_fused_layers_time_is_shared_among_its_nodes():
    layers = [
        {"Name": "w/int8 + w/dequantize + /a/Conv + PWN(/a/Sigmoid, /a/Mul)", "ms": 3},
        {"Name": "Reformatting CopyNode for Input Tensor 0 to /a/Conv + /a/Mul", "LayerType": "Reformat", "ms": 5},
        {"Name": "__myl_0", "Metadata": "[ONNX Layer: b]\x1f[ONNX Layer: /a/Mul]", "ms": 4},
    ]
    assert times_by_node(layers) == {"/a/Conv": 1, "/a/Sigmoid": 1, "/a/Mul": 3, layers[1]["Name"]: 5, "b": 2}
