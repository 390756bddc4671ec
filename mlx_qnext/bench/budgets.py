"""Speed and traffic under a memory budget that leaves some experts on disk."""

import time
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_qnext.bench.measure import Figures, Ours, Workload, random_prompt, settled_memory
from mlx_qnext.engine.loading import load
from mlx_qnext.errors import QNextError

# Greedy text from random weights repeats itself, and would use the same experts for ever.
_VARIED = {"temperature": 1.0, "seed": 0}


def under_budget(folder: Path, budget: str, workload: Workload) -> Figures:
    """One reply, measured after its first `generated` tokens have settled the cache."""
    before = settled_memory()
    mx.reset_peak_memory()
    engine = load(folder, memory=budget, speculate=False)
    if (cache := engine.experts) is None:
        raise QNextError(f"{budget} holds the whole model. Give a smaller --budget.")
    runtime, count = Ours(engine.model, engine.memory), workload.runs * workload.generated
    length = workload.generated + count + 2
    if (needed := workload.prompt + length) > (limit := engine.context_limit):
        raise QNextError(
            f"{budget} leaves {limit:,} tokens of context, and the run needs {needed:,}. "
            "Give a larger --budget, or a shorter --prompt."
        )
    prompt = random_prompt(workload.prompt, engine.model.vocab_size)
    list(runtime.tokens(prompt, 4, _VARIED))
    started = time.perf_counter()
    tokens = runtime.tokens(prompt, length, _VARIED)
    marks = [(time.perf_counter(), replace(cache.traffic)) for _ in tokens]
    (start, first), (end, last) = marks[workload.generated], marks[-2]
    hits, misses = last.hits - first.hits, last.misses - first.misses
    return {
        "budget": engine.memory.budget / 1e9,
        "peak": (mx.get_peak_memory() - before) / 1e9,
        "share": 100 * cache.share,
        "prefill": len(prompt) / (marks[0][0] - started),
        "decode": count / (end - start),
        "hit_rate": 100 * hits / (hits + misses),
        "read_per_token": (last.bytes_read - first.bytes_read) / count / 1e6,
    }
