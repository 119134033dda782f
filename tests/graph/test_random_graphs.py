"""Random small graphs: the normal form computes what the source does, and TensorRT reads the typed graph."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import IMAGE, Project, constants, graph, normal, run, sqnr

from trtbuild.calibration import statistics
from trtbuild.calibration.observe import Recorder
from trtbuild.calibration.results import Needs
from trtbuild.calibration.skips import with_passing
from trtbuild.data.records import Record
from trtbuild.data.samples import Sample, SampleSet
from trtbuild.graph import normalize, onnxfile, protos
from trtbuild.graph.executor import Executor
from trtbuild.graph.network import Network
from trtbuild.quantize import ranges, weights
from trtbuild.recovery import survey
from trtbuild.recovery.tuning import tune

trt = pytest.importorskip("tensorrt_rtx")

# Each keeps the shape [1, 16, 8, 8]. `a` and `b` are earlier tensors, and `o` is the new one.
STEPS = [
    "{o} = Conv<pads=[1,1,1,1]>({a}, w3, bias)",
    "{o} = Conv({a}, w1)",
    "{o} = Conv<group=16, pads=[1,1,1,1]>({a}, depthwise)",
    "{o} = ConvTranspose({a}, w1)",
    "{o}_w = Transpose(square)  {o} = MatMul({a}, {o}_w)",
    "{o} = MatMul(square, {a})",
    "{o} = BatchNormalization({a}, spread, bias, bias, spread)",
    "{o}_c = Conv({a}, w1, bias)  {o} = BatchNormalization({o}_c, signed, bias, bias, spread)",
    "{o}_c = Conv({a}, w1)  {o}_m = Mul({o}_c, gains)  {o}_a = Add({o}_m, gains)  {o}_s = Add({o}_a, {b})  {o} = Relu({o}_s)",
    "{o} = Relu({a})",
    "{o} = LeakyRelu({a})",
    "{o}_s = Sigmoid({a})  {o} = Mul({a}, {o}_s)",
    "{o} = Add({a}, {b})",
    "{o} = Mul({a}, gains)",
    "{o} = Add(gains, {a})",
    "{o} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})",
    "{o}_c = Concat<axis=1>({a}, {b})  {o} = Conv({o}_c, wide)",
    "{o}_p = GlobalAveragePool({a})  {o}_c = Conv({o}_p, w1)  {o} = Add({b}, {o}_c)",
    "{o} = Transpose<perm=[0,1,3,2]>({a})",
    "{o} = Identity({a})",
    "{o}_d = Div({a}, half)  {o}_e = Erf({o}_d)  {o}_a = Add({o}_e, half)  {o}_m = Mul({a}, {o}_a)  {o} = Mul({o}_m, half)",
    "{o}_m = MatMul({a}, square)  {o} = Add(gains, {o}_m)",
]
WEIGHTS = {
    "w3": (16, 16, 3, 3),
    "w1": (16, 16, 1, 1),
    "wide": (16, 32, 1, 1),
    "depthwise": (16, 1, 3, 3),
    "square": (8, 8),
    "half": np.float32(0.5),
    "bias": normal(16) / 4,
    "spread": np.linspace(0.5, 2, 16, dtype=np.float32),
    "signed": np.linspace(-1, 2, 16, dtype=np.float32),  # One is 0.
    "gains": np.geomspace(0.2, 4, 16, dtype=np.float32).reshape(16, 1, 1),
}
FEEDS = [{"x": normal(1, 16, 8, 8, seed=seed)} for seed in range(4)]


@st.composite
def models(draw):
    tensors, lines = ["x"], []
    for index in range(draw(st.integers(2, 9))):
        step = draw(st.sampled_from(STEPS))
        lines.append(
            step.format(o=f"t{index}", a=draw(st.sampled_from(tensors[-2:][::-1])), b=draw(st.sampled_from(tensors)))
        )
        tensors.append(f"t{index}")
    body = "  ".join([*lines, f"y = Conv({tensors[-1]}, w1)"])
    return graph(IMAGE, body, opset=draw(st.sampled_from([9, 11, 13, 17])), named=draw(st.booleans()), **WEIGHTS)


def as_model(prepared):
    return onnx.load_from_string(protos.to_files(prepared, "m")["m"].joined())


@given(model=models())
@settings(max_examples=80)
def test_the_normal_form_and_smoothing_compute_what_the_source_does_within_the_derived_ranges(tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    network = Network(normalize.normal_form(normalize.runnable(onnxfile.read(tmp_path / "m.onnx").graph, {}), 13), {})
    (truth,) = run(model, FEEDS)
    assert sqnr(truth, run(as_model(network.graph), FEEDS)[0]) > 90
    watch = ranges.watch_for(network, {})
    executor, recorders = (
        Executor(with_passing(network, network.graph), {}, [*watch.peaks, *watch.histograms]),
        [Recorder(watch, "") for _ in FEEDS],
    )
    for feed, recorder in zip(FEEDS, recorders, strict=True):
        executor.run(feed, recorder)
    measured = statistics.merge(watch, [recorder.observation() for recorder in recorders])
    bounds, every = ranges.all_ranges(network, measured.peaks), Executor(network.graph, {}, network.graph.producer)
    every.run(FEEDS[0], (seen := {}).update)
    beyond = [name for name, values in seen.items() if values.max() > bounds[name] * 1.001]
    assert not beyond, onnx.printer.to_text(onnx.GraphProto(node=model.graph.node))
    samples = SampleSet([Sample("", "", [Record("", {})], lambda feed=feed: feed) for feed in FEEDS])
    needs = Needs(watch, [], list(network.layers), [])
    tuning = tune(network, needs, measured, survey.take(network, needs, samples, {}, 1), 1)
    smoothed = weights.rescaled(network.graph, tuning.rescales)
    assert sqnr(truth, run(as_model(smoothed), FEEDS)[0]) > 90
    executor, recorders = (
        Executor(with_passing(network, smoothed), {}, watch.observed),
        [Recorder(watch, "") for _ in FEEDS],
    )
    for feed, recorder in zip(FEEDS, recorders, strict=True):
        executor.run(feed, recorder)
    again = statistics.merge(watch, [recorder.observation() for recorder in recorders])
    assert tuning.statistics.peaks == pytest.approx(again.peaks, rel=1e-3, abs=1e-5)


@given(model=models(), precision=st.sampled_from(["int8", "int8", "fp16"]))
@settings(max_examples=40)
def test_the_typed_graph_obeys_the_rules_and_parses(tmp_path, model, precision):
    project = Project(tmp_path / "random").write(model)
    project.build(f"precision.default={precision}")
    built, stored = project.built, constants(project.built)
    onnx.checker.check_model(built, full_check=True)
    for node in built.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = stored[node.input[1]], stored[node.input[2]]
            assert scale.dtype == np.float32 and (scale > 0).all() and np.isfinite(scale).all()
            assert zero.dtype == np.int8 and not zero.any() and (scale.ndim == 0 or node.input[0] in stored)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert trt.OnnxParser(network, logger).parse(built.SerializeToString())
    assert project.worst_sqnr() > 15
