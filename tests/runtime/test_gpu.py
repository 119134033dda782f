"""A conformance suite for any TensorRT and GPU: `pytest -m gpu`. What a runtime cannot do is skipped with the reason.

TARGET_PYTHON is the command of a Python that has the TensorRT to try, as `target.python` would be. TENSORRT_INCLUDE is
the folder of its headers, for the plugin in C++.
"""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from kit import (
    ROOT,
    Project,
    calibrated,
    chain,
    classifier,
    constants,
    contents,
    convnet,
    graph,
    mixed,
    normal,
    run,
    sqnr,
    viewer,
    weight,
    with_plugin,
)
from onnx import helper

import trtbuild
from trtbuild.calibration import table
from trtbuild.device.generations import generation
from trtbuild.graph import floats, protos
from trtbuild.graph.model import edited
from trtbuild.pipeline.devices import Cpu
from trtbuild.recipe.compose import Composer
from trtbuild.resolver.resolve import Resolver
from trtbuild.runtime import host

pytestmark = pytest.mark.gpu
TOKENS = {"x": {"shape": {"min": [1, 4, 768], "opt": [8, 16, 768], "max": [16, 64, 768]}}}


PYTHON = tuple(shlex.split(os.environ.get("TARGET_PYTHON", "")))


def usable(python):
    """The TensorRT that a build would take."""
    abilities = {name: ability for name in (host.FULL, host.RTX) if (ability := host.ability(name, python))}
    for name, ability in abilities.items():
        if ability.can_run:
            return generation(name, ability.version)
    return pytest.skip(next((each.obstacle for each in abilities.values()), "no TensorRT is installed"))


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch):
    """Tests that are marked `here` run the engine in trtbuild's own Python."""
    python, write = () if request.node.get_closest_marker("here") else PYTHON, Project.write

    def there(self, *given, target="onnx", **recipe):
        return write(self, *given, target={"name": target, "python": [*python]} if python else target, **recipe)

    monkeypatch.setattr(Project, "write", there)
    return usable(python)


def verified(project, *words):
    return project.cli("verify", project.out, "--require-engine", "--python", shlex.join(PYTHON), *words)


