"""A fixed number of slots for routed experts, filled from disk as the routers choose them."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.expert_files import ExpertFiles, Matrix, Part, layer_bytes
from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.kernels.arena import Arena, Staging, copying
from mlx_qnext.model.config import LayerConfig
from mlx_qnext.model.layers import Layer
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import RoutedExperts
from mlx_qnext.model.streamed import StreamedLayer

_READERS = 8
_LARGEST_ARRAY = 2**31  # Bytes, so that no kernel's 32-bit offset can overflow.
_SWEEP_FROM = 65  # Tokens. A longer pass reads so many experts that it would flush the cache.


@dataclass
class ExpertTraffic:
    """Counted once for each expert that a layer's pass needs."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


class _Bank:
    """Slots that some layers share. `held` runs from the least recently used to the most."""

    def __init__(self, matrices: Sequence[Matrix], slots: int) -> None:
        self.free = list(range(slots))
        self.held: OrderedDict[tuple[str, int], int] = OrderedDict()
        self.linears: list[Linear] = []
        # For each matrix and part: its arena, the bytes in a slot, and where the part starts.
        self.places: list[list[tuple[Arena, int, int]]] = []
        gate_up = [list(run) for _, run in groupby(matrices[:2], lambda matrix: matrix.packing)]
        for run in (*gate_up, matrices[2:]):
            rows = sum(matrix.parts[0].shape[1] for matrix in run)
            arenas = [Arena((slots, rows, part.shape[2]), part.dtype) for part in run[0].parts]
            self.linears.append(Linear(tuple(arena.array for arena in arenas), run[0].packing))
            sizes = [arena.array.nbytes // slots for arena in arenas]
            self.places += [
                [
                    (arena, size, n * size // len(run))
                    for arena, size in zip(arenas, sizes, strict=True)
                ]
                for n in range(len(run))
            ]


class ExpertCache:
    """It takes at most `size` bytes, which must be no less than `files.least_bytes`."""

    def __init__(self, files: ExpertFiles, size: int) -> None:
        self.traffic = ExpertTraffic()
        self.matrices = {name: x for group in files.groups for name, x in group.items()}
        self.banks: dict[str, _Bank] = {}
        self.tables: dict[str, Arena] = {}  # Each expert's slot, if it has one.
        self._slots: dict[str, np.ndarray] = {}  # The host's copy of that.
        self._readers, self._staging = ThreadPoolExecutor(_READERS, "experts"), Staging()
        self._reading: list[Future] = []
        self._in_use: mx.array | None = None
        extra = min((size - files.least_bytes) / max(files.nbytes - files.least_bytes, 1), 1)
        self.nbytes = sum(self._add_banks(group, extra) for group in files.groups)
        self.share = self.nbytes / files.nbytes

    def run(self, layer: str, chosen: mx.array, use: Callable[[], mx.array]) -> mx.array:
        """`use` builds what reads the slots, once every expert in `chosen` [N, top] has one."""
        # No slot may be written while unfinished work still reads it.
        earlier, self._in_use = self._in_use, None
        mx.eval(chosen, earlier)
        if self._reading:  # An interrupt left them running.
            wait(self._reading)
            self._reading = []
        bank, missing, needed = self.banks[layer], [], np.unique(np.array(chosen)).tolist()
        for expert in needed:
            if (layer, expert) in bank.held:
                bank.held.move_to_end((layer, expert))
            else:
                missing.append(expert)
        if missing:
            self._load(layer, missing, keep=len(chosen) < _SWEEP_FROM)
        self.traffic.hits += len(needed) - len(missing)
        self._in_use = use()
        return self._in_use

    def _load(self, layer: str, experts: list[int], keep: bool) -> None:
        """A slot is free until all of its expert has arrived."""
        bank, matrices = self.banks[layer], self.matrices[layer]
        while len(bank.free) < len(experts):
            bank.free.append(bank.held.popitem(last=False)[1])
        slots = bank.free[-len(experts) :]
        jobs = [
            (expert, slot, matrix.parts, places)
            for expert, slot in zip(experts, slots, strict=True)
            for matrix, places in zip(matrices, bank.places, strict=True)
        ]
        for first in range(1, min(len(jobs), _READERS)):
            self._reading.append(self._readers.submit(self._read, jobs[first::_READERS]))
        try:
            (table := self._slots[layer])[experts] = slots
            self.tables[layer].fill(0, table.nbytes, copying(table.tobytes()), self._staging)
            self._read(jobs[::_READERS])
        finally:
            failures = [future.exception() for future in self._reading]
            self._reading = []
        if failure := next(filter(None, failures), None):
            raise failure
        del bank.free[-len(experts) :]
        for expert, slot in zip(experts, slots, strict=True):
            bank.held[layer, expert] = slot
            bank.held.move_to_end((layer, expert), last=keep)
        size = sum(part.elements * part.stored.size for matrix in matrices for part in matrix.parts)
        self.traffic.misses += len(experts)
        self.traffic.bytes_read += len(experts) * size

    def _read(
        self, jobs: list[tuple[int, int, tuple[Part, ...], list[tuple[Arena, int, int]]]]
    ) -> None:
        for expert, slot, parts, places in jobs:
            for part, (arena, stride, start) in zip(parts, places, strict=True):
                size, read = part.elements * part.dtype.size, partial(part.read, expert)
                arena.fill(slot * stride + start, size, read, self._staging)

    def _add_banks(self, group: dict[str, list[Matrix]], extra: float) -> int:
        """Room for one layer's experts, and for a share `extra` of the rest. -> its bytes."""
        names, matrices = list(group), next(iter(group.values()))
        experts = matrices[0].parts[0].shape[0]
        slots = experts + int(extra * (len(names) - 1) * experts)
        widest = 2 * max(x.parts[0].elements * x.parts[0].dtype.size for x in matrices)
        count = min(math.ceil(slots * widest / _LARGEST_ARRAY), slots // experts)
        for first in range(count):
            self.banks |= dict.fromkeys(names[first::count], _Bank(matrices, slots // count))
        for name in names:
            self.tables[name] = Arena((experts,), mx.uint32)
            self._slots[name] = np.zeros(experts, np.uint32)
        return slots // count * count * layer_bytes(group) // experts


class StreamingBuilder(Builder):
    """For weights from which the cache's matrices have been taken."""

    def __init__(self, cache: ExpertCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = cache
        for matrix in (matrix for matrices in cache.matrices.values() for matrix in matrices):
            for n, part in enumerate(matrix.parts):
                self.identity.defer(matrix.name, n, part.shape, part.stored, part.read_bytes)

    def layer(self, name: str, config: LayerConfig) -> Layer:
        layer, cache = super().layer(name, config), self._cache
        if name not in cache.banks:
            return layer
        return StreamedLayer(
            **vars(layer), slots=cache.tables[name].array, fetch=partial(cache.run, name)
        )

    def routed(self, name: str) -> RoutedExperts:
        *gate_up, down = self._cache.banks[name.removesuffix(".mlp.switch_mlp")].linears
        return RoutedExperts(self.kernels, Projection(tuple(gate_up)), down)
