"""The batch edit gives each sample the result that it had, or names the node that stands in the way."""

import numpy as np
import onnx
import pytest
from kit import convnet, graph, normal, run, weight

ROWS = "(float[{0},6,8] x) => (float[{0},6,8] y)"


def ints(*values):
    return np.array(values, np.int64)


def attention(b):
    """As torch.nn.MultiheadAttention has it: tokens first, and heads merged with the batch."""
    body = """t = Transpose<perm=[1,0,2]>(x)  q = MatMul(t, w)  h = Reshape(q, heads)  k = Transpose<perm=[1,0,2]>(h)
        kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(k, kt)  biased = Add(s, bias)  p = Softmax<axis=-1>(biased)  v = MatMul(p, k)
        u = Transpose<perm=[1,0,2]>(v)  r = Reshape(u, rows)  o = Gemm(r, w)  z = Reshape(o, whole)  y = Transpose<perm=[1,0,2]>(z)"""
    shapes = {"heads": ints(6, 2 * b, 4), "rows": ints(6 * b, 8), "whole": ints(6, b, 8)}
    return graph(ROWS.format(b), body, w=(8, 8), bias=np.tile(normal(2, 6, 6), (b, 1, 1)), **shapes)


def token(b):
    body = "c = Concat<axis=1>(token, x)  d = Add(c, places)  y = Slice(d, start, end, axes)"
    folded = {"token": normal(1, 1, 8).repeat(b, 0), "places": normal(1, 7, 8).repeat(b, 0)}
    return graph(ROWS.format(b), body, start=ints(0, 0), end=ints(b, 6), axes=ints(0, 1), **folded)


def recurrent(b):
    body = "t = Transpose<perm=[1,0,2]>(x)  h = GRU<hidden_size=8>(t, w, r, , , zero)  s = Squeeze(h, one)  y = Transpose<perm=[1,0,2]>(s)"
    return graph(ROWS.format(b), body, w=(1, 24, 8), r=(1, 24, 8), zero=np.zeros((1, b, 8), "f"), one=ints(1))


def indexed(b):
    """As transformers reads its mask: by the sample's number and the token's."""
    places = np.stack(np.meshgrid(range(b), range(5, -1, -1), indexing="ij"), -1)
    return graph(ROWS.format(b), "y = GatherND(x, places)", places=places)


def resized(b):
    signature = f"(float[{b},2,3,3] x) => (float[{b},2,6,6] y)"
    return graph(signature, "r = Resize(x, , , sizes)  y = Expand(r, sizes)", sizes=ints(b, 2, 6, 6))


def flat(b):
    return graph(
        ROWS.format(b),
        "r = Reshape(x, a)  m = MatMul(r, w)  y = Reshape(m, z)",
        opset=9,
        w=(48, 48),
        a=ints(b, -1),
        z=ints(b, -1, 8),
    )


def squeezed(_):
    return graph(ROWS.format(1), "s = Squeeze(x)  m = MatMul(s, w)  y = Unsqueeze(m, zero)", w=(8, 8), zero=ints(0))


def wide_slice(_):
    return graph(ROWS.format(1), "y = Slice(x, start, end)", start=ints(0), end=ints(18))


def edited(project, model, batch):
    inputs = {"x": {"shape": [1, *(dim.dim_value or 6 for dim in model.graph.input[0].type.tensor_type.shape.dim[1:])]}}
    source = {"path": "source.onnx", "edits": [{"batch": batch}]}
    return project.write(
        model,
        model_source=source,
        calibration={},
        precision={"default": "fp32"},
        inputs=inputs if batch == "dynamic" else {},
    )


def require_as_alone(project, x, size):
    alone = run(project.model, [{"x": each[None].repeat(size, 0)} for each in x])[0][:, 0]
    np.testing.assert_allclose(run(project.built, [{"x": x}])[0][0], alone, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        *((make, size) for make in (attention, token, recurrent, indexed, resized, flat) for size in (1, 4)),
        (squeezed, 1),
        (wide_slice, 1),
    ],
)
def test_each_sample_gets_its_own_result_in_any_batch(project, make, size):
    edited(project, make(size), "dynamic").build()
    onnx.checker.check_model(project.built, full_check=True)
    shape = [dim.dim_value for dim in project.model.graph.input[0].type.tensor_type.shape.dim[1:]]
    for count in (1, 2, 19):
        require_as_alone(project, normal(count, *shape), size)
    assert project.manifest["inputs"][0]["shape"][0] == project.manifest["outputs"][0]["shape"][0] == "batch"
    assert "mended" in project.manifest["edits"][0]["summary"]


