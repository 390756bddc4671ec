"""Tiny checkpoints that can see, and pictures for them."""

import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support import tiny

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_ID = 256 + len(tiny.CONTROLS)
PREPROCESSOR = {
    "size": {"shortest_edge": 64, "longest_edge": 4096},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
    "processor_class": "Qwen3VLProcessor",
}


def config(name="dense"):
    ids = ("vision_start", "vision_end", "image", "video")
    settings = tiny.HYBRID_CONFIGS[name] | {
        f"{x}_token_id": FIRST_ID + n for n, x in enumerate(ids)
    }
    return settings | {"vision_config": settings["vision_config"] | {"depth": 2}}


def write(folder, name="dense"):
    """A token is 8 pixels square, and an image is scaled to at most 64 tokens."""
    shapes = tiny.inventory(name)
    shapes |= {
        n.replace("blocks.0.", "blocks.1."): x for n, x in shapes.items() if "blocks.0." in n
    }
    tiny.write(folder, config(name), tiny.random_tensors(shapes))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    for file, kind, processor in (
        ("preprocessor_config.json", "image", "Qwen2VLImageProcessorFast"),
        ("video_preprocessor_config.json", "video", "Qwen3VLVideoProcessor"),
    ):
        (folder / file).write_text(json.dumps(PREPROCESSOR | {f"{kind}_processor_type": processor}))
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    )


def film(path):
    """Three seconds of 24 x 16 pixels, in a format that loses nothing."""
    import av

    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", rate=4, width=24, height=16, pix_fmt="bgr0")
        for seed in range(12):
            file.mux(stream.encode(av.VideoFrame.from_image(picture(24, 16, seed))))
        file.mux(stream.encode())
    return path


def image(source):
    return {"type": "image_url", "image_url": {"url": source}}


def video(source):
    return {"type": "video_url", "video_url": {"url": source}}


def asking(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def conversations(scratch):
    """Those for which tests/data/references has transformers' values."""
    first, second = image(picture(43, 22, 1)), image(picture(17, 50, 2))
    return {
        "images": [asking("A", first, second, "Which?")],
        "video": [asking(video(str(film(scratch / "film.mkv"))), "and", second, "When?")],
    }
