"""The check that each export carries. The CPU runs a graph in the engine's place; test_gpu.py has a GPU."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from kit import contents, convnet, graph, normal, run, weight
from test_verify import FAULTS, embedder, pixels

from trtbuild.device import standalone, wire
from trtbuild.runtime import tensors


class OnTheCpu:
    """Its integers are INT32, as in TensorRT 8."""

    def __init__(self, model, spoil=lambda values: values):
        self.model, self.spoil, self.shapes = model, spoil, []
        self.types = {
            each.name: "int64" if each.type.tensor_type.elem_type == 7 else "float32" for each in model.graph.input
        }
        self.inputs, self.dtypes = (
            list(self.types),
            {name: each.replace("64", "32") for name, each in self.types.items()},
        )

    def run(self, feed, profile):
        self.shapes.append(feed[self.inputs[0]]["shape"])
        given = {name: values.astype(self.types[name]) for name, values in tensors.arrays_of(feed).items()}
        outputs = zip(self.model.graph.output, run(self.model, [given]), strict=True)
        return {output.name: tensors.tensor_of(self.spoil(values[0])) for output, values in outputs}


def job_of(project, form="trtexec"):
    assert project.cli("export", project.out, form).code == 0
    with zipfile.ZipFile(project.out / form / "runner.pyz") as archive, archive.open(standalone.JOB) as stream:
        return wire.receive(stream)


@pytest.mark.parametrize("kept", [0, 4])
@pytest.mark.parametrize("make", [dict, embedder, pixels])
def test_a_right_engine_passes_and_wrong_ones_fail(project, make, kept):
    project.write(**make(), target="tensorrt").build(f"validation.keep_samples={kept}")
    job = job_of(project)
    faults, decibels = standalone.judged(OnTheCpu(project.built), job)
    assert not faults and decibels > 20 and job["inputs"] == ("kept samples" if kept else "made-up inputs")
    for name, fault in FAULTS.items():
        assert standalone.judged(OnTheCpu(project.built, fault), job)[0], name


def test_every_batch_size_is_checked_and_the_best_is_timed(project):
    project.write(**pixels()).build()
    engine = OnTheCpu(project.built, lambda values: values * np.float32(1 if len(values) < 4 else 0))
    faults, _ = standalone.judged(engine, job_of(project))
    assert faults and all("at image [4, 3, 16, 16]" in each for each in faults) and engine.shapes[-1][0] == 2


def test_small_channels_beside_large_ones_are_judged_apart(project):
    gains = np.float32([300] * 4 + [1] * 12)
    model = graph("(float[1,20,16] x) => (float[1,20,16] y)", "y = MatMul(x, w)", w=weight(16, 16) * gains)
    project.write(model).build("precision.default=fp16")
    (fault,), _ = standalone.judged(OnTheCpu(project.built, lambda values: values * (gains > 1)), job_of(project))
    assert "channels 4-15" in fault


def test_it_repeats_and_holds_no_sample(project):
    project.write(data={"x": normal(48, 16, 8, 8)}).build()
    job_of(project)
    first = contents(project.out / "trtexec", "runner.pyz")
    assert not any(row[0, 0].tobytes() in first["runner.pyz"] for row in project.data["x"])
    assert project.cli("export", project.out, "trtexec", "-o", project.folder / "again").code == 0
    assert contents(project.folder / "again", "runner.pyz") == first


def test_an_engine_of_other_weights_fails(project):
    project.write().build()
    assert standalone.judged(OnTheCpu(convnet(wb=weight(16, 16, 3, 3, seed=9))), job_of(project))[0]


def test_it_runs_alone_and_writes_no_engine_that_it_has_not_checked(project):
    project.write().build(), job_of(project)
    command = [sys.executable, project.out / "trtexec/runner.pyz"]
    said = subprocess.run(command, capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (
        said.returncode == 5 and "Traceback" not in said.stderr and not (project.out / "trtexec/model.engine").exists()
    )
    assert subprocess.run([*command, "--engine", "absent"], capture_output=True).returncode == 2