def test_a_fixed_batch_becomes_another(project):
    edited(project, attention(4), 3).build()
    require_as_alone(project, normal(3, 6, 8), 4)
    assert project.manifest["inputs"][0]["shape"] == project.manifest["outputs"][0]["shape"] == [3, 6, 8]


def test_other_dynamic_axes_stay_dynamic(project):
    body = "r = Reshape(x, a)  t = Transpose<perm=[0,2,1,3]>(r)  f = Reshape(t, halves)  y = Reshape(f, z)"
    model = graph(
        "(float[1,n,8] x) => (float[1,n,8] y)", body, a=ints(1, -1, 2, 4), halves=ints(2, -1, 4), z=ints(1, -1, 8)
    )
    edited(project, model, "dynamic").build()
    for shape in ((1, 3, 8), (4, 11, 8)):
        require_as_alone(project, normal(*shape), 1)


@pytest.mark.parametrize(
    ("size", "body", "node"),
    [
        (1, "m = ReduceMax(x)  y = Div(x, m)", "ReduceMax_m"),
        (4, "m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)", "ReduceMean_m"),
        (1, "y = Softmax<axis=0>(x)", "Softmax_y"),
        (4, "y = Add(x, each)", "Add_y"),
        (4, "p = Reshape(x, pairs)  s = Softmax<axis=1>(p)  y = Reshape(s, whole)", "Reshape_p"),
        # Made-up inputs leave this mask all zero, and so do not show the sum across the batch in any output.
        (1, "g = Greater(x, far)  m = Cast<to=1>(g)  c = CumSum(m, zero)  y = Add(x, c)", "CumSum_c"),
    ],
)
def test_a_node_that_mixes_samples_is_refused_by_name(project, size, body, node):
    constants = {
        "each": (4, 6, 8),
        "pairs": ints(-1, 2, 48),
        "whole": ints(-1, 6, 8),
        "far": np.float32(50),
        "zero": np.int64(0),
    }
    message = edited(project, graph(ROWS.format(size), body, **constants), "dynamic").refusal()
    assert f"model.edits.0.batch: the node '{node}'" in message and "`outputs` edit" in message


def test_a_state_has_its_batch_second_and_a_size_has_none(project):
    signature = "(float[1,8] x, float[2,1,8] h, int64[1] k) => (float[1,3] y, float[2,1,8] g)"
    model = graph(signature, "m = MatMul(x, w)  g = Add(h, m)  y, i = TopK(m, k)", w=weight(8, 8))
    source = {"path": "source.onnx", "edits": [{"batch": 5}]}
    project.write(
        model, model_source=source, calibration={}, precision={"default": "fp32"}, inputs={"k": {"constant": [3]}}
    ).build()
    assert [port["shape"] for port in project.manifest["inputs"]] == [[5, 8], [2, 5, 8], [1]]
    assert [port["shape"] for port in project.manifest["outputs"]] == [[5, 3], [2, 5, 8]]


def test_a_quantized_engine_takes_the_new_range(project):
    model = convnet(
        "r = Reshape(t, rows)  y = Relu(r)", "(float[1,16,8,8] x) => (float[1,16,64] y)", rows=ints(1, 16, -1)
    )
    shape = {"min": [1, 16, 8, 8], "opt": [4, 16, 8, 8], "max": [8, 16, 8, 8]}
    source = {"path": "source.onnx", "edits": [{"batch": "dynamic"}]}
    result = project.write(model, model_source=source, inputs={"x": {"shape": shape}}, target="tensorrt").build()
    assert result.engine.is_file() and result.int8_share == 1 and project.worst_sqnr() > 25
