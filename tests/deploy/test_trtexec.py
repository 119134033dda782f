"""The trtexec export."""

import onnx
import pytest
from exporting import ODD_INPUT, ODD_NODE, arguments_of, as_if_built, exported, odd_classifier, written
from kit import chain, convnet, normal, run, sqnr

from trtbuild.calibration import table
from trtbuild.deploy import trtexec


def test_trtexec_gets_the_right_words_for_each_version(project):
    folder = exported(odd_classifier(project), "trtexec")
    eleven, ten, eight, dla = (arguments_of(project, folder / f"trtexec{each}.sh") for each in (11, 10, 8, "_dla"))
    assert {f"--maxShapes='{ODD_INPUT}':8x3x16x16", "--onnx=model.onnx"} <= set(eleven)
    assert ten == [*eleven, "--stronglyTyped"]
    legacy = {"--onnx=model_float.onnx", "--int8", "--calib=calibration.table", f"--layerPrecisions={ODD_NODE}:fp32"}
    explicit = {"--onnx=model.onnx", "--int8", f"--layerPrecisions={ODD_NODE}:fp32"}
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    assert (
        explicit <= set(eight)
        and not any("calib" in word for word in eight)
        and f"--minShapes='{ODD_INPUT}':1x3x16x16" in eight
    )
    one_shape = {f"--{which}Shapes='{ODD_INPUT}':4x3x16x16" for which in ("min", "opt", "max")}
    assert legacy | one_shape | {"--useDLACore=0"} <= set(dla) and "DLA takes one shape" in project.notes
    assert not (folder / "hacked").exists()


@pytest.mark.parametrize(
    ("default", "pinned", "flags"),
    [("int8", "fp32", ["--int8"]), ("int8", "fp16", ["--fp16", "--int8"]), ("fp16", "fp32", [])],
)
def test_82_which_cannot_pin_a_layer_uses_no_fp16_where_one_needs_fp32(project, default, pinned, flags):
    project.write(chain(3), precision={"default": default, "overrides": [{"layers": "Conv_t1", "precision": pinned}]})
    project.build()
    model, *words = arguments_of(project, (folder := exported(project, "trtexec")) / "trtexec82.sh")
    assert words == ["--saveEngine=model.engine", "--workspace=1024", *flags]
    assert (folder / model.removeprefix("--onnx=")).is_file()
    assert ("uses no FP16" in project.notes) == (pinned == "fp32")


def test_a_library_that_offers_creators_is_handed_to_the_registry(project):
    project.write().build("precision.default=fp16")
    bundle = as_if_built(project, libraries={"old.so": b"\0getPluginRegistry\0", "new.so": b"\0getCreators\0"})
    words = arguments_of(project, written(trtexec.export(bundle), project.folder / "export") / "trtexec10.sh")
    expected = ["--staticPlugins=./old.so", "--staticPlugins=./new.so", "--dynamicPlugins=./new.so"]
    assert [word for word in words if "Plugins" in word] == expected


def test_a_float_layer_whose_name_trtexec_would_split_has_no_script_for_8(project):
    model = convnet()
    model.graph.node[0].name = "it's"
    project.write(model, precision={"overrides": [{"layers": "it's", "precision": "fp32"}]}).build()
    assert not (exported(project, "trtexec") / "trtexec8.sh").exists() and "cannot name" in project.notes


def test_the_float_graph_has_no_pairs_and_the_table_names_each_of_its_activations(project):
    project.write(convnet("s = Softplus(t)  c = Conv(s, wc)  y = Softmax(c)", wc=(16, 16, 1, 1))).build()
    folder = exported(project, "trtexec")
    twin = onnx.load(folder / "model_float.onnx")
    onnx.checker.check_model(twin, full_check=True)
    assert not {"QuantizeLinear", "DequantizeLinear", "Cast"} & {node.op_type for node in twin.graph.node}
    assert {"x", *(node.output[0] for node in twin.graph.node)} <= table.read(
        folder / "calibration.table"
    ).usable.keys()
    feeds = [{"x": normal(1, 16, 8, 8, seed=seed)} for seed in range(8)]
    assert sqnr(run(project.model, feeds)[0], run(twin, feeds)[0]) > 35


def test_the_builders_settings_reach_the_scripts(project):
    builder = {"workspace": "2G", "optimization_level": 0, "sparsity": True, "dla_core": 1}
    project.write(target={"name": "onnx", "engine": False, "builder": builder}).build("precision.default=fp16")
    folder = exported(project, "trtexec")
    megabytes = as_if_built(project).builder_options["workspace"] >> 20
    given = {f"--memPoolSize=workspace:{megabytes}", "--builderOptimizationLevel=0", "--sparsity=enable"}
    assert 1900 < megabytes <= 2048 and given <= set(arguments_of(project, folder / "trtexec10.sh"))
    assert given | {"--useDLACore=1"} <= set(arguments_of(project, folder / "trtexec_dla.sh"))
