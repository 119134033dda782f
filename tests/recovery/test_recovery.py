import numpy as np
import pytest
from kit import IMAGE, calibrated, chain, constants, convnet, feeder_of, graph, normal, planner_of, run, weight

from trtbuild.calibration import algorithms, statistics
from trtbuild.calibration.observe import Recorder
from trtbuild.graph.executor import Executor
from trtbuild.graph.layers import Layer
from trtbuild.quantize.plan import Multiplier
from trtbuild.recipe.schema import Algorithm
from trtbuild.recovery import gptq, smoothed
from trtbuild.recovery.rows import Rows
from trtbuild.recovery.sensitivity import Sensitivity
from trtbuild.validation.objective import Objective
from trtbuild.validation.simulator import Simulator

GAINS = np.geomspace(0.01, 10, 16, dtype=np.float32)


def gain_from_recovery(project, model):
    project.write(model).build("recovery.enabled=false", "validation.enabled=false")
    before = project.worst_sqnr()
    project.build("precision.overrides=[{op:Conv,precision:int8}]")
    return project.worst_sqnr() - before


def test_smoothing_folds_into_the_layer_before_and_adds_no_node(project):
    model = convnet(
        wa=weight(16, 16, 3, 3) * GAINS[:, None, None, None], wb=weight(16, 16, 3, 3, seed=1) / GAINS[:, None, None]
    )
    assert gain_from_recovery(project, model) > 15
    assert feeder_of(project.built, "b/int8").name == "Relu_b"


def test_smoothing_folds_through_a_bias_that_is_a_node_of_its_own(project):
    body = "m = Mul(t, gains)  n = Add(m, gains)  r = Relu(n)  y = Conv(r, last)"
    model = convnet(body, gains=GAINS[:, None, None], last=weight(16, 16, 1, 1) / GAINS[:, None, None])
    assert gain_from_recovery(project, model) > 15
    assert feeder_of(project.built, "r/int8").name == "Relu_r"


def test_smoothing_that_cannot_be_folded_is_a_counted_multiply(project):
    mix = weight(16, 32, 1, 1)
    mix[:, 16:] /= 1000
    model = convnet("u = Mul(b, big)  c = Concat<axis=1>(t, u)  y = Conv(c, mix)", big=np.float32(1000), mix=mix)
    assert gain_from_recovery(project, model) > 15
    added = [node.name for node in project.built.graph.node if node.op_type == "Mul" and node.name != "Mul_u"]
    assert len(added) == project.manifest["overhead"]["multiplies"] and any(name.startswith("c/") for name in added)


def test_a_positive_tensor_is_centred_and_the_bias_takes_the_offset_back(project):
    model = graph(IMAGE, "s = Softplus(x)  y = Conv(s, w)", w=(16, 16, 1, 1))
    assert gain_from_recovery(project, model) > 3 and project.manifest["overhead"]["offsets"] == 1


def test_bias_correction_removes_the_mean_error_of_rounded_weights(project):
    spiky = weight(16, 16, 1, 1)
    spiky[:, 0] = 4
    model = graph(IMAGE, "y = Conv(x, w)", w=spiky)
    data = {"x": 5 + normal(64, 16, 8, 8)}
    project.write(model, data).build("recovery.enabled=false")
    before = project.worst_sqnr(data)
    project.build()
    assert project.worst_sqnr(data) > before + 2


@pytest.mark.parametrize(("groups", "depth"), [(1, 72), (4, 18), (1, 2 * gptq.BLOCK)])
def test_compensated_rounding_beats_nearest_on_unseen_correlated_inputs(groups, depth):
    def inputs(seed):
        rows = normal(3000, 8, seed=seed) @ normal(8, groups * depth) + 0.3 * normal(3000, groups * depth, seed=seed)
        return rows.reshape(3000, groups, depth)

    steps = (30 * normal(groups, 8, depth)).clip(-127, 127)
    feedbacks = gptq.Products.of(inputs(1), 9).feedbacks(np.ones((groups, depth), np.float32))
    errors = [
        np.einsum("god,ngd->ngo", steps - codes, inputs(2)).var()
        for codes in (np.rint(steps), gptq.compensated_codes(steps, feedbacks))
    ]
    assert errors[1] < errors[0] / 1.8


