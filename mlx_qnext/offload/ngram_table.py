"""Rows of an n-gram table that stays in its files, read in parallel into a bounded cache."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise, repeat

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.stored import Stored
from mlx_qnext.checkpoint.tensors import as_bytes
from mlx_qnext.checkpoint.weights import ShardedTable
from mlx_qnext.offload.readers import Read, Readers, WeightFile

CACHE_BYTES = 2**26

_WAVE = 4096  # Rows that are read together, which bounds the memory of their requests.
_MOST_AHEAD = 4  # Prefetches that no call has claimed yet.
_SAMPLED_ROWS = 256


@dataclass
class RowTraffic:
    """Counted once for each distinct row of a call. A prefetched row is a hit."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


def open_table(builder: Builder, name: str) -> "NgramTable":
    """Only a sample of the rows joins the model's identity, because there are tens of gigabytes."""
    stored = builder.weights.on_disk[name]
    table = NgramTable(stored, builder.dtype)
    rows = np.linspace(0, stored.shape[0] - 1, _SAMPLED_ROWS).astype(np.int64)
    sample = [mx.array(table.stored_rows(np.unique(rows)))]
    sample += [] if stored.factor is None else [stored.factor]
    builder.pending += builder.identity.add(name, sample)
    return table


class NgramTable:
    """The cache holds rows as they are stored. A row can only be in slot `row % slots`.

    Row numbers are hashes, so they spread evenly, and a whole chunk is looked up in one operation.
    """

    def __init__(self, table: ShardedTable, dtype: mx.Dtype, size: int = CACHE_BYTES) -> None:
        self.traffic = RowTraffic()
        self._table, self._dtype = table, dtype
        self._starts = np.array(table.starts)
        layouts = [repr([(x.shape[1], x.dtype) for x in shard.parts]) for shard in table.shards]
        self._first_alike = np.array([layouts.index(layout) for layout in layouts])
        # Where each of a shard's parts begins and ends in a cached row.
        self._columns = [
            list(pairwise(accumulate((x.nbytes // x.height for x in shard.parts), initial=0)))
            for shard in table.shards
        ]
        opened = cache(WeightFile)  # Shards share a file's descriptor.
        self._sources = [
            [(opened(x.place[0]()), x.place[1]) if x.place else _in_memory(x) for x in shard.parts]
            for shard in table.shards
        ]
        width = max(columns[-1][1] for columns in self._columns)
        slots = max(min(size // (width + 8), table.shape[0]), 1)
        self._held, self._data = np.full(slots, -1), np.empty((slots, width), np.uint8)
        self._lock = threading.Lock()  # For the cache and the counters.
        self._readers, self._prefetch_readers = Readers(), Readers()
        self._prefetcher = ThreadPoolExecutor(1)
        self._ahead: dict[bytes, Future[np.ndarray]] = {}
        mx.eval(table.factor)  # Otherwise only this thread could evaluate it.

    def __call__(self, rows: np.ndarray) -> mx.array:
        """Row numbers [...] -> [..., width]. It waits for the disk, and the result is lazy."""
        distinct, places = np.unique(rows.ravel().astype(np.int64), return_inverse=True)
        data = self.stored_rows(distinct)[places]
        kinds = self._first_alike[self._shard_of(distinct)][places]
        decoded = [self._decode(kind, data[kinds == kind]) for kind in np.unique(kinds)]
        if len(decoded) > 1:  # The shards are quantized differently.
            order = np.argsort(np.argsort(kinds, kind="stable"))
            decoded = [mx.concatenate(decoded)[mx.array(order)]]
        return decoded[0].reshape(*rows.shape, -1)

    def prefetch(self, rows: np.ndarray) -> None:
        """Start to read rows that a later call will ask for, and return at once."""
        distinct = np.unique(rows.astype(np.int64))
        if (key := distinct.tobytes()) not in self._ahead:
            if len(self._ahead) == _MOST_AHEAD:
                self._ahead.pop(next(iter(self._ahead))).cancel()
            self._ahead[key] = self._prefetcher.submit(self._fetch, distinct, True)

    def stored_rows(self, distinct: np.ndarray) -> np.ndarray:
        """Sorted row numbers [N] -> their bytes [N, bytes]."""
        # If a prefetch has failed, the rows are read again, which reports the error.
        if (ahead := self._ahead.pop(distinct.tobytes(), None)) and not ahead.exception():
            with self._lock:
                self.traffic.hits += len(distinct)
            return ahead.result()
        return self._fetch(distinct, False)

    def _fetch(self, rows: np.ndarray, is_ahead: bool) -> np.ndarray:
        if rows[0] < 0 or rows[-1] >= self._table.shape[0]:
            raise IndexError(f"Rows {rows[0]} to {rows[-1]} are not all in the n-gram table.")
        slots = rows % len(self._held)
        with self._lock:
            data, missing = self._data[slots], np.flatnonzero(self._held[slots] != rows)
            if not is_ahead:
                self.traffic.hits += len(rows) - len(missing)
                self.traffic.misses += len(missing)
        for first in range(0, len(missing), _WAVE):
            wave = missing[first : first + _WAVE]
            data[wave] = self._read(rows[wave], is_ahead)
            kept = wave[np.unique(slots[wave], return_index=True)[1]]  # One row for each slot.
            with self._lock:
                self._held[slots[kept]] = -1  # So that an interrupt leaves no slot half written.
                self._data[slots[kept]] = data[kept]
                self._held[slots[kept]] = rows[kept]
        return data

    def _read(self, rows: np.ndarray, is_ahead: bool) -> np.ndarray:
        data = np.zeros((len(rows), self._data.shape[1]), np.uint8)
        memory, width = data.data.cast("B"), data.shape[1]
        edges = np.searchsorted(rows, self._starts)
        reads: list[Read] = []
        size = 0
        for shard in np.flatnonzero(np.diff(edges)):
            first, last = int(edges[shard]), int(edges[shard + 1])
            within = rows[first:last] - self._starts[shard]
            for source, (a, b) in zip(self._sources[shard], self._columns[shard], strict=True):
                if isinstance(source, np.ndarray):
                    data[first:last, a:b] = source[within]
                    continue
                file, offset = source
                offsets = (file.data_start + offset + within * (b - a)).tolist()
                targets = [memory[n + a : n + b] for n in range(first * width, last * width, width)]
                reads += zip(repeat(file), offsets, targets)
                size += len(targets) * (b - a)
        if reads:
            readers = self._prefetch_readers if is_ahead else self._readers
            with readers.reading(reads, large=len(reads)), self._lock:
                self.traffic.bytes_read += size
        return data

    def _shard_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, rows, side="right") - 1

    def _decode(self, number: int, data: np.ndarray) -> mx.array:
        """The bytes of rows from shards like this one -> their values."""
        shard = self._table.shards[number]
        columns = zip(shard.parts, self._columns[number], strict=True)
        arrays = [mx.array(data[:, a:b].copy()).view(part.dtype) for part, (a, b) in columns]
        return self._table.decode(shard, arrays, self._dtype)


def _in_memory(part: Stored) -> np.ndarray:
    """The bytes of a tensor that has no file, as with random weights."""
    return np.asarray(as_bytes(part.array)).reshape(part.height, -1)
