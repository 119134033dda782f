"""What the tests of each export share."""

import configparser
import dataclasses
import json
import os
import shutil
import subprocess
import sys

import pytest
from kit import classifier, pictures

from trtbuild.deploy.bundle import Bundle
from trtbuild.records import manifest

PROFILE = {"min": [1, 3, 16, 16], "opt": [4, 3, 16, 16], "max": [8, 3, 16, 16]}
ODD_INPUT, ODD_NODE = 'in put:0 "$x"', "Gemm $(touch hacked) `x`"
FP32 = {"default": "fp32"}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def odd_classifier(project, pinned="fp32", **recipe):
    pictures(project.folder / "images", 32)
    model = classifier("batch")
    model.graph.input[0].name = model.graph.node[0].input[0] = ODD_INPUT
    model.graph.node[-1].name = ODD_NODE
    inputs = {ODD_INPUT: {"shape": PROFILE, "image": {"preset": "torchvision"}}}
    overrides = [{"op": "Gemm", "precision": pinned}]
    project.write(model, inputs=inputs, calibration={"data": "images"}, precision={"overrides": overrides}, **recipe)
    project.build()
    return project


def on_pictures(project, model, *overrides, image=None, shape=(), **recipe):
    """An FP32 build of a model whose input is `image`."""
    pictures(project.folder / "images")
    inputs = {"image": {"image": image or {"divide": 255}, "shape": shape or []}}
    project.write(model, inputs=inputs, calibration={"data": "images"}, precision=FP32, **recipe).build(*overrides)
    return project


def exported(project, form):
    said = project.cli("export", project.out, form)
    assert said.code == 0, said.err
    project.notes = said.out
    return project.out / form


def as_if_built(project, version=None, libraries=None):
    """The build's bundle, with a stand-in for an engine of full TensorRT, or for plugin libraries."""
    folder, record = manifest.opened(project.out)
    if version:
        (folder / manifest.ENGINE).write_bytes(b"an engine")
        runtime = manifest.Runtime("tensorrt", version, "Orin")
        record = dataclasses.replace(record, runtime=runtime, artifacts={**record.artifacts, manifest.ENGINE: ""})
    for name, content in (libraries or {}).items():
        (folder / name).write_bytes(content)
        record = dataclasses.replace(record, plugins=[*record.plugins, manifest.PluginRecord(name, "1", "", name)])
    return Bundle(folder, record)


def written(export, folder):
    for name, file in export.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file.joined())
    return folder


def arguments_of(project, script):
    fake = project.file("trtexec", f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    fake.chmod(0o755)
    environment = {**os.environ, "TRTEXEC": str(fake)}
    return json.loads(subprocess.run(["sh", script], env=environment, capture_output=True, check=True).stdout)


def settings_of(config, group="property"):
    parser = configparser.ConfigParser(interpolation=None, delimiters="=")
    parser.read_string(config.read_text())
    return dict(parser[group])
