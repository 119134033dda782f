"""Rewrites that must leave a model's results as they were: attention, patches, GELU, and pixels in the graph."""

import numpy as np
import onnx
import pytest
from kit import constants, feeder_of, graph, normal, run, sqnr, viewer

import trtbuild

HEADS = "qt = Transpose<perm=[0,2,1,3]>(q4)  kt = Transpose<perm=[0,2,3,1]>(k4)  vt = Transpose<perm=[0,2,1,3]>(v4)"
APART = (
    "  ".join(f"{n}m = MatMul(x, w{n})  {n} = Add(b{n}, {n}m)  {n}4 = Reshape({n}, heads)" for n in "qkv")
    + f"  {HEADS}"
)
TOGETHER = """m = MatMul(x, w)  a = Add(b, m)  r = Reshape(a, thirds)  t = Transpose<perm=[2,0,3,1,4]>(r)  {}
              kt = Transpose<perm=[0,1,3,2]>(k5)"""
SPLIT = "q1, k1, v1 = Split(t)  qt = Squeeze(q1, first)  k5 = Squeeze(k1, first)  vt = Squeeze(v1, first)"
GATHERED = "qt = Gather(t, i0)  k5 = Gather(t, i1)  vt = Gather(t, i2)"
SCALED_AFTER = "s0 = MatMul(qt, kt)  s1 = Mul(s0, scale)  s = Add(s1, mask)"
FROM_WIDTH = """size = Shape(qt)  last = Slice(size, minus, far)  width = Cast<to=1>(last)  root = Sqrt(width)
                inverse = Div(one, root)  half = Sqrt(inverse)  qs = Mul(qt, half)  ks = Mul(kt, half)  s = MatMul(qs, ks)"""
OPERANDS = {
    **{f"w{name}": (32, 32) for name in "qkvo"},
    **{f"b{name}": normal(32, seed=seed) for seed, name in enumerate("qkvo")},
    **{"w": (32, 96), "b": normal(96), "scale": np.float32(0.35), "mask": normal(1, 1, 6, 6), "one": np.float32([1])},
    **{"heads": [0, 0, -1, 8], "thirds": [0, 0, 3, 4, 8], "flat": [0, 0, 32], "first": [0], "minus": [-1], "far": [9]},
    **{f"i{index}": np.int64(index) for index in range(3)},
}


def attention(projections, scores, outputs=""):
    body = f"""{projections}  {scores}  p = Softmax<axis=-1>(s)  c = MatMul(p, vt)  ct = Transpose<perm=[0,2,1,3]>(c)
               cr = Reshape(ct, flat)  o = MatMul(cr, wo)  y = Add(bo, o)"""
    return graph(f"(float[1,6,32] x) => (float[1,6,32] y{outputs})", body, **OPERANDS)


@pytest.mark.parametrize("scores", [SCALED_AFTER, FROM_WIDTH])
@pytest.mark.parametrize("projections", [APART, TOGETHER.format(SPLIT), TOGETHER.format(GATHERED)])
def test_keys_and_values_come_straight_from_their_products(project, projections, scores):
    result = project.write(attention(projections, scores), target="tensorrt").build("precision.default=fp16")
    built = project.built
    for node, index in [("MatMul_s0" if scores == SCALED_AFTER else "MatMul_s", 1), ("MatMul_c", 1)]:
        source = feeder_of(built, node, index)
        while source.op_type in ("Identity", "Reshape", "Squeeze", "Transpose"):
            source = feeder_of(built, source.name)
        assert source.op_type == "MatMul" and constants(built)[source.input[1]].shape == (32, 32)
    assert project.worst_sqnr() > 50 and result.engine.is_file() and result.manifest.overhead.casts == 2


