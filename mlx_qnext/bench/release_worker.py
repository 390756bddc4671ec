"""Timings that any release can take, and the script that takes them in an earlier one.

As a script it has that release on its path, so it may use only what every release offers.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

import mlx_qnext


def decode(engine: Any, prompt: list[int], count: int) -> float:
    """Tokens per second. Only the first call prefills the prompt."""
    usage = engine.generate(prompt, max_tokens=count, temperature=0).usage
    if usage.completion_tokens < 2:
        raise mlx_qnext.QNextError("The model ends its reply at once. Try another --prompt.")
    return float((usage.completion_tokens - 1) / usage.completion_seconds)


def first_token(engine: Any, messages: list[dict[str, str]]) -> float:
    started = time.perf_counter()
    engine.chat(messages, max_tokens=1, temperature=0)
    return time.perf_counter() - started


def _load(folder: Path, is_shape: bool) -> Any:
    """A shape's weights go from memory to `load`, since writing them would take longer."""
    if not is_shape:
        return mlx_qnext.load(folder, speculate=False)
    from mlx_qnext.bench.shapes import random_tensors

    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    names = dict.fromkeys(random_tensors(settings), mx.zeros(1))
    mx.save_safetensors(str(folder / "model.safetensors"), names, {"format": "mlx"})
    with patch.object(mx, "load", lambda *_, **__: random_tensors(settings)):
        return mlx_qnext.load(folder, speculate=False)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    engine = _load(Path(sys.argv[1]), sys.argv[2] == "shape")
    for name, *arguments in map(json.loads, sys.stdin):
        figure = {"decode": decode, "first_token": first_token}[name](engine, *arguments)  # type: ignore[operator]
        mx.synchronize()
        print(figure, file=answers, flush=True)
