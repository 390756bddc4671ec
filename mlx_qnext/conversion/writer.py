"""Converts a plan's tensors a block of rows at a time, and writes each block to its place."""

import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import mlx.core as mx

from mlx_qnext.checkpoint.stored import runs_within
from mlx_qnext.checkpoint.tensors import INDEX_FILE, MTP_FILE, as_bytes, lay_out
from mlx_qnext.conversion.fitting import fit
from mlx_qnext.conversion.plan import Entry
from mlx_qnext.conversion.staging import BadWeights, Staging
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.util.files import flush_to_disk

SHARD_BYTES = 5 * 10**9
BLOCK_ELEMENTS = 2**22
_RECORD_EVERY = 0.5  # Seconds.
_MOST_STREAMS = 4
_CACHE_BYTES = 2**28
_UNFINISHED = ".part"


class Layout:
    """Every output tensor's file and offset, which follow from the shapes alone."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        shards: list[list[Entry]] = [[]]
        size = 0
        for entry in (entry for entry in entries if not entry.name.startswith("mtp.")):
            if shards[-1] and size + entry.nbytes > SHARD_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(entry)
            size += entry.nbytes
        series = "-{:05}-of-" + f"{len(shards):05}" if len(shards) > 1 else ""
        files = {f"model{series.format(n)}.safetensors": s for n, s in enumerate(shards, start=1)}
        names = {name: file for file, held in files.items() for e in held for name in e.outputs}
        total = sum(entry.nbytes for shard in shards for entry in shard)
        self.index = {"metadata": {"total_size": total}, "weight_map": names}
        if mtp := [entry for entry in entries if entry.name.startswith("mtp.")]:
            files[MTP_FILE] = mtp
        self.headers: dict[str, bytes] = {}
        self.places: dict[str, tuple[str, int]] = {}
        for file, held in files.items():
            outputs = {name: part for entry in held for name, part in entry.outputs.items()}
            self.headers[file], starts = lay_out(outputs, {"format": "mlx"})
            self.places |= {name: (file, start) for name, start in starts.items()}


@dataclass(frozen=True)
class _Block:
    entry: Entry
    rows: range
    arrays: list[mx.array]
    finite: mx.array


def write_tensors(
    entries: deque[Entry],
    staging: Staging,
    progress: Callable[[int, int], None],
    release: Callable[[frozenset[str]], None],
) -> None:
    """Consumes `entries`. `release` is called with the source files that are still needed."""
    layout, total = Layout(entries), sum(entry.nbytes for entry in entries)
    paths = {file: staging.folder / (file + _UNFINISHED) for file in layout.headers}
    for file, path in paths.items():
        if (staging.folder / file).exists():  # An earlier run failed after its last tensor.
            (staging.folder / file).replace(path)
    if not all(path.exists() for path in paths.values()):
        staging.record(0)
        for file, path in paths.items():
            path.write_bytes(layout.headers[file])
    count, recorded = staging.done, time.monotonic()
    written = sum(entries.popleft().nbytes for _ in range(count))
    try:
        # A thread flushes the files and records the progress, so that this overlaps with the work.
        with ThreadPoolExecutor(1) as recorder:
            recording = recorder.submit(_record, staging, paths, count)
            progress(written, total)
            for block in _blocks(entries, release):
                written += _write(block, layout, paths)
                count += block.rows.stop == math.prod(block.entry.shape[:-1])
                progress(written, total)
                if recording.done() and time.monotonic() - recorded > _RECORD_EVERY:
                    recording.result()
                    recording = recorder.submit(_record, staging, paths, count)
                    recorded = time.monotonic()
            recording.result()
    finally:
        _record(staging, paths, count)
    for file, path in paths.items():
        path.replace(staging.folder / file)
    (staging.folder / INDEX_FILE).write_text(json.dumps(layout.index, indent=2) + "\n")


def _blocks(entries: deque[Entry], release: Callable[[frozenset[str]], None]) -> Iterator[_Block]:
    """Keeps a few blocks in flight, so that reading, quantizing and writing overlap."""
    count = 1 if gpu_backend() else min(os.cpu_count() or 1, _MOST_STREAMS)
    streams, running = cycle(_streams(count, threading.current_thread())), deque[_Block]()
    last_use = {file: n for n, entry in enumerate(entries) for file in entry.files}
    for number in range(len(entries)):
        entry = entries.popleft()
        # Reading is a step of its own, because macOS aborts GPU work that waits long for a disk.
        mx.eval([part.array for part in entry.source.parts if not part.files])
        mx.eval(entry.source.lora.arrays if entry.source.lora else ())
        height = math.prod(entry.shape[:-1])
        step = max(BLOCK_ELEMENTS * height // max(math.prod(entry.shape), 1), 1)
        for start in range(0, height, step):
            rows = range(start, min(start + step, height))
            with mx.stream(next(streams)):
                arrays, finite = _convert_rows(entry, rows.start, rows.stop)
                assert [x.dtype for x in arrays] == [dtype for _, dtype in entry.outputs.values()]
                arrays = [as_bytes(array) for array in arrays]
                mx.async_eval(arrays, finite)
            running.append(_Block(entry, rows, arrays, finite))
            if len(running) > 2 * count:
                yield running.popleft()
        release(frozenset(file for file, last in last_use.items() if last > number))
        if mx.get_cache_memory() > _CACHE_BYTES:  # Not every time, since it waits for the streams.
            mx.clear_cache()
    yield from running


@cache
def _streams(count: int, owner: threading.Thread) -> list[mx.Stream]:
    """Cached, because MLX never frees a stream, and by thread, as each belongs to its maker."""
    return [mx.new_stream(mx.default_device()) for _ in range(count)]


def _write(block: _Block, layout: Layout, paths: dict[str, Path]) -> int:
    entry = block.entry
    if not block.finite:
        raise not_finite(entry)
    for name, array in zip(entry.outputs, block.arrays, strict=True):
        file, start = layout.places[name]
        with paths[file].open("r+b") as output:
            output.seek(start + block.rows.start * array.nbytes // len(block.rows))
            output.write(array)  # type: ignore[arg-type]
    return sum(array.nbytes for array in block.arrays)


def not_finite(entry: Entry) -> BadWeights:
    narrow = ", or a value too large for float16" if entry.dtype == mx.float16 else ""
    remedy = "Keep its own dtype, or download" if narrow else "Download"
    what = "the model again" + ", or check the adapter" * bool(entry.source.lora)
    return BadWeights(f"The tensor {entry.name} holds NaN or infinity{narrow}. {remedy} {what}.")


def _record(staging: Staging, paths: dict[str, Path], count: int) -> None:
    for path in paths.values():
        flush_to_disk(path)
    staging.record(count)


def _convert_rows(entry: Entry, start: int, stop: int) -> tuple[list[mx.array], mx.array]:
    """Lazy arrays: these rows of each of the entry's outputs, and whether all are finite."""
    block, quant = entry.source.rows(start, stop), entry.quant
    if quant and block.quant and entry.keeps_levels:
        copies = block.quant["group_size"] // quant["group_size"]
        packed, *per_group = block.arrays
        if quant["mode"] != "affine":
            return [packed, *per_group], mx.array(True)
        per_group = [mx.repeat(array.astype(entry.dtype), copies, axis=-1) for array in per_group]
        return [packed, *per_group], _is_finite(mx.stack(per_group))
    dense = block.dense().astype(entry.dtype)
    if quant is None:
        return [dense], _is_finite(dense)
    if entry.importance is None:
        return list(mx.quantize(dense, **quant)), _is_finite(dense)
    if entry.importance.ndim == 1:
        importance = entry.importance[None]
    else:  # Each row takes the importance of its own expert.
        runs = runs_within(entry.shape[-2], start, stop)
        importance = entry.importance[mx.array([n for n, a, b in runs for _ in range(a, b)])]
    return list(fit(dense, importance, quant, entry.dtype)), _is_finite(dense)


def _is_finite(values: mx.array) -> mx.array:
    """Compares bits: NaN and infinity have every exponent bit set, so theirs are the largest."""
    if not mx.issubdtype(values.dtype, mx.floating):
        return mx.array(True)
    whole = mx.uint16 if values.dtype.size == 2 else mx.uint32
    infinity = mx.array(mx.inf, values.dtype).view(whole)
    return (values.view(whole) & (mx.iinfo(whole).max >> 1)).max() < infinity
