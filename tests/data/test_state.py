"""Models with state: sequences, caches that start empty, drift, and finding the pairs."""

import numpy as np
import onnx
import pytest
import tokenizers
from kit import calibrated, graph, normal, run

import trtbuild
from trtbuild.data.state_pairs import entries_for, pairs_in
from trtbuild.graph.executor import Executor
from trtbuild.graph.simulate import simulated
from trtbuild.records.interface import Interface, Port
from trtbuild.runtime import exchange
from trtbuild.validation import engine_check

CELL = "(float[1,16] x, float[1,16] h) => (float[1,16] y, float[1,16] hn)"
TIED = {"h": {"state_of": "hn"}}
CACHE = {"state_of": "present.*", "shape": {"min": [1, 0, 32], "opt": [1, 4, 32], "max": [1, 24, 32]}}
TOKENS = {"shape": {"min": [1, 1], "opt": [1, 1], "max": [1, 16]}}


def recurrent(project, steps=12, **recipe):
    body = "a = MatMul(x, wx)  b = MatMul(h, wh)  c = Add(a, b)  hn = Tanh(c)  y = MatMul(hn, wy)"
    model = graph(CELL, body, wx=(16, 16), wh=(16, 16), wy=(16, 16))
    return project.write(model, {"x": normal(16, steps, 16)}, **{"inputs": TIED, **recipe})


def drifting(project, steps, **recipe):
    """It adds a clock to its output, less the time. The clock's gain is 1 in FP16, so each step is a little short."""
    signature = "(float[1,16] x, float[1,1] time, float[1,16] h) => (float[1,16] y, float[1,16] hn)"
    body = "u = MatMul(x, w)  k = Mul(h, gain)  hn = Add(k, tick)  lag = Sub(hn, time)  y = Add(u, lag)"
    gain, tick = 1.0004, 2.0**-3
    model = graph(signature, body, w=(16, 16), gain=np.float32(gain), tick=np.float32(tick))
    times = np.cumsum(tick * gain ** np.arange(steps)).astype(np.float32)
    data = {"x": normal(16, steps, 16), "time": np.tile(times[:, None], (16, 1, 1))}
    return project.write(model, data, inputs=TIED, precision={"default": "fp16"}, **recipe)


def decoder(project, length=12, **recipe):
    """One head of attention over its cache, with a mask and positions as Hugging Face's exports have them."""
    signature = (
        '(int64[1,n] input_ids, int64[1,t] attention_mask, int64[1,n] position_ids, float[1,p,32] "past.0") '
        '=> (float[1,n,128] logits, float[1,t,32] "present.0")'
    )
    body = """e = Gather(table, input_ids)  o = Gather(places, position_ids)  x = Add(e, o)  k = MatMul(x, wk)
        "present.0" = Concat<axis=1>("past.0", k)  kt = Transpose<perm=[0,2,1]>("present.0")  s = MatMul(x, kt)
        counts = CumSum(attention_mask, one)  rows = Unsqueeze(position_ids, last)  later = Sub(counts, rows)
        hidden = Greater(later, one)  m = Where(hidden, low, s)  p = Softmax(m)  v = MatMul(p, "present.0")
        r = Add(v, x)  logits = MatMul(r, head)"""
    numbers = {"one": np.array(1), "last": np.array([2]), "low": np.float32(-1e4)}
    model = graph(
        signature, body, table=normal(128, 32) / 2, places=(64, 32), wk=(32, 32), head=normal(32, 128) / 2, **numbers
    )
    mask = {"shape": {"min": [1, 1], "opt": [1, 5], "max": [1, 40]}}
    inputs = {"input_ids": TOKENS, "position_ids": TOKENS, "attention_mask": mask, "past.*": CACHE}
    ids = np.random.default_rng(0).integers(0, 128, (32, length))
    return project.write(model, {"input_ids": ids}, inputs=inputs, **recipe)


def test_calibration_sees_the_states_that_the_model_reaches(project):
    _, stages, _ = calibrated(recurrent(project))
    calls = [
        each for each in stages.data.calibration.samples if each.records == stages.data.calibration.samples[0].records
    ]
    feeds, state = [each.load() for each in calls], np.zeros((1, 16), np.float32)
    assert len(feeds) == 12
    for feed in feeds:
        assert np.allclose(feed["h"], state, atol=1e-6)
        state = run(project.model, [feed])[1][0]


def test_the_layer_that_reads_the_state_is_quantized_and_the_pair_is_recorded(project):
    recurrent(project).build("recovery.max_slowdown=0")
    assert project.precisions["MatMul_b"] == "int8"
    assert project.manifest["states"] == [{"input": "h", "output": "hn", "shape": [1, 16], "batch_axis": None}]
    assert [each["name"] for each in project.manifest["validation"]["outputs"]] == ["y"]


