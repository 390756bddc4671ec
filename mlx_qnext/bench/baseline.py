"""The baseline: mlx-lm, run as a Mac user runs it."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream, wired_limit
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from mlx_qnext.bench.launches import count_launches
from mlx_qnext.checkpoint.tensors import Tensors
from mlx_qnext.errors import QNextError


class Baseline:
    def __init__(self, model: Any) -> None:
        self._model = model
        for _, array in tree_flatten(model.parameters()):
            mx.eval(array)

    @classmethod
    def from_folder(cls, folder: Path) -> "Baseline":
        try:
            return cls(utils.load_model(folder)[0])
        except (OSError, TypeError, ValueError) as error:
            raise QNextError(
                f"mlx-lm cannot load {folder} ({str(error)[:200]}). "
                "Convert it with `mlx-qnext convert`, and measure that."
            ) from error

    @classmethod
    def from_tensors(cls, settings: dict[str, Any], tensors: Tensors) -> "Baseline":
        """Does what `mlx_lm.utils.load_model` does, without the files."""
        model_class, arguments = utils._get_classes(settings)
        model = model_class(arguments.from_dict(copy.deepcopy(settings)))
        nn.quantize(
            model,
            class_predicate=lambda path, module: (
                f"{path}.scales" in tensors and utils.infer_quant_config(path, module, tensors)
            ),
        )
        model.load_weights(list(tensors.items()))
        model.eval()
        return cls(model)

    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Mapping[str, Any]
    ) -> Iterator[int]:
        sampler = make_sampler(
            sampling["temperature"], sampling.get("top_p", 0), top_k=sampling.get("top_k", 0)
        )
        processors = make_logits_processors(presence_penalty=sampling.get("presence_penalty"))
        steps = generate_step(
            mx.array(list(prompt)),
            self._model,
            max_tokens=count,
            sampler=sampler,
            logits_processors=processors,
        )
        with wired_limit(self._model, [generation_stream]):  # As in `stream_generate`.
            yield from (token for token, _ in steps)
        # It submits one step too many, which must not run into the next measurement.
        mx.synchronize(generation_stream)

    def steps(self, prompts: Sequence[list[int]]) -> Iterator[int]:
        # Prompts go one by one, since MLX on CUDA cannot launch the experts' matmul for eight.
        sizes = {"completion_batch_size": len(prompts), "prefill_batch_size": 1}
        generator = BatchGenerator(self._model, max_tokens=2**30, **sizes)
        with closing(generator):
            generator.insert(list(prompts))
            while True:
                yield len(generator.next_generated())

    def launches(self) -> Counter[str]:
        cache, token = make_prompt_cache(self._model), mx.array([[0]])
        mx.eval(self._model(token, cache=cache), [layer.state for layer in cache])
        return count_launches(self._model(token, cache=cache), [layer.state for layer in cache])