def test_sampled_rows_are_what_a_convolution_multiplies():
    model = graph(
        "(float[2,4,7,6] x) => (float[2,6,4,2] y)",
        "y = Conv<group=2, strides=[2,3], dilations=[1,2], pads=[1,2,1,0]>(x, w)",
        w=weight(6, 2, 3, 3),
    )
    layer, x = Layer(model.graph.node[0], 1, (6, 2, 3, 3)), normal(2, 4, 7, 6)
    (taken := Rows("x", -3, 4, layer, 100, 1)).record(0, x)
    rows = taken.floats().reshape(-1, 2, 18)
    product = np.einsum("god,ngd->ngo", layer.as_matrix(weight(6, 2, 3, 3)), rows)
    np.testing.assert_allclose(
        product.reshape(2, 4, 2, 6).transpose(0, 3, 1, 2), run(model, [{"x": x}])[0][0], atol=2e-4
    )


def test_rows_keep_a_faint_channel_beside_a_loud_one_in_samples_of_any_length():
    gains = np.float32([1e-6, 1, 1e6])
    samples, rows = [normal(1, length, 3, seed=length) * gains for length in (5, 0, 9)], Rows("x", -1, 3, None, 30, 3)
    for index, values in enumerate(samples):
        rows.record(index, values)
    np.testing.assert_allclose(rows.floats()[..., 0] / gains, np.concatenate(samples, axis=1)[0] / gains, atol=1e-4)


@pytest.mark.parametrize("name", ["auto", "mse", "percentile", "minmax"])
@pytest.mark.parametrize("is_centred", [False, True])
def test_a_histogram_after_smoothing_is_close_to_a_measured_one(name, is_centred):
    def measured(samples):
        watch = statistics.Watch([], {"x": 1})
        recorders = [Recorder(watch, "") for _ in samples]
        for recorder, values in zip(recorders, samples, strict=True):
            recorder({"x": values})
        return statistics.merge(watch, [each.observation() for each in recorders])

    gains, sketch = GAINS[:, None, None], Rows("x", -3, 16, None, 1 << 14, 64)
    samples = [np.expm1(normal(1, 16, 64, 64, seed=seed) / 2) * gains for seed in range(64)]
    multiplier = Multiplier(1 / gains, np.full_like(gains, -4) if is_centred else None)
    for index, values in enumerate(samples):
        sketch.record(index, values)
    estimate = smoothed.histogram(sketch.floats()[..., 0], measured(samples).channels["x"], multiplier)
    truth = measured(list(map(multiplier, samples))).histograms["x"]
    scales = [algorithms.choose_scale(each, Algorithm(name=name)) for each in (estimate, truth)]
    assert scales[0] == pytest.approx(scales[1], rel=0.08) and estimate.peak == pytest.approx(truth.peak, rel=1e-4)


def test_statistics_and_tuning_share_one_pass_which_gives_the_search_its_float_outputs(project, monkeypatch):
    _, stages, calibration = calibrated(project.write())
    runs, real = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *each, **named: runs.append(1) or real(*each, **named))
    outputs, _ = calibration.tuning.value.outputs, calibration.statistics.value
    assert len(runs) == len(stages.data.calibration)
    simulator = stages.search.simulator()
    for sample in simulator.samples.samples:
        np.testing.assert_allclose(outputs[sample.digest]["y"], simulator.truth(sample)["y"], atol=1e-5)


def test_the_graph_is_the_same_whether_or_not_the_statistics_were_cached(project, tmp_path):
    project.write(convnet(wa=weight(16, 16, 3, 3) * GAINS[:, None, None, None])).build("recovery.enabled=false")
    after, alone = (project.build(*more).manifest.artifacts for more in ([], [f"cache_dir={tmp_path / 'other'}"]))
    assert after["model.onnx"] == alone["model.onnx"]


def test_a_quick_ranking_of_a_deep_model_agrees_with_a_whole_one_for_less_work(project, monkeypatch):
    project.write(chain(48), precision={"overrides": [{"tensors": "t9", "range": 2.5}]})
    built, stages, calibration = calibrated(project)
    plan, simulator = planner_of(built, calibration).plan({}), stages.search.simulator()
    runs, real = [], Objective.__call__
    monkeypatch.setattr(Objective, "__call__", lambda *each: runs.append(1) or real(*each))
    whole = Sensitivity(simulator).of(plan, simulator.signals(), 200)
    work = len(runs)
    quick = Sensitivity(simulator).of(plan, simulator.signals(), 200, is_quick=True)
    assert len(runs) - work < work / 3 and quick.ranked()[0][0].nodes == whole.ranked()[0][0].nodes == ["Conv_t10"]
    np.testing.assert_allclose(*([part.cost for part in each.parts] for each in (quick, whole)), rtol=0.6)


def test_a_trial_stops_early_only_when_told_that_it_may(project):
    built, stages, _ = calibrated(project.write(chain(2)))
    simulator, network = stages.search.simulator(), built.model.network
    counts = [simulator.compare(network.graph, "", lambda _, stops=stops: stops).samples for stops in (True, False)]
    assert counts == [8, 32]


