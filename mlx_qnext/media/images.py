"""Still images, as upright 8-bit RGB on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from mlx_qnext.errors import QNextError, first_line
from mlx_qnext.media.settings import Settings, check_shape

MOST_PIXELS = 268_435_456  # 16,384 squared.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
_DRAFT_ABOVE = 100_000_000  # Pixels. A JPEG this large is reduced as it is decoded.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    file: BinaryIO, name: str, settings: Settings, max_pixels: int | None
) -> tuple[np.ndarray, bool]:
    """[H, W, 3], at the size that the tower reads, and whether `max_pixels` reduced that."""
    with _decoding(name):
        image = _opened(file, name)
        check_shape(name, *image.size, MOST_PIXELS)
        size = settings.size(*image.size, max_pixels)
        is_reduced = size != settings.size(*image.size, None)
        if image.format in ("JPEG", "MPO") and image.width * image.height > _DRAFT_ABOVE:
            image.draft(None, size)
            size = size[::-1] if _orientation(image) > 4 else size
            return scaled(_upright(image), size), is_reduced
        image = _upright(image)
    return scaled(image, settings.size(*image.size, max_pixels)), is_reduced


def given_image(image: Image.Image) -> Image.Image:
    """A caller's image, which is left as it is."""
    with _decoding(name := "The PIL image"):
        check_shape(name, *image.size, MOST_PIXELS)
        return _upright(image)


def scaled(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC))


def on_white(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _eight_bit(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except QNextError:
        raise
    except (Image.DecompressionBombError, MemoryError):
        raise QNextError(f"{name} has too many pixels to decode. Scale it down.") from None
    except Exception as error:  # Decoders raise many kinds.
        raise QNextError(
            f"{name} is damaged or cut short ({first_line(error)}). Copy or export it again."
        ) from None


def _opened(file: BinaryIO, name: str) -> Image.Image:
    """Image.open refuses a 200-megapixel photo, unless a process-wide limit is raised."""
    head = file.read(32)
    file.seek(0)
    for load_plugins in (Image.preinit, Image.init):
        load_plugins()
        for factory, accepts in (Image.OPEN[known] for known in _FORMATS if known in Image.OPEN):
            # AVIF's test also accepts the brands that it shares with HEIC.
            if accepts and accepts(head) is True and head[8:12] not in (b"mif1", b"msf1"):
                return factory(file, "")
    if head[4:8] == b"ftyp" and head[8:11] in (b"hei", b"hev", b"mif", b"msf"):
        from pillow_heif import HeifImageFile

        is_avif = b"avif" in head and "AVIF" in Image.OPEN
        return (
            Image.OPEN["AVIF"][0](file, "") if is_avif else HeifImageFile(io.BytesIO(file.read()))
        )
    raise QNextError(
        f"{name} is not a JPEG, PNG, HEIC, WebP, AVIF, GIF, TIFF or BMP image. "
        "Export it as one of those, or attach a video as a video."
    )


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # First, since a TIFF turns itself as it loads.
    turn = _TURNS.get(_orientation(image))
    return on_white(image if turn is None else image.transpose(turn))


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Damaged metadata is no reason to refuse good pixels.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. Floats and 32-bit integers state no range, so values decide."""
    values = np.array(image, np.float32)
    finite = np.isfinite(values)
    low, high = (
        float(values.min(initial=0, where=finite)),
        float(values.max(initial=0, where=finite)),
    )
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    # Filters and highlights leave floats a little above 1, which must not turn the picture black.
    if low == 0 and not (image.mode == "F" and 1 < high < 16):
        high = next((white for white in whites if high <= white), high)
    grey = np.nan_to_num((values - low) * (255 / (high - low)), nan=0, posinf=255, neginf=0)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey.round().astype(np.uint8))
