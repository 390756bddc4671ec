"""The baseline for what mlx-lm cannot run, which is images and Flash-Next: mlx-vlm.

It is not a dependency, so each function imports it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_qnext.bench.shapes import random_tensors
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.errors import QNextError, first_line


class VlmBaseline:
    """A `Runtime`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Mapping[str, Any]
    ) -> Iterator[int]:
        from mlx_vlm.generate import generate_step, generation_stream

        ids = mx.array([list(prompt)])
        steps = generate_step(ids, self._model, None, None, max_tokens=count, **sampling)
        yield from (token for token, _ in steps)
        mx.synchronize(generation_stream)  # It submits one step too many.

    def launches(self) -> Counter[str]:
        return Counter()  # It evaluates inside a step, so the graph has only a part of it.


def require_mlx_vlm(asker: str) -> None:
    if find_spec("mlx_vlm") is None:
        raise QNextError(f"{asker} compares with mlx-vlm. Run `pip install mlx-vlm`.")


def load_in_mlx_vlm(folder: Path, is_shape: bool) -> Any:
    """A shape's folder needs no weights."""
    from mlx_vlm import utils

    if is_shape:
        mx.save_safetensors(str(folder / "model.safetensors"), {})  # It reads the header itself.
        tensors = random_tensors(read_config(folder))
        with patch.object(utils, "_load_safetensors", lambda _: tensors):
            model = utils.load_model(folder, lazy=True)
        for _, array in tree_flatten(model.parameters()):
            mx.eval(array)  # Drawing many at once would hold all their temporaries.
        return model
    try:
        return utils.load_model(folder)
    except (OSError, TypeError, ValueError) as error:
        raise QNextError(
            f"mlx-vlm cannot load {folder} ({first_line(error)[:200]}). "
            "Convert it with `mlx-qnext convert`, and measure that."
        ) from error
