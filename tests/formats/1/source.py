"""The source model of the stored release. Its weights are arithmetic, and the same with every NumPy."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def write(path):
    body = "a = Conv(x, wa)  b = Relu(a)  c = Conv(b, wb)  d = Softplus(c)  y = Conv(d, wc)"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[1,8,4,4] x) => (float[1,8,4,4] y) {{ {body} }}'
    )
    for step, name in ((37, "wa"), (53, "wb"), (71, "wc")):
        values = (np.arange(64) ** 2 * step % 101 - 50).reshape(8, 8, 1, 1) / 128
        values *= 2.0 ** np.arange(-4, 4).reshape(8, 1, 1, 1) if name == "wa" else 0.25
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)
