"""A fixed number of slots for routed experts, filled from disk as the routers choose them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.checkpoint.streaming.aio import AioReaders
from mlx_qnext.checkpoint.streaming.files import ExpertFiles, Group, Matrix, Part, layer_bytes
from mlx_qnext.checkpoint.streaming.readers import Read, Readers
from mlx_qnext.checkpoint.streaming.slots import SlotTable
from mlx_qnext.kernels.arena import Arena, Filler, make_filler
from mlx_qnext.kernels.runners import gpu_backend
from mlx_qnext.model.config import LayerConfig
from mlx_qnext.model.layers import Layer
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import RoutedExperts
from mlx_qnext.model.streamed import StreamedLayer

_LARGEST_ARRAY = 2**31  # Bytes, for kernels' 32-bit offsets. One layer's may be larger.
_WAVE = 32  # Experts that are read together.
_FEW_TOKENS = 64


@dataclass
class ExpertTraffic:
    """Counted once for each expert that a layer's pass needs."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


class _Bank:
    """Slots that some layers share."""

    def __init__(self, layers: Group, slots: int, filler: Filler) -> None:
        matrices = next(iter(layers.values()))
        self.rows = {name: row for row, name in enumerate(layers)}
        self.table = SlotTable(len(layers), matrices[0].parts[0].shape[0], slots)
        self.linears: list[Linear] = []
        places = []
        gate_up = [list(run) for _, run in groupby(matrices[:2], lambda matrix: matrix.packing)]
        for run in (*gate_up, matrices[2:]):
            parts, count = run[0].parts, len(run)
            arenas = [filler.arena((slots, count * x.shape[1], x.shape[2]), x.dtype) for x in parts]
            self.linears.append(Linear(tuple(arena.array for arena in arenas), run[0].packing))
            places += [(arena, count, n) for n in range(count) for arena in arenas]
        # Largest first. Each part is the `n`th of `count` that lie side by side in a slot.
        self.pieces: dict[str, list[tuple[Part, tuple[Arena, int, int]]]] = {
            name: sorted(zip(_parts(each), places, strict=True), key=lambda x: -x[0].size)
            for name, each in layers.items()
        }


