"""Any declared cache entries survive the disk, whatever their types, strides and lags."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_qnext.engine import disk_cache, disk_format
from mlx_qnext.engine.disk_cache import DiskCache
from mlx_qnext.engine.disk_store import DiskStore
from mlx_qnext.engine.prefix_cache import PrefixCache, Snapshot, pack
from mlx_qnext.model.cache import AppendEntry, Backlog, FixedEntry, ModelCache
from mlx_qnext.model.kv_cache import kv_quant
from tests.support.engines import active_bytes

LAYOUT = {
    "state": FixedEntry((2, 3), mx.bfloat16),
    "count": FixedEntry((), mx.int32),
    "kv": AppendEntry(2, 8, mx.bfloat16),
    "packed": AppendEntry(2, 32, mx.float16, kv_quant(8, 32)),
    "blocks": AppendEntry(1, 4, mx.float32, stride=4),
    "drafter": AppendEntry(2, 4, mx.float32),
}


def cache_after(tokens, lag):
    """Each row depends on every token up to its own, and the drafter's on the next one too."""
    cache, sums = ModelCache.empty(LAYOUT), mx.array(np.cumsum(tokens) % 251)
    appended = {}
    for name, (empty,) in cache.appended.items():
        entry, values = LAYOUT[name], sums[1 : len(tokens) - lag] if name == "drafter" else sums
        rows = values[None, None, :, None] + mx.arange(entry.heads * entry.dim).reshape(
            entry.heads, 1, -1
        )
        appended[name] = (empty.append(rows.astype(entry.dtype)) if values.size else empty,)
    return replace(
        cache,
        lengths=(len(tokens),),
        rope_deltas=(-len(tokens),),
        fixed={name: (x + sums[-1]).astype(x.dtype) for name, x in cache.fixed.items()},
        appended=appended,
        backlogs=(Backlog((mx.full((1, lag + 1, 2), 0.5),), (mx.full((1, lag), 7),)),),
    )


def contents(cache):
    (backlog,) = cache.backlogs
    arrays = [x for _, x in sorted(cache.fixed.items())] + [*backlog.hidden_states, *backlog.tokens]
    arrays += [x for _, (kv,) in sorted(cache.appended.items()) for x in kv.filled()]
    lengths = {name: (kv.length, kv.rows) for name, (kv,) in cache.appended.items()}
    return cache.lengths, cache.rope_deltas, lengths, [(x.dtype, x.tolist()) for x in arrays]


# Each prompt keeps some of the one before it, and adds tokens. Its drafter lags by a few.
edits = st.tuples(st.integers(0, 40), st.lists(st.integers(1, 3), min_size=1), st.integers(0, 5))


@settings(max_examples=15)
@given(st.lists(edits, min_size=1, max_size=5), st.integers(200, 3000))
def test_branching_prompts_come_back_exactly(edits, segment_bytes):
    with TemporaryDirectory() as folder, patch.object(disk_cache, "SEGMENT_BYTES", segment_bytes):
        disk, tokens, seen = DiskCache(DiskStore(Path(folder), 10**9), "0" * 16, str), [], {}
        for kept, added, lag in edits:
            tokens, memory = [*tokens[:kept], *added], PrefixCache()
            lag = seen.setdefault(pack(tokens), min(lag, len(tokens) - 1))
            memory.insert(snapshot := Snapshot(pack(tokens), cache_after(tokens, lag)))
            disk.save_segments(snapshot)
            disk.note_request(snapshot.prefix, (), len(tokens))
            disk.flush(memory)
            found = disk.read(pack([*tokens, 9]), 0, lambda: ModelCache.empty(LAYOUT, 200))
            assert contents(found.cache) == contents(snapshot.cache)
        assert not disk.writer.failures
        disk.writer.stop()


def test_a_queued_segment_does_not_make_the_next_token_copy_the_buffer():
    entry = AppendEntry(1, 1024, mx.float32)
    cache = ModelCache.empty({"kv": entry}, 256)
    kv = cache.appended["kv"][0].append(mx.ones((1, 1, 255, 1024)))
    queued = disk_format.segment_bytes(replace(cache, appended={"kv": (kv,)}), [0], [255])
    before = active_bytes()
    mx.reset_peak_memory()
    mx.eval(kv.append(mx.ones((1, 1, 1, 1024))).buffer.array)
    assert mx.get_peak_memory() - before < len(queued) / 4
