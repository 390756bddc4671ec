"""A video's frames, sampled evenly in time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from mlx_qnext.errors import QNextError, first_line
from mlx_qnext.media.clip import Check
from mlx_qnext.media.images import on_white, scaled
from mlx_qnext.media.settings import Settings, check_shape

MOST_FRAMES = 1_000_000
MOST_PIXELS = 40_000_000  # Of one frame; 8K has 33 million.
# Playlists and references name other files and URLs, which a client's video must never reach.
_CLOSED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng",
    "protocol_whitelist": "none",
    "enable_drefs": "0",
}
_DECODER = {"max_pixels": str(MOST_PIXELS)}
_PHOTO_BRANDS = (b"heic", b"heix", b"mif1", b"avif")  # FFmpeg would read one tile as a video.


@dataclass(frozen=True)
class _Index:
    """An index of the packets, in the file's order. Stamps are in the stream's time base."""

    stamps: np.ndarray
    keys: np.ndarray  # The packets at which decoding can start.
    shown: np.ndarray  # In order of time, less those that an edit hides.
    seconds: np.ndarray  # Of each one shown, from the first.
    fps: float


def read_video(
    file: BinaryIO, name: str, settings: Settings, max_pixels: int | None, check: Check
) -> tuple[np.ndarray, tuple[float, ...]]:
    """[slices, temporal patch, H, W, 3], and each slice's time."""
    try:
        with _opened(file, name) as container:
            index = _index(container, name)
        packets, times = _sample(index, settings)
        frames = None
        with _opened(file, name) as container:
            for n, picture in enumerate(_pictures(container, index, packets, check)):
                if frames is None:
                    check_shape(name, *picture.size, MOST_PIXELS)
                    size = settings.size(*picture.size, max_pixels, len(packets))
                    frames = np.empty((len(times), size[1], size[0], 3), np.uint8)
                frames[n] = scaled(picture, size)
    except (av.FFmpegError, OSError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise QNextError(
            f"{name} is damaged or cut short ({cause}). Copy or export it again."
        ) from None
    assert frames is not None
    frames[len(packets) :] = frames[len(packets) - 1]
    slices = times.reshape(-1, settings.temporal)
    seconds = (slices[:, 0] + slices[:, -1]) / 2
    return frames.reshape(*slices.shape, *frames.shape[1:]), tuple(seconds.tolist())


def _opened(file: BinaryIO, name: str) -> InputContainer:
    file.seek(8)
    if file.read(4) in _PHOTO_BRANDS:
        raise QNextError(f"{name} is a photo. Attach it as an image.")
    file.seek(0)
    try:
        return av.open(
            file, "r", container_options=_CLOSED, options=_DECODER, metadata_errors="replace"
        )
    except (av.FFmpegError, OSError):
        raise QNextError(
            f"{name} is cut short, or is not a video such as MP4, MOV, WebM, MKV, AVI or GIF. "
            "Export it as one of those, or attach a still picture as an image."
        ) from None


def _stream(container: InputContainer) -> av.VideoStream | None:
    cover = av.stream.Disposition.attached_pic
    return next((s for s in container.streams.video if not s.disposition & cover), None)


def _index(container: InputContainer, name: str) -> _Index:
    """Reads every packet and decodes none. Headers often lack the count, and never have times."""
    if (stream := _stream(container)) is None or not stream.time_base:
        raise QNextError(f"{name} has no picture in it. Name a video.")
    if stream.codec_context is None:
        raise QNextError(f"{name} has a codec that FFmpeg cannot decode. Export it as H.264.")
    if stream.width and stream.height:
        check_shape(name, stream.width, stream.height, MOST_PIXELS)
    stamps: list[int] = []
    keys, shown, end = [0], [], 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index != stream.index:
            continue
        if max(len(stamps) + 1, stream.frames) > MOST_FRAMES:
            raise QNextError(f"{name} has over {MOST_FRAMES:,} frames. Cut out the part you need.")
        if packet.is_corrupt:
            raise ValueError("a frame is incomplete")
        if packet.is_keyframe and stamps:
            keys.append(len(stamps))
        if not packet.is_discard and stamp is not None:
            shown.append(len(stamps))
        stamps.append(stamp or 0)
    if not shown:
        raise ValueError("it has no frames")
    if end < 0.9 * (stated := (container.duration or 0) / av.time_base) - 0.2:
        raise ValueError(f"it ends after {end:.1f} of {stated:.1f} seconds")
    ordered, first = np.unique(np.array(stamps)[shown], return_index=True)
    seconds = (ordered - ordered[0]) * float(stream.time_base)
    # The stated rate is exact where stamps are rounded, but says little if the rate varies.
    fps, gaps = float(stream.average_rate or 24), len(seconds) - 1
    if abs(gaps / fps - seconds[-1]) > 0.002:
        fps = gaps / seconds[-1]
    return _Index(np.array(stamps), np.array(keys), np.array(shown)[first], seconds, fps)


def _sample(index: _Index, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The packets on screen at even times; and those times, padded to whole slices."""
    total = len(index.shown)
    count = int(total / index.fps * settings.fps)
    count = min(max(count, settings.min_frames), settings.max_frames, total)
    times = np.linspace(0, total - 1, count).round() / index.fps
    slack = np.diff(index.seconds).min(initial=1) / 2
    packets = index.shown[np.searchsorted(index.seconds, times + slack, "right") - 1]
    if count == total and len(set(packets)) < total:  # So sparse that every frame is wanted.
        packets, times = index.shown, index.seconds
    return packets, np.pad(times, (0, -count % settings.temporal), "edge")


def _pictures(
    container: InputContainer, index: _Index, packets: np.ndarray, check: Check
) -> Iterator[Image.Image]:
    """A frame for each of `packets`. Only these are converted to RGB."""
    wanted, last = index.stamps[packets].tolist()[::-1], None
    for last in _frames(container, index, packets):
        check()
        picture = None
        while wanted and last.pts is not None and last.pts >= wanted[-1]:
            wanted.pop()
            yield (picture := picture or _picture(last))
    if last is None or len(set(wanted)) > 1:  # Some encoders end on a packet that shows nothing.
        raise ValueError("some frames cannot be decoded")
    yield from (_picture(last) for _ in wanted)


def _frames(
    container: InputContainer, index: _Index, packets: np.ndarray
) -> Iterator[av.VideoFrame]:
    """Decodes from the key frame before each of `packets`. Unlike seeking, skipping is exact."""
    needed = np.zeros(len(index.stamps) + 1, bool)
    for wanted in packets:
        key = np.searchsorted(index.keys, wanted, "right") - 1
        if key and index.stamps[index.keys[key]] > index.stamps[wanted]:
            key -= 1  # Shown before its key frame, it also draws on the group before.
        needed[index.keys[key] : wanted + 1] = True
    stream = _stream(container)
    assert stream is not None
    decoder = stream.codec_context
    decoder.options, stream.thread_type = dict(_DECODER), "AUTO"
    filled = (packet for packet in container.demux(stream) if packet.size)
    for n, packet in zip(range(len(index.stamps)), filled, strict=False):
        if needed[n]:
            packet.pts = int(index.stamps[n])
            yield from decoder.decode(packet)
            if not needed[n + 1]:
                yield from decoder.decode(None)
                decoder.flush_buffers()


def _picture(frame: av.VideoFrame) -> Image.Image:
    clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(format="rgba" if clear else "rgb24")
    return on_white(Image.fromarray(np.rot90(pixels, round(frame.rotation / 90))))
