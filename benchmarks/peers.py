"""Quantize a model with another tool. It runs in that tool's own environment, and imports nothing of trtbuild.

Usage: peers.py TOOL MODEL.onnx SAMPLES.npz OUT.onnx [COUNT]
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

Arrays = dict[str, np.ndarray]
_CHUNK = 128  # ONNX Runtime's histogram calibrator holds every activation of a chunk: 11 GB for ResNet-50.


def _feeds(arrays: Arrays) -> list[Arrays]:
    return [{name: rows[i : i + 1] for name, rows in arrays.items()} for i in range(len(next(iter(arrays.values()))))]


def modelopt(model: str, arrays: Arrays, out: str) -> None:
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{name}:{'x'.join(map(str, (1, *rows.shape[1:])))}" for name, rows in arrays.items())
    quantize(model, "int8", arrays, "entropy", calibration_shapes=shapes, calibration_eps=["cpu"], output_path=out)


def onnxruntime(method: str, model: str, arrays: Arrays, out: str) -> None:
    from onnxruntime import quantization

    feeds = _feeds(arrays)

    class Reader(quantization.CalibrationDataReader):
        left = iter(feeds)

        def get_next(self) -> Arrays | None:
            return next(self.left, None)

        def __len__(self) -> int:
            return len(feeds)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.left = iter(feeds[start_index:end_index])

    chunks = {"CalibStridedMinMax": _CHUNK} if method == "Entropy" and len(feeds) > _CHUNK else {}
    quantization.quantize_static(
        model,
        out,
        Reader(),
        op_types_to_quantize=["Conv", "Gemm"],
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={"ActivationSymmetric": True, "QuantizeBias": False, **chunks},
    )


def floor(model: str, arrays: Arrays, out: str) -> None:
    """The float forward passes alone, one sample to a core."""
    import os

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(session.run, None), _feeds(arrays)))


TOOLS: dict[str, Callable[[str, Arrays, str], None]] = {
    "modelopt": modelopt,
    "ort-entropy": partial(onnxruntime, "Entropy"),
    "ort-minmax": partial(onnxruntime, "MinMax"),
    "floor": floor,
}

if __name__ == "__main__":
    tool, model_file, samples_file, out_file, *count = sys.argv[1:]
    TOOLS[tool](
        model_file, {name: rows[: int(*count) or None] for name, rows in np.load(samples_file).items()}, out_file
    )
