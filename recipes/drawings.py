"""Pictures of random shapes, which stand in for a data set in the examples."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw


def _pictures(count: int, side: int) -> Iterator[np.ndarray]:
    """Each is [1, 3, side, side], from 0 to 1."""
    random = np.random.default_rng(0)
    for _ in range(count):
        backdrop = random.integers(0, 256, (4, 4, 3), dtype=np.uint8)
        picture = Image.fromarray(backdrop).resize((side, side), Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(picture)
        for _ in range(random.integers(4, 40)):
            centre, radius = random.uniform(0, side, 2), random.uniform(0.02, 0.25, 2) * side
            shape = pen.ellipse if random.random() < 0.5 else pen.rectangle
            shape([*(centre - radius), *(centre + radius)], fill=tuple(random.integers(0, 256, 3).tolist()))
        grain = random.normal(0, 6, (side, side, 3))
        yield ((np.asarray(picture) + grain).clip(0, 255) / 255).transpose(2, 0, 1)[None].astype(np.float32)


def small() -> Iterator[dict[str, np.ndarray]]:
    return ({"image": picture} for picture in _pictures(96, 64))


def for_imagenet() -> Iterator[dict[str, np.ndarray]]:
    mean, std = (np.float32(each).reshape(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return ({"image": (picture - mean) / std} for picture in _pictures(176, 224))
