import numpy as np
from kit import calibrated, graph, normal, planner_of

from trtbuild.graph.executor import Executor
from trtbuild.graph.simulate import simulated, with_integer_products
from trtbuild.quantize.writer import typed_graph


def test_integer_products_give_what_the_pairs_do_even_where_they_saturate(project):
    model = graph("(float[1,8,32] x) => (float[1,8,24] y)", "y = MatMul(x, w)", w=(32, 24))
    built, _, calibration = calibrated(project.write(model))
    typed = typed_graph(built.model.network.graph, planner_of(built, calibration).plan({}))
    in_integers = with_integer_products(typed)
    assert {"MatMul", "MatMulInteger"} & {node.op_type for node in in_integers.nodes} == {"MatMulInteger"}
    feed = {"x": 4 * normal(1, 8, 32)}
    truth, got = (Executor(simulated(each)).run(feed)["y"] for each in (typed, in_integers))
    np.testing.assert_allclose(got, truth, atol=1e-4)


def test_large_outputs_are_tried_on_few_samples_and_small_ones_on_all(project):
    counts = []
    for width in (8, 1 << 16):
        model = graph(f"(float[1,8,4] x) => (float[1,8,{width}] y)", "y = MatMul(x, w)", w=np.ones((4, width), "f4"))
        simulator = calibrated(project.write(model, outputs={"y": {"kind": "values"}}))[1].search.simulator()
        counts.append(len(simulator.on_few().samples))
    assert counts == [36, 4]
