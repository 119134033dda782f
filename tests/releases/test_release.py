import dataclasses
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from kit import PYRAMID, REFERENCE, classifier, contents, convnet, pictures, pyramid, weight, with_plugin

import trtbuild
from trtbuild.releases import lockfile, patching
from trtbuild.runtime import addresses, host, worker

RELEASED = ("model.onnx", "calibration.table", "model.engine")


@pytest.fixture
def released(project):
    gains = np.geomspace(0.1, 10, 16, dtype=np.float32)[:, None, None, None]
    project.write(
        convnet("s = Softplus(t)  y = Conv(s, wc)", wa=weight(16, 16, 3, 3) * gains, wc=(16, 16, 1, 1)),
        target="tensorrt",
    )
    assert project.cli("release", project.recipe).code == 0
    return project


def locks(folder):
    return {path.name: path.read_bytes() for path in folder.glob("net.lock*")}


def drift(project, *overrides):
    before = locks(project.folder)
    said = project.cli("release", project.recipe, "--locked", *overrides)
    assert said.code == 4 and locks(project.folder) == before, said.err
    return said.err


def test_a_lock_rebuilds_elsewhere_with_no_cache_and_no_data(released, tmp_path):
    other = shutil.copytree(released.folder, tmp_path / "other", ignore=shutil.ignore_patterns("out", "data.npz"))
    result = trtbuild.release(other / "net.yaml", ["cache_dir=empty"], locked=True)
    assert contents(result.output_dir, *RELEASED) == contents(released.out, *RELEASED)
    assert (
        locks(other) == locks(released.folder)
        and result.validation.passed
        and "statistics" not in result.manifest.stages
    )


def test_a_dynamic_engine_repeats_and_a_lock_restores_it_where_tensorrt_numbers_it_otherwise(project, monkeypatch):
    project.write(pyramid(), inputs=PYRAMID, target="tensorrt", recovery={"enabled": False})
    released = trtbuild.release(project.recipe).engine.read_bytes()
    assert {project.build(f"cache_dir={name}").engine.read_bytes() for name in ("a", "a_longer_name")} == {released}
    monkeypatch.setattr(addresses, "TUNABLES", "glibc.malloc.arena_max=1")  # As another machine's heap.
    is_other = project.build("cache_dir=b").engine.read_bytes() != released
    rebuilt = trtbuild.release(project.recipe, ["cache_dir=b"], locked=True)
    assert rebuilt.engine.read_bytes() == released and "is new" not in "".join(rebuilt.manifest.notes)
    if not is_other:
        pytest.skip("nothing had to be restored: TensorRT gave the same engine at other addresses")


def test_the_builder_keeps_the_users_own_settings_and_a_change_to_them_is_a_new_engine(project, monkeypatch):
    project.write(target="tensorrt").build()
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    monkeypatch.setenv("__LUNOWUD", "-thread_pool_size=1")
    with worker.Session((), addresses.variables()) as session:
        assert session.ask("survey")["system"]["compiler_options"] == "-thread_pool_size=1 -thread_pool_serialize=on"
    stages = project.build().manifest.stages
    assert stages["graph"].cached and not stages["engine"].cached


def test_a_patch_finds_weights_that_moved_and_leaves_an_engine_with_other_weights_alone():
    text, weights = b"tensor={ name=v1 }\n" * 2000, np.random.default_rng(0).bytes(400_000)
    patch = patching.make(released := text + weights + text)
    assert len(patch) < 20_000 and patching.apply(patch, text.replace(b"v1", b"v22") + weights + text) == released
    other = text + weights[:200_000] + b"?" + weights[200_001:] + text
    assert patching.apply(patch, other) == other


def test_a_lock_holds_no_path_and_repeats(released, tmp_path):
    before = locks(released.folder)
    assert (
        str(tmp_path).encode() not in before["net.lock"] and b"Conv_a: [int8, precision.default" in before["net.lock"]
    )
    trtbuild.release(released.recipe, ["cache_dir=empty", "workers=1"])
    assert locks(released.folder) == before
    trtbuild.release(released.recipe, ["seed=1"])
    assert len(locks(released.folder)) == 2 and locks(released.folder).keys() != before.keys()


def test_a_lock_that_git_gave_crlf_line_ends_still_rebuilds(released):
    released.file("net.lock", locks(released.folder)["net.lock"].replace(b"\n", b"\r\n"))
    assert released.cli("release", released.recipe, "--locked").code == 0


def test_drift_in_the_recipe_and_the_model_is_listed_together(released):
    onnx.save(convnet(), released.folder / "source.onnx")
    message = drift(released, "seed=1", "algorithm=mse")
    assert (
        "seed: 0 in the lock, 1 now" in message
        and "algorithm.name: 'auto' in the lock, 'mse' now" in message
        and "- model: " in message
    )