def test_a_slow_drift_fails_the_gate_only_over_many_steps(project):
    drifting(project, 8).build("recovery.enabled=false")
    said = drifting(project, 150, output_dir="long").cli("build", project.recipe, "recovery.enabled=false")
    assert said.code == 3 and "on its own state, in the last quarter of each sequence" in " ".join(said.err.split())


def test_recovery_finds_what_drifts(project):
    drifting(project, 150).build()
    assert project.precisions["Mul_k"] == "fp32" and project.manifest["validation"]["sqnr_db"] > 40


def test_a_text_is_cut_into_a_prompt_and_steps_that_give_what_one_call_does(project):
    _, stages, _ = calibrated(decoder(project), "precision.default=fp32")
    sequence = (samples := stages.data.validation).sequences.samples[0]
    steps, truths = list(sequence.steps()), stages.gate.testbed.reference.of_sequences(samples.sequences)(sequence)
    assert [step["input_ids"].shape[1] for step in steps] == [6, 1, 1, 1, 1, 2]
    assert [step["attention_mask"].shape[1] for step in steps] == [6, 7, 8, 9, 10, 12]
    whole = {name: np.concatenate([step[name] for step in steps], 1) for name in ("input_ids", "position_ids")}
    whole |= {"attention_mask": steps[-1]["attention_mask"], "past.0": np.zeros((1, 0, 32), np.float32)}
    assert np.allclose(
        np.concatenate([each["logits"] for each in truths], 1), run(project.model, [whole])[0][0], atol=1e-4
    )


def test_padding_is_left_out_of_a_text(project):
    mask = np.arange(12) < np.full((32, 1), 9)
    np.savez(project.folder / "data.npz", **decoder(project).data, attention_mask=mask.astype(np.int64))
    sequence = calibrated(project, "precision.default=fp32")[1].data.validation.sequences.samples[0]
    assert sum(step["input_ids"].size for step in sequence.steps()) == 9


def test_a_tokenizers_padding_is_left_out_too(project):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(128)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(project.folder / "tokenizer.json"))
    project.file("text.txt", "\n".join(f"{number} 1 2 3 4" for number in range(16)))
    decoder(project, tokenizer={"path": "tokenizer.json", "length": 12}, calibration={"data": "text.txt"})
    sequence = calibrated(project, "precision.default=fp32")[1].data.validation.sequences.samples[0]
    assert [step["position_ids"].tolist() for step in sequence.steps()] == [[[0, 1]], [[2]], [[3]], [[4]]]


def test_kept_samples_have_a_real_state_and_no_truth_for_the_next(project):
    recurrent(project).build("validation.keep_samples=2", "precision.default=fp16", "target=ada")
    kept = exchange.load(project.out / "samples.npz")
    assert kept["1 in h"].any() and "1 out y" in kept and "1 out hn" not in kept
    assert project.cli("check", project.recipe).code == 0


def test_a_decoder_builds_with_an_empty_cache_and_rebuilds_from_its_lock(project):
    decoder(project, precision={"default": "int4"}, target="ada")
    trtbuild.release(project.recipe)
    assert project.manifest["profiles"][0]["past.0"][0] == project.manifest["states"][0]["shape"] == [1, 0, 32]
    assert project.manifest["validation"]["outputs"][0]["kind"] == "tokens"
    assert project.precisions["MatMul_logits"] == "int4" and (project.out / "model.engine").exists()
    assert trtbuild.release(project.recipe, locked=True).manifest.validation.passed


def test_a_sequence_that_outgrows_the_profile_is_refused(project):
    assert "outside the engine's shape profile" in decoder(project, 60).refusal()


class _Leaking:
    """Runs the built graph on the CPU, and adds a little to the state that it gives."""

    def __init__(self, typed, leak):
        self.execute, self.leak = Executor(simulated(typed)).run, leak

    def run(self, cases, see, measure):
        for case in cases:
            outputs = self.execute(case.feed)
            see(case, outputs | {"hn": outputs["hn"] + np.float32(self.leak)})


@pytest.mark.parametrize(("leak", "passes"), [(0, True), (0.01, False)])
def test_the_engine_check_feeds_back_what_the_engine_gave(project, leak, passes):
    model = graph(
        CELL, "u = MatMul(x, w)  g = Mul(u, rate)  hn = Add(h, g)  y = Add(u, h)", w=(16, 16), rate=np.float32(0.01)
    )
    chain, stages, _ = calibrated(
        project.write(model, {"x": normal(16, 100, 16)}, inputs=TIED), "precision.default=fp32"
    )
    runner = stages.gate.testbed.on_own_state(_Leaking(chain.model.network.graph, leak), [])
    assert engine_check.check(runner, [], [], 15, False)[0].passed is passes


