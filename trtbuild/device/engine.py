"""Executing an engine on the GPU."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping, Sequence

from trtbuild.device import cuda
from trtbuild.device.backend import Backend
from trtbuild.device.errors import INPUT, Failure
from trtbuild.device.wire import Tensor

# By TensorRT's name for a type: NumPy's, and its bytes.
_TYPES = {
    "FLOAT": ("float32", 4), "HALF": ("float16", 2), "BF16": ("bfloat16", 2), "FP8": ("float8_e4m3fn", 1),
    "INT64": ("int64", 8), "INT32": ("int32", 4), "INT8": ("int8", 1), "UINT8": ("uint8", 1), "BOOL": ("bool", 1),
}  # fmt: skip
_SIZES = dict(_TYPES.values())


class Engine:
    """With `trusted`, the plan may bring its own runtime, as a version-compatible one does."""

    def __init__(self, backend: Backend, plan: Any, trusted: bool = True) -> None:
        self.backend, self.plan_bytes, trt = backend, len(plan), backend.trt
        self._gpu = cuda.context()
        backend.errors.clear()
        self._runtime = trt.Runtime(backend.logger)
        if trusted and not backend.api.lacks("version_compatible", True):
            self._runtime.engine_host_code_allowed = True
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise Failure(
                f"{backend.api} cannot load the engine: {backend.first_error()}. "
                "It needs the TensorRT version and a GPU that it was built for."
            )
        self.context, self._kept = backend.api.context_for(trt, self.engine)
        if self.context is None:
            raise Failure(f"Cannot start the engine: {backend.first_error()}. Check the GPU's free memory.")
        self.stream = cuda.Stream()
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.dtypes = {name: _TYPES[self.engine.get_tensor_dtype(name).name][0] for name in names}
        profiles = range(self.engine.num_optimization_profiles)
        self.ranges = [{name: self._range(name, profile) for name in self.inputs} for profile in profiles]
        self.shapes: dict[str, list[int]] = {}
        self.buffers: dict[str, cuda.Memory] = {}
        self.allocator: Any = None  # For outputs whose shape depends on the data.

    def _range(self, name: str, profile: int) -> list[list[int]]:
        shape = list(self.engine.get_tensor_shape(name))
        if min(shape, default=0) >= 0:
            return [shape, shape]
        low, _, high = self.engine.get_tensor_profile_shape(name, profile)
        return [list(low), list(high)]

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name]) * _SIZES[self.dtypes[name]]

    def run(self, feed: Mapping[str, Tensor], profile: int | None = None) -> dict[str, Tensor]:
        """In `profile` if that takes the feed, or else in the first that does."""
        self.upload(feed, profile)
        self.enqueue()
        return self.download(self.outputs)

    def upload(self, feed: Mapping[str, Tensor], profile: int | None = None) -> None:
        """Inputs that are not fed stay as they are."""
        self.bind({name: feed[name]["shape"] if name in feed else self.shapes[name] for name in self.inputs}, profile)
        for name in feed.keys() & self.inputs:
            if feed[name]["dtype"] != self.dtypes[name]:
                raise Failure(f"The input {name!r} is {self.dtypes[name]}, but got {feed[name]['dtype']}.", INPUT)
            self.stream.upload(self.buffers[name], feed[name]["data"], self.size(name))

    def bind(self, shapes: Mapping[str, Sequence[int]], profile: int | None = None) -> None:
        """Set the inputs' shapes, and have a buffer that is large enough for every input and output."""
        cuda.call("cuCtxSetCurrent", self._gpu)
        fitting = [index for index, ranges in enumerate(self.ranges) if _fits(shapes, ranges)]
        if not fitting:
            given = {name: tuple(shape) for name, shape in shapes.items()}
            first = {name: [tuple(each) for each in ends] for name, ends in self.ranges[0].items()}
            raise Failure(f"No profile of the engine takes the shapes {given}. The first takes {first}.", INPUT)
        if (profile := profile if profile in fitting else fitting[0]) != self.context.active_optimization_profile:
            self.context.set_optimization_profile_async(profile, self.stream.address)
        for name, shape in shapes.items():
            if not self.context.set_input_shape(name, tuple(shape)):
                raise Failure(f"The engine refuses {shape} for {name!r}: {self.backend.first_error()}.", INPUT)
        for name in (*self.inputs, *self.outputs):
            self.shapes[name] = list(self.context.get_tensor_shape(name))
            if min(self.shapes[name], default=0) < 0:
                self.allocator = self.allocator or _allocator(self.backend.trt, self.buffers, self.shapes)
                self.context.set_output_allocator(name, self.allocator)
            else:
                self.context.set_tensor_address(name, _reserved(self.buffers, name, self.size(name)))

    def enqueue(self) -> None:
        if not self.context.execute_async_v3(self.stream.address):
            raise Failure(f"The engine failed to run: {self.backend.first_error()}.")

    def download(self, names: Iterable[str]) -> dict[str, Tensor]:
        self.stream.wait()
        found: dict[str, Tensor] = {}
        for name in names:
            found[name] = {"dtype": self.dtypes[name], "shape": self.shapes[name], "data": bytearray(self.size(name))}
            self.stream.download(found[name]["data"], self.buffers[name], self.size(name))
        self.stream.wait()
        return found

    def feed_back(self, output: str, name: str) -> None:
        """Make what `output` holds the value of the input `name`, with no copy."""
        self.buffers[name], self.buffers[output] = self.buffers[output], self.buffers[name]
        self.shapes[name] = self.shapes[output]


def _fits(shapes: Mapping[str, Sequence[int]], ranges: Mapping[str, list[list[int]]]) -> bool:
    return all(
        len(shapes[name]) == len(low) and all(a <= size <= b for a, size, b in zip(low, shapes[name], high))
        for name, (low, high) in ranges.items()
    )


def _reserved(buffers: dict[str, cuda.Memory], name: str, size: int) -> int:
    """A buffer that has had to grow gets room to spare, since a cache grows at every step."""
    if name not in buffers or buffers[name].size < size:
        buffers[name] = cuda.Memory(size + size // 2 * (name in buffers))
    return buffers[name].address


def _allocator(trt: Any, buffers: dict[str, cuda.Memory], shapes: dict[str, list[int]]) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return _reserved(buffers, name, size)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return _reserved(buffers, name, size)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = list(shape)

    return Allocator()
