"""The prefix cache on disk: the first token after a restart, and decoding while it writes."""

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mlx_qnext.bench.measure import Figures, Ours, Workload, alternate, random_chat, random_prompt
from mlx_qnext.engine.disk_cache import SEGMENT_BYTES, DiskCache
from mlx_qnext.engine.disk_store import folder_size
from mlx_qnext.engine.engine import DirectEngine, Messages
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import cache_folder

_LAST_TURN = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]


def disk_cache(loaded: LoadedModel, workload: Workload) -> Iterator[Figures]:
    """Its files go beside the real cache's, since the temporary folder may be in memory."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="bench-", dir=cache_folder()) as folder:
        saving = replace(loaded, options=replace(loaded.options, prompt_cache=folder))  # type: ignore[call-arg]
        yield _after_restart(loaded, saving, Path(folder), workload.restart_prompt)
        yield _while_writing(Ours(saving, reuses_prompts=True), workload)


def _after_restart(plain: LoadedModel, saving: LoadedModel, folder: Path, length: int) -> Figures:
    """A new engine answers the next turn of a chat. The system may still cache the files."""
    with DirectEngine(plain) as engine:
        earlier = _chat_of(engine, length)
        messages = [*earlier, *_LAST_TURN]
        _first_token(engine, earlier)  # It compiles whatever these lengths need.
        _first_token(engine, messages)
        engine.clear_snapshots()
        cold = _first_token(engine, messages)
    with DirectEngine(saving) as engine:
        writing = _first_token(engine, earlier)
    size = folder_size(folder)
    with DirectEngine(saving) as engine:
        warm = _first_token(engine, messages)
    return {
        "restart_tokens": warm["tokens"],
        "restart_cached": warm["cached"],
        "restart_size": size / 1e9,
        "restart_cold": cold["seconds"],
        "restart": warm["seconds"],
        "restart_share": 100 * warm["seconds"] / cold["seconds"],
        "writing_prefill_ratio": (
            writing["tokens"] / writing["seconds"] / (cold["tokens"] / cold["seconds"])
        ),
    }


def _while_writing(runtime: Ours, workload: Workload) -> Figures:
    """The worst case: the writer has whole segments to write from the first token to the last."""
    with runtime.engine as engine:
        prompt, rates = random_prompt(workload.prompt, engine.model.vocab_size), []
        speed = partial(runtime.speed, prompt, workload.generated)
        speed()
        with engine.scheduler.lock():
            engine.scheduler.flush()
        if (disk := engine.scheduler.disk) is None:
            raise QNextError(f"Cannot write to {cache_folder()}. Set XDG_CACHE_HOME.")
        segment = memoryview(os.urandom(int(SEGMENT_BYTES)))

        def while_writing() -> float:
            done = threading.Event()
            disk.writer.submit(lambda: rates.append(_write_until(done, disk, segment)))
            try:
                return speed()
            finally:
                done.set()
                disk.writer.wait()

        quiet, writing = alternate([speed, while_writing], 2 * workload.runs + 1)
        if disk.writer.failures:
            raise QNextError(f"Cannot write to {cache_folder()}. Make room, or set XDG_CACHE_HOME.")
    return {
        "writing_decode_quiet": quiet,
        "writing_decode": writing,
        "writing_decode_ratio": writing / quiet,
        "writing_rate": min(rates) / 1e6,
    }


def _write_until(done: threading.Event, disk: DiskCache, segment: memoryview) -> float:
    """-> bytes per second."""
    started, count = time.perf_counter(), 0
    while not (count and done.is_set()):
        disk.store.write(f"{'0' * 16}-1-0.kv", {}, [segment], ())
        count += 1
    return count * len(segment) / (time.perf_counter() - started)


def _chat_of(engine: DirectEngine, length: int) -> Messages:
    """A system prompt of `length` tokens, as an agent sends, and a question."""
    words = " ".join(turn["content"] for turn in random_chat(length // 256 + 1))
    system = engine.tokenizer.decode(engine.tokenizer.encode(words)[:length])
    return [{"role": "system", "content": system}, {"role": "user", "content": "Is it so?"}]


def _first_token(engine: DirectEngine, messages: Messages) -> Figures:
    """Tokenizing is included."""
    started = time.perf_counter()
    usage = engine.chat(messages, max_tokens=1, temperature=0).usage
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "tokens": usage.prompt_tokens, "cached": usage.cached_tokens}