def on_the_device(folder, *words):
    command = [*(PYTHON or [sys.executable]), folder / "runner.pyz", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def perceptron(project, **recipe):
    body = "h = MatMul(x, wa)  r = Relu(h)  y = MatMul(r, wb)"
    model = graph("(float[n,t,768] x) => (float[n,t,768] y)", body, wa=(768, 768), wb=(768, 768))
    return project.write(model, {"x": 1 + normal(64, 16, 768)}, inputs=TOKENS, target="tensorrt", **recipe)


@pytest.mark.parametrize(("precision", "least"), [("fp32", 55), ("fp16", 50), ("bf16", 35), ("int8", 28), ("fp8", 20)])
def test_matrix_products_are_right_at_every_shape_and_timed(project, runtime, precision, least):
    if precision in ("bf16", "fp8") and runtime.is_weakly_typed(False):
        assert f"has no {precision.upper()}" in perceptron(project).refusal(f"precision.default={precision}")
        return
    if precision == "fp8" and float(host.machine(PYTHON).gpu.capability) < 8.9:
        pytest.skip("FP8 needs Ada or later")
    record = perceptron(project).build(f"precision.default={precision}").manifest
    assert (
        record.engine_verified and record.engine_validation.sqnr_db > least and len(record.engine_validation.notes) == 3
    )
    assert 0 < record.latency.median_ms <= record.latency.p99_ms
    assert record.latency.layers_ms.get("MatMul_h") or runtime.release[0] == 8  # It does not name what Myelin fuses.
    assert (record.latency.fp16_median_ms is not None) == (precision in ("int8", "fp8"))


@pytest.mark.here
def test_products_with_one_weight_scale_are_right_and_their_speed_is_measured(project):
    if not host.installed(host.RTX):
        pytest.skip("that form is for TensorRT-RTX")
    record = perceptron(project).build("target=rtx").manifest
    assert record.int8_share == 1 and record.overhead.casts > 3 and record.engine_validation.sqnr_db > 26
    assert record.speed.basis == "measured"
    assert record.speed.ratio == pytest.approx(record.latency.median_ms / record.latency.fp16_median_ms, abs=1e-3)


def test_float_and_int8_layers_are_right_together(project):
    record = mixed(project, "tensorrt").build("target.measure=false").manifest
    assert record.engine_verified and record.engine_validation.sqnr_db > 28


def test_pixels_go_straight_into_an_int8_layer(project):
    viewer(project, "a = Conv(image, wa)")
    words = ["inputs.image.image.mean=[0,0,0]", "inputs.image.image.std=[1,1,1]", "inputs.image.image.divide=1"]
    words += ["recovery.enabled=false", "target.measure=false"]
    assert project.build("precision.overrides=[{layers:Conv_a,precision:int8}]", *words).manifest.engine_verified


def test_an_engine_that_takes_pixels_is_right(project):
    viewer(project, "a = Conv<pads=[1,1,1,1]>(image, wa)")
    assert project.build("precision.default=fp16").manifest.engine_validation.sqnr_db > 45


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_convolutions_are_right(project, precision):
    record = project.write(classifier(), target="tensorrt").build(f"precision.default={precision}").manifest
    assert record.engine_verified and record.engine_validation.sqnr_db > 28
    if record.layers["Conv_a"].precision != precision:
        pytest.skip(
            f"{record.runtime.name} {record.runtime.version} has no INT8 convolutions; the float fallback was right"
        )


@pytest.mark.here
def test_load_runs_an_engine_in_each_profile(project):
    shapes = [{"min": [1, 16, 8, 8], "opt": [2, 16, 8, 8], "max": [2, 16, 8, 8]}, [5, 16, 8, 8]]
    project.write(
        convnet(signature="(float[n,16,8,8] x) => (float[n,16,8,8] y)"),
        inputs={"x": {"shape": shapes}},
        target="tensorrt",
    )
    engine = trtbuild.load(project.build("precision.default=fp16").output_dir)
    for x in (normal(2, 16, 8, 8), normal(5, 16, 8, 8)):
        assert sqnr(run(project.model, [{"x": x}])[0][0], engine(x)["y"]) > 50
    with pytest.raises(trtbuild.InputError, match="No profile"):
        engine(x=normal(3, 16, 8, 8))


@pytest.mark.parametrize("kept", [0, 4])
def test_verify_checks_the_engine_later(project, kept):
    perceptron(project).build(f"validation.keep_samples={kept}")
    said = verified(project)
    assert said.code == 0 and "Engine: passed" in said.out and "99th percentile" in said.out


def test_a_locked_rebuild_without_data_is_verified(project):
    trtbuild.release(perceptron(project).recipe)
    (project.folder / "data.npz").unlink()
    assert trtbuild.release(project.recipe, ["cache_dir=empty"], locked=True).manifest.engine_verified
    assert verified(project).code == 0


def test_sorted_outputs_pass_on_the_engine(project):
    body = "rows = MatMul(x, wr)  s = MatMul(x, ws)  f = Flatten(s)  top, order = TopK(f, k)  y = Gather<axis=1>(rows, order)"
    model = graph(
        "(float[1,300,16] x) => (float[1,1,100,8] y, float[1,100] top)", body, wr=(16, 8), ws=(16, 1), k=np.int64([100])
    )
    assert project.write(model, target="tensorrt").build("precision.default=fp16").manifest.engine_verified


def with_half_scales(typed):
    """The form that most quantizers write: Q/DQ with FP16 scales, in an FP16 graph."""
    weights = {
        name: np.asarray(each).astype(np.float16) if each.dtype == np.float32 else each
        for name, each in typed.weights.items()
    }
    nodes = [
        edited(node, ["x16" if n == "x" else n for n in node.input], ["y16" if n == "y" else n for n in node.output])
        for node in typed.nodes
    ]
    nodes = [floats.cast("x", "x16", 10), *(node for node in nodes), floats.cast("y16", "y", 1)]
    return typed.with_(
        nodes=[edited(n, to=10) if n.op_type == "Cast" and n.name != "y" else n for n in nodes],
        weights=weights,
        opsets={"": 19},
    )


def planted(monkeypatch, fault):
    """Change the graph that goes to TensorRT, and not the one that the CPU checks."""
    real = protos.to_files
    monkeypatch.setattr(protos, "to_files", lambda typed, name: real(fault(typed), name))


def test_int8_products_with_fp16_scales_are_right_or_caught(project, runtime, monkeypatch):
    if runtime.is_weakly_typed(False):
        pytest.skip(f"{runtime} has no FP16 scales")
    planted(monkeypatch, lambda typed: with_half_scales(typed) if typed.output_names == ["y"] else typed)
    said = perceptron(project).cli("build", project.recipe, "recovery.enabled=false")
    if said.code == 0:
        pytest.skip("this runtime computes them rightly")
    assert said.code == 3 and "engine is wrong" in said.err and not (project.out / "model.engine").exists()


def test_fp8_convolutions_with_fp16_scales_are_right_or_caught(project, runtime, monkeypatch):
    if runtime.is_weakly_typed(False):
        pytest.skip(f"{runtime} has no FP8")
    planted(monkeypatch, lambda typed: with_half_scales(typed) if typed.output_names == ["y"] else typed)
    model = convnet(signature="(float[1,256,8,8] x) => (float[1,256,8,8] y)", wa=(256, 256, 3, 3), wb=(256, 256, 3, 3))
    said = project.write(model, target="tensorrt").cli(
        "build", project.recipe, "precision.default=fp8", "recovery.enabled=false"
    )
    if said.code in (0, 5):
        pytest.skip("this runtime computes them rightly, or not at all")
    assert said.code == 3 and "engine is wrong" in said.err and not (project.out / "model.engine").exists()


def test_a_wrong_engine_is_not_published_and_explain_finds_the_layer(project, monkeypatch):
    def negated(typed):
        nodes = [
            helper.make_node("Neg", node.input, node.output, node.name) if node.name == "Relu_r" else node
            for node in typed.nodes
        ]
        return typed.with_(nodes=nodes)

    planted(monkeypatch, negated)
    assert "engine is wrong" in perceptron(project).refusal("precision.default=fp16", code=3)
    assert "first leaves the float one at MatMul_y" in project.cli("explain", project.out).out


@pytest.mark.here
def test_calibration_on_the_gpu_repeats_and_agrees_with_the_cpu(project):
    project.write(
        classifier("n"), {"image": normal(150, 3, 16, 16)}, algorithm="percentile", recovery={"enabled": False}
    )
    builds = [
        project.build(f"calibration.device={device}", f"cache_dir=c{i}", f"output_dir=o{i}")
        for i, device in enumerate(("gpu", "gpu", "cpu"))
    ]
    assert builds[0].manifest.calibration_device.startswith(host.gpu().name), builds[0].manifest.notes
    assert contents(builds[0].output_dir) == contents(builds[1].output_dir)
    assert table.read(builds[0].table).scales == pytest.approx(table.read(builds[2].table).scales, rel=0.01)


@pytest.mark.here
def test_channel_statistics_from_the_gpu_match_the_cpus(project):
    project.write(classifier("n"), {"image": normal(150, 3, 16, 16)})
    gpu, cpu = (calibrated(project, f"calibration.device={each}")[2].statistics.value for each in ("gpu", "cpu"))
    assert gpu.shapes == cpu.shapes and gpu.channels.keys() == cpu.channels.keys()
    for name, channels in cpu.channels.items():
        for ours, theirs in zip(dataclasses.astuple(gpu.channels[name]), dataclasses.astuple(channels), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0.01, atol=0.01)


@pytest.mark.here
def test_reference_outputs_recovery_and_the_gate_run_on_the_gpu_and_repeat(project, monkeypatch):
    spread = np.geomspace(0.02, 8, 16, dtype=np.float32).reshape(16, 1, 1)
    project.write(
        convnet(
            "s = Softplus(t)  u = Add(s, s)  v = Tanh(u)  y = Conv(v, wc)",
            wb=weight(16, 16, 3, 3) * spread[:, None],
            wc=(16, 16, 1, 1),
        )
    )
    on_cpu = project.build("output_dir=cpu").validation.sqnr_db
    monkeypatch.setattr(Cpu, "runner", lambda *a, real=Cpu.runner: runs.append(1) or real(*a))
    runs, builds = [], []
    for index in range(2):
        builds.append(project.build("calibration.device=gpu", f"cache_dir=c{index}", f"output_dir={project.out}"))
        builds[index] = builds[index].manifest, contents(project.out)
    record = builds[0][0]
    assert record.calibration_device.startswith(host.gpu().name), record.notes
    assert builds[0][1] == builds[1][1] and len(runs) == 2  # Once a build, to cross-check the GPU's float model.
    assert [record.validation.sqnr_db, project.worst_sqnr()] == pytest.approx([on_cpu] * 2, abs=1.5)


@pytest.mark.here
def test_the_gate_on_the_gpu_sees_fp16_overflow(project):
    body = "h = MatMul(x, w)  s = Mul(h, big)  t = Mul(s, big)  y = Div(t, big)"
    model = graph("(float[1,128] x) => (float[1,128] y)", body, w=(128, 128), big=np.float32(300))
    project.write(model, precision={"default": "fp16", "overrides": [{"layers": "*", "precision": "fp16"}]})
    assert "NaN or infinite" in project.refusal("calibration.device=gpu", code=3)
    assert "could not be used" not in (project.out / "failure.json").read_text()


@pytest.mark.here
def test_a_node_runs_alone_on_the_gpu_at_any_size(project):
    """This is how a plugin without a reference is run."""
    resolver = Resolver(Composer(project.write().recipe).recipe())
    prepared = resolver.chain.model.network.graph
    run_alone = resolver.chain.gpu.plugin_reference(prepared)
    for values in (normal(1, 16, 8, 8), normal(2, 16, 5, 3)):
        np.testing.assert_array_equal(run_alone(prepared.by_name["Relu_b"], [values])[0], values.clip(0))


def test_the_latency_objective_keeps_the_fastest_plan_that_passes(project):
    first = perceptron(project).build().manifest.latency
    record = project.build("recovery.objective=latency").manifest
    assert record.engine_verified and record.latency.median_ms <= first.median_ms


@pytest.mark.here
def test_a_python_plugin_runs_in_the_engine(project):
    kernel = ("cupy.minimum(boxes, limits) / info[0, 2]", "cupy.tanh(boxes * 0.5)")
    edits = [
        ("boxes, info = (", "(boxes,) = ("),
        ("            limits = info[0, [1, 0, 1, 0]].reshape(4, 1, 1)\n", ""),
        kernel,
    ]
    said = with_plugin(project, *edits).cli("build", project.recipe, "precision.default=fp32")
    if host.ability(host.FULL) is None and host.ability(host.RTX).version < "1.7":
        pytest.skip("TensorRT-RTX has no plugins before 1.7")
    assert said.code == 0 and project.manifest["engine_verified"]
    assert project.build("precision.default=fp32", "plugins.Squash.reference=null").manifest.engine_verified


def test_a_stock_plugin_runs_after_int8_layers(project, runtime):
    if runtime.title != "TensorRT":
        pytest.skip("TensorRT-RTX has no EfficientNMS_TRT")
    outputs = "int32[1,1] count, float[1,10,4] found, float[1,10] best, int32[1,10] classes"
    body = """h = Conv(t, wc)  f = Reshape(h, flat)  rows = Transpose<perm=[0,2,1]>(f)  boxes, l = Split<axis=2>(rows, parts)
        scores = Sigmoid(l)  count, found, best, classes =
        custom.EfficientNMS_TRT<score_threshold=0.3, iou_threshold=0.5, max_output_boxes=10>(boxes, scores)"""
    constants = {"wc": (16, 16, 1, 1), "flat": np.int64([1, 16, 64]), "parts": np.int64([4, 12])}
    model = convnet(body, f"(float[1,16,8,8] x) => ({outputs})", **constants)
    record = project.write(model, plugins={"EfficientNMS_TRT": None}, target="tensorrt").build().manifest
    assert record.engine_verified and record.layers["Conv_a"].precision == "int8"
    assert {"found", "best"} <= {each.name for each in record.engine_validation.outputs}


def test_a_plugin_in_cpp_runs_after_int8_layers(project, runtime):
    if not (runtime.title == "TensorRT" and shutil.which("nvcc") and (headers := os.environ.get("TENSORRT_INCLUDE"))):
        pytest.skip("it needs full TensorRT, nvcc and TENSORRT_INCLUDE")
    listing = [*(PYTHON or [sys.executable]), "-c", "import tensorrt; print(open('/proc/self/maps').read())"]
    library = re.search(r"/\S*/libnvinfer\.so\S*", subprocess.check_output(listing, text=True))[0]
    words = ["-shared", "-w", "-Xcompiler=-fPIC", "-arch=native", f"-I{headers}", f"-Xlinker=--no-as-needed,{library}"]
    subprocess.run(
        ["nvcc", *words, "-o", project.folder / "libsquash.so", ROOT / "tests/runtime/squash.cu"], check=True
    )
    record = with_plugin(project, library="libsquash.so").build().manifest
    assert record.engine_verified and record.engine_validation.sqnr_db > 25 and record.int8_share == 1


def test_ops_that_older_parsers_lack_and_sums_that_would_overflow_are_right(project):
    body = """h = MatMul(x, wa)  l = LayerNormalization(h, gain, shift)  g = Gelu(l)  m = Mish(g)
        s = ReduceMean(m, last)  c = Sub(m, s)  y = MatMul(c, wb)"""
    weights = {"wa": 300 * weight(64, 64), "wb": (64, 64), "gain": 1 + normal(64) / 8, "shift": normal(64) / 8}
    model = graph("(float[1,8,64] x) => (float[1,8,64] y)", body, opset=20, ir=9, last=np.int64([-1]), **weights)
    assert (
        project.write(model, target="tensorrt").build("precision.default=fp16").manifest.engine_validation.sqnr_db > 40
    )


def test_an_exports_runner_passes_its_engine_and_fails_another_models(project):
    project.write(target="tensorrt").build("precision.default=fp16", "target.measure=false")
    folder = project.folder / "device"
    assert project.cli("export", project.out, "trtexec", "-o", folder).code == 0
    said = on_the_device(folder)
    assert said.returncode == 0 and "Engine: passed" in said.stdout and "99th percentile" in said.stdout, said.stderr
    assert verified(project, "--engine", folder / "model.engine").code == 0
    project.write(convnet(wb=weight(16, 16, 3, 3, seed=9)), target="tensorrt").build("precision.default=fp16")
    assert verified(project, "--engine", folder / "model.engine").code == 3
    assert on_the_device(folder, "--engine", project.out / "model.engine").returncode == 3


def test_an_exports_runner_fails_a_table_with_one_scale_ruined(project, runtime):
    if not runtime.is_weakly_typed(False):
        pytest.skip(f"{runtime} reads no table")
    project.write(chain(3)).build()
    folder = project.folder / "device"
    assert project.cli("export", project.out, "trtexec", "-o", folder).code == 0
    assert on_the_device(folder, "--from-table", "--output", folder / "right.engine").returncode == 0
    written = table.read(folder / "calibration.table")
    (folder / "calibration.table").write_text(table.render(written.header, {**written.scales, "t1": 1e-3}))
    said = on_the_device(folder, "--from-table")
    assert said.returncode == 3 and "engine is wrong" in said.stderr and not (folder / "model.engine").exists()


def test_builder_settings_are_taken_and_kernel_timings_kept(project, runtime):
    project.write(target="tensorrt").build("precision.default=fp16")
    first = contents(project.out, "timing.cache") if runtime.times_kernels else None
    settings = ["target.builder.workspace=1G", "target.builder.sparsity=true", "precision.default=fp32"]
    assert project.build(*settings).manifest.engine_verified
    if first:  # With the FP16 kernels' still among them.
        alone = project.build(*settings, "cache_dir=empty", "output_dir=alone").output_dir / "timing.cache"
        assert (project.out / "timing.cache").stat().st_size > alone.stat().st_size


@pytest.mark.here
def test_load_keeps_a_growing_state_on_the_gpu(project):
    body = "h = MatMul(x, w)  present = Concat<axis=1>(past, h)  y = ReduceMean<axes=[1]>(present)"
    signature = "(float[1,1,16] x, float[1,p,16] past) => (float[1,1,16] y, float[1,q,16] present)"
    past = {"state_of": "present", "shape": {"min": [1, 0, 16], "opt": [1, 4, 16], "max": [1, 16, 16]}}
    model, settings = graph(signature, body, w=(16, 16)), {"calibration": {}, "validation": {"enabled": False}}
    project.write(model, inputs={"past": past}, target="tensorrt", **settings)
    engine, steps = trtbuild.load(project.build("precision.default=fp32").output_dir), normal(6, 1, 1, 16)
    means = (steps @ constants(model)["w"]).cumsum(axis=0) / np.arange(1, 7).reshape(6, 1, 1, 1)
    for _ in range(2):
        assert sqnr(means, np.stack([engine(x)["y"] for x in steps])) > 50
        engine.reset()
