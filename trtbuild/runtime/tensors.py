"""Between NumPy's arrays and the tensors that an engine takes and gives."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

from trtbuild.device.wire import Tensor
from trtbuild.support.errors import InputError


def tensor_of(values: np.ndarray) -> Tensor:
    data = np.require(values, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return {"dtype": values.dtype.name, "shape": list(values.shape), "data": data}


def for_engine(feed: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Tensor]:
    """In the engine's types, which in TensorRT 8 are INT32 for INT64. It may not take every input of the graph."""
    found = {}
    for name in feed.keys() & dtypes.keys():
        given, dtype = np.asarray(feed[name]), np.dtype(dtypes[name])
        if not np.can_cast(given.dtype, dtype if dtype.kind in "iub" else np.float32, "same_kind"):
            raise InputError(f"The input {name!r} is {dtype}, but got {given.dtype}.")
        found[name] = tensor_of(values := given.astype(dtype, copy=False))
        if dtype.kind in "iu" and dtype != given.dtype and not np.array_equal(values, given):
            raise InputError(f"The input {name!r} is {dtype}, and has values that do not fit it.")
    return found


def arrays_of(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(each["data"], each["dtype"]).reshape(each["shape"]) for name, each in tensors.items()}
