"""From files to clips: transformers' pixels, photos and videos as cameras save them, bad files."""

import base64
import io
import json
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mlx_qnext.errors import QNextError
from mlx_qnext.media import images, videos
from mlx_qnext.media import reader as reading
from mlx_qnext.media.reader import MediaReader
from mlx_qnext.media.settings import read_settings
from mlx_qnext.media.sources import LARGEST_FILE, data_url
from tests.support.media import film, noise, saved

# Red, green; blue, white. At this size, nothing is scaled.
QUARTERS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], np.uint8)
UPRIGHT = QUARTERS.repeat(128, 0).repeat(160, 1)


@pytest.fixture
def read(tmp_path):
    return MediaReader(tmp_path, 16, 2, 2).read


def differs(clip, expected):
    return np.abs(clip.frames[0, 0].astype(int) - expected).mean()


def greys(clip):
    return clip.frames.mean((2, 3, 4)).ravel()


@pytest.mark.parametrize(
    ("given", "max_pixels", "scaled"),
    [
        ((1920, 1080), None, (1920, 1088)),
        ((100, 50), None, (384, 192)),  # Grown by sqrt(65,536 / 5,000), and rounded up.
        ((8064, 6048), None, (4704, 3520)),
        ((4032, 3024), 1_000_000, (1152, 864)),
        ((100, 50), 4096, (64, 32)),
        ((6400, 32), 4096, (128, 32)),
    ],
)
def test_sizes(tmp_path, given, max_pixels, scaled):
    assert read_settings(tmp_path, "image", 32, 2).size(*given, max_pixels) == scaled


def test_a_videos_frames_share_one_budget(tmp_path):
    size = read_settings(tmp_path, "video", 32, 2).size
    assert size(1920, 1080, None, 120) == (608, 320)
    assert size(1920, 1080, 65536, 120) == (320, 192)


def test_a_frame_is_capped_unless_the_checkpoint_says_otherwise(tmp_path):
    assert read_settings(tmp_path, "video", 32, 2).size(1920, 1080, None, 4) == (1152, 640)
    (tmp_path / "video_preprocessor_config.json").write_text('{"cap_pixels_per_frame": false}')
    assert read_settings(tmp_path, "video", 32, 2).size(1920, 1080, None, 4) == (1920, 1088)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("preprocessor", {"size": {"shortest_edge": 1024, "longest_edge": 8192}, "image_std": 2}),
        (
            "processor",
            {"image_processor": {"max_pixels": 8192, "size": None, "image_std": [2] * 3}},
        ),
    ],
)
def test_the_checkpoints_settings(read, tmp_path, name, settings):
    (tmp_path / f"{name}_config.json").write_text(json.dumps(settings))
    clip = read("image", noise(400, 200))
    assert (clip.frames.shape, clip.mean, clip.std) == ((1, 2, 64, 128, 3), (0.5,) * 3, (2,) * 3)


@pytest.mark.parametrize(
    "text", ["{", '{"size": 3}', '{"max_pixels": "9"}', '{"image_std": [1, 0, 1]}', '{"fps": NaN}']
)
def test_damaged_settings(read, tmp_path, text):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(QNextError, match=r"preprocessor_config\.json"):
        read("image", noise(40, 20))


