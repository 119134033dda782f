"""Write the table of TensorRT 8's own entropy calibrator. It runs in TensorRT's Python.

Usage: calibrator.py MODEL SAMPLES TABLE, where SAMPLES holds raw float32 samples.
"""

import os
import sys
import types
from pathlib import Path

sys.modules["trtbuild"] = package = types.ModuleType("trtbuild")  # Only `device` needs no other library.
package.__path__ = [str(Path(__file__).absolute().parents[1] / "trtbuild")]

from trtbuild.device import builder, cuda  # noqa: E402
from trtbuild.device.backend import Backend  # noqa: E402

model, samples, table = map(Path, sys.argv[1:])
backend, _ = Backend("tensorrt"), cuda.context()
trt, maker = backend.trt, builder.new_builder(backend)
network, config = maker.create_network(backend.api.network_flags(trt, True)), maker.create_builder_config()
parser = trt.OnnxParser(network, backend.logger)
assert parser.parse_from_file(str(model)), backend.first_error()
port = network.get_input(0)
port.shape = [1, *list(port.shape)[1:]]
buffer, stream, file = cuda.Memory(4 * trt.volume(port.shape)), cuda.Stream(), samples.open("rb")


class Entropy(trt.IInt8EntropyCalibrator2):
    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, _: list) -> "list | None":
        if not (sample := file.read(buffer.size)):
            return None
        stream.upload(buffer, sample, buffer.size)
        stream.wait()
        return [buffer.address]

    def read_calibration_cache(self) -> None:
        return None

    def write_calibration_cache(self, content: memoryview) -> None:
        table.write_bytes(content)
        os._exit(0)  # The engine is built as the others are.


backend.api.configure(trt, config, None)
config.set_flag(trt.BuilderFlag.INT8)
config.int8_calibrator = calibrator = Entropy()
maker.build_serialized_network(network, config)
sys.exit(backend.first_error())
