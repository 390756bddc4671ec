"""The time to the first token: of a new process, of a late turn in a chat, and after an image."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import mlx.core as mx
import numpy as np
from PIL import Image

from mlx_qnext.bench.lending import lend_to_mlx_vlm
from mlx_qnext.bench.measure import Figures, random_chat, seconds, settled_memory
from mlx_qnext.bench.shapes import random_source
from mlx_qnext.bench.vlm_baseline import load_in_mlx_vlm, require_mlx_vlm
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.engine.engine import DirectEngine, Messages
from mlx_qnext.engine.loading import build, plan_load
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.errors import QNextError

_MARK = "first token"
_OURS = """
import sys, mlx_qnext
next(mlx_qnext.load(sys.argv[1]).stream([{"role": "user", "content": "Hi"}]))
"""
_THEIRS = """
import sys, mlx_lm
model, tokenizer = mlx_lm.load(sys.argv[1])
messages = [{"role": "user", "content": "Hi"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
next(mlx_lm.stream_generate(model, tokenizer, prompt))
"""
_WARM_IMAGES = 2


def startup_waits(folder: Path, runs: int) -> list[float]:
    """mlx-lm's seconds and ours: the best of `runs`, after one that fills the disk cache."""
    return [min([_startup(x, folder) for _ in range(runs + 1)][1:]) for x in (_THEIRS, _OURS)]


def _startup(program: str, folder: Path) -> float:
    command = [sys.executable, "-c", f"{program}print({_MARK!r}, flush=True)", str(folder)]
    started, line = time.perf_counter(), ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in (data.decode(errors="replace").strip() for data in process.stdout or ()):
            if line == _MARK:
                process.kill()
                return time.perf_counter() - started
    raise QNextError(f"The start-up run failed ({line}). Try again with --no-startup.")


def late_turn(engine: DirectEngine, turns: int) -> Figures:
    """Seconds with the prefix cache and without it. Tokenizing is included."""
    messages = random_chat(turns)
    for turn in range(max(turns - 2, 1), turns + 1):
        started = time.perf_counter()
        usage = engine.chat(messages[: 2 * turn - 1], max_tokens=1, temperature=0).usage
        warm = time.perf_counter() - started
    engine.clear_snapshots()
    cold = seconds(lambda: engine.chat(messages[:-1], max_tokens=1, temperature=0))
    return {
        "turn_tokens": usage.prompt_tokens,
        "turn_cached": usage.cached_tokens,
        "turn_cold": cold,
        "turn": warm,
        "turn_share": 100 * warm / cold,
    }


def picture_waits(folder: Path, is_shape: bool, side: int, runs: int) -> Figures:
    """Our seconds and mlx-vlm's, from a new PIL image. A shape's folder needs no weights."""
    require_mlx_vlm("--picture")
    from mlx_vlm.generate import generate_step
    from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

    def wait(first_token: Callable[[Image.Image], object]) -> float:
        return median([seconds(partial(first_token, image)) for image in images][_WARM_IMAGES:])

    def theirs(image: Image.Image) -> None:
        inputs = {name: mx.array(value) for name, value in processor([image]).items()}
        next(generate_step(ids, model, mask=None, max_tokens=1, temperature=0, **inputs))

    settings, noise = read_config(folder), np.random.default_rng(0)
    pixels = noise.integers(256, size=(_WARM_IMAGES + runs, side, side, 3), dtype="u1")
    images = [Image.fromarray(each) for each in pixels]
    source = random_source(settings, folder) if is_shape else folder
    settled_memory()
    with DirectEngine(build(plan_load(source, LoadOptions(speculate=False)))) as engine:
        ours = wait(lambda image: engine.chat(_asking(image), max_tokens=1, temperature=0))
        prompt = engine.chat_request(_asking(images[0])).prompt
    ids = mx.array([[settings["image_token_id"] if token < 0 else token for token in prompt]])
    size = settings["vision_config"]["patch_size"]
    area = sum(token < 0 for token in prompt) * (2 * size) ** 2  # As we have scaled the image.
    processor = Qwen3VLImageProcessor(patch_size=size, min_pixels=area, max_pixels=area)
    with lend_to_mlx_vlm():
        model = load_in_mlx_vlm(folder, is_shape)
        return {"picture_tokens": len(prompt), "picture": ours, "picture_baseline": wait(theirs)}


def _asking(image: Image.Image) -> Messages:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]
