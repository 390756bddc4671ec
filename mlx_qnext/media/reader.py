"""From a content part's source to a Clip. Pillow and PyAV are imported on first use."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_qnext.errors import QNextError
from mlx_qnext.media.clip import Check, Clip
from mlx_qnext.media.settings import Settings, read_settings
from mlx_qnext.media.sources import Source, find

KEPT_BYTES = 256 * 2**20
_KEPT_CLIPS = 1024


class MediaReader:
    """Reads as the checkpoint in `folder` asks, and keeps the latest clips. Thread-safe."""

    def __init__(self, folder: Path, patch: int, merge: int, temporal: int) -> None:
        self._folder, self._side, self._temporal = folder, patch * merge, temporal
        self._settings: dict[str, Settings] = {}
        self._kept: OrderedDict[Hashable, tuple[Clip, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._loading = threading.Lock()  # A lazy PIL image reads through one file position.

    def read(
        self, kind: str, source: object, max_pixels: int | None = None, check: Check = lambda: None
    ) -> Clip:
        """`kind` is "image" or "video". `max_pixels` lowers the area of the image or each frame.

        `check` is called before each frame of a video is decoded, and raises to stop the work.
        """
        if isinstance(source, Clip):
            return source
        if kind not in ("image", "video"):
            raise QNextError(f"There is no kind of media called {kind!r}. Use image or video.")
        if max_pixels is not None and (type(max_pixels) is not int or max_pixels < 1):
            raise QNextError(f"max_pixels must be a whole number from 1 up, not {max_pixels!r}.")
        if kind not in self._settings:
            self._settings[kind] = read_settings(self._folder, kind, self._side, self._temporal)
        settings = self._settings[kind]
        if isinstance(source, str | os.PathLike):
            found = find(kind, source)
            key = (kind, found.identity, max_pixels)
            return self._cached(key, lambda: _decoded(kind, found, settings, max_pixels, check))

        from PIL import Image

        from mlx_qnext.media.images import given_image, scaled

        if kind == "video" or not isinstance(source, Image.Image):
            forms = (
                "a path, a data URL or a PIL image" if kind == "image" else "a path or a data URL"
            )
            raise QNextError(f"Give the {kind} as {forms}, not as {type(source).__name__}.")
        with self._loading:
            image = given_image(source)
        size = settings.size(*image.size, max_pixels)
        # Its owner may have drawn on it since, so only its pixels identify it.
        pixels = (image.size, hashlib.sha256(image.tobytes()).digest(), size)
        return self._cached(pixels, lambda: _still(scaled(image, size), settings))

    def _cached(self, key: Hashable, make: Callable[[], Clip]) -> Clip:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
        clip = make()
        size = (clip.frames if clip.seconds else clip.frames[0, 0]).nbytes
        with self._lock:
            self._kept[key] = clip, max(size, KEPT_BYTES // _KEPT_CLIPS)
            while len(self._kept) > 1 and sum(n for _, n in self._kept.values()) > KEPT_BYTES:
                self._kept.popitem(last=False)
        return clip


def _decoded(
    kind: str, source: Source, settings: Settings, max_pixels: int | None, check: Check
) -> Clip:
    with source.open() as file:
        if kind == "image":
            from mlx_qnext.media.images import read_image

            pixels, is_reduced = read_image(file, source.name, settings, max_pixels)
            return replace(_still(pixels, settings), is_reduced=is_reduced)
        from mlx_qnext.media.videos import read_video

        frames, seconds = read_video(file, source.name, settings, max_pixels, check)
    frames.flags.writeable = False
    tokens = frames[:, 0, ..., 0].size // settings.side**2
    return Clip(frames, settings.mean, settings.std, _digest(frames), tokens, seconds)


def _still(pixels: np.ndarray, settings: Settings) -> Clip:
    frames = np.broadcast_to(pixels, (1, settings.temporal, *pixels.shape))
    tokens = pixels[..., 0].size // settings.side**2
    return Clip(frames, settings.mean, settings.std, _digest(pixels), tokens)


def _digest(pixels: np.ndarray) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()
