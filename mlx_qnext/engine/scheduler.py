"""Continuous batching: between any two steps, sequences may join, leave or be preempted.

Every sequence that holds a cache is in `running`, and leaves it only through `_release`.
"""

import atexit
import logging
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_qnext.engine import process
from mlx_qnext.engine.disk_cache import DiskCache
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.multimodal import MultimodalProcessor
from mlx_qnext.engine.prefix_cache import Kind, PrefixCache, Room, Snapshot, pack
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.sequence import UPKEEP_EVERY, Sequence, failing
from mlx_qnext.errors import QNextError, first_line

DEFAULT_BATCH, LARGEST_BATCH = 16, 64
_SHARED_CHUNK = 512  # The most prompt tokens in a pass that keeps other replies waiting.
_TOKENS_PER_STEP = 64  # Each time this many tokens are prefilled, the others get a decode step.
_HEADROOM = 1024  # Tokens of reply for which there must be memory before a sequence joins.
_EXIT_SECONDS = 10  # At exit, how long to wait for another thread's step before saving prompts.
_CLOSED = "The engine is closed. Load the model again."

_log = logging.getLogger(__name__)


class Scheduler:
    """Any thread may `submit`. Everything else is for the thread that holds the `lock`."""

    def __init__(
        self,
        runner: ModelRunner,
        plan: MemoryPlan,
        shares_budget: bool = False,
        multimodal: MultimodalProcessor | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        self.plan, self._shares_budget, self._multimodal = plan, shares_budget, multimodal
        self._account = process.MemoryAccount(plan.footprint.weights)
        self.max_batch = DEFAULT_BATCH
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.prefix_cache = PrefixCache()
        self.steps = self.preemptions = self.batch_failures = 0
        self._runner: ModelRunner | None = runner
        self._lock, self._stream = threading.Lock(), process.take_stream()
        self._holder: int | None = None  # The thread that has the lock.
        self._deferred: Callable[[], None] | None = None
        self._return_stream = weakref.finalize(self, process.return_stream, self._stream)
        self._steps_owed = self._chunks = 0
        self.disk = disk
        if disk:
            weakref.finalize(self, disk.writer.stop).atexit = False
            self._at_exit = partial(_close_disk_at_exit, weakref.ref(self))
            atexit.register(self._at_exit)

    @property
    def is_closed(self) -> bool:
        return self._runner is None

    @property
    def runner(self) -> ModelRunner:
        return self.require_open()

    def require_open(self) -> ModelRunner:
        process.require_unforked()
        if self._runner is None:
            raise QNextError(_CLOSED)
        return self._runner

    @property
    def memory(self) -> MemoryPlan:
        """The plan as it stands now, beside other engines and with the tower once it is loaded."""
        plan = self.plan.with_tower(self._tower_bytes)
        return plan.beside(process.held_by_engines(self._account)) if self._shares_budget else plan

    @contextmanager
    def lock(self, timeout: float = -1) -> Iterator[bool]:
        """Sole use of the model and its caches. Yields False if the `timeout` passed first."""
        process.require_unforked()
        if not self._lock.acquire(timeout=timeout):
            yield False
            return
        try:
            self._holder = threading.get_ident()
            process.clean_up_at_thread_exit()
            with mx.stream(self._stream):
                yield True
        except KeyboardInterrupt:
            self.prefix_cache.rebuild_totals()
            raise
        finally:
            try:
                self._account.held = self._held_bytes() if self._runner else 0
            finally:  # An interrupt may land in the line above.
                self._holder = None
                deferred, self._deferred = self._deferred, None
                self._lock.release()
            if deferred:
                deferred()

    def adopt_thread(self) -> None:
        """For a thread that serves only this engine. MLX would make it a stream, and leak that."""
        mx.set_default_stream(self._stream)

    def defer(self, call: Callable[[], None]) -> bool:
        """True if this thread has the lock, as in a signal handler. `call` follows its release."""
        if is_holder := self._holder == threading.get_ident():
            self._deferred = call
        return is_holder

    def submit(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def step(self) -> bool:
        """Run one chunk of a prefill, or one decode step. False if there was nothing to do."""
        self.sweep()
        self._admit()
        self._preempt()
        active = [sequence for sequence in self.running if sequence.is_wanted()]
        decoding = [sequence for sequence in active if sequence.is_decoding]
        prefilling = [sequence for sequence in active if not sequence.is_decoding]
        try:
            if prefilling and (self._steps_owed <= 0 or not decoding):
                self._prefill(prefilling, is_shared=len(active) > 1)
            elif decoding:
                self._steps_owed, self.steps = self._steps_owed - 1, self.steps + 1
                self._decode(decoding)
        finally:
            self.sweep()
            if active and self.disk:
                self.disk.writer.note_busy()
        return bool(active)

    def sweep(self) -> None:
        """Release the sequences that have ended. After `close`, that is all of them."""
        for sequence in [*self.running, *self.waiting.copy()]:
            if self.is_closed:
                sequence.end(QNextError(_CLOSED))
            if sequence.ended:
                self._release(sequence)

    def close(self) -> None:
        if self._runner:
            self._runner = None
            try:
                self.sweep()
                self._close_disk()
            finally:  # Saving takes long enough to be interrupted.
                self.prefix_cache.clear()
                if self._multimodal:
                    self._multimodal.loaded = None
                mx.synchronize()
                self._return_stream()

    def flush(self) -> None:
        """Write the snapshots that were waiting for an idle moment to disk."""
        if self.disk:
            with self.disk.writer.logging_failures():
                self.disk.flush(self.prefix_cache)

    def _close_disk(self) -> None:
        if disk := self.disk:
            atexit.unregister(self._at_exit)
            try:
                self.flush()
            finally:
                self.disk = None
                disk.writer.stop()
            disk.writer.join()

    def _save_while_idle(self) -> None:
        """Called on the writer's thread. It holds the lock only to copy, and not to write."""
        self.adopt_thread()
        with self.lock(0) as is_held:
            if is_held and (disk := self.disk) and disk.writer.is_idle:
                self.sweep()
                if not disk.save_more(self.prefix_cache):
                    disk.writer.call_when_idle(None)

    @property
    def _tower_bytes(self) -> int:
        return self._multimodal.memory() if self._multimodal and self._multimodal.loaded else 0

    def _held_bytes(self) -> float:
        """The weights and the prefix cache, and what the running sequences may come to use."""
        plan, running, tower = self.plan, self.running, self._tower_bytes
        claims = sum(plan.claim(each.length) for each in running)
        scratch = max((plan.footprint.scratch(x.length, x.chunk) for x in running), default=0)
        return plan.footprint.weights + tower + self.prefix_cache.nbytes + claims + scratch

    def _release(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        if sequence.batch:
            self.prefix_cache.recount(sequence.batch)
            if self.disk:
                self.disk.note_request(pack(sequence.tokens), sequence.turns, len(sequence.prompt))
                self.disk.writer.call_when_idle(self._save_while_idle)
        sequence.release()

    def _admit(self) -> None:
        """In the order of arrival, so that a large request is not passed over for ever."""
        for sequence in filter(lambda each: each.is_wanted(), self.waiting.copy()):
            active = sum(each.is_wanted() for each in self.running)
            is_full = active >= self.max_batch
            if active and (is_full or not self._fit([*self.running, sequence], _HEADROOM)):
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _preempt(self) -> None:
        """If replies have outgrown the memory, put the newest back in the queue."""
        while len(self.running) > 1 and not self._fit(self.running, 1):
            victim = min(reversed(self.running), key=lambda sequence: sequence.is_wanted())
            self._release(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1

    def _plan(self, sequences: list[Sequence]) -> MemoryPlan:
        """Only one prefill runs at a time, so the vision tower needs the most that any asks."""
        return self.memory.with_tower(max(each.tower_bytes for each in sequences))

    def _fit(self, sequences: list[Sequence], ahead: int) -> bool:
        contexts = [each.length + int(min(ahead, max(each.left, 0))) for each in sequences]
        return self._plan(sequences).holds(contexts, max(each.chunk for each in sequences))

    def _room(self, sequence: Sequence, chunk: int, ahead: int = 0) -> Room:
        memory, context = self._plan(self.running), sequence.length + ahead
        others = sum(memory.claim(each.length) for each in self.running if each is not sequence)
        drafts = sequence.max_drafts if self.runner.speculator else 0
        verifying = memory.spare(context, 1) - drafts * memory.footprint.per_draft
        return Room(memory, min(memory.spare(context, chunk), verifying) - others)

    def _prefill(self, prefilling: list[Sequence], is_shared: bool) -> None:
        # The oldest and the shortest alternate, so that neither kind waits for all of the other.
        self._chunks += 1
        shortest = min(prefilling, key=lambda each: each.length - each.computed)
        sequence = prefilling[0] if self._chunks % 2 else shortest
        self._steps_owed = 0
        with failing(sequence):
            if not sequence.is_complete:
                most = _SHARED_CHUNK if is_shared else sequence.chunk
                last = self._run_chunk(sequence, most) if sequence.batch else self._resume(sequence)
                sequence.report_progress()
                if last is not None:
                    self.runner.start_decoding(sequence, last)
            if sequence.is_complete:
                self._finish(sequence)

    def _resume(self, sequence: Sequence) -> mx.array | None:
        """Start from the prefix cache. Returns the last hidden state if it had the whole prompt."""
        tokens, cache = pack(sequence.tokens), self.prefix_cache
        if self.disk and (sequence.reply or not sequence.scores_prompt):
            self._read_from_disk(self.disk, sequence, tokens)
        sequence.stamp, found = cache.touch(tokens, sequence.turns), cache.longest(tokens)
        if not sequence.reply:
            found = None if sequence.scores_prompt else found  # It has no logits for its tokens.
            sequence.outputs.prompt_logprobs = []
            sequence.outputs.cached_tokens = found.length if found else 0
        room, total = self._room(sequence, sequence.chunk), sequence.length + 1
        sequence.cache = cache.resume(found, total, room) if found else self.runner.new_cache(total)
        cache.make_room(room, sequence.cache)
        return found.hidden_state if found and found.prefix == tokens else None

    def _read_from_disk(self, disk: DiskCache, sequence: Sequence, tokens: bytes) -> None:
        """Bring the disk's snapshot into the prefix cache, if that has none nearly as long."""

        def new_cache() -> Any:
            spare = self._room(sequence, sequence.chunk).spare
            self.prefix_cache.evict(math.inf, spare - self.plan.footprint.fixed_state)
            return self.runner.new_cache(sequence.length + 1)

        cached = getattr(self.prefix_cache.longest(tokens), "length", 0)
        if snapshot := disk.read(tokens, cached, new_cache):
            self.prefix_cache.insert(snapshot)

    def _run_chunk(self, sequence: Sequence, most: int) -> mx.array | None:
        """Every chunk leaves a snapshot, so a prefill that is cancelled can go on from there."""
        start, turns = sequence.computed, sequence.turns
        # The snapshots inside a pass exist at once, so their room is made before it.
        room, size = self._room(sequence, sequence.chunk), self.plan.footprint.fixed_state
        inside = sum(start < turn < min(start + most, sequence.length) for turn in turns)
        inside = int(min(inside, max(room.spare, 0) / max(size, 1)))
        if inside:
            room = replace(room, spare=room.spare - inside * size)
            self.prefix_cache.make_room(room, sequence.cache)
        at_turns, hidden_state = self.runner.prefill(sequence, most, inside)
        self._steps_owed = -((start - sequence.computed) // _TOKENS_PER_STEP)
        if start not in turns:
            self.prefix_cache.demote(pack(sequence.tokens[:start]), sequence.stamp)
        is_tail = hidden_state is not None and turns and sequence.computed > turns[-1]
        for cache in at_turns:
            prefix = pack(sequence.tokens[: cache.lengths[0]])
            self._insert(Snapshot(prefix, cache, Kind.KEY, None, sequence.stamp))
        self._snapshot(sequence, Kind.TAIL if is_tail else Kind.KEY, sequence.chunk, hidden_state)
        return hidden_state

    def _snapshot(
        self, sequence: Sequence, kind: Kind, chunk: int, hidden_state: mx.array | None = None
    ) -> None:
        prefix, cache = pack(sequence.tokens[: sequence.computed]), sequence.cache
        self._insert(Snapshot(prefix, cache, kind, hidden_state, sequence.stamp))
        self.prefix_cache.make_room(self._room(sequence, chunk), cache)

    def _insert(self, snapshot: Snapshot) -> None:
        self.prefix_cache.insert(snapshot)
        if self.disk and snapshot.kind == Kind.KEY:
            with self.disk.writer.logging_failures():
                self.disk.save_segments(snapshot)

    def _decode(self, decoding: list[Sequence]) -> None:
        periods = [len(sequence.reply) // UPKEEP_EVERY for sequence in decoding]
        stepping = [sequence for sequence in decoding if sequence.left > 1]
        if not (len(stepping) > 1 and self.runner.model.batches and self._step(stepping)):
            for sequence in stepping:
                self._step([sequence])
        for sequence, period in zip(decoding, periods, strict=True):
            with failing(sequence):
                if sequence.ended:
                    continue
                if sequence not in stepping:  # A reply's last token needs no pass.
                    sequence.append(sequence.peek())
                if sequence.is_complete:
                    self._finish(sequence)
                elif len(sequence.reply) // UPKEEP_EVERY > period:
                    self._upkeep(sequence)

    def _step(self, sequences: list[Sequence]) -> bool:
        """False if a batch could not be built. Run one by one, only the faulty sequence fails."""
        with failing(*sequences):
            try:
                step = self.runner.build(sequences)
            except Exception as error:
                if len(sequences) == 1:
                    raise
                self.batch_failures += 1
                if self.batch_failures.bit_count() == 1:  # The 1st, 2nd, 4th, 8th and so on.
                    message = "Batched step failure %d (%s). Its sequences run one at a time."
                    _log.warning(message, self.batch_failures, first_line(error))
                return False
            self.runner.run(step)
        return True

    def _upkeep(self, sequence: Sequence) -> None:
        cache = sequence.cache
        mx.eval(cache.arrays())  # A drafter's entries may be read by nothing else.
        self.prefix_cache.make_room(self._room(sequence, 1, ahead=UPKEEP_EVERY), cache)
        mx.clear_cache()  # The allocator keeps buffers that the context has outgrown.

    def _finish(self, sequence: Sequence) -> None:
        last = sequence.outputs.finish()
        if sequence.computed > len(sequence.prompt):
            # This snapshot serves the next turn, if the template leaves the reply as it was.
            sequence.cache = sequence.cache.compact()
            mx.eval(sequence.cache.arrays())
            self._snapshot(sequence, Kind.TAIL, chunk=1)
        sequence.end(last)
        if self.runner.speculator and len(self.running) == 1:
            self.runner.speculator.policy.save()


def _close_disk_at_exit(reference: weakref.ref[Scheduler]) -> None:
    """A program need not close its engine for its prompts to be saved."""
    if (scheduler := reference()) and not process.is_forked():
        with scheduler.lock(_EXIT_SECONDS) as is_held:
            if is_held:
                scheduler._close_disk()