def test_every_source_gives_one_clip(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (image := noise(70, 50)).putalpha(noise(70, 50).convert("L"))
    image.getexif()[0x0112] = 6
    path = saved(image, tmp_path / "é 100%.png", exif=image.getexif())
    wrapped = base64.encodebytes(path.read_bytes()).decode().rstrip("=\n")
    safe = base64.urlsafe_b64encode(path.read_bytes()).decode()
    urls = [
        path.as_uri(),
        data_url(image),
        f"data:image/png;base64,{wrapped}",
        f"DATA:;base64,{safe}",
    ]
    sources = [image, path, str(path), f"~/{path.name}", *urls, *[Image.open(path)] * 4]
    with ThreadPoolExecutor(4) as pool:
        clips = list(pool.map(lambda source: read("image", source), sources))
    assert len({clip.digest for clip in clips}) == 1 and clips[0].seconds is None
    assert (image.mode, image.size) == ("RGBA", (70, 50))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tiff", "heic"])
def test_a_photo_is_turned_upright_once(read, tmp_path, suffix):
    sideways, path = Image.fromarray(np.rot90(UPRIGHT)), tmp_path / f"photo.{suffix}"
    (exif := Image.Exif())[0x0112] = 6  # Turn it clockwise to view it.
    if suffix == "heic":
        pillow_heif.from_pillow(sideways).save(path, exif=exif.tobytes())
    else:
        sideways.save(path, exif=exif)
    assert differs(read("image", path), UPRIGHT) < 4


def test_every_orientation(read, tmp_path):
    turned = np.rot90(UPRIGHT, 2)
    mirrored = [UPRIGHT, UPRIGHT[:, ::-1], turned, UPRIGHT[::-1]]
    swapped = [UPRIGHT.swapaxes(0, 1), np.rot90(UPRIGHT), turned.swapaxes(0, 1), np.rot90(turned)]
    for orientation, stored in enumerate(mirrored + swapped, 1):
        (exif := Image.Exif())[0x0112] = orientation
        path = saved(Image.fromarray(stored), tmp_path / f"{orientation}.png", exif=exif)
        assert differs(read("image", path), UPRIGHT) == 0


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "options", "seen"),
    [
        ("RGBA", (0, 0, 255, 51), "png", {}, (204, 204, 255)),
        ("LA", (0, 51), "png", {}, 204),
        ("P", 0, "gif", {"transparency": 0}, 255),
        ("RGB", (1, 2, 3), "png", {"transparency": (1, 2, 3)}, 255),
        ("L", 77, "bmp", {}, 77),
        ("1", 1, "tiff", {}, 255),
        ("CMYK", (255, 0, 255, 0), "jpg", {}, (0, 255, 0)),
        ("I;16", 100 * 257, "png", {}, 100),
        ("I;16", 300, "png", {"transparency": 300}, 255),
        ("I;16B", 100 * 257, "tiff", {}, 100),
        ("I", 100 * 257, "tiff", {}, 100),
        ("F", 0.4, "tiff", {}, 102),
        ("F", 1.1, "tiff", {}, 255),
        ("F", 100, "tiff", {}, 100),
        ("F", float("nan"), "tiff", {}, 0),
    ],
)
def test_colours(read, tmp_path, mode, stored, suffix, options, seen):
    path = saved(Image.new(mode, (40, 30), stored), tmp_path / f"a.{suffix}", **options)
    assert differs(read("image", path), seen) == 0


