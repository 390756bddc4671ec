"""The checkpoint's preprocessor settings, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import read_json

LONGEST_SHAPE = 200  # The long side over the short one.
_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
_PIXELS = {"image": (65_536, 16_777_216), "video": (4_096, 25_165_824)}  # Qwen3.5's.


@dataclass(frozen=True)
class Settings:
    """A video's pixel limits are for all its frames together."""

    side: int  # Of a merged patch, which is one token.
    temporal: int
    least: int
    most: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    fps: float
    min_frames: int
    max_frames: int
    frame_tokens: int | None  # The most for one frame, unless the checkpoint lifts that cap.

    def size(
        self, width: int, height: int, max_pixels: int | None, frames: int | None = None
    ) -> tuple[int, int]:
        """The width and height that an image, or each of a video's `frames`, is scaled to."""
        side, most, count = self.side, self.most, 1
        if frames:
            count = frames + -frames % self.temporal
            if self.frame_tokens:
                share = min(self.frame_tokens * side * side, most // frames)
                most = frames * max(share, int(self.least * 1.05))
            if min(width, height) < side:
                growth = side / min(width, height)
                width, height = int(width * growth), int(height * growth)

        def within(pixels: int) -> list[int]:
            shrink = math.sqrt(count * height * width / pixels)
            return [max(1, math.floor(n / shrink / side)) for n in (width, height)]

        tokens = [round(n / side) for n in (width, height)]
        if (area := count * math.prod(tokens) * side * side) > most:
            tokens = within(most)
        elif area < self.least:
            growth = math.sqrt(self.least / (count * height * width))
            tokens = [math.ceil(n * growth / side) for n in (width, height)]
        if max_pixels and math.prod(tokens) * side * side > max_pixels:
            # A thin picture's short side cannot go below one token, so its long side gives way.
            tokens = [min(n, max(1, max_pixels // side**2)) for n in within(max_pixels * count)]
        return tokens[0] * side, tokens[1] * side


def check_shape(name: str, width: int, height: int, most: int) -> None:
    if width * height > most:
        raise QNextError(
            f"{name} is {width:,} x {height:,} pixels, over the limit of {most // 10**6} "
            "megapixels. Scale it down."
        )
    if not 0 < max(width, height) <= LONGEST_SHAPE * min(width, height):
        raise QNextError(
            f"{name} is {width:,} x {height:,} pixels, and one side may be at most "
            f"{LONGEST_SHAPE} times the other. Crop it or pad it."
        )


def read_settings(folder: Path, kind: str, side: int, temporal: int) -> Settings:
    """The nested file comes first, as in transformers."""
    found: Any
    file = folder / "processor_config.json"
    if (found := read_json(file, optional=True).get(f"{kind}_processor")) is None:
        found = read_json(file := folder / _FILES[kind], optional=True)

    def damaged(name: str) -> QNextError:
        return QNextError(f"{file} has a bad {name}. Correct it, or download the model again.")

    def value(name: str, default: Any) -> Any:
        return default if found.get(name) is None else found[name]

    def positive(name: str, default: object, least: float = 1) -> Any:
        if not _is_number(number := value(name, default)) or number < least:
            raise damaged(name)
        return number

    def colour(name: str, above: float) -> tuple[float, float, float]:
        three = given if isinstance(given := value(name, 0.5), list) else [given] * 3
        if len(three) != 3 or not all(_is_number(n) and n > above for n in three):
            raise damaged(name)
        return float(three[0]), float(three[1]), float(three[2])

    if not isinstance(found, dict):
        raise damaged(f"{kind}_processor")
    if not isinstance(size := value("size", {}), dict):
        raise damaged("size")
    found = size | {name: held for name, held in found.items() if held is not None}
    least = positive("min_pixels", positive("shortest_edge", _PIXELS[kind][0]))
    most = positive("max_pixels", positive("longest_edge", _PIXELS[kind][1]))
    capped = kind == "video" and value("cap_pixels_per_frame", True)  # As qwen-vl-utils does.
    return Settings(
        side=side,
        temporal=temporal,
        least=int(min(least, most)),
        most=int(most),
        mean=colour("image_mean", -math.inf),
        std=colour("image_std", 0),
        fps=positive("fps", 2, least=1e-6),
        min_frames=int(positive("min_frames", 4)),
        max_frames=int(positive("max_frames", 768)),
        frame_tokens=int(positive("max_video_tokens", 768)) if capped else None,
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53
