"""A fixed number of slots for routed experts, filled from disk as the routers choose them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import Experts, ResidentExperts
from mlx_qnext.offload.expert_files import ExpertFiles, Group, Matrix, Part, layer_bytes
from mlx_qnext.offload.readers import Readers
from mlx_qnext.offload.slots import SlotArray, SlotTable

_LARGEST_ARRAY = 2**31  # Bytes, for kernels' 32-bit offsets. A single layer may exceed it.
_WAVE = 32  # Experts that are read together.


@dataclass
class ExpertTraffic:
    """Counted once for each expert that a layer's pass needs."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


class _Bank:
    """Slots that several layers share."""

    def __init__(self, layers: Group, slots: int) -> None:
        matrices, unified = next(iter(layers.values())), gpu_backend() != "cuda"
        self.rows = {name: row for row, name in enumerate(layers)}
        self.table = SlotTable(len(layers), matrices[0].parts[0].shape[0], slots)
        self.linears: list[Linear] = []
        self.arrays: list[SlotArray] = []
        places = []
        gate_up = [list(run) for _, run in groupby(matrices[:2], lambda x: (x.quant, len(x.parts)))]
        for run in (*gate_up, matrices[2:]):
            shapes = [((slots, len(run) * x.shape[1], x.shape[2]), x.dtype) for x in run[0].parts]
            self.arrays += (arrays := [SlotArray(*each, unified) for each in shapes])
            self.linears.append(Linear(tuple(each.array for each in arrays), run[0].quant))
            places += [(array, n) for n in range(len(run)) for array in arrays]
        # Each layer's parts, largest first. A part is the `n`th matrix in its array's slots.
        self.pieces: dict[str, list[tuple[Part, tuple[SlotArray, int]]]] = {
            name: sorted(zip(_parts(each), places, strict=True), key=lambda x: -x[0].size)
            for name, each in layers.items()
        }


class ExpertCache:
    """The cache takes at most `size` bytes, which must be at least `files.least_bytes`."""

    def __init__(self, files: ExpertFiles, size: int) -> None:
        self.traffic = ExpertTraffic()
        self.matrices = [x for group in files.groups for layer in group.values() for x in layer]
        self.banks: dict[str, _Bank] = {}
        self._readers = Readers()
        self._in_use: mx.array | None = None  # The latest work that reads slots.
        self._unfilled: tuple[SlotTable, list[int]] | None = None
        extra = min((size - files.least_bytes) / max(files.nbytes - files.least_bytes, 1), 1)
        self.nbytes = sum(self._add_banks(group, extra) for group in files.groups)
        self.share = self.nbytes / files.nbytes

    def attach(self, builder: Builder) -> None:
        """Have `builder` leave the routed experts on disk, and run them from this cache."""
        for matrix in self.matrices:
            builder.weights.pop(matrix.name)
            for n, part in enumerate(matrix.parts):
                builder.identity.defer(matrix.name, n, part.shape, part.stored, part.read)
        builder.make_experts = self._make_experts

    def _make_experts(
        self, builder: Builder, layer: str, router: Projection | None = None
    ) -> Experts:
        *gate_up, down = self.banks[layer].linears
        in_slots = ResidentExperts(builder.kernels, Projection(tuple(gate_up)), down)
        return partial(self._run, layer, in_slots)

    def _run(
        self, layer: str, in_slots: Experts, x: mx.array, chosen: mx.array
    ) -> tuple[mx.array, mx.array]:
        bank = self.banks[layer]
        table, row = bank.table, bank.rows[layer]
        self._recover()
        try:  # No slot may be written while unfinished work still reads it.
            mx.async_eval(chosen, self._in_use)
            table.rank(chosen.size)
            mx.eval(chosen, self._in_use)
        except Exception:
            self._in_use = None  # Otherwise its failure would be raised again in every later pass.
            raise
        experts = np.array(chosen)
        needed = sorted(set(experts.ravel().tolist()))
        missing = [expert for expert in needed if table.slots.item(row, expert) < 0]
        self.traffic.hits += len(needed) - len(missing)
        for first in range(0, len(missing), _WAVE):
            self._load(layer, missing[first : first + _WAVE], needed)
        table.note(row, experts)
        self._in_use, rows = in_slots(x, mx.array(table.slots[row, experts].view(np.uint32)))
        return self._in_use, rows

    def _load(self, layer: str, wave: list[int], needed: list[int]) -> None:
        """Read the experts in `wave` into slots that none of the `needed` ones is using."""
        bank = self.banks[layer]
        table, row, pieces = bank.table, bank.rows[layer], bank.pieces[layer]
        slots = table.vacate(len(wave), row, needed)
        self._unfilled = table, slots
        opened = {array: array.open(slots) for array in bank.arrays}
        reads, conversions = [], []
        for part, (array, n) in pieces:
            for expert, memory in zip(wave, opened[array], strict=True):
                raw = target = memory[n * part.size : (n + 1) * part.size]
                if part.stored != part.dtype:
                    raw = memoryview(bytearray(part.stored_size))
                    conversions.append((part, raw, target))
                reads.append((part.file, part.offset + expert * part.stored_size, raw))
        with self._readers.reading(reads, large=3 * len(wave)):
            table.assign(row, wave, slots)
            self.traffic.misses += len(wave)
            self.traffic.bytes_read += len(wave) * sum(part.stored_size for part, _ in pieces)
        for part, raw, target in conversions:
            target[:] = part.converted(raw)
        for array in bank.arrays:
            array.commit()
        mx.eval([each.array for each in bank.arrays])  # Staged copies must not pile up.
        self._unfilled = None

    def _recover(self) -> None:
        """Take back the slots of a load that failed or was interrupted."""
        if self._unfilled:
            self._readers.settle()
            table, slots = self._unfilled
            table.free(slots)
            self._unfilled = None

    def _add_banks(self, group: Group, extra: float) -> int:
        """Add slots for one layer's experts and a share `extra` of the rest. Returns the bytes."""
        layers, parts = list(group.items()), _parts(next(iter(group.values())))
        experts = parts[0].shape[0]
        slots = experts + int(extra * (len(layers) - 1) * experts)
        widest = 2 * max(part.size for part in parts)
        count = min(math.ceil(slots * widest / _LARGEST_ARRAY), slots // experts)
        each = min(slots // count, max(_LARGEST_ARRAY // widest, experts))
        for first in range(count):
            bank = _Bank(dict(layers[first::count]), each)
            self.banks |= dict.fromkeys(bank.rows, bank)
        return each * count * layer_bytes(group) // experts


def _parts(matrices: Sequence[Matrix]) -> list[Part]:
    return [part for matrix in matrices for part in matrix.parts]
