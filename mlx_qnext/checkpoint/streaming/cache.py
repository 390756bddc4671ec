"""A fixed number of slots for routed experts, filled from disk as the routers choose them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.checkpoint.streaming.files import ExpertFiles, Group, Matrix, Part, layer_bytes
from mlx_qnext.checkpoint.streaming.readers import Read, Readers
from mlx_qnext.checkpoint.streaming.slots import SlotTable
from mlx_qnext.kernels.arena import Arena, Filler, make_filler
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
        self._readers, self._filler = Readers(), make_filler(_WAVE * (largest + 4096))
        self._indices: dict[tuple[int, ...], Arena] = {}
        self._in_use: mx.array | None = None
        extra = min((size - files.least_bytes) / max(files.nbytes - files.least_bytes, 1), 1)
        self.nbytes = sum(self._add_banks(group, extra) for group in files.groups)
        self.share = self.nbytes / files.nbytes

    def run(self, layer: str, chosen: mx.array, use: Callable[[mx.array], mx.array]) -> mx.array:
        """`use` builds the work that reads the experts `chosen` [N, top], given their slots."""
        # No slot may be written while unfinished work still reads it.
        earlier, self._in_use = self._in_use, None
        mx.eval(chosen, earlier)
        self._readers.settle()
        self._filler.abandon()
        bank, experts = self.banks[layer], np.array(chosen)
        table, row = bank.table, bank.rows[layer]
        needed = table.note(row, experts)
        missing = needed[table.slots[row, needed] < 0]
        for first in range(0, len(missing), _WAVE):
            wave = missing[first : first + _WAVE]
            slots = table.vacate(len(wave), row, needed)
            self._load(bank.pieces[layer], [*zip(wave.tolist(), slots.tolist(), strict=True)])
            table.assign(row, wave, slots)  # Not before all of their bytes have arrived.
        self.traffic.hits += len(needed) - len(missing)
        self._in_use = use(self._on_device(table.slots[row, experts].view(np.uint32)))
        return self._in_use

    def _load(self, pieces: list[tuple[Part, Any]], pairs: list[tuple[int, int]]) -> None:
        reads: list[Read] = []
        converted = []
        for part, (arena, count, n) in pieces:
            for expert, slot in pairs:
                into = self._filler.window(arena, (slot * count + n) * part.size, part.size)
                if part.stored != part.dtype:
                    converted.append((part, raw := memoryview(bytearray(part.stored_size)), into))
                    into = raw
                reads.append((part.file, part.offset + expert * part.stored_size, into))
        self._readers.read(reads, ways=3 * len(pairs))
        for part, raw, into in converted:
            into[:] = part.converted(raw)
        self._filler.commit()
        self.traffic.misses += len(pairs)
        self.traffic.bytes_read += len(pairs) * sum(part.stored_size for part, _ in pieces)

    def _on_device(self, slots: np.ndarray) -> mx.array:
        """On CUDA a new array from the host costs a page fault, so a step's is used again."""
        if len(slots) > _FEW_TOKENS:
            return mx.array(slots)
        if slots.shape not in self._indices:
            self._indices[slots.shape] = self._filler.arena(slots.shape, mx.uint32)
        arena = self._indices[slots.shape]
        self._filler.window(arena, 0, slots.nbytes)[:] = slots.tobytes()
        self._filler.commit()
        return arena.array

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
        return StreamedLayer(**vars(layer), fetch=partial(self._cache.run, name))

    def routed(self, name: str) -> RoutedExperts:
        *gate_up, down = self._cache.banks[name.removesuffix(".mlp.switch_mlp")].linears
        return RoutedExperts(self.kernels, Projection(tuple(gate_up)), down)


def _parts(matrices: Sequence[Matrix]) -> list[Part]:
    return [part for matrix in matrices for part in matrix.parts]
