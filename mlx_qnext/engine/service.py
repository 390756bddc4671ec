"""An engine on a thread of its own, which does all of its MLX work, for a server to call."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.prefix_cache import pack
from mlx_qnext.engine.scheduler import DEFAULT_BATCH, LARGEST_BATCH
from mlx_qnext.engine.sequence import Deliver, Progress, Sequence
from mlx_qnext.errors import ModelError, NotANumberError, QNextError, first_line
from mlx_qnext.util.numbers import checked_number

DEFAULT_QUEUE = 256
_STALL_SECONDS = 300  # No step takes this long, even one that compiles its kernels.
_PROBE_SECONDS = 5  # Between tries of an engine that has failed.
_STOPPED = "The engine has stopped. Start the server again."


class BusyError(QNextError):
    """The request was not taken, and may be sent again later."""


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    evictions: int  # Preemptions, under the name of their metric.
    batch_failures: int
    steps: int
    snapshot_bytes: int
    active_bytes: int


class Service:
    """`max_queue` requests may wait, beyond the `max_batch` that run.

    `threads` lends the thread, because each new one leaves an MLX stream and its thread behind.
    """

    def __init__(
        self,
        load: Callable[[], DirectEngine],
        max_batch: int = DEFAULT_BATCH,
        max_queue: int = DEFAULT_QUEUE,
        threads: Executor | None = None,
    ) -> None:
        self._max_batch = checked_number("max_batch", max_batch, True, 1, LARGEST_BATCH)
        self.capacity = self._max_batch + checked_number("max_queue", max_queue, True, 0, 100_000)
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._open: list[Sequence] = []
        self._closed = self._suspect = self._tainted = False
        self._not_a_number: list[Sequence] = []  # Requests that gave NaN since the last probe.
        self._fault: str | None = None
        self._busy_since: float | None = None
        self._snapshot_bytes = self._active_bytes = 0
        loaded: Future[DirectEngine] = Future()
        if threads:
            self._join: Callable[[], object] = threads.submit(self._work, load, loaded).exception
        else:
            self._thread = threading.Thread(target=self._work, args=(load, loaded), daemon=True)
            self._thread.start()
            self._join = self._thread.join
        self.engine = loaded.result()

    def submit(self, request: Sequence, deliver: Deliver, progress: Progress | None = None) -> None:
        """The callbacks run on the engine's thread. `deliver` gets each piece, or one error."""

        def watched(item: Reply | Exception) -> None:
            if isinstance(item, NotANumberError):
                self._not_a_number.append(request)
            if isinstance(item, Exception):
                self._tainted |= isinstance(item, ModelError) or not isinstance(item, QNextError)
                self._suspect = True
            deliver(item)

        with self._lock:
            self._forget_ended()
            if self._closed:
                raise BusyError(_STOPPED)
            if len(self._open) >= self.capacity:
                raise BusyError(
                    f"{len(self._open)} requests are ahead of this one. Try again soon."
                )
            self._open.append(request)
            request.open(watched, progress)
            self.engine.scheduler.submit(request)
        self._wake.set()

    def fault(self) -> str | None:
        """Why the engine cannot serve now, if it cannot."""
        if self._closed:
            return self._fault or "it has stopped"
        if (since := self._busy_since) and time.monotonic() - since > _STALL_SECONDS:
            return f"one step has taken over {_STALL_SECONDS} seconds"
        return self._fault

    def stats(self) -> Stats:
        scheduler = self.engine.scheduler
        return Stats(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.preemptions,
            scheduler.batch_failures,
            scheduler.steps,
            self._snapshot_bytes,
            self._active_bytes,
        )

    def close(self) -> None:
        """Requests that are still open fail."""
        self._closed = True
        self._wake.set()
        self._join()

    def _forget_ended(self) -> None:
        self._open = [each for each in self._open if not each.ended]

    def _work(self, load: Callable[[], DirectEngine], loaded: Future[DirectEngine]) -> None:
        try:
            engine = load()
        except BaseException as error:
            return loaded.set_exception(error)
        engine.scheduler.max_batch = self._max_batch
        loaded.set_result(engine)
        try:
            while not self._closed:
                self._wake.clear()
                if not self._step(engine) and not self._closed:
                    self._wake.wait(_PROBE_SECONDS if self._fault else None)
                    self._suspect |= bool(self._fault)
        except BaseException as error:
            self._fault = f"its thread has died ({first_line(error)})"
        finally:
            with self._lock:
                self._closed = True
            for request in self._open:
                request.end(BusyError(_STOPPED))
            with engine.scheduler.lock():
                engine.scheduler.sweep()
                engine.scheduler.flush()
                mx.synchronize()

    def _step(self, engine: DirectEngine) -> bool:
        self._busy_since, scheduler = time.monotonic(), engine.scheduler
        with scheduler.lock():
            before = len(scheduler.running)
            worked = scheduler.step()
        if self._suspect:
            tainted, self._suspect, self._tainted = self._tainted, False, False
            not_a_number, self._not_a_number = self._not_a_number, []
            self._fault = _probe(engine, tainted, not_a_number)
        if not worked or len(scheduler.running) != before:
            with self._lock:
                self._forget_ended()
            self._snapshot_bytes, self._active_bytes = engine.snapshot_bytes, mx.get_active_memory()
        self._busy_since = None
        return worked


def _probe(engine: DirectEngine, tainted: bool, not_a_number: list[Sequence]) -> str | None:
    """After a failure: whether one token still runs.

    If `tainted`, the prefix cache in memory is dropped. The files on disk come from passes that
    succeeded, so they stay, except those of the `not_a_number` prompts, which may hold the NaN.
    """
    try:
        if tainted:
            engine.clear_snapshots(on_disk=False)
        with engine.scheduler.lock():
            if disk := engine.scheduler.disk:
                for request in not_a_number:
                    disk.discard(pack(request.tokens))
        engine.forward([0])
    except Exception as error:
        return f"the model does not run ({first_line(error)})"
    return None
