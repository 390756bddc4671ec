"""An image or a video, ready for the tower."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Check = Callable[[], None]  # Called during long work. It raises if the work is no longer wanted.


@dataclass(frozen=True)
class Clip:
    """`frames` is uint8 RGB [slices, temporal patch, H, W, 3], in whole merged patches.

    An image is one slice, and has no `seconds`. A video has a timestamp for each slice. The
    tower reads `(frames / 255 - mean) / std`.
    """

    frames: np.ndarray
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    digest: bytes  # Of the shape and the pixels.
    tokens: int  # How many the vision tower makes of it.
    seconds: tuple[float, ...] | None = None
    is_reduced: bool = False  # `max_pixels` made this image file smaller than it would have been.
