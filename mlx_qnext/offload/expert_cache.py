"""A fixed number of slots for routed experts, filled from disk as the routers choose them.

While a layer computes, threads read the experts that the next layer's router would choose for this
layer's input. The residual changes little from one layer to the next, so many of them are right.
"""

import math
import time
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.model.interface import MAX_STEP_TOKENS
from mlx_qnext.model.linear import Projection
from mlx_qnext.model.mlp import Experts, ResidentExperts
from mlx_qnext.offload.bank import Bank, Fill
from mlx_qnext.offload.expert_files import ExpertFiles, Group, layer_bytes, parts_of
from mlx_qnext.offload.guessing import Payoff, likely_experts
from mlx_qnext.offload.readers import Batch, Readers

_LARGEST_ARRAY = 2**31  # Bytes, for kernels' 32-bit offsets. A single layer may exceed it.
_WAVE = 32  # Experts that are read together.
_MATRICES = 3  # Each of an expert's matrices can have a thread.
# The share of a decode step's guesses that are read. The least sure are wrong about half the time,
# and one wasted read takes longer than a layer computes.
_SUREST = 0.6
# On Metal, MLX runs quantized experts a row at a time, unless it gets this many rows for each one.
_BATCHED_ROWS = 4
_MOST_PADDING = 4  # How many times longer padding may make a pass.


