"""Decoding at a long context, from a cache that is filled at random to save its prefill."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlx_qnext.bench.measure import Figures, Ours, Workload, alternate, random_prompt
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.engine.prefix_cache import Snapshot, pack
from mlx_qnext.model.cache import AppendEntry
from mlx_qnext.model.model import Model


def with_random_context(loaded: LoadedModel, prompt: list[int]) -> Ours:
    """An engine whose prefix cache has random keys and values for all but the last token."""
    runtime, model = Ours(loaded, reuses_prompts=True), loaded.runner.model
    assert isinstance(model, Model)
    length = len(prompt) - 1
    cache, appended = model.new_cache(len(prompt) + 1), {}
    for name, entry in model.stack.layout.items():
        if isinstance(entry, AppendEntry):
            noise = mx.random.normal((1, entry.heads, length, entry.dim), entry.dtype)
            appended[name] = (cache.appended[name][0].append(noise),)
            mx.eval(appended[name][0].buffer.array)
    cache = replace(cache, lengths=(length,), appended=dict(appended))
    mx.eval(cache.arrays())
    runtime.engine.scheduler.prefix_cache.restore([Snapshot(pack(prompt[:length]), cache)])
    return runtime


def quantized_kv(whole: LoadedModel, in_8: LoadedModel, workload: Workload) -> Iterator[Figures]:
    prompt = random_prompt(workload.context, whole.runner.model.vocab_size)
    runtimes = [with_random_context(loaded, prompt) for loaded in (whole, in_8)]
    for runtime in runtimes:
        runtime.speed(prompt, 8)
    speeds = [partial(x.speed, prompt, workload.generated) for x in runtimes]
    wide, narrow = alternate(speeds, 2 * workload.runs + 1)
    yield {"kv16_decode": wide, "kv8_decode": narrow, "kv8_gain": narrow / wide}
