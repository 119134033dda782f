"""The stage cache and the output folder, under change, damage, crashes and company."""

import json
import os
import random
import resource
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import onnx
import pytest
from kit import COMMAND, REFERENCE, Project, contents, convnet, ran, rewrite_in_place, weight, with_plugin

from trtbuild.cache import store

FINAL = ("model.onnx", "model.engine", "calibration.table", "recipe.yaml", "report.html")


def test_only_what_reads_a_change_runs_again(project):
    project.write(target="tensorrt").build()
    assert ran(project.build("workers=1", "output_dir=elsewhere")) == set()
    assert ran(project.build("algorithm=mse")) == {
        "scales",
        "plan",
        "graph",
        "validation",
        "diagnosis",
        "speed",
        "engine",
        "report",
    }
    assert "statistics" not in ran(project.build("target=ada"))
    assert "statistics" not in ran(project.build("precision.overrides=[{layers:Conv_a,precision:fp32}]"))
    changed = ran(project.build("calibration.samples=16"))
    assert "statistics" in changed and "prepared" not in changed


def test_a_change_is_seen_with_the_same_size_and_time_stamp(project):
    before = contents(project.write().build().output_dir)
    rewrite_in_place(project.folder / "source.onnx", convnet(wa=weight(16, 16, 3, 3, seed=5)).SerializeToString())
    assert contents(project.build().output_dir) != before


def test_a_change_to_user_code_or_what_it_imports_is_seen(project):
    with_plugin(project).file("squash.py", "from helper import run\n")
    helper = project.file("helper.py", REFERENCE.replace("gain)", "gain) * 1"))
    before = contents(project.build("target=onnx").output_dir)
    rewrite_in_place(helper, helper.read_bytes().replace(b"* 1", b"* 3"))
    assert contents(project.build("target=onnx").output_dir) != before


def test_a_new_library_version_is_not_served_the_old_ones_results(project, monkeypatch):
    project.write().build()
    real = store.version_of
    monkeypatch.setattr(store, "version_of", lambda name: "99" if name == "numba" else real(name))
    assert {"statistics", "tuning", "plan"} <= ran(project.build())


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]],
    ids=["empty", "one bit"],
)
def test_damaged_entries_are_rebuilt(project, damage):
    before = contents(project.write().build().output_dir)
    for entry in store.Store.at(None).entries():
        entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert contents(project.build("output_dir=again").output_dir) == before


def test_the_cache_verb_lists_checks_and_trims(project):
    project.write().build()
    cache = store.Store.at(None)
    first, second, *rest = cache.entries()
    assert "statistics" in project.cli("cache").out
    first.path.write_bytes(b"junk")
    assert "Removed 1 damaged" in project.cli("cache", "check").out
    os.utime(second.path, (0, 0))
    project.cli("cache", "trim", "--max-age", "30d")
    assert [entry.path for entry in cache.entries()] == [entry.path for entry in rest]
    project.cli("cache", "trim", "--max-size", "20k")
    assert 0 < sum(entry.size for entry in cache.entries()) <= 20_000
    assert project.cli("cache", "trim", "--max-size", "big").code == project.cli("cache", "trim").code == 2


