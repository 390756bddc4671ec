"""The wait for the first token after an image, beside mlx-vlm's."""

import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import mlx.core as mx
import numpy as np
from PIL import Image

from mlx_qnext.bench.baseline import its_metal_kernel
from mlx_qnext.bench.measure import Figures, settled_memory
from mlx_qnext.checkpoint.folder import read_config
from mlx_qnext.engine.direct import Messages
from mlx_qnext.engine.loading import load
from mlx_qnext.errors import QNextError

_WARM_RUNS = 2


def picture_waits(folder: Path, side: int, runs: int) -> Figures:
    """In seconds, from a PIL image that neither has seen before."""
    try:
        from mlx_vlm.generate import generate_step
        from mlx_vlm.models.qwen3_5 import gated_delta
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor
        from mlx_vlm.utils import load_model
    except ImportError:
        raise QNextError("--picture compares with mlx-vlm. Run `pip install mlx-vlm`.") from None

    def wait(first_token: Callable[[Image.Image], object]) -> float:
        times = []
        for seed in range(_WARM_RUNS + runs):
            image = _noise(side, seed)
            mx.synchronize()
            started = time.perf_counter()
            first_token(image)
            times.append(time.perf_counter() - started)
        return median(times[_WARM_RUNS:])

    def theirs(image: Image.Image) -> None:
        inputs = {name: mx.array(value) for name, value in processor([image]).items()}
        steps = generate_step(ids, model, mask=None, max_tokens=1, temperature=0, **inputs)
        next(steps)

    def measure_ours() -> tuple[float, Sequence[int]]:
        engine = load(folder)
        seconds = wait(lambda image: engine.chat(_asking(image), max_tokens=1, temperature=0))
        return seconds, engine.chat_request(_asking(_noise(side, 0))).prompt

    (ours, prompt), settings = measure_ours(), read_config(folder)
    gc.collect()
    settled_memory()
    ids = mx.array([[settings["image_token_id"] if token < 0 else token for token in prompt]])
    patch = settings["vision_config"]["patch_size"]
    processor = Qwen3VLImageProcessor(patch_size=patch, min_pixels=1, max_pixels=2**24)
    with its_metal_kernel(gated_delta):
        model = load_model(folder)
        baseline = wait(theirs)
    return {"picture_tokens": len(prompt), "picture": ours, "picture_baseline": baseline}


def _noise(side: int, seed: int) -> Image.Image:
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype="u1")
    )


def _asking(image: Image.Image) -> Messages:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]
