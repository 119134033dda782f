"""Comparing two builds or locks, and the release that would be worse than the last."""

import dataclasses
import json
import shutil

import numpy as np
import onnx
import pytest
from kit import ROOT, chain, contents, graph, normal, weight

import trtbuild
from trtbuild.records import manifest

RUINED = ["precision.overrides=[{tensors: t2, range: 1.5}]", "validation.min_sqnr=0", "recovery.enabled=false"]


@pytest.fixture
def built(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write(chain(5)).build("output_dir=a")
    return project


def compared(project, *words):
    said = project.cli("diff", *words, "--json", "--check")
    return said.code, json.loads(said.out)


def kept(project):
    return {path.name: path.read_bytes() for path in project.folder.glob("net.lock*")} | contents(project.out)


def test_another_seed_passes_and_only_its_inputs_are_listed(built):
    for seed, folder in enumerate("ab"):
        built.build(f"seed={seed}", "calibration.samples=16", f"output_dir={folder}")
    code, found = compared(built, "a", "b")
    assert code == 0 and found["samples"] == 12 and found["ranges"] and not found["same_graph"]
    assert [(each["group"], each["name"]) for each in found["inputs"]] == [
        ("data", "calibration samples"),
        ("settings", "seed"),
    ]
    low, high = found["figures"][0]["interval"]
    assert found["figures"][0]["basis"] == "paired" and -3 < low < found["figures"][0]["loss"] < high < 3


@pytest.mark.parametrize("flags", [[], ["--recorded"]])
@pytest.mark.parametrize("size", [1.5, 60])
def test_a_ruined_range_fails_and_its_layer_is_named_first(built, flags, size):
    built.build(*RUINED, f"precision.overrides.0.range={size}", "seed=1", "calibration.samples=16", "output_dir=b")
    code, found = compared(built, "a", "b", *flags)
    assert code == 3 and found["ranges"][0]["layers"] == ["Conv_t3"] and found["ranges"][0]["b"] == pytest.approx(size)
    said = built.cli("diff", "a", "b", *flags)
    assert said.code == 0 and "WORSE" in said.out and "Look first at Conv_t3" in said.out
    assert compared(built, "b", "a", *flags)[0] == 0


def test_locks_and_builds_compare_alike_and_without_the_data_by_their_records(built):
    trtbuild.release(built.recipe)
    assert compared(built, "a", built.folder / "net.lock")[1]["same_graph"]
    built.build(*RUINED, "output_dir=b")
    from_build, from_lock = (compared(built, first, "b")[1] for first in ("a", built.folder / "net.lock"))
    assert all(from_build[key] == from_lock[key] for key in ("figures", "inputs", "ranges", "precisions"))
    shutil.move(built.folder / "data.npz", "moved.npz")
    code, found = compared(built, built.folder / "net.lock", "b")
    assert code == 3 and found["figures"][0]["basis"] == "recorded" and "data.npz" in found["notes"][0]
    assert compared(built, "a", "b", "calibration.data=moved.npz")[1]["figures"] == from_build["figures"]


def test_precisions_are_listed_and_a_loss_among_exact_builds_is_none(built):
    for precision in ("fp32", "fp16"):
        built.build(f"precision.default={precision}", f"output_dir={precision}")
    code, found = compared(built, "fp32", "fp16")
    assert code == 0 and found["precisions"][0] == {"group": "precision", "name": "Conv_t1", "a": "fp32", "b": "fp16"}
    assert built.cli("diff", "fp16", "a", "--check").code == 3


def test_a_worse_release_replaces_nothing_until_it_is_accepted(built):
    assert "Side by side" not in built.cli("release", built.recipe).out
    said = built.cli("release", built.recipe, "calibration.samples=24")
    assert said.code == 0 and "B is not worse beyond doubt, on 12 samples" in said.out
    before, said = kept(built), built.cli("release", built.recipe, *RUINED)
    assert said.code == 3 and kept(built) == before and "Conv_t3" in said.out and "--accept" in said.err
    assert built.cli("release", built.recipe, *RUINED, "--accept").code == 0 and kept(built) != before


def test_a_damaged_lock_is_replaced_only_when_that_is_accepted(built):
    trtbuild.release(built.recipe)
    next(built.folder.glob("net.lock.*")).unlink()
    assert "--accept" in built.cli("release", built.recipe).err
    assert trtbuild.release(built.recipe, accept=True).diff is None


@pytest.mark.parametrize(("has_build", "basis"), [(True, "paired"), (False, "recorded")])
def test_retrained_weights_that_score_less_are_refused_though_they_quantize_as_well(project, has_build, basis):
    def model(w):
        return graph("(float[1,16] x) => (float[1,4] y)", "y = MatMul(x, w)", w=w)

    x, w = normal(400, 16), weight(16, 4)
    project.write(model(w), {"x": x, "label": (x @ w).argmax(1)}, validation={"metric": "top1"})
    trtbuild.release(project.recipe)
    onnx.save(model(w + weight(16, 4, seed=1)), project.folder / "source.onnx")
    if not has_build:
        shutil.rmtree(project.out)
    with pytest.raises(trtbuild.AccuracyError) as refusal:
        trtbuild.release(project.recipe)
    found = refusal.value.diff
    assert found.worse == ["top1"] and found.figures[1].basis == basis and found.inputs[0].group == "weights"


def test_a_matrix_compares_each_job_with_its_lock(built):
    file = built.file("all.yaml", "recipes: [net.yaml]\naxes: {seed: [0, 1]}\n")
    assert built.cli("matrix", file, "--release", "output_dir=top").code == 0
    file.write_text(file.read_text() + "overrides: {validation.min_sqnr: 0, recovery.enabled: false}\n")
    said = built.cli("matrix", file, "--release", "output_dir=top", RUINED[0])
    assert said.code == 3 and said.out.count("B is WORSE") == 2
    summary = contents("top", "summary.md", "summary.csv", "summary.json")
    assert all(b"Conv" in each and str(built.folder).encode() not in each for each in summary.values())
    assert built.cli("matrix", file, "--release", "output_dir=top", RUINED[0], "--accept").code == 0


def test_names_stay_text_in_markdown(project):
    model = chain(5)
    model.graph.node[2].name = "a|b <img src=x>\n[c](http://d) @e"
    project.write(model).build("output_dir=a"), project.build(*RUINED, "output_dir=b")
    page = project.cli("diff", "a", "b", "--markdown").out
    assert r"| a\|b &lt;img src=x&gt; \[c\]" in page and not any(each in page for each in ("<img", "http://", "@e"))


@pytest.mark.parametrize(("median", "gpu", "code"), [(1.5, "H100", 3), (1.15, "H100", 0), (1.5, "T4", 0)])
def test_latency_counts_only_beyond_its_spread_and_on_one_gpu(built, median, gpu, code):
    shutil.copytree("a", "b")
    for folder, name, time in (("a", "H100", 1.0), ("b", gpu, median)):
        path = built.folder / folder
        latency = manifest.Latency(name, {}, time, 1.1 * time, 1000 / time, 0)
        (path / "manifest.json").write_bytes(dataclasses.replace(manifest.read(path), latency=latency).to_json())
    assert built.cli("diff", "a", "b", "--check").code == code


def test_a_check_that_can_compare_nothing_does_not_pass(built):
    built.build("validation.enabled=false", "calibration.samples=8", "output_dir=b")
    said = built.cli("diff", "a", "b", "--check", "--recorded")
    assert said.code == 2 and "cannot be compared" in said.err
    assert compared(built, "a", "b")[1]["figures"][0]["basis"] == "paired"


def test_a_folder_whose_last_build_failed_does_not_pass_for_that_build(built):
    built.build("output_dir=b")
    assert (
        built.cli("build", built.recipe, "output_dir=b", "validation.min_sqnr=90", "recovery.enabled=false").code == 3
    )
    assert built.cli("diff", "a", "b", "--check").code == 4


@pytest.mark.parametrize("stored", ["1", "2"])
def test_older_formats_are_compared(project, stored):
    folder = shutil.copytree(ROOT / "tests/formats" / stored, project.folder / stored)
    code, found = compared(project, folder / "build", folder / "net.lock")
    assert code == 0 and found["same_graph"] and not found["precisions"] and "older trtbuild" in found["notes"][0]


def test_what_is_no_build_is_refused(built):
    assert "neither a build folder nor a lock" in built.cli("diff", "a", built.folder / "source.onnx").err
    assert "not there" in built.cli("diff", "nothing", "a").err
    np.save("a/calibration.table", 1), shutil.move("a/calibration.table.npy", "a/calibration.table")
    assert built.cli("diff", "a", "a").code == 4
