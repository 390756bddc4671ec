"""The measurements of speed and memory, which are taken in the same way for both runtimes."""

import copy
import gc
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, Protocol

import mlx.core as mx

from mlx_qnext.bench.launches import decode_launches
from mlx_qnext.engine.defaults import QWEN_SAMPLING, Defaults
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.engine.output_stream import stream_outputs

GREEDY: dict[str, Any] = {"temperature": 0.0}
RECOMMENDED = QWEN_SAMPLING | {"presence_penalty": 1.5}

Figures = dict[str, float]

# Groups of rows. The others are slow, or need memory for the weights twice, so they must be named.
USUAL_GROUPS = ("decode", "long", "turns", "batch", "verify", "mtp")
_BLOCK_GROUPS = ("dflash", "dflash-batch", "dflash-long")
GROUPS = (*USUAL_GROUPS, "forward", "lookup", "serve", "kv", "disk", *_BLOCK_GROUPS)

_WORDS = ("the", "cat", "dog", "red", "big", "and", "on", "in", "is", "sun", "tree", "ran", "saw")
_QUESTION_WORDS, _ANSWER_WORDS = 60, 240
_STREAM_PROMPT = 256


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens, and `picture` is a side in pixels. A value of 0 skips that part."""

    prompt: int
    generated: int
    long_prompt: int
    longest_prompt: int
    soak: int
    turns: int
    runs: int
    drafting: bool
    streams: int = 0
    picture: int = 0
    budgets: tuple[str, ...] = ()
    groups: tuple[str, ...] = USUAL_GROUPS
    clients: tuple[int, ...] = ()  # The numbers of streams through the server.
    layers: int = 0  # What a shape is cut to.
    fit_layers: bool = False  # Cut it to as many as fit in memory instead.
    baseline: bool = True
    against: str | None = None  # The folder of an earlier release.
    draft: str | None = None  # A block drafter, or the name of its shape.
    restart_prompt: int = 0  # The chat that the disk group restores.

    @property
    def context(self) -> int:
        """The length for the rows that decode at a long context."""
        return self.long_prompt or self.prompt

    @property
    def final_context(self) -> int:
        """The most tokens that a sequence has at the end of its reply."""
        return max(max(self.prompt, self.long_prompt) + self.generated, self.soak)

    @property
    def needs_baseline(self) -> bool:
        return self.baseline and not {"decode", "long", "batch"}.isdisjoint(self.groups)

    def stream_prompts(self, count: int, vocab_size: int) -> list[list[int]]:
        """Short prompts that differ, so that the streams of an MoE use different experts."""
        length = min(self.prompt, _STREAM_PROMPT)
        return [random.Random(n).choices(range(vocab_size), k=length) for n in range(count)]


class Runtime(Protocol):
    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Mapping[str, Any]
    ) -> Iterator[int]:
        """Yield exactly `count` tokens, whether or not any is a stop token."""

    def launches(self) -> Counter[str]:
        """Of one decode step. It is empty if they cannot be counted."""


class Ours:
    """Runs the whole engine, as users do, but with no stop tokens and no default sampling."""

    def __init__(self, loaded: LoadedModel, reuses_prompts: bool = False) -> None:
        tokenizer = copy.copy(loaded.tokenizer)
        tokenizer.stop_tokens, defaults = frozenset(), Defaults(frozenset(), {})
        self.engine = DirectEngine(replace(loaded, tokenizer=tokenizer, defaults=defaults))
        self._reuses_prompts = reuses_prompts

    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Mapping[str, Any]
    ) -> Iterator[int]:
        request = self.engine.text_request(prompt, max_tokens=count, **sampling)
        for piece in stream_outputs(self.engine.scheduler, request, None):
            yield from piece.tokens
        if not self._reuses_prompts:
            self.engine.scheduler.prefix_cache.clear()

    def speed(self, prompt: Sequence[int], count: int) -> float:
        """Greedy decoding's tokens per second."""
        return decode_speed([time.perf_counter() for _ in self.tokens(prompt, count, GREEDY)])

    def launches(self) -> Counter[str]:
        return decode_launches(self.engine.model)


def measure(runtime: Runtime, workload: Workload, vocab_size: int) -> Figures:
    """Speeds are in tokens per second, each the best of the warm runs. Memory is in GB."""
    weights, count = settled_memory(), workload.generated
    run = partial(_run, runtime, random_prompt(workload.prompt, vocab_size), weights)
    run(8, GREEDY)
    run(8, RECOMMENDED)
    greedy = [run(count, GREEDY) for _ in range(workload.runs)]
    sampled = [run(count, RECOMMENDED) for _ in range(workload.runs)]
    launches = runtime.launches()
    counted = {"launches": launches.total(), "custom_kernels": launches["CustomKernel"]}
    return {
        "weights": weights / 1e9,
        "prefill": max(x["prefill"] for x in greedy + sampled),
        "decode": max(x["decode"] for x in greedy),
        "decode_sampled": max(x["decode"] for x in sampled),
        **(counted if launches else {}),
        "peak": max(x["peak"] for x in greedy),
    }


def measure_long(runtime: Runtime, workload: Workload, vocab_size: int) -> Figures:
    weights = settled_memory()
    if "decode" not in workload.groups:  # Otherwise it is warm already.
        _run(runtime, random_prompt(workload.prompt, vocab_size), weights, 8, GREEDY)
    prompt = random_prompt(workload.long_prompt, vocab_size)
    long = _run(runtime, prompt, weights, workload.generated, GREEDY)
    return {"weights": weights / 1e9, **{f"long_{name}": value for name, value in long.items()}}


def _run(
    runtime: Runtime, prompt: list[int], weights: int, count: int, sampling: Mapping[str, Any]
) -> Figures:
    mx.synchronize()
    mx.reset_peak_memory()
    started = time.perf_counter()
    times = [time.perf_counter() for _ in runtime.tokens(prompt, count, sampling)]
    return {
        "prefill": len(prompt) / (times[0] - started),
        "decode": decode_speed(times),
        "peak": (mx.get_peak_memory() - weights) / 1e9,
    }


def decode_speed(times: Sequence[float]) -> float:
    """Leaves out the last token, since only mlx-lm submits another step before yielding it."""
    return (len(times) - 2) / (times[-2] - times[0])


def alternate(timings: Sequence[Callable[[], float]], runs: int) -> list[float]:
    """The median of each. They take turns, since a host's speed drifts."""
    rounds = [[timing() for timing in timings] for _ in range(runs)]
    return [*map(median, zip(*rounds, strict=True))]


def seconds(work: Callable[[], object]) -> float:
    mx.synchronize()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def random_prompt(length: int, vocab_size: int) -> list[int]:
    return random.Random(length).choices(range(vocab_size), k=length)


def random_chat(turns: int) -> list[dict[str, str]]:
    words = random.Random(turns)
    return [
        {"role": role, "content": " ".join(words.choices(_WORDS, k=count))}
        for _ in range(turns)
        for role, count in (("user", _QUESTION_WORDS), ("assistant", _ANSWER_WORDS))
    ]


def memory_bandwidth() -> float:
    """GB/s, read plus written, in the best of several runs of large elementwise passes."""
    mx.eval(block := mx.random.uniform(shape=(2**26,)))

    def negate() -> None:
        nonlocal block
        for _ in range(16):
            block = -block
        mx.eval(block)

    return 16 * 2 * block.nbytes / min(seconds(negate) for _ in range(5)) / 1e9


def settled_memory() -> int:
    """Free whatever can be freed, and return the bytes that are still in use."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    return mx.get_active_memory()
