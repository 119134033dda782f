"""Named arrays in `.npz` files, whatever characters their names hold."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from trtbuild.support.packing import dtype_named

_NAMES = "names"


def save(target: Path | IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """The same arrays always give the same bytes."""
    members = {_NAMES: np.array(list(arrays), str), **{str(index): each for index, each in enumerate(arrays.values())}}
    with zipfile.ZipFile(target, "w") as archive:
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def to_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    save(stream := io.BytesIO(), arrays)
    return stream.getvalue()


def load(source: Path | IO[bytes]) -> dict[str, np.ndarray]:
    with np.load(source) as archive:
        return {str(name): _typed(archive[str(index)]) for index, name in enumerate(archive[_NAMES])}


def _typed(values: np.ndarray) -> np.ndarray:
    """NumPy's files have no BF16, and hold it as two bytes of no type."""
    return values.view(dtype_named("bfloat16")) if values.dtype == "V2" else values