def test_drift_in_external_data(project):
    onnx.save(project.write().model, project.folder / "source.onnx", save_as_external_data=True, location="w.bin")
    trtbuild.release(project.recipe)
    project.file("w.bin", (project.folder / "w.bin").read_bytes()[::-1])
    assert "model data w.bin" in drift(project)


def test_drift_in_a_sample_names_it_and_absent_samples_are_no_drift(project):
    files = pictures(project.folder / "images")
    project.file("list.txt", "\n".join(f"images/{file.name}" for file in files))
    trtbuild.release(
        project.write(
            classifier(), inputs={"image": {"image": {"divide": 255}}}, calibration={"data": "list.txt"}
        ).recipe
    )
    shutil.copy(pictures(project.folder / "new", 1, size=(9, 9))[0], files[5])
    assert "images/picture 5.png" in drift(project)
    files[5].unlink()
    assert "picture 5.png" in drift(project)
    shutil.rmtree(project.folder / "images")
    assert project.cli("release", project.recipe, "--locked").code == 0


def test_drift_in_arrays(released):
    np.savez(released.folder / "data.npz", x=released.data["x"][1:])
    assert "samples." in drift(released)


@pytest.mark.parametrize(("name", "words"), [("plugin.py", "plugin Squash library"), ("squash.py", "code squash")])
def test_drift_in_a_plugin(project, name, words):
    trtbuild.release(with_plugin(project).recipe)
    assert project.cli("release", project.recipe, "--locked", "cache_dir=empty").code == 0
    project.file(name, (project.folder / name).read_text() + "# changed\n")
    assert words in drift(project)


@pytest.mark.parametrize(
    ("old", "new"), [(b"Conv_a: [int8", b"Conv_a: [fp8"), (b"Conv_a: [", b"Conv_z: ["), (b"plan:", b"plan: [")]
)
def test_an_edited_lock_is_drift(released, old, new):
    released.file("net.lock", locks(released.folder)["net.lock"].replace(old, new))
    assert "lock" in drift(released)


def test_a_missing_array_file_is_drift(released):
    next(released.folder.glob("net.lock.*")).unlink()
    assert "Keep it beside the lock" in drift(released)


def test_another_tensorrt_gives_the_same_graph_and_says_that_the_engine_is_new(released):
    text = locks(released.folder)["net.lock"].decode()
    digest, version = released.manifest["artifacts"]["model.engine"], released.manifest["runtime"]["version"]
    released.file("net.lock", text.replace(digest, "f" * 64).replace(version, "1.0.0.1"))
    said = released.cli("release", released.recipe, "--locked")
    assert said.code == 0 and "The engine is new" in said.out


def test_full_tensorrts_timing_cache_is_kept_with_the_lock_and_handed_back(project, monkeypatch):
    """Full TensorRT needs a GPU, so RTX builds here under its name, and each build adds a mark to the timings."""
    real_tools, real_ask, given = host.toolchain, worker.Session.ask, []

    def ask(self, verb, /, **arguments):
        reply = real_ask(self, verb, **({"runtime": host.RTX} if verb == "start" else arguments))
        if verb == "build":
            given.append(arguments["timings"])
            return reply[0], given[-1] + b"."
        return reply

    full = {"name": host.FULL, "version": "10.3"}
    monkeypatch.setattr(host, "toolchain", lambda *each: dataclasses.replace(real_tools(*each), **full))
    monkeypatch.setattr(worker.Session, "ask", ask)
    trtbuild.release(project.write(target="tensorrt").recipe)
    trtbuild.release(project.recipe, ["cache_dir=empty"], locked=True)
    project.build("precision.default=fp16"), project.build("precision.default=fp32")
    project.write(convnet("y = Tanh(t)"), target="tensorrt").build()
    assert given == [b"", b".", b".", b"..", b""]


def test_a_release_must_be_checked_and_replaces_no_foreign_lock(project):
    assert "validation.enabled" in project.write().cli("release", project.recipe, "validation.enabled=false").err
    assert project.cli("release", project.recipe, "--locked").code == 2
    foreign = project.file("net.lock", "mine")
    assert project.cli("release", project.recipe).code == 2 and foreign.read_text() == "mine"


@pytest.mark.parametrize("name", ["model.engine", "calibration.table", "recipe.yaml"])
def test_verify_checks_every_digest(released, name):
    assert released.cli("verify", released.out).code == 0
    released.file(f"out/{name}", (released.out / name).read_bytes() + b" ")
    said = released.cli("verify", released.out)
    assert said.code == 4 and f"{name} has changed" in said.err


