"""Pictures of nothing, on which a vision model answers as variously as on photographs. It averages noise away."""

import numpy as np

_LEAST_SIDE, _MOST_CHANNELS = 16, 4


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """If that is the shape of a batch of pictures."""
    if len(shape) != 4:
        return None
    axis = 1 if shape[1] <= _MOST_CHANNELS else 3
    sides = [size for index, size in enumerate(shape) if index not in (0, axis)]
    return axis if shape[axis] <= _MOST_CHANNELS and min(sides) >= _LEAST_SIDE else None


def painted(shape: tuple[int, ...], axis: int, random: "np.random.Generator") -> np.ndarray:
    """With a mean of about 0 and a deviation of about 1."""
    pictures = np.moveaxis(values := 0.05 * random.standard_normal(shape), axis, 1)
    for picture in pictures:
        picture += _patches(*picture.shape, random)  # type: ignore[call-arg]
    return values


def _patches(channels: int, height: int, width: int, random: "np.random.Generator") -> np.ndarray:
    """From a few to hundreds of striped ovals, the smaller over the larger."""
    canvas, (y, x) = np.empty((channels, height, width)), np.mgrid[:height, :width] / max(height, width)
    contrast = random.uniform(0, 1.5)
    for index in range(round(2 ** random.uniform(1, 8))):
        radius, squeeze = 0.9 / (1 + index) ** 0.6 * random.uniform(0.4, 1), random.uniform(0.4, 1)
        middle = random.random(2) * (y[-1, -1], x[-1, -1])
        inside = ((y - middle[0]) ** 2 / squeeze + (x - middle[1]) ** 2 * squeeze < radius**2) | (index == 0)
        colour = 0.9 * random.standard_normal() + 0.45 * random.standard_normal((channels, 1))
        down, across = random.standard_normal(2) * random.choice([3, 15, 60])
        canvas[:, inside] = colour + contrast * random.random() * np.sin(down * y[inside] + across * x[inside])
    return canvas
