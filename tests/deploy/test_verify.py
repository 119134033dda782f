"""`verify` with no real sample. The engine is built, and the CPU runs a graph in its place; test_gpu.py has a GPU."""

import numpy as np
import pytest
from kit import classifier, convnet, graph, normal, run, weight

import trtbuild
from trtbuild.runtime import host
from trtbuild.validation import engine_check


@pytest.fixture
def gpu(monkeypatch):
    """Call it with the graph that the engine computes, and a function that spoils its outputs."""

    def attach(model, spoil=lambda values: values):
        def run_cases(_, cases, see, measure):
            for case in cases:
                outputs = zip(model.graph.output, run(model, [case.feed]), strict=True)
                see(case, {output.name: spoil(values[0]) for output, values in outputs})

        ability = host.Ability(host.installed(host.RTX), True, True)
        monkeypatch.setattr(host, "gpu", lambda: host.Gpu("Card", "8.6", 1, "13.0"))
        monkeypatch.setattr(host, "ability", lambda name, python=(): ability if name == host.RTX else None)
        monkeypatch.setattr(engine_check.Runner, "run", run_cases)

    return attach


def embedder():
    body = "e = Gather(table, ids)  h = MatMul(e, wa)  r = Relu(h)  y = MatMul(r, wb)"
    model = graph("(int64[1,8] ids) => (float[1,8,64] y)", body, table=(50, 64), wa=(64, 64), wb=(64, 64))
    return {"model": model, "data": {"ids": np.random.default_rng(0).integers(0, 50, (48, 8))}}


def pixels():
    shape = {"min": [1, 3, 16, 16], "opt": [2, 3, 16, 16], "max": [4, 3, 16, 16]}
    return {
        "model": classifier("n"),
        "data": {"image": 120 + 50 * normal(48, 3, 16, 16)},
        "inputs": {"image": {"shape": shape}},
    }


FAULTS = {
    "not finite": lambda values: values * np.float32("nan"),
    "constant": np.ones_like,
    "scaled": lambda values: 2 * values,
    "misordered": lambda values: values[..., ::-1],
}


@pytest.mark.parametrize("make", [dict, embedder, pixels])
def test_made_up_inputs_pass_a_right_engine_and_fail_wrong_ones(project, gpu, make):
    project.write(**make(), target="tensorrt").build()
    gpu(project.built)
    said = project.cli("verify", project.out, "--require-engine")
    assert said.code == 0 and "Engine: passed" in said.out and "made-up" in said.out
    for name, fault in FAULTS.items():
        gpu(project.built, fault)
        said = project.cli("verify", project.out)
        assert said.code == 3 and "engine is wrong" in said.err, name


@pytest.mark.parametrize("kept", [0, 4])
def test_an_engine_of_other_weights_is_caught(project, gpu, kept):
    project.write(target="tensorrt").build(f"validation.keep_samples={kept}")
    gpu(convnet(wb=weight(16, 16, 3, 3, seed=9)))
    assert project.cli("verify", project.out).code == 3


def test_a_locked_rebuild_without_data_is_verified_like_the_first(project, gpu):
    first = trtbuild.release(project.write(**pixels(), target="tensorrt").recipe)
    (project.folder / "data.npz").unlink()
    again = trtbuild.release(project.recipe, ["output_dir=again", "cache_dir=empty"], locked=True)
    gpu(project.built)
    said = [project.cli("verify", each.output_dir, "--require-engine") for each in (first, again)]
    assert said[0].code == 0 and said[0] == said[1]
    assert trtbuild.release(project.recipe, locked=True).manifest.engine_verified
    gpu(project.built, FAULTS["scaled"])
    assert project.cli("release", project.recipe, "--locked").code == 3


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_a_skipped_engine_check_is_said_and_can_be_required(project, monkeypatch, target):
    project.write(target=target).build()
    monkeypatch.setattr(host, "gpu", lambda: None), monkeypatch.setattr(host, "ability", host.ability.__wrapped__)
    said = project.cli("verify", project.out)
    assert said.code == 0 and "NOT CHECKED" in said.out and "skipped, because" in said.err
    assert project.cli("verify", project.out, "--require-engine").code == 5


def test_inputs_that_could_not_tell_a_wrong_engine_are_no_pass(project, gpu):
    """Real samples have equal pairs of values, and the model gives 0 for any that have not."""
    body = "d = MatMul(x, pairs)  m = Abs(d)  s = ReduceMax(m)  ok = Less(s, tiny)  f = Cast<to=1>(ok)  y = Mul(x, f)"
    model = graph(
        "(float[1,16] x) => (float[1,16] y)", body, pairs=np.float32([*np.eye(8), *-np.eye(8)]), tiny=np.float32(1e-3)
    )
    project.write(model, {"x": np.tile(normal(48, 8), 2)}, target="tensorrt").build("precision.default=fp32")
    gpu(project.built, np.zeros_like)
    said = project.cli("verify", project.out, "--require-engine")
    assert said.code == 5 and "keep_samples" in said.err


def test_an_engine_that_the_build_did_not_write_is_named(project):
    project.write().build(), project.file("out/model.engine", "an older one")
    assert "model.engine is not this build's" in project.cli("verify", project.out).err