def test_a_branch_that_a_constant_and_the_shapes_settle_is_built_in_fp16(project):
    inner = "If(is_wide) <then_branch = a () => (float[] p) { p = MatMul(x, w) }, else_branch = b () => (float[] q) { q = Identity(x) }>"
    taken = f"t () => (float[] r) {{ s = Shape(x)  n = Gather(s, one)  is_wide = Equal(n, wide)  m = {inner}  r = Add(m, h) }}"
    body = f"c = Equal(rate, wide)  hn = If(c) <then_branch = {taken}, else_branch = e () => (float[] z) {{ z = Neg(h) }}>  y = Tanh(hn)"
    signature = "(float[1,n] x, float[1,16] h, int64 rate) => (float[1,16] y, float[1,16] hn)"
    model = graph(signature, body, w=(16, 16), one=np.array(1), wide=np.array(16))
    inputs = {"x": {"shape": [1, 16]}, "rate": {"constant": 16}, **TIED}
    project.write(model, {"x": normal(16, 12, 16)}, inputs=inputs, precision={"default": "fp16"}).build()
    assert project.precisions["MatMul_p"] == "fp16" and not any(
        node.op_type == "If" for node in project.built.graph.node
    )
    assert [each.name for each in project.built.graph.input] == ["x", "h"]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"inputs": {"h": {"state_of": "h_n"}}}, "has no output 'h_n'. Did you mean 'hn'?"),
        ({"inputs": {"cache.*": {"state_of": "hn"}}}, "inputs.cache.*: the model has no such input"),
        ({"inputs": {**TIED, "x": {"state_of": "y"}}}, "Every input is a state"),
        ({"inputs": {"h": {"state_of": "hn", "constant": 0}}}, "keep one"),
        ({"validation": {"metric": "top1"}}, "a sample is a sequence"),
    ],
)
def test_faults_in_the_recipe_are_named(project, recipe, words):
    assert words in " ".join(recurrent(project, **recipe).refusal().split())


def test_an_output_of_another_shape_is_no_state(project):
    model = graph("(float[1,16] x, float[1,16] h) => (float[1,4] y)", "s = Add(x, h)  y = MatMul(s, w)", w=(16, 4))
    assert "cannot be fed to 'h'" in project.write(model, inputs={"h": {"state_of": "y"}}).refusal()


def test_single_calls_are_not_taken_for_sequences(project):
    np.savez(recurrent(project).folder / "data.npz", x=normal(16, 16))
    assert "step 0 of row" in project.refusal()


@pytest.mark.parametrize(
    ("given", "made", "is_pair"),
    [
        ("state", "stateN", True), ("h0", "hn", True), ("r1i", "r1o", True), ("cache_in", "cache_out", True),
        ("past_key_values.3.key", "present.3.key", True), ("past.3.key", "present.3.value", False), ("mask", "depth", False),
    ],
)  # fmt: skip
def test_pairs_are_found_by_their_names(given, made, is_pair):
    inputs, outputs = (
        [Port(name, "float32", [1, 8]) for name in side] for side in (("input", given), ("output", made))
    )
    assert pairs_in(Interface(inputs, outputs, {}, [], False)) == ({given: made} if is_pair else {})


def test_a_whole_cache_gets_one_glob():
    def side(first, name):
        return [first, *(Port(f"{name}.{index}.key", "float32", ["batch", 4, name, 8]) for index in range(3))]

    ports = (
        side(Port("input_ids", "int64", ["batch", "tokens"]), "past"),
        side(Port("logits", "float32", None), "present"),
    )
    entries = entries_for(Interface(*ports, {}, [], False))
    assert entries.keys() == {"past.*", "input_ids"} and entries["past.*"][1]["state_of"] == "present.*"
    assert entries["past.*"][1]["shape"]["min"] == [1, 4, 0, 8]


def test_bf16_inputs_outputs_and_states_keep_their_type(project):
    body = "a = MatMul(x, w)  hn = Add(a, h)  y = Tanh(hn)"
    model = graph(CELL.replace("float", "bfloat16"), body, w=(normal(16, 16) / 8).astype("bfloat16"))
    project.write(model, {"x": normal(16, 6, 16)}, inputs=TIED, precision={"default": "bf16"}, target="ada").build()
    ends = [*project.built.graph.input, *project.built.graph.output]
    assert {each.type.tensor_type.elem_type for each in ends} == {onnx.TensorProto.BFLOAT16}
    assert project.precisions["MatMul_a"] == "bf16" and 30 < project.manifest["validation"]["sqnr_db"] < 70
