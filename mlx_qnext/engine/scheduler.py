"""Continuous batching: between any two steps, requests may join, leave or be put back.

Every request that holds state is in `running`, and leaves it only through `_release`.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_qnext.engine.batch import Batch
from mlx_qnext.engine.requests import Request
from mlx_qnext.errors import QNextError

DEFAULT_BATCH, LARGEST_BATCH = 16, 64
_SHARED_CHUNK = 512  # The most prompt tokens in a pass that keeps other replies waiting.
_TOKENS_PER_STEP = 64  # So many prompt tokens earn the others another decode step.
_HEADROOM = 1024  # Tokens of reply for which there must be memory before a request joins.


class Scheduler:
    """Any thread may `submit`, or `step` inside `turn`. Only one has the turn at a time."""

    def __init__(self) -> None:
        self.max_batch = DEFAULT_BATCH
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.steps = self.evictions = 0
        self._lock = threading.Lock()
        # Unevaluated work belongs to its stream, and the default one to a single thread.
        self._stream = mx.new_thread_unsafe_stream(mx.default_device())
        self._batch: Batch | None = None
        self._steps_owed = self._reads = 0

    @contextmanager
    def turn(self, patience: float = -1) -> Iterator[bool]:
        """Sole use of the engine's state, unless that takes more than `patience` seconds."""
        if not self._lock.acquire(timeout=patience):
            yield False
            return
        try:
            with mx.stream(self._stream):
                yield True
        finally:
            self._lock.release()

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> bool:
        """One piece of a prefill, or one decode step for all. False if there was nothing to do."""
        self.sweep()
        self._admit()
        self._make_room()
        active = [request for request in self.running if request.is_wanted()]
        decoding = [request for request in active if request.run.decoder]
        reading = [request for request in active if not request.run.decoder]
        try:
            if reading and (self._steps_owed <= 0 or not decoding):
                self._read(reading, shares=len(active) > 1)
            elif decoding:
                self._steps_owed, self.steps = self._steps_owed - 1, self.steps + 1
                self._decode(decoding)
        finally:
            self.sweep()
        return bool(active)

    def sweep(self) -> None:
        """Let go of the requests that have ended."""
        for request in [request for request in self.running if request.ended]:
            self._release(request)
        for request in [request for request in self.waiting.copy() if request.ended]:
            self.waiting.remove(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        request.run.release()
        if len(self.running) < 2:
            self._batch = None

    def _admit(self) -> None:
        """In the order of arrival, so that a large request is not passed over for ever."""
        for request in filter(lambda each: each.is_wanted(), self.waiting.copy()):
            active = sum(each.is_wanted() for each in self.running)
            if active and (
                active >= self.max_batch or not _fit([*self.running, request], _HEADROOM)
            ):
                return
            self.waiting.remove(request)
            self.running.append(request)

    def _make_room(self) -> None:
        """Replies outgrow the memory. The newest goes back, and later reads its tokens again."""
        while len(self.running) > 1 and not _fit(self.running, 1):
            victim = min(reversed(self.running), key=lambda request: request.is_wanted())
            self._release(victim)
            self.waiting.appendleft(victim)
            self.evictions += 1
        claims = [request.run.memory.claim(request.run.length) for request in self.running]
        for request, claim in zip(self.running, claims, strict=True):
            request.run.elsewhere = sum(claims) - claim

    def _read(self, reading: list[Request], shares: bool) -> None:
        # The oldest and the shortest take turns, so that neither kind waits for all of the other.
        self._reads += 1
        request = reading[0] if self._reads % 2 else min(reading, key=lambda each: each.run.unread)
        with self._blaming(request):
            count = request.read(_SHARED_CHUNK if shares else request.run.chunk)
            self._steps_owed = -(-count // _TOKENS_PER_STEP)

    def _decode(self, decoding: list[Request]) -> None:
        # A reply's last token needs no pass.
        together = [r for r in decoding if r.run.left > 1 and hasattr(r.run.model, "step_rows")]
        if len(together) < 2 or not self._step_together(together):
            together, self._batch = [], None
        for request in decoding:
            if request not in together and not request.ended and request.run.decoder:
                with self._blaming(request):
                    request.take(request.run.decoder.advance())

    def _step_together(self, requests: list[Request]) -> bool:
        """False if the pass could not be built. Alone, each will show whose fault that is."""
        batch = self._batch = self._batch or Batch(requests[0].run.model)
        decoders = [request.run.decoder for request in requests if request.run.decoder]
        with self._blaming(*requests):
            try:
                rows = batch.build(decoders, [decoder.upcoming() for decoder in decoders])
            except Exception:
                return False
            for request, decoder, row in zip(requests, decoders, rows, strict=True):
                with self._blaming(request):
                    decoder.consumed(*row)
            batch.submit()
            for request, decoder, (token, *_) in zip(requests, decoders, rows, strict=True):
                with self._blaming(request):
                    request.take([] if request.ended else [decoder.produce(int(token))])
        return True

    @contextmanager
    def _blaming(self, *requests: Request) -> Iterator[None]:
        """A failure ends these requests and no others. An interrupt also reaches the caller."""
        try:
            yield
        except BaseException as error:
            interrupted = QNextError("The engine was interrupted. Ask again.")
            for request in requests:
                request.fail(error if isinstance(error, Exception) else interrupted)
            if not isinstance(error, Exception):
                raise


def _fit(requests: list[Request], ahead: int) -> bool:
    runs = [request.run for request in requests]
    contexts = [run.length + int(min(ahead, max(run.left, 0))) for run in runs]
    return runs[0].memory.holds(contexts, max(run.chunk for run in runs))