def test_a_healthy_model_keeps_every_layer_in_int8_after_one_trial(project, monkeypatch):
    trials, real = [], Simulator.compare
    monkeypatch.setattr(Simulator, "compare", lambda *each: trials.append(1) or real(*each))
    assert project.write(chain(4)).build().int8_share == 1 and len(trials) == 1


def test_only_the_layer_at_fault_goes_back_to_float(project):
    result = project.write(chain(8), precision={"overrides": [{"tensors": "t4", "range": 0.4}]}).build()
    assert [name for name, precision in project.precisions.items() if precision != "int8"] == ["Conv_t5"]
    assert result.manifest.layers["Conv_t5"].reason.startswith("recovery") and project.worst_sqnr() > 25


def test_pixels_are_centred_with_the_first_layers_padding_moved_before_the_offset(project):
    model = graph(IMAGE, "y = Conv<pads=[1,0,1,2]>(x, w)", w=(16, 16, 3, 3))
    pixels = {"x": np.random.default_rng(0).integers(0, 256, (64, 16, 8, 8)).astype(np.float32)}
    project.write(model, pixels, target="tensorrt").build(
        "validation.min_sqnr=39", "precision.overrides=[{op:Conv,precision:int8}]"
    )
    assert feeder_of(project.built, "x/scaled").op_type == "Pad" and project.worst_sqnr(pixels) > 39
    assert "x/padded" in (project.out / "calibration.table").read_text()


@pytest.mark.parametrize(
    "norm", ["n = BatchNormalization(t, one, zero, zero, variance)", "m = Mul(t, small)  n = Add(m, offset)"]
)
def test_the_range_before_a_batch_normalisation_is_known_though_it_is_not_observed_and_is_smoothed(project, norm):
    """The one channel that overflows is also the largest after the normalisation, so smoothing shrinks it."""
    gains = np.float32([4e4, *[30] * 15])
    model = convnet(
        f"{norm}  r = Relu(n)  y = Conv(r, last)",
        wb=weight(16, 16, 3, 3) * gains[:, None, None, None],
        last=weight(16, 16, 1, 1) * 30 / gains[:, None, None],
        **{"one": np.ones(16, "f4"), "zero": np.zeros(16, "f4"), "variance": np.full(16, 900, "f4")},
        **{"small": np.full((16, 1, 1), 1 / 30, "f4"), "offset": np.zeros((16, 1, 1), "f4")},
    )
    built, stages, calibration = calibrated(project.write(model))
    trunk = convnet("y = Identity(t)", wb=constants(model)["wb"])
    peak = run(trunk, [sample.load() for sample in stages.data.calibration.samples])[0].max()
    assert "t" not in calibration.measured().peaks and calibration.tuning.value.rescales
    assert planner_of(built, calibration).scales.ranges["t"] == pytest.approx(peak, rel=1e-3) and peak > 65504


def test_a_second_ranking_runs_again_only_the_layers_that_changed(project, monkeypatch):
    built, stages, calibration = calibrated(project.write(chain(8)))
    planner, simulator = planner_of(built, calibration), stages.search.simulator()
    used, signals = Sensitivity(simulator), simulator.signals()
    changed, runs, real = planner.plan({"Conv_t4": ("fp16", "")}), [], Objective.__call__
    fresh = Sensitivity(simulator).of(changed, signals, 8)
    used.of(planner.plan({}), signals, 8)
    monkeypatch.setattr(Objective, "__call__", lambda *each: runs.append(1) or real(*each))
    assert used.of(changed, signals, 8) == fresh and 0 < len(runs) <= 2 * fresh.samples


def test_a_tensor_that_is_read_along_two_axes_builds_with_either_reader_in_float(project):
    body = "u = Tanh(t)  c = Conv(u, wc)  m = MatMul(u, square)  y = Add(c, m)"
    project.write(convnet(body, wc=(16, 16, 1, 1), square=(8, 8)))
    for name in ("Conv_c", "MatMul_m"):
        assert project.build(f"precision.overrides=[{{layers:{name},precision:fp16}}]").validation.sqnr_db > 25


def test_a_residual_sum_that_is_read_along_its_width_builds(project):
    body = (
        """s = Conv(x, wc)  k = Mul(s, gains)  m = Mul(t, gains)  u = Add(m, k)  r = Relu(u)  y = MatMul(r, square)"""
    )
    project.write(convnet(body, wc=(16, 16, 1, 1), square=(8, 8), gains=np.full((16, 1, 1), 2, np.float32)))
    assert project.build().validation.sqnr_db > 25