class ExpertCache:
    """It takes at most `size` bytes, which must be no less than `files.least_bytes`."""

    def __init__(self, files: ExpertFiles, size: int) -> None:
        self.traffic = ExpertTraffic()
        self.matrices = [x for group in files.groups for layer in group.values() for x in layer]
        self.banks: dict[str, _Bank] = {}
        largest = max(sum(p.size for p in _parts(x)) for g in files.groups for x in g.values())
        self._readers, self._filler = _readers(), make_filler(_WAVE * (largest + 4096))
        self._indices: dict[tuple[int, ...], Arena] = {}
        self._in_use: mx.array | None = None
        self._unfilled: tuple[SlotTable, list[int]] | None = None
        extra = min((size - files.least_bytes) / max(files.nbytes - files.least_bytes, 1), 1)
        self.nbytes = sum(self._add_banks(group, extra) for group in files.groups)
        self.share = self.nbytes / files.nbytes

    def run(
        self,
        layer: str,
        chosen: mx.array,
        use: Callable[[mx.array], mx.array],
        unrelated: Sequence[mx.array] = (),
    ) -> mx.array:
        """`use` builds the work that reads the experts `chosen` [N, top], given their slots.

        The GPU starts on the `unrelated` arrays while the readers finish.
        """
        bank = self.banks[layer]
        table, row = bank.table, bank.rows[layer]
        self._recover()
        try:  # No slot may be written while unfinished work still reads it.
            experts = self._filler.to_host(chosen, self._in_use, partial(table.rank, chosen.size))
        except Exception:
            self._in_use = None  # Or it might fail every later pass.
            raise
        needed = sorted(set(experts.ravel().tolist()))
        missing = [expert for expert in needed if table.slots.item(row, expert) < 0]
        self.traffic.hits += len(needed) - len(missing)
        *waves, last = [missing[n : n + _WAVE] for n in range(0, len(missing), _WAVE)] or [[]]
        for wave in waves:
            with self._loading(layer, wave, needed):
                pass
        indices = self._indices_for(experts.shape)  # Before any window is open.
        with self._loading(layer, last, needed):
            if missing:
                mx.async_eval(unrelated)
            table.note(row, experts)
            slots = table.slots[row, experts].view(np.uint32)
            if indices:
                self._filler.window(indices, 0, slots.nbytes)[:] = slots.tobytes()
        self._in_use = use(indices.array if indices else mx.array(slots))
        return self._in_use

    @contextmanager
    def _loading(self, layer: str, wave: list[int], needed: list[int]) -> Iterator[None]:
        """The `wave` has its slots within the block, and its bytes after it."""
        bank = self.banks[layer]
        table, row, pieces = bank.table, bank.rows[layer], bank.pieces[layer]
        slots = table.vacate(len(wave), row, needed)
        converted = []

        def reads() -> Iterator[Read]:
            pairs = list(zip(wave, slots, strict=True))
            for part, (arena, count, n) in pieces:
                size, converts = part.size, part.stored != part.dtype
                for expert, slot in pairs:
                    raw = into = self._filler.window(arena, (slot * count + n) * size, size)
                    if converts:
                        raw = memoryview(bytearray(part.stored_size))
                        converted.append((part, raw, into))
                    yield part.file, part.offset + expert * part.stored_size, raw

        self._unfilled = table, slots
        with self._readers.reading(reads(), large=3 * len(wave)) if wave else nullcontext():
            table.assign(row, wave, slots)
            self.traffic.misses += len(wave)
            self.traffic.bytes_read += len(wave) * sum(part.stored_size for part, _ in pieces)
            yield
        for part, raw, into in converted:
            into[:] = part.converted(raw)
        self._filler.commit()
        self._unfilled = None

    def _recover(self) -> None:
        """Take back the slots of a load that failed or was interrupted."""
        if self._unfilled:
            self._readers.settle()
            table, slots = self._unfilled
            table.free(slots)
            self._unfilled = None
        self._filler.abandon()

    def _indices_for(self, shape: tuple[int, ...]) -> Arena | None:
        """On CUDA a new array from the host costs a page fault, so a step's is used again."""
        if shape[0] <= _FEW_TOKENS and shape not in self._indices:
            self._indices[shape] = self._filler.arena(shape, mx.uint32)
        return self._indices.get(shape)

    def _add_banks(self, group: Group, extra: float) -> int:
        """Room for one layer's experts, and for a share `extra` of the rest. -> its bytes."""
        layers, parts = list(group.items()), _parts(next(iter(group.values())))
        experts = parts[0].shape[0]
        slots = experts + int(extra * (len(layers) - 1) * experts)
        widest = 2 * max(part.size for part in parts)
        count = min(math.ceil(slots * widest / _LARGEST_ARRAY), slots // experts)
        each = min(slots // count, max(_LARGEST_ARRAY // widest, experts))
        for first in range(count):
            bank = _Bank(dict(layers[first::count]), each, self._filler)
            self.banks |= dict.fromkeys(bank.rows, bank)
        return each * count * layer_bytes(group) // experts


class StreamingBuilder(Builder):
    """For weights from which the cache's matrices have been taken."""

    def __init__(self, cache: ExpertCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = cache
        for matrix in cache.matrices:
            for n, part in enumerate(matrix.parts):
                self.identity.defer(matrix.name, n, part.shape, part.stored, part.read)

    def layer(self, name: str, config: LayerConfig) -> Layer:
        layer = super().layer(name, config)
        if name not in self._cache.banks:
            return layer
        return StreamedLayer.of(layer, partial(self._cache.run, name))

    def routed(self, name: str) -> RoutedExperts:
        *gate_up, down = self._cache.banks[name.removesuffix(".mlp.switch_mlp")].linears
        return RoutedExperts(self.kernels, Projection(tuple(gate_up)), down)


def _readers() -> Readers | AioReaders:
    """A CPU is too slow to gain from glibc's, and so runs what a Mac does."""
    return AioReaders() if gpu_backend() == "cuda" and AioReaders.is_available() else Readers()


def _parts(matrices: Sequence[Matrix]) -> list[Part]:
    return [part for matrix in matrices for part in matrix.parts]