def test_a_200_megapixel_photo(read, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (photo := Image.new("L", (16320, 12240))).paste(255, (0, 0, 8160, 12240))
    pixels = read("image", saved(photo, tmp_path / "a.jpg", exif=exif), 10**6).frames[0, 0]
    assert pixels.shape == (1152, 864, 3) and pixels[:570].min() > 250 > 5 > pixels[582:].max()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tiff", "gif", "bmp", "heic"])
def test_half_an_image(read, tmp_path, suffix):
    image, path = noise(96, 64), tmp_path / f"a.{suffix}"
    data = saved(pillow_heif.from_pillow(image) if suffix == "heic" else image, path).read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(QNextError, match="damaged or cut short"):
        read("image", path)


def test_what_is_refused(read, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    png = saved(noise(8, 8), tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20000, 20000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (tmp_path / "huge.png").write_bytes(huge)
    pillow_heif.from_pillow(noise(64, 64)).save(tmp_path / "a.heic")
    for kind, source, cause in [
        ("image", tmp_path, "is a folder"),
        ("video", tmp_path / "pipe", "is a pipe"),
        ("image", tmp_path / "empty", "is empty"),
        ("image", tmp_path / "gone", "No such file"),
        ("image", "a\0b", "Cannot read"),
        ("image", "A" * 5000, r"^Cannot read A{40}…"),
        ("image", "https://example.invalid/a.png", "Nothing is fetched"),
        ("image", "data:image/png;base64,!", "base64"),
        ("image", b"bytes", "not as bytes"),
        ("video", noise(8, 8), "a path or a data URL"),
        ("image", tmp_path / "huge.png", "268 megapixels"),
        ("image", noise(402, 2), "200 times"),
        ("image", Image.new("RGB", (0, 0)), "0 x 0"),
        ("image", saved(noise(8, 8), tmp_path / "a.eps"), "not a JPEG"),
        ("image", film(tmp_path / "a.mp4", range(9)), "as a video"),
        ("video", tmp_path / "a.png", "as an image"),
        ("video", tmp_path / "a.heic", "as an image"),
    ]:
        with pytest.raises(QNextError, match=cause):
            read(kind, source)
    monkeypatch.setattr(videos, "MOST_FRAMES", 8)
    with pytest.raises(QNextError, match="over 8 frames"):
        read("video", tmp_path / "a.mp4")
    os.truncate(tmp_path / "a.png", LARGEST_FILE["image"] + 1)
    with pytest.raises(QNextError, match="over 1 GB"):
        read("image", tmp_path / "a.png")


def test_the_latest_clips_are_kept_until_they_change(read, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "KEPT_BYTES", 2 * 256 * 256 * 3)
    a, b, c = (saved(Image.new("L", (256, 256), n), tmp_path / f"{n}.bmp") for n in range(3))
    first, second = read("image", a), read("image", b)
    assert read("image", a) is first and read("image", c)
    assert read("image", a) is first and read("image", b) is not second
    saved(image := Image.new("L", (256, 256), 9), b.with_name("new.bmp")).replace(b)
    assert differs(read("image", b), 9) == differs(read("image", image), 9) == 0
    image.paste(7, (0, 0, 256, 256))
    assert differs(read("image", image), 7) == 0


def test_decoders_are_imported_on_first_use():
    code = "import sys, mlx_qnext.media.reader; assert not {'PIL', 'av'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("webm", "libvpx"),
        ("avi", "mpeg4"),
        ("ts", "libx264"),
    ],
)
def test_frames_and_their_times(read, tmp_path, suffix, codec):
    # 3.2 seconds give six frames: 0, 16, 32, 47, 63 and 79. The last is 3 * 79 = 237.
    clip = read("video", film(tmp_path / f"a.{suffix}", range(0, 240, 3), codec))
    assert greys(clip) == pytest.approx([0, 48, 96, 141, 189, 237], abs=2.1)
    assert clip.seconds == pytest.approx([8 / 25, 39.5 / 25, 71 / 25])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_skipping_gives_the_frames_that_playing_does(read, tmp_path, codec):
    scene = np.asarray(noise(40, 8).resize((320, 64)))
    path = film(tmp_path / "a.mkv", [scene[:, n : n + 96].copy() for n in range(200)], codec)
    with av.open(path) as video:
        played = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    chosen = played[np.linspace(0, 199, 16).round().astype(int)]
    assert np.array_equal(read("video", path).frames, chosen.reshape(8, 2, 64, 96, 3))


@pytest.mark.parametrize(("count", "seen"), [(1, [0, 0]), (3, [0, 50, 100, 100])])
def test_the_last_frame_fills_its_slice(read, tmp_path, count, seen):
    clip = read("video", film(tmp_path / "a.mp4", range(0, 50 * count, 50)))
    assert greys(clip) == pytest.approx(seen, abs=2)


def test_a_phone_held_upright(read, tmp_path):
    clip = read("video", film(tmp_path / "a.mov", [np.rot90(UPRIGHT).copy()] * 2, rotation=-90))
    assert differs(clip, UPRIGHT) < 4


def test_a_variable_rate_is_sampled_by_time(read, tmp_path):
    # A screen recording: one second of movement, four of stillness, one of movement.
    stamps = [*range(25), *range(125, 150)]
    path = film(tmp_path / "a.mp4", [0] * 24 + [100] + [200] * 25, stamps=stamps)
    clip = read("video", path)
    assert greys(clip) == pytest.approx([0, 0, *[100] * 8, 200, 200], abs=2)
    assert clip.seconds == pytest.approx(np.arange(6) * 1.084 + 0.271, abs=0.1)


def test_a_slide_show_keeps_every_slide(read, tmp_path):
    slides = [np.full((64, 64, 3), 20 * n, np.uint8) for n in range(10)]
    stamps = [30 * second for second in (*range(9), 60)]
    clip = read("video", film(tmp_path / "slides.mp4", slides, stamps=stamps))
    assert len(set(clip.frames[..., 0, 0, 0].flatten())) == 10 and clip.seconds[-1] > 30


def test_an_animated_gif(read, tmp_path):
    first, *rest = (Image.new("RGBA", (96, 64), (n, n, n, 255)) for n in (0, 60, 120, 180))
    first.paste((0, 0, 0, 0), (0, 0, 48, 64))
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=500)
    clip = read("video", f"data:image/gif;base64,{base64.b64encode(gif.getvalue()).decode()}")
    assert greys(clip).tolist() == [127.5, 60, 120, 180] and clip.seconds == (0.25, 1.25)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})],
)
def test_half_a_video(read, tmp_path, name, options):
    scene = np.asarray(noise(200, 64))
    path = film(tmp_path / name, [scene[:, n : n + 96].copy() for n in range(50)], **options)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(QNextError, match="cut short"):
        read("video", path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ffconcat", "ffconcat version 1.0\nfile a.ts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(read, tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    film(tmp_path / "a.ts", range(9))
    (tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(video=0))
    with pytest.raises(QNextError, match="not a video"):
        read("video", name)


@pytest.mark.oracle
@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (17, 90), (2000, 1500), (3000, 20)])
def test_pixels_equal_transformers(read, tmp_path, size):
    from transformers import Qwen2VLImageProcessorPil

    limits = {"shortest_edge": 65536, "longest_edge": 2**20}
    colour = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.5]}
    theirs = Qwen2VLImageProcessorPil(size=limits, patch_size=16, **colour)
    theirs.save_pretrained(tmp_path)
    expected = theirs(Image.open(path := saved(noise(*size), tmp_path / "a.jpg")))
    clip, (_, rows, columns) = read("image", path), expected["image_grid_thw"][0]
    pixels = (clip.frames / 255 - clip.mean) / clip.std
    patches = pixels.reshape(2, rows // 2, 2, 16, columns // 2, 2, 16, 3)
    patches = patches.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(rows * columns, -1)
    np.testing.assert_allclose(patches, expected["pixel_values"], atol=1e-6)


@pytest.mark.oracle
def test_video_sizes_and_sampling_equal_transformers(read, tmp_path):
    import torch

    # By their full names, since the package hides them when torchvision is absent.
    processing = import_module("transformers.models.qwen3_vl.processing_qwen3_vl")
    theirs = import_module("transformers.models.qwen3_vl.video_processing_qwen3_vl")
    # The class cannot be built without torchvision, but these methods need only its defaults.
    processor = theirs.Qwen3VLVideoProcessor
    given = SimpleNamespace(_merge_and_standardize_kwargs=dict)
    options = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "patch_size": 16}
    options |= {"merge_size": 2, "temporal_patch_size": 2, "cap_pixels_per_frame": True}
    options |= {"max_video_tokens": processor.max_video_tokens}
    capped, random = read_settings(tmp_path, "video", 32, 2), np.random.default_rng(0)
    uncapped = replace(capped, frame_tokens=None)
    for width, height, count in random.integers((20, 20, 2), (4000, 2200, 769), (3000, 3)).tolist():
        expected = theirs.smart_resize(count, height, width, 2, 32, 4096, 25165824)
        assert uncapped.size(width, height, None, count) == expected[::-1]
        for frames in (count, 2 + count % 30):
            patches = processor.get_num_of_video_patches(given, frames, height, width, options)
            assert (
                np.prod(capped.size(width, height, None, frames)) * -(-frames // 2) == 256 * patches
            )
    for total in (2, 5, 38, 63, 88, 113):
        clip = read("video", film(tmp_path / f"{total}.mkv", range(0, 2 * total, 2)))
        chosen = processor.sample_frames(processor, SimpleNamespace(total_num_frames=total, fps=25))
        seconds = processing.Qwen3VLProcessor._calculate_timestamps(None, chosen, 25.0, 2)
        assert clip.seconds == tuple(seconds)
        assert greys(clip)[: len(chosen)] == pytest.approx(2 * chosen, abs=2.1)
    # This is the call that torchvision's resize makes.
    frame = torch.tensor(np.asarray(image := noise(333, 201))).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(frame, (96, 160), mode="bicubic", antialias=True)
    ours = images.scaled(image, (160, 96)).astype(int)
    assert np.abs(ours - resized[0].permute(1, 2, 0).numpy()).max() <= 1
