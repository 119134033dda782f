"""A cached build is what a cold one would give, whatever its code reads and whenever its files change."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import EXPORTER, Project, chain, contents, convnet, normal, ran, rewrite_in_place, weight, with_plugin

import trtbuild
from trtbuild.cache import store
from trtbuild.records import manifest
from trtbuild.sweeps.jobs import Runner

SQUASHED = "p = custom.Squash(t)  y = Conv(p, wc)"


def other_weights(seed, body="y = Relu(t)", **more):
    return convnet(body, wa=weight(16, 16, 3, 3, seed=seed), **more).SerializeToString()


def as_cold(project, *words):
    """The build's files, once they are known to be those of a build with an empty cache."""
    cached = project.build(*words)
    cold = project.build(*words, f"output_dir={project.folder / 'cold'}", f"cache_dir={tempfile.mkdtemp(dir='.')}")
    assert cached.manifest.artifacts == cold.manifest.artifacts and cached.validation == cold.validation
    return cached.manifest.artifacts


def test_an_exporter_runs_again_and_what_follows_is_keyed_on_what_it_gave(project):
    project.write(model_source={"export": "maker:write"}).file("maker.py", EXPORTER)
    before = project.build().manifest.artifacts
    assert ran(project.build()) <= {"export"}
    rewrite_in_place(project.folder / "source.onnx", other_weights(5))
    assert as_cold(project) != before


def test_a_sweep_runs_its_exporter_once(project):
    project.write(model_source={"export": "maker:write"})
    project.file("maker.py", EXPORTER + "    with open('calls', 'a') as calls:\n        calls.write('.')\n")
    assert trtbuild.sweep(project.recipe, ["seed=0,1"]).exit_code == 0 and Path("calls").read_text() == "."


GAINS = {
    "a file read at import": "GAIN = float(FILE.read_text())\ndef gain(): return GAIN",
    "a file read in a call": "def gain(): return float(np.loadtxt(FILE))",
    "a file first read in a late call": "calls = []\ndef gain():\n    calls.append(1)\n    return float(FILE.read_text()) if calls[3:] else 1.0",
    "a variable first read in a late call": "calls = []\ndef gain():\n    calls.append(1)\n    return float(os.getenv('GAIN')) if calls[3:] else 1.0",
    "what another program says": "GAIN = float(subprocess.check_output(['cat', FILE]))\ndef gain(): return GAIN",
    "a module imported by name": "def gain(): return importlib.import_module('gains').GAIN",
}


@pytest.mark.parametrize("source", GAINS)
def test_a_reference_is_keyed_on_what_it_reads(project, monkeypatch, source):
    header = "import importlib, os, pathlib, subprocess\nimport numpy as np\nFILE = pathlib.Path(__file__).with_name('gain.txt')\n"
    project.write(convnet(SQUASHED, wc=(16, 16, 1, 1)), plugins={"Squash": {"reference": "squash:run"}}, workers=1)
    project.file("squash.py", f"{header}{GAINS[source]}\ndef run(x): return np.tanh(x) * np.float32(gain())\n")
    tables = []
    for gain in "13":
        monkeypatch.setenv("GAIN", gain)
        project.file("gain.txt", gain), project.file("gains.py", f"GAIN = {gain}")
        tables.append(as_cold(project, "recovery.enabled=false")["calibration.table"])
        assert ran(project.build("recovery.enabled=false")) == set()
    assert tables[0] != tables[1]


def test_a_helper_on_pythonpath_counts_though_its_bytecode_looks_current(project, tmp_path):
    project.write(convnet(SQUASHED, wc=(16, 16, 1, 1)), plugins={"Squash": {"reference": "squash:run"}})
    project.file("squash.py", "import numpy as np\nfrom team import GAIN\ndef run(x): return np.tanh(x) * GAIN\n")
    helper = Project(tmp_path / "library").file("team.py", "GAIN = 1")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(helper.parent), *sys.path]), "PYTHONDONTWRITEBYTECODE": ""}
    assert project.process("build", project.recipe, env=env).returncode == 0
    before = contents(project.out)
    rewrite_in_place(helper, b"GAIN = 9")
    assert project.process("build", project.recipe, env=env).returncode == 0 and contents(project.out) != before


def test_a_metric_is_keyed_on_what_it_reads(project):
    project.write(validation={"metric": "points:of"})
    project.file("points.py", "def of(outputs, label): return float(open(__file__[:-2] + 'txt').read())")
    for points in (10, 20):
        project.file("points.txt", str(points))
        assert project.build().validation.metric.built == points


def test_an_engine_is_keyed_on_what_its_python_plugin_reads(project):
    with_plugin(project, ("NAME =", "open(__file__[:-2] + 'txt').close()\nNAME =")).file("plugin.txt", "1")
    project.build()
    assert ran(project.build()) == set()
    project.file("plugin.txt", "2")
    assert ran(project.build()) == {"engine"}


def test_a_moved_hub_revision_is_built_anew_and_a_lock_keeps_its_commit(project, hub):
    project.write(model_source={"path": "hf://team/net/model.onnx"})
    first = hub.push(other_weights(1))
    released = trtbuild.release(project.recipe).manifest.artifacts
    assert f"hf://team/net@{first}/model.onnx" in (project.folder / "net.lock").read_text()
    hub.push(other_weights(2))
    assert as_cold(project)["model.onnx"] != released["model.onnx"]
    again = trtbuild.release(project.recipe, ["cache_dir=empty"], locked=True).manifest.artifacts
    assert again["model.onnx"] == released["model.onnx"]