@dataclass
class ExpertTraffic:
    """`hits` and `misses` count each expert that a layer's pass needs. A miss is read from disk."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    guessed: int = 0  # Experts that were named a layer ahead.
    guessed_right: int = 0
    right_by_chance: float = 0  # Had as many been named at random.
    prefetched: int = 0  # Guesses that were not in the cache, and were read ahead.
    prefetched_used: int = 0  # Those that were right. They are among the misses.


@dataclass(frozen=True)
class _Prefetch:
    layer: str
    guess: list[int]
    fills: list[tuple[Fill, list[Batch]]]
    seconds: float  # What it took to start.


class ExpertCache:
    """The cache takes at most `size` bytes, which must be at least `files.least_bytes`."""

    def __init__(self, files: ExpertFiles, size: int) -> None:
        self.traffic, self.files, self.prefetches = ExpertTraffic(), files, True
        self.banks: dict[str, Bank] = {}
        self._readers, self._backend = Readers(), gpu_backend()
        self._next: dict[str, tuple[str, Projection]] = {}  # The following layer, and its router.
        self._latest: str | None = None  # The layer that was built last.
        self.restart_guessing()
        self._ahead: _Prefetch | None = None
        self._in_use: mx.array | None = None  # The latest work that reads slots.
        spare = size - files.least_bytes
        padding = min(max(map(self._padding_bytes, files.groups)), spare)
        extra = min((spare - padding) / max(files.nbytes - files.least_bytes, 1), 1)
        held = sum(self._add_banks(group, extra) for group in files.groups)
        self.nbytes, self.share = held + padding, held / files.nbytes

    def restart_guessing(self) -> None:
        """Forget whether guessing has paid, as when the files have left the page cache."""
        self._payoffs = Payoff(), Payoff()  # For decoding, and for prefill.

    def attach(self, builder: Builder) -> None:
        """Have `builder` leave the routed experts on disk, and run them from this cache."""
        for matrix in self.files.matrices:
            builder.weights.pop(matrix.name)
            for n, part in enumerate(matrix.parts):
                builder.identity.defer(matrix.name, n, part.shape, part.stored, part.read)
        builder.make_experts = self._make_experts

    def _make_experts(self, builder: Builder, layer: str, router: Projection) -> Experts:
        if self._latest:
            self._next[self._latest] = layer, router
        self._latest = layer
        *gate_up, down = self.banks[layer].linears
        in_slots = ResidentExperts(builder.kernels, Projection(tuple(gate_up)), down)
        return partial(self._run, layer, in_slots)

    def _run(
        self, layer: str, in_slots: Experts, x: mx.array, chosen: mx.array
    ) -> tuple[mx.array, mx.array]:
        bank, payoff = self.banks[layer], self._payoffs[len(chosen) > MAX_STEP_TOKENS]
        table, row, logits = bank.table, bank.rows[layer], None
        if layer in self._next and payoff.should_guess() and self.prefetches:
            logits = self._next[layer][1](x).astype(mx.float32)
        try:  # No slot may be written while unfinished work still reads it.
            mx.async_eval(chosen, logits, self._in_use)
            table.rank(chosen.size)
            mx.eval(chosen, logits, self._in_use)
        except Exception:
            self._in_use = None  # Otherwise its failure would be raised again in every later pass.
            raise
        experts = np.array(chosen)
        needed = sorted(set(experts.ravel().tolist()))
        prefetched = self._finish_prefetch(layer, needed, payoff)
        missing = bank.missing(layer, needed)
        self.traffic.hits += len(needed) - len(missing) - prefetched
        self.traffic.misses += len(missing) + prefetched
        for first in range(0, len(missing), _WAVE):
            self._load(layer, missing[first : first + _WAVE], needed, payoff)
        table.note(row, experts)
        slots = table.slots[row, experts].view(np.uint32)
        if logits is not None:
            self._start_prefetch(layer, np.asarray(logits), slots)
        if count := self._padding(bank, *slots.shape):
            x = mx.pad(x, [(0, count), (0, 0)])
            slots = np.pad(slots, ((0, count), (0, 0)), constant_values=slots.max())
        self._in_use, rows = in_slots(x, mx.array(slots))
        return self._in_use, rows[: len(chosen)] if count else rows

    def _load(self, layer: str, wave: list[int], needed: list[int], payoff: Payoff) -> None:
        """Read the experts in `wave` into slots that none of the `needed` ones is using."""
        bank, started = self.banks[layer], time.perf_counter()
        fills = bank.open(layer, wave, bank.table.vacate(len(wave), bank.rows[layer], needed))
        reads = [read for alike in zip(*(x.reads for x in fills), strict=True) for read in alike]
        with self._readers.reading(reads, large=_MATRICES * len(wave)):
            self.traffic.bytes_read += sum(len(into) for _, _, into in reads)
        bank.commit(layer, fills)
        payoff.note_load(len(wave), time.perf_counter() - started)

    def _start_prefetch(self, current: str, logits: np.ndarray, in_use: np.ndarray) -> None:
        """`logits` are the next layer's router's, and `in_use` [tokens, top] this layer's slots."""
        (layer, _), started = self._next[current], time.perf_counter()
        bank, fills = self.banks[layer], []
        guess = likely_experts(logits[:, : bank.experts], in_use.shape[1])
        share = 1 if len(logits) > MAX_STEP_TOKENS else _SUREST
        surest = guess[: math.ceil(share * len(guess))]
        wanted = bank.missing(layer, surest)[: _WAVE if self._backend == "cuda" else None]
        busy = set(in_use.ravel().tolist()) if bank is self.banks[current] else ()
        if wanted and (slots := bank.table.vacate(len(wanted), bank.rows[layer], guess, busy)):
            fills = [
                (fill, self._readers.start(fill.reads, _MATRICES))
                for fill in bank.open(layer, wanted, slots)
            ]
        self._ahead = _Prefetch(layer, guess, fills, time.perf_counter() - started)

    def _finish_prefetch(self, layer: str, needed: list[int], payoff: Payoff) -> int:
        """Wait for every read, except wrong guesses not yet begun. Returns the right ones read."""
        ahead, self._ahead, started = self._ahead, None, time.perf_counter()
        right = set(needed) if ahead and ahead.layer == layer else set()
        for fill, batches in ahead.fills if ahead else ():
            for batch in batches if fill.expert not in right else ():
                batch.cancel()
        self._readers.settle()
        if ahead is None:
            return 0
        # If a read has failed, `_load` repeats it, and reports the error.
        done = [fill for fill, batches in ahead.fills if all(x.is_complete for x in batches)]
        if done:
            self.banks[ahead.layer].commit(ahead.layer, done)
        used, traffic = sum(fill.expert in right for fill in done), self.traffic
        traffic.bytes_read += sum(x.total for _, batches in ahead.fills for x in batches)
        traffic.guessed += len(ahead.guess)
        traffic.guessed_right += len(right.intersection(ahead.guess))
        traffic.right_by_chance += len(ahead.guess) * len(right) / self.banks[layer].experts
        traffic.prefetched += len(done)
        traffic.prefetched_used += used
        payoff.note_guess(used, ahead.seconds + time.perf_counter() - started)
        return used

    def _padding(self, bank: Bank, tokens: int, top: int) -> int:
        """The tokens to add, so that MLX batches a pass that it would batch for resident experts.

        MLX takes each slot for an expert, and a bank has more slots than a layer has experts.
        """
        wanted = math.ceil(_BATCHED_ROWS * bank.slots / top)
        is_long = tokens * top >= _BATCHED_ROWS * bank.experts and _MOST_PADDING * tokens >= wanted
        applies = self._backend == "metal" and bank.linears[0].quant is not None
        return max(wanted - tokens, 0) if is_long and applies else 0

    def _padding_bytes(self, group: Group) -> int:
        """The most scratch that the padding of a pass takes, in float32."""
        gate, _, down = next(iter(group.values()))
        if self._backend != "metal" or gate.quant is None:
            return 0
        (experts, width, _), hidden = gate.parts[0].shape, down.parts[0].shape[1]
        slots = min(_most_slots(group), len(group) * experts)
        return _BATCHED_ROWS * (slots - experts) * (3 * hidden + 3 * width) * 4

    def _add_banks(self, group: Group, extra: float) -> int:
        """Add slots for one layer's experts and a share `extra` of the rest. Returns the bytes."""
        layers, most = list(group.items()), _most_slots(group)
        experts = parts_of(layers[0][1])[0].shape[0]
        slots = experts + int(extra * (len(layers) - 1) * experts)
        count = min(math.ceil(slots / most), slots // experts)
        each = min(slots // count, most)
        for first in range(count):
            bank = Bank(dict(layers[first::count]), each, unified=self._backend != "cuda")
            self.banks |= dict.fromkeys(bank.rows, bank)
        return each * count * layer_bytes(group) // experts


def _most_slots(group: Group) -> int:
    """Of one bank. Its largest array holds the gate and up matrices together."""
    parts = parts_of(next(iter(group.values())))
    return max(_LARGEST_ARRAY // (2 * max(part.size for part in parts)), parts[0].shape[0])
