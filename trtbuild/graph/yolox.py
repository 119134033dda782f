"""The grid that turns YOLOX's raw head into boxes."""

from functools import cache

import numpy as np


@cache
def cells_of(height: int, width: int, anchors: int) -> np.ndarray | None:
    """The (x, y, stride) of each anchor, for a picture of that size. None if there are not that many."""
    for strides in ((8, 16, 32), (8, 16, 32, 64)):
        cells = [(x, y, each) for each in strides for y in range(height // each) for x in range(width // each)]
        if len(cells) == anchors:
            return np.array(cells, np.float32, order="F")
    return None


def from_grid(boxes: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Centres and sizes."""
    return np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=20))]) * cells[:, 2:]