@pytest.mark.parametrize(
    ("scores", "outputs"),
    [
        (SCALED_AFTER, ", float[1,4,8,6] kt"),
        ("s0 = MatMul(qt, kt)  s = Mul(s0, mask)", ""),
        ("s0 = MatMul(qt, kt)  s = Tanh(s0)", ""),
    ],
    ids=["cached keys", "a mask that multiplies", "capped scores"],
)
def test_attention_whose_biases_matter_keeps_them(project, scores, outputs):
    project.write(attention(APART, scores, outputs)).build("precision.default=fp16")
    assert feeder_of(project.built, "Reshape_k4").op_type == "Add" and project.worst_sqnr() > 50


@pytest.mark.parametrize(
    ("attributes", "side", "op"),
    [("strides=[8,16]", 32, "MatMul"), ("strides=[8,16]", 36, "Conv"), ("strides=[8,8]", 32, "Conv")]
    + [("strides=[8,16], pads=[1,1,1,1]", 32, "Conv")],
)
def test_patches_are_a_product_only_where_they_tile_the_picture(project, attributes, side, op):
    body = f"y = Conv<{attributes}>(x, w, b)"
    model = graph(f"(float[1,3,{side},48] x) => (float[1,8,r,c] y)", body, w=(8, 3, 8, 16), b=normal(8))
    result = project.write(model, target="tensorrt").build("precision.default=fp16")
    assert next(node.op_type for node in project.built.graph.node if node.name == "Conv_y") == op
    assert project.worst_sqnr() > 55 and result.engine.is_file()


@pytest.mark.parametrize(("precision", "kept", "most"), [("fp16", False, 2e-3), ("fp32", True, 1e-6)])
def test_erf_gives_way_to_tanh_in_fp16_alone_and_at_any_magnitude(project, precision, kept, most):
    model = graph("(float[1,64] x) => (float[1,64] y)", "h = MatMul(x, w)  y = Erf(h)", w=np.eye(64, dtype=np.float32))
    project.write(model).build(f"precision.default={precision}")
    assert ("Erf" in {node.op_type for node in project.built.graph.node}) == kept
    feeds = [{"x": np.linspace(-peak, peak, 64, dtype=np.float32)[None]} for peak in (3, 6e4)]
    assert np.abs(run(model, feeds)[0] - run(project.built, feeds)[0]).max() < most


@pytest.mark.parametrize(("precision", "least"), [("fp32", 100), ("int8", 28)])
@pytest.mark.parametrize(
    ("first", "shape", "left"),
    [
        ("a = Conv(image, wa)", "n,3,20,24", set()),
        ("a = Conv<pads=[1,1,1,1]>(image, wa)", "n,3,20,24", {"image/Sub"}),
        ("t = Transpose<perm=[0,3,1,2]>(image)  a = Conv(t, wa)", "n,20,24,3", {"image/Sub", "image/Mul"}),
    ],
    ids=["unpadded", "padded", "channels last"],
)
def test_an_engine_takes_pixels_and_the_first_layer_takes_in_what_it_can(project, first, shape, left, precision, least):
    pixels, truth = viewer(project, first, shape)
    record = project.build(f"precision.default={precision}").manifest
    assert str(record.inputs[0]) == "uint8 [n, 20, 24, 3]" and record.profiles[0]["image"][1] == [2, 20, 24, 3]
    assert {"image/Sub", "image/Mul"}.intersection(record.layers) == left
    onnx.checker.check_model(project.built, full_check=True)
    assert sqnr(truth, run(project.built, [{"image": each} for each in pixels])[0]) > least


def test_pixels_in_the_graph_are_locked_and_exported(project):
    viewer(project, "a = Conv<pads=[1,1,1,1]>(image, wa)")
    released = trtbuild.release(project.recipe).manifest.artifacts["model.onnx"]
    assert trtbuild.release(project.recipe, locked=True).manifest.artifacts["model.onnx"] == released
    assert project.cli("export", project.out, "trtexec", "-o", project.folder / "scripts").code == 0
    assert "--optShapes=image:2x20x24x3" in (project.folder / "scripts/trtexec10.sh").read_text()
    assert project.cli("export", project.out, "deepstream").code == 0
