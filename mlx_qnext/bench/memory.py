"""Memory under stress: a long prompt, a long reply, and a budget that offloads experts."""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import mlx.core as mx

from mlx_qnext.bench import measure
from mlx_qnext.bench.measure import Figures, Ours, Workload, random_prompt, settled_memory
from mlx_qnext.checkpoint.tensors import weight_files
from mlx_qnext.engine.loading import build, plan_load
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.engine.prefill import caps_for, plan_prefill, run_plan
from mlx_qnext.errors import QNextError
from mlx_qnext.model.interface import LanguageModel

_WINDOW = 64
# Greedy text from random weights repeats itself, and would use the same experts for ever.
_VARIED = {"temperature": 1.0, "seed": 0}


def longest_prompt(model: LanguageModel, memory: MemoryPlan, length: int) -> Figures:
    """Sizes are in GB. Scratch is a chunk's peak above the weights and the preallocated cache."""
    prompt, chunk = random_prompt(length, model.vocab_size), memory.chunk_for(length)
    others = settled_memory() - memory.footprint.weights
    cache = model.new_cache(length)
    mx.eval(cache.arrays())
    held, scratch, started = settled_memory(), [], time.perf_counter()
    chunks = run_plan(model, prompt, plan_prefill(caps_for(model, chunk, True), length), cache)
    del cache
    mx.reset_peak_memory()
    for _, hidden_states, after in chunks:
        mx.eval(hidden_states, after.arrays())
        del hidden_states
        scratch.append(mx.get_peak_memory() - held)
        mx.reset_peak_memory()
    return {
        "longest_prefill": length / (time.perf_counter() - started),
        "longest_early_scratch": max(scratch[: len(scratch) // 4 + 1]) / 1e9,
        "longest_scratch": max(scratch) / 1e9,
        "longest_total": (held - others + max(scratch)) / 1e9,
        "longest_estimate": memory.footprint.peak(length, chunk) / 1e9,
    }


def soak(runtime: Ours, count: int, kv_per_token: int) -> Figures:
    """The MB gained from a reply's start to its end, beside the KV cache's part of that.

    Each reading is the minimum over a few steps, which leaves out the temporaries in flight.
    """
    started = time.perf_counter()
    readings = [mx.get_active_memory() for _ in runtime.tokens([0], count, measure.RECOMMENDED)]
    first, last = min(readings[2:_WINDOW]), min(readings[-_WINDOW:-2])
    return {
        "soak_decode": count / (time.perf_counter() - started),
        "soak_growth": (last - first) / 1e6,
        "soak_kv": count * kv_per_token / 1e6,
    }


def under_budget(folder: Path, budget: str, workload: Workload) -> Figures:
    """Measures one reply, after its first `generated` tokens have warmed the expert cache.

    It then goes on for `generated` tokens in each other way: without prefetching, and with the
    files dropped from the page cache before every token, which macOS has no call for.
    """
    before = settled_memory()
    mx.reset_peak_memory()
    runtime = Ours(build(plan_load(folder, LoadOptions(memory=budget, speculate=False))))
    engine = runtime.engine
    if (cache := engine.experts) is None:
        raise QNextError(f"{budget} holds the whole model. Give a smaller --budget.")
    count = workload.runs * workload.generated
    files = weight_files(folder)
    # Whether to prefetch, and the files to drop.
    ways: dict[str, tuple[bool, list[Path]]] = {"decode_unaided": (False, [])}
    if hasattr(os, "posix_fadvise"):
        ways |= {"cold_decode_unaided": (False, files), "cold_decode": (True, files)}
    length = (1 + len(ways)) * workload.generated + count + 3
    if (needed := workload.prompt + length) > (limit := engine.context_limit):
        raise QNextError(
            f"{budget} leaves {limit:,} tokens of context, and the run needs {needed:,}. "
            "Give a larger --budget, or a shorter --prompt."
        )
    prompt = random_prompt(workload.prompt, engine.model.vocab_size)
    list(runtime.tokens(prompt, 4, _VARIED))
    tokens = runtime.tokens(prompt, length, _VARIED)
    figures = {"prefill": len(prompt) * _speed(tokens, 1)}
    cache.restart_guessing()  # It may soon switch itself off, so its hits are counted from here.
    start = replace(cache.traffic)
    list(islice(tokens, workload.generated))
    first = replace(cache.traffic)
    figures["decode"] = _speed(tokens, count)
    last = replace(cache.traffic)
    for name, (prefetches, dropped) in ways.items():
        cache.prefetches = prefetches
        cache.restart_guessing()
        figures[name] = _speed(tokens, workload.generated, dropped)
    list(tokens)
    if "cold_decode" in ways:
        tokens = runtime.tokens(prompt, 1, _VARIED)
        figures["cold_prefill"] = len(prompt) * _speed(tokens, 1, files)
        list(tokens)
    if guessed := last.guessed - start.guessed:
        figures["guessed_right"] = 100 * (last.guessed_right - start.guessed_right) / guessed
        figures["by_chance"] = 100 * (last.right_by_chance - start.right_by_chance) / guessed
    hits, misses = last.hits - first.hits, last.misses - first.misses
    return figures | {
        "budget": engine.memory.budget / 1e9,
        "peak": (mx.get_peak_memory() - before) / 1e9,
        "share": 100 * cache.share,
        "prefetched": 100 * (last.prefetched_used - first.prefetched_used) / max(misses, 1),
        "hit_rate": 100 * hits / (hits + misses),
        "read_per_token": (last.bytes_read - first.bytes_read) / count / 1e6,
    }


def _speed(tokens: Iterator[int], count: int, dropped: Iterable[Path] = ()) -> float:
    """Of the next `count` tokens, without the time that it takes to drop the files."""
    seconds = 0.0
    for _ in range(count):
        for path in dropped:
            with path.open("rb") as file:
                os.fdatasync(file.fileno())  # Pages that are not yet written would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        next(tokens)
        seconds += time.perf_counter() - started
    return count / seconds