@pytest.mark.parametrize("count", [2, 20, 24])
def test_replaced_pictures_are_drift_under_any_names(project, count):
    pictures(project.folder / "images")
    project.write(classifier(), inputs={"image": {"image": {"divide": 255}}}, calibration={"data": "images"})
    trtbuild.release(project.recipe)
    shutil.rmtree(project.folder / "images")
    pictures(project.folder / "images/new", count, size=(9, 9), suffix=".bmp")
    assert "samples" in drift(project)


def test_replaced_validation_data_is_drift_where_the_calibration_data_is_absent(project):
    np.savez(project.write(validation={"data": "held.npz"}).folder / "held.npz", **project.random_data(16, seed=3))
    trtbuild.release(project.recipe)
    (project.folder / "data.npz").unlink()
    assert project.cli("release", project.recipe, "--locked").code == 0
    np.savez(project.folder / "held.npz", **project.random_data(16, seed=4))
    assert "samples.validation" in drift(project)


def test_line_ends_that_git_changed_are_no_drift(project):
    with_plugin(project).file("squash.py", "from helper import run\n")
    project.file("helper.py", REFERENCE), project.file("points.py", "def of(outputs, label):\n    return 1\n")
    table = project.build("output_dir=first", "recovery.enabled=false").table
    project.file("old.table", table.read_bytes())
    words = [f"calibration.table={project.folder / 'old.table'}", "validation.metric=points:of"]
    before = contents(trtbuild.release(project.recipe, words).output_dir, *RELEASED)
    for name in ("plugin.py", "squash.py", "helper.py", "points.py", "old.table", "net.yaml", "net.lock"):
        project.file(name, (project.folder / name).read_bytes().replace(b"\n", b"\r\n"))
    again = trtbuild.release(project.recipe, [*words, "cache_dir=empty", "output_dir=again"], locked=True)
    assert contents(again.output_dir, *RELEASED) == before


@pytest.mark.parametrize("figure", ["sqnr_db", "samples", "min_sqnr"])
def test_an_edited_verdict_is_caught_in_a_lock_and_in_a_manifest(released, figure):
    for name in ("net.lock", "out/manifest.json"):
        released.file(name, re.sub(rf'(\b{figure}"?: )(?=\d)', r"\g<1>1", (released.folder / name).read_text()))
    said = released.cli("verify", released.out)
    assert "was edited" in drift(released) and said.code == 4 and "was edited" in said.err


def test_a_manifest_that_another_tool_formatted_is_not_edited(released):
    text = json.dumps(released.manifest, sort_keys=True)
    released.file("out/manifest.json", re.sub(r"(?<=\d)\.0(?=[,}])", "", text))
    assert '"min_sqnr": 15.0' in text and released.cli("verify", released.out).code == 0


def test_a_second_export_with_other_paths_and_stack_traces_matches(project):
    def export(home):
        model = convnet()
        model.metadata_props.add(key="names", value="cat, dog")
        for part in (model, model.graph, model.graph.input[0], *model.graph.node):
            part.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{home}/net.py", line 3')
            part.doc_string = home
        onnx.save(model, project.folder / "source.onnx")

    project.write(), export("/home/first")
    before = contents(trtbuild.release(project.recipe).output_dir)
    export("/home/second")
    assert contents(trtbuild.release(project.recipe, locked=True).output_dir) == before
    assert b"/home/" not in before["model.onnx"] and b"cat, dog" in before["model.onnx"]


def test_two_recipes_of_one_stem_share_no_lock(released):
    before, other = locks(released.folder), released.file("net.yml", "extends: net.yaml\nseed: 1")
    assert "Rename one" in released.cli("release", other).err and locks(released.folder) == before


def test_an_untried_release_of_tensorrt_gets_no_fixed_heap_and_no_patch_and_says_so(project, monkeypatch):
    monkeypatch.setattr(addresses, "SEEN_WITH", ()), monkeypatch.setattr(patching, "SEEN_WITH", ())
    monkeypatch.setattr(addresses, "variables", lambda: pytest.fail("the heap was fixed"))
    result = trtbuild.release(project.write(target="tensorrt").recipe)
    notes = " ".join(result.manifest.notes)
    assert result.engine.is_file() and "may not repeat byte for byte" in notes and "may give other bytes" in notes
    assert not lockfile.read(project.folder / "net.lock").engine_patch
    assert project.cli("release", project.recipe, "--locked").code == 0


def test_a_locked_rebuild_without_data_still_knows_what_the_outputs_are(project):
    first = trtbuild.release(project.write(outputs={"y": {"kind": "embedding"}}).recipe).manifest
    (project.folder / "data.npz").unlink()
    assert trtbuild.release(project.recipe, ["cache_dir=empty"], locked=True).manifest.roles == first.roles != []
