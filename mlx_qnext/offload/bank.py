"""Slots that the experts of several layers share, and the reads that fill them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import mlx.core as mx

from mlx_qnext.model.linear import Linear
from mlx_qnext.offload.expert_files import Group, Part, parts_of
from mlx_qnext.offload.readers import Read
from mlx_qnext.offload.slots import SlotArray, SlotTable


@dataclass
class Fill:
    """One expert on its way into a free slot. Its largest reads come first."""

    expert: int
    slot: int
    reads: list[Read] = field(default_factory=list)
    conversions: list[tuple[Part, memoryview, memoryview]] = field(default_factory=list)


class Bank:
    """A slot is given to its expert only once it is full, so a load may stop at any point."""

    def __init__(self, layers: Group, slots: int, unified: bool) -> None:
        matrices = next(iter(layers.values()))
        self.experts, self.slots = matrices[0].parts[0].shape[0], slots
        self.rows = {name: row for row, name in enumerate(layers)}
        self.table = SlotTable(len(layers), self.experts, slots)
        self.linears: list[Linear] = []
        self._arrays: list[SlotArray] = []
        places = []
        gate_up = [list(run) for _, run in groupby(matrices[:2], lambda x: (x.quant, len(x.parts)))]
        for run in (*gate_up, matrices[2:]):
            shapes = [((slots, len(run) * x.shape[1], x.shape[2]), x.dtype) for x in run[0].parts]
            self._arrays += (arrays := [SlotArray(*each, unified) for each in shapes])
            self.linears.append(Linear(tuple(each.array for each in arrays), run[0].quant))
            places += [(array, n) for n in range(len(run)) for array in arrays]
        # Each layer's parts, largest first. A part is the `n`th matrix in its array's slots.
        self._pieces: dict[str, list[tuple[Part, tuple[SlotArray, int]]]] = {
            name: sorted(zip(parts_of(each), places, strict=True), key=lambda x: -x[0].size)
            for name, each in layers.items()
        }

    def missing(self, layer: str, experts: Sequence[int]) -> list[int]:
        row = self.rows[layer]
        return [expert for expert in experts if self.table.slots.item(row, expert) < 0]

    def open(self, layer: str, experts: Sequence[int], slots: Sequence[int]) -> list[Fill]:
        """What to read so that these free slots hold these experts. Only one may be open."""
        opened = {array: array.open(slots) for array in self._arrays}
        fills = [Fill(expert, slot) for expert, slot in zip(experts, slots, strict=False)]
        for part, (array, n) in self._pieces[layer]:
            for fill, memory in zip(fills, opened[array], strict=True):
                raw = target = memory[n * part.size : (n + 1) * part.size]
                if part.stored != part.dtype:
                    raw = memoryview(bytearray(part.stored_size))
                    fill.conversions.append((part, raw, target))
                fill.reads.append((part.file, part.offset + fill.expert * part.stored_size, raw))
        return fills

    def commit(self, layer: str, done: Sequence[Fill]) -> None:
        """Give their slots to the experts whose reads are complete."""
        for part, raw, target in (each for fill in done for each in fill.conversions):
            target[:] = part.converted(raw)
        for array in self._arrays:
            array.commit()
        mx.eval([each.array for each in self._arrays])  # Staged copies must not pile up.
        self.table.assign(self.rows[layer], [x.expert for x in done], [x.slot for x in done])