def start(project, *words, **options):
    return subprocess.Popen(
        [*COMMAND, "build", project.recipe, *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_fifty_kills_leave_no_partial_file_and_the_same_bytes(tmp_path):
    project = Project(tmp_path / "p").write(target="tensorrt")
    wholes = [
        contents(project.build(f"seed={seed}", f"output_dir=whole{seed}", "cache_dir=first").output_dir, *FINAL)
        for seed in (0, 1)
    ]
    started = time.monotonic()
    start(project, "cache_dir=timed", "output_dir=timed_out").communicate()
    span, moments = time.monotonic() - started, random.Random(0)
    for turn in range(50):
        # Each cache serves five builds, so that kills land in every stage, and each build replaces the other's files.
        with start(
            project, f"seed={turn % 2}", f"cache_dir=cache{turn // 5}", env={**os.environ, "TMPDIR": str(tmp_path)}
        ) as process:
            time.sleep(moments.uniform(0.15, 1) * span)
            process.kill()
        for name in FINAL:
            assert not (project.out / name).exists() or (project.out / name).read_bytes() in (
                wholes[0][name],
                wholes[1][name],
            )
        assert not store.Store(Path(f"cache{turn // 5}")).drop_damaged()
        if turn % 5 == 4:
            assert contents(project.build("seed=0", f"cache_dir=cache{turn // 5}").output_dir, *FINAL) == wholes[0]
    assert {path.name for path in project.out.iterdir()} == {*FINAL, "manifest.json", ".trtbuild-files"}


@pytest.mark.parametrize("renames", range(1, 8))
def test_dying_between_any_two_renames_leaves_a_folder_that_the_next_build_takes(project, monkeypatch, renames):
    project.write()
    expected = contents(project.build("algorithm=mse", "output_dir=whole").output_dir)
    project.build()
    real, count = Path.replace, iter(range(1, 99))

    def dying(self, target):
        if target.parent == project.out and next(count) == renames:
            raise KeyboardInterrupt
        return real(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        project.build("algorithm=mse")
    assert contents(project.build("algorithm=mse").output_dir) == expected


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_an_interrupted_build(project, tmp_path, how):
    marker = project.folder / "pid"
    hang = f"import os, time\nopen({str(marker)!r}, 'w').write(str(os.getpid()))\ntime.sleep(100)\nNAME ="
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with start(
        with_plugin(project, ("NAME =", hang)), env={**os.environ, "TMPDIR": str(tmp_path)}, preexec_fn=restore
    ) as process:
        while not (marker.exists() and marker.read_text()):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1] and process.returncode in (130, -signal.SIGKILL)
    deadline = time.monotonic() + 20
    while is_alive(marker.read_text()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_alive(marker.read_text())


def test_eight_builds_at_once_compute_each_stage_once(project, tmp_path):
    project.write(target="tensorrt")
    processes = [start(project, f"output_dir=out{index}") for index in range(8)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 8
    stages = [json.loads(Path(f"out{index}/manifest.json").read_text())["stages"] for index in range(8)]
    computed = Counter(name for each in stages for name, stage in each.items() if not stage["cached"])
    # This stage has an entry for each set of samples that is surveyed, and each may fall to another build.
    assert computed.pop("likeness") <= len(list(tmp_path.glob("cache/stages/likeness/*"))) == 2
    assert {name: count for name, count in computed.items() if count > 1} == {}
    assert {"prepared", "statistics", "reference", "plan", "engine"} <= computed.keys()


def test_a_full_disk_is_a_clear_error_and_loses_nothing(project):
    before = contents(project.write().build().output_dir)
    project.build("seed=1", "output_dir=warm")
    said = project.process(
        "build", project.recipe, "seed=1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    )
    assert said.returncode == 2 and "Free some space" in said.stderr and "model.onnx" in said.stderr
    assert contents(project.out) == before and not list(project.out.glob("*partial"))


@pytest.mark.parametrize("key", ["output_dir", "cache_dir"])
def test_a_folder_that_cannot_be_written_is_a_clear_error(project, key):
    """/sys refuses even root."""
    message = project.write().refusal(f"{key}=/sys/trtbuild")
    assert "/sys/trtbuild" in message and "folder that you can write" in message


@pytest.mark.parametrize("name", ["model.onnx", "recipe.yaml", "report.html", "manifest.json", "calibration.table"])
def test_the_users_own_files_are_never_replaced(project, name):
    own = project.write().file(f"out/{name}", "mine")
    said = project.cli("build", project.recipe)
    assert said.code == 2 and "not written by trtbuild" in said.err and own.read_text() == "mine"


def test_other_files_stay_and_only_our_own_stale_ones_go(project):
    project.write().file("out/notes.txt", "mine"), project.file("out/model.engine", "mine too")
    project.build()
    project.build("precision.default=fp16")
    assert not (project.out / "calibration.table").exists()
    assert contents(project.out, "notes.txt", "model.engine") == {"notes.txt": b"mine", "model.engine": b"mine too"}


def test_a_build_never_replaces_its_own_source(project):
    before = project.write().build("precision.default=fp32").model.read_bytes()
    said = project.cli("build", project.recipe, f"model.path={project.out / 'model.onnx'}")
    assert said.code == 2 and "input of this build" in said.err and (project.out / "model.onnx").read_bytes() == before
    assert project.cli("build", project.out / "recipe.yaml", f"output_dir={project.out}", "seed=3").code == 2
    assert project.cli("build", project.out / "recipe.yaml", f"output_dir={project.out}").code == 0
    onnx.checker.check_model(project.built)


def test_a_lasting_key_alone_outlasts_an_upgrade(monkeypatch):
    before = store.key_of("a"), store.lasting_key_of("a")
    monkeypatch.setattr(store, "_own_code", lambda: "upgraded")
    assert store.key_of("a") != before[0] and store.lasting_key_of("a") == before[1] != store.lasting_key_of("b")