@pytest.mark.parametrize("name", ["source.onnx", "w.bin", "data.npz"])
def test_a_file_that_changes_in_a_sweep_is_not_stored_under_its_old_digest(project, monkeypatch, name):
    def save(seed):
        model = onnx.load_from_string(other_weights(seed if name != "data.npz" else 0))
        (project.folder / "w.bin").unlink(missing_ok=True)
        onnx.save(model, project.folder / "source.onnx", save_as_external_data=name == "w.bin", location="w.bin")
        np.savez(project.folder / "data.npz", x=normal(48, 16, 8, 8, seed=seed if name == "data.npz" else 0))

    def run(self, job, real=Runner.run):
        save(2)
        return real(self, job)

    project.write(), save(1)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", run)  # After every job was checked, and so hashed.
        group = trtbuild.sweep(project.recipe, ["precision.default=int8,bf16"])
    assert [job.exit_code for job in group.jobs] == [2, 2]
    assert all(name in job.error and "changed during the build" in job.error for job in group.jobs)
    save(1)
    as_cold(project), as_cold(project, "precision.default=bf16")


def test_code_that_changes_in_a_release_is_not_locked_under_its_new_digest(project):
    project.write(convnet(SQUASHED, wc=(16, 16, 1, 1)), plugins={"Squash": {"reference": "squash:run"}})
    project.file("squash.py", "def run(x):\n    open(__file__, 'a').write('#')\n    return x\n")
    said = project.cli("release", project.recipe)
    assert said.code == 2 and "changed during" in said.err and not (project.folder / "net.lock").exists()


class Workspace(Project):
    """A build that reads every kind of input. Each edit keeps the file's time stamp, and most keep its size."""

    EDITS = ("model", "data", "reference", "helper", "table", "metric", "exporter", "recipe", "source", "override")

    def __init__(self, folder):
        super().__init__(folder)
        self.state = dict.fromkeys(self.EDITS, 0)
        self.lay()

    def lay(self):
        now = self.state
        self.write(
            onnx.load_from_string(other_weights(now["model"], SQUASHED, wc=(16, 16, 1, 1))),
            {"x": normal(12, 16, 8, 8, seed=now["data"])},
            model_source={"export": "maker:write"} if now["source"] % 2 else {"path": "source.onnx"},
            plugins={"Squash": {"reference": "squash:run"}},
            algorithm=["auto", "minmax", "percentile"][now["recipe"]],
            validation={"metric": "points:of"},
            precision={"overrides": [{"layers": "Conv_a", "precision": ["int8", "fp16", "fp32"][now["override"]]}]},
        )
        self.file(
            "maker.py",
            EXPORTER
            + f"    import onnx\n    model = onnx.load(path)\n    model.graph.node[1].op_type = {['Relu', 'Tanh', 'Abs'][now['exporter']]!r}\n    onnx.save(model, path)\n",
        )
        self.file(
            "squash.py",
            f"import numpy as np, helper\ndef run(x): return np.tanh(x) * np.float32(helper.gain() + {now['reference']})\n",
        )
        self.file("helper.py", f"def gain(): return float(open(__file__[:-2] + 'txt').read()) + {now['helper']}\n")
        self.file("helper.txt", str(1 + now["table"]))
        self.file("points.py", f"def of(outputs, label): return {now['metric']}.5\n")
        for file in self.folder.glob("*.*"):
            os.utime(file, (0, 0))


@settings(max_examples=5)
@given(st.lists(st.tuples(st.sampled_from(Workspace.EDITS), st.integers(0, 2)), min_size=3, max_size=6))
@example([(edit, 1) for edit in sorted(Workspace.EDITS, key="source".__ne__)])
def test_after_any_edits_the_cached_build_equals_a_cold_one(edits):
    project = Workspace(Path(tempfile.mkdtemp(dir=".")).absolute())
    cache = f"cache_dir={project.folder / 'cache'}"
    project.build(cache)
    for what, value in edits:
        project.state[what] = value
        project.lay()
        cached = project.build(cache).manifest
        cold = project.build("output_dir=cold", f"cache_dir={tempfile.mkdtemp(dir='.')}").manifest
        assert (cached.artifacts, cached.validation) == (cold.artifacts, cold.validation), what


def test_large_outputs_are_not_cached_and_a_sweep_computes_them_once(project):
    model = convnet("y = Conv(t, wc)", "(float[1,16,8,8] x) => (float[1,2048,8,8] y)", wc=(2048, 16, 1, 1))
    trtbuild.sweep(project.write(model).recipe, ["algorithm=mse,minmax"])
    assert sum(entry.size for entry in store.Store.at(None).entries()) < 0.25 * 48 * 2048 * 64 * 4
    stages = manifest.read(project.out / "algorithm=minmax").stages
    assert stages["reference"].cached and not stages["validation"].cached


def test_more_samples_of_a_deep_model_do_not_grow_the_cache(project):
    sizes = []
    for count in (200, 400):
        project.write(chain(24), {"x": normal(count, 16, 8, 8)}, calibration={"data": "data.npz", "samples": count})
        project.build("recovery.enabled=false", "validation.enabled=false", f"cache_dir=cache{count}")
        sizes.append(sum(entry.size for entry in store.Store.at(f"cache{count}").entries()))
    assert sizes[1] < 1.2 * sizes[0]


def test_the_cache_keeps_within_its_limit_and_has_one_by_default(project, monkeypatch):
    assert store.Store.at(None).limit == 20e9
    monkeypatch.setenv("TRTBUILD_CACHE_LIMIT", "300k")
    for seed in range(3):
        project.write(onnx.load_from_string(other_weights(seed))).build()
        assert 0 < sum(entry.size for entry in store.Store.at(None).entries()) <= 300_000
    assert project.worst_sqnr() > 25
    monkeypatch.setenv("TRTBUILD_CACHE_LIMIT", "plenty")
    assert "TRTBUILD_CACHE_LIMIT" in project.cli("build", project.recipe).err
