"""Machines and files as people have them, and exit codes that survive them."""

import ast
import json
import os
import re
import resource
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from kit import COMMAND, PYRAMID, ROOT, classifier, contents, convnet, normal, pictures, pyramid

import trtbuild
from trtbuild.support import files

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
LATIN_1 = os.fsdecode(b"caf\xe9")


def with_pictures(project, folder="images"):
    files = pictures(project.folder / folder)
    project.write(classifier(), inputs={"image": {"image": {"divide": 255}}}, calibration={"data": folder})
    return files


@pytest.mark.parametrize(
    ("words", "code"),
    [([], 0), (["validation.min_sqnr=90"], 3), (["seed=-1"], 2), (["-m", "validation.min_sqnr=1,90"], 3)],
)
def test_a_closed_pipe_changes_no_exit_code_and_stops_no_build(project, words, code):
    reader, writer = os.pipe()
    os.close(reader)
    project.write(recovery={"enabled": False})
    assert subprocess.run([*COMMAND, "build", project.recipe, *words], stdout=writer, stderr=writer).returncode == code
    os.close(writer)
    assert (project.out / "manifest.json").exists() == (code == 0)


def test_every_assert_only_narrows_a_type():
    """`python -O` drops them, so none may check what users give."""
    others = [
        f"{path.name}: {test}"
        for path in (ROOT / "trtbuild").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Assert) and path.name != "loader.py"
        for test in [ast.unparse(node.test)]
        if not (test.endswith("is not None") or "isinstance(" in test or re.fullmatch(r"[\w.]+( and [\w.]+)*", test))
    ]
    assert others == []


def test_an_address_space_limit_costs_only_the_fixed_heap(project):
    project.write(target="tensorrt")
    said = project.process(
        "build", project.recipe, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (16 << 30,) * 2)
    )
    assert said.returncode == 0 and "ulimit -v" in said.stdout and (project.out / "model.engine").is_file()


@pytest.mark.parametrize("room", [1000, 20_000])
def test_a_full_temporary_folder_is_named(project, room):
    """No file may outgrow `room`: first the server's source, then the graph. All else is in the cache."""
    project.write(pyramid(), inputs=PYRAMID, target="tensorrt").build("target=onnx", "output_dir=warm")
    said = project.process(
        "build", project.recipe, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room,) * 2)
    )
    assert said.returncode == 2 and "set TMPDIR" in said.stderr and "shapes" not in said.stderr


def test_an_ascii_locale_gives_the_same_build(project):
    with_pictures(project, "été")[0].rename(project.folder / "été/naïve.png")
    before = contents(project.build("output_dir=first").output_dir)
    for words in (["release", "name=né"], ["release", "name=né", "--locked", "cache_dir=empty"]):
        said = project.process(
            words[0],
            project.recipe,
            *[w.replace("né", "'né'") for w in words[1:]],
            env=os.environ | ASCII,
            errors="replace",
        )
        assert said.returncode == 0 and contents(project.out) == before, said.stderr


@pytest.mark.parametrize("what", ["a sample", "the project", "the recipe", "the data", "the output"])
def test_latin_1_names_build(project, what):
    first, words = with_pictures(project)[0], []
    if what == "a sample":
        first.rename(first.with_stem(LATIN_1))
    elif what == "the project":
        project.recipe = project.folder.rename(project.folder.with_name(LATIN_1)) / "net.yaml"
    elif what == "the recipe":
        project.recipe = project.recipe.rename(project.recipe.with_stem(LATIN_1))
    elif what == "the data":
        words = [f"calibration.data='{first.parent.rename(project.folder / LATIN_1)}'"]
    else:
        words = [f"output_dir='{LATIN_1}'"]
    for flags in (["validation.keep_samples=24"], ["--locked"]):
        said = project.process("release", project.recipe, *words, *flags)
        assert said.returncode == 0, said.stderr


