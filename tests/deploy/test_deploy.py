"""What all exports have in common."""

import pytest
from exporting import exported, odd_classifier

import trtbuild


def test_no_export_holds_an_engine_of_tensorrt_rtx(project):
    odd_classifier(project, target="tensorrt")
    for form in ("trtexec", "triton", "deepstream"):
        suffixes = {path.suffix for path in exported(project, form).rglob("*")}
        assert ".onnx" in suffixes and not suffixes & {".engine", ".plan"}


def test_an_export_refuses_a_changed_build_and_keeps_the_users_edits(project):
    config = exported(odd_classifier(project), "deepstream") / "config_infer.txt"
    config.write_text("edited")
    assert project.cli("export", project.out, "deepstream").code == 2 and config.read_text() == "edited"
    project.file("out/model.onnx", "junk")
    assert project.cli("export", project.out, "trtexec").code == 4


def test_load_says_what_is_missing(project):
    with pytest.raises(trtbuild.InputError, match="no engine"):
        trtbuild.load(project.write().build().output_dir)