@pytest.mark.parametrize("kind", ["<f8", ">f4", ">f8"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_same_numbers_in_any_width_and_byte_order_are_the_same_data(project, kind, save):
    before = contents(trtbuild.release(project.write().recipe).output_dir)
    save(project.folder / "data.npz", x=project.data["x"].astype(kind))
    assert contents(project.build("cache_dir=empty").output_dir) == before
    assert project.cli("release", project.recipe, "--locked").code == 0


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("source", ["data.npz", "calls"])
def test_an_archive_whose_checksum_fails_is_refused(project, save, source):
    project.write(calibration={"data": source}), (project.folder / "calls").mkdir()
    for index in range(8):
        save(project.folder / f"calls/{index}.npz", x=normal(1, 16, 8, 8, seed=index))
    save(project.folder / "data.npz", x=normal(48, 16, 8, 8))
    name = "calls/3.npz" if source == "calls" else source
    damaged = bytearray((project.folder / name).read_bytes())
    damaged[len(damaged) // 2] ^= 1
    project.file(name, bytes(damaged))
    assert f"{name} is damaged" in project.refusal()


def test_what_macos_adds_to_a_folder_or_an_archive_is_no_sample(project):
    before = contents(project.write().build().output_dir)
    with zipfile.ZipFile(project.folder / "data.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5\26\7")
    assert contents(project.build().output_dir) == before
    files = with_pictures(project)
    before = contents(project.build().output_dir)
    project.file(f"images/__MACOSX/{files[0].name}", b"\0\5\26\7"), project.file(f"images/._{files[0].name}", b"\0")
    assert contents(project.build().output_dir) == before


@pytest.mark.parametrize("name", ["2024_05", "007", "1.10", "1e3", "0x10", "12:30", "no", "2024-05-01"])
def test_a_folder_named_like_a_number_keeps_its_name(project, monkeypatch, name):
    with_pictures(project), (project.folder / "images").rename(project.folder / name)
    monkeypatch.chdir(project.folder)
    assert project.cli("check", "net.yaml", f"calibration.data={name}").code == 0
    project.file("net.yaml", project.recipe.read_text().replace("images", name))
    assert project.cli("check", "net.yaml").code == 0
    assert project.cli("init", "source.onnx", "--data", name, "--preset", "timm").code == 0
    assert project.cli("check", "source.yaml").code == 0


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (name, text)
        for name in (".trtbuild-files", "manifest.json")
        for text in ("null", "[1]", '{"format": 2}', '{"a": 1}', "\0\xff")
    ],
)
def test_a_damaged_record_of_a_build_is_no_crash(project, name, damage):
    project.write().build(), project.file(f"out/{name}", damage.encode("latin-1"))
    for words in (
        ["verify", project.out],
        ["explain", project.out],
        ["export", project.out, "trtexec"],
        ["build", project.recipe, "seed=1"],
    ):
        said = project.cli(*words)
        assert said.code == 0 if name.startswith(".") else said.code == 2 and name in said.err, said.err


def test_a_ledger_that_points_outside_its_folder_deletes_nothing_there(project):
    project.write().build(), project.cli("export", project.out, "trtexec")
    own, ledger = project.file("out/mine.txt", ""), project.out / "trtexec/.trtbuild-files"
    content = json.loads(ledger.read_text())
    content["files"]["trtexec"]["../mine.txt"] = [files.sha256_of([])]
    ledger.write_text(json.dumps(content))
    project.build("algorithm=minmax")
    assert own.exists()


@pytest.mark.parametrize(
    "text", ["", "format: 2", "format: two", "format: 1\nsamples: 3", "- 1", "<<<<<<< HEAD\n: :", "\xff"]
)
def test_a_damaged_lock_is_drift(project, text):
    project.write().file("net.lock", text.encode("latin-1"))
    said = project.cli("release", project.recipe, "--locked")
    assert said.code == 4 and "damaged" in said.err


@pytest.mark.parametrize(
    "text", ["defaults: 3", "defaults: [3]", "hydra: 3", "hydra: {searchpath: 3}", "extends: {a: 1}"]
)
def test_odd_hydra_settings_are_refused(project, text):
    project.write().file("net.yaml", f"{text}\n{project.recipe.read_text()}")
    assert project.refusal()


def test_init_says_how_to_write_a_hub_location(project):
    said = project.cli("init", "hf://model.onnx")
    assert said.code == 2 and "hf://owner/repository/file" in said.err


def test_check_imports_nothing_that_a_recipe_names(project):
    project.file("beside/__init__.py", f"open({str(Path('ran').absolute())!r}, 'w')")
    (
        project.file("beside/inner/__init__.py", ""),
        project.file("beside/inner/extra/few.yaml", "# @package calibration\nsamples: 7"),
    )
    code = "beside.inner:run"
    project.write(
        convnet("p = custom.Squash(t)  y = Conv(p, wc)", wc=(16, 16, 1, 1)),
        hydra={"searchpath": ["pkg://beside.inner"]},
        defaults=[{"extra": "few"}],
        plugins={"Squash": {"reference": code, "library": "beside/__init__.py"}},
        validation={"metric": code, "data": code},
        target="tensorrt",
    )
    env = {**os.environ, "PYTHONPATH": str(project.folder)}
    assert project.process("check", project.recipe, env=env).returncode == 0
    assert "samples: 7" in project.process("build", project.recipe, "--cfg", "job", env=env).stdout
    assert not Path("ran").exists()
