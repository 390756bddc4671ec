"""The thread that writes the prefix cache to disk, and that notices when the engine is idle."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlx_qnext.engine.disk_store import DiskStore
from mlx_qnext.errors import first_line

IDLE_SECONDS = 2.0
_RETRY_SECONDS = 0.05  # Between idle calls, if the last gave it nothing to write.
_BACKOFF_SECONDS = 60
_EXPIRY_SECONDS = 3600  # Between looks for expired files, while nothing else happens.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    work: Callable[[], None]
    name: str  # Of the file that it writes, if any.
    nbytes: int  # The memory that it holds until then.


class DiskWriter:
    """Runs jobs in order. A job holds finished bytes, never a lazy array or a live KV buffer.

    Once the engine has been idle for a while, and the jobs are done, it calls the function given to
    `call_when_idle` again and again, until that is replaced by None.
    """

    def __init__(self, store: DiskStore) -> None:
        self.failures, self._last_failure = 0, -math.inf
        self._when_idle: Callable[[], None] | None = None
        self._store, self._jobs = store, deque[_Job]()
        self._changed = threading.Condition()
        self._last_busy, self._is_stopped = 0.0, False
        self._thread = threading.Thread(target=self._run, name="disk writer", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._last_busy >= IDLE_SECONDS

    @property
    def is_failing(self) -> bool:
        return time.monotonic() - self._last_failure < _BACKOFF_SECONDS

    @property
    def queued_bytes(self) -> int:
        with self._changed:
            return sum(job.nbytes for job in self._jobs)

    def queued_names(self) -> set[str]:
        with self._changed:
            return {job.name for job in self._jobs if job.name}

    def note_busy(self) -> None:
        self._last_busy = time.monotonic()

    def submit(self, work: Callable[[], None], name: str = "", nbytes: int = 0) -> None:
        with self._changed:
            if not self._is_stopped:
                self._jobs.append(_Job(work, name, nbytes))
            self._changed.notify_all()

    def call_when_idle(self, call: Callable[[], None] | None) -> None:
        with self._changed:
            self._when_idle = call
            self._changed.notify_all()

    def wait(self) -> None:
        """Block until every job is done."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def stop(self) -> None:
        """The thread ends after the jobs that it has."""
        with self._changed:
            self._when_idle, self._is_stopped = None, True
            self._changed.notify_all()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    @contextmanager
    def logging_failures(self) -> Iterator[None]:
        """A failure to save costs only a later prefill, so it is logged and not raised."""
        try:
            yield
        except Exception as error:
            self.failures, self._last_failure = self.failures + 1, time.monotonic()
            if self.failures.bit_count() == 1:  # The 1st, 2nd, 4th, 8th and so on.
                reason = getattr(error, "strerror", None) or first_line(error)
                message = "A prompt was not saved in %s (%s). Replies are not affected."
                _log.warning(message, self._store.folder, reason)

    def _run(self) -> None:
        while work := self._next():
            with self.logging_failures():
                work()
            with self._changed:
                if self._jobs and self._jobs[0].work is work:
                    self._jobs.popleft()
                    self._changed.notify_all()
                elif not self._jobs and not self._is_stopped:
                    self._changed.wait(_RETRY_SECONDS)
            del work  # It may hold the engine, or a segment's memory.

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not (self._jobs or self._is_stopped):
                if self._when_idle is None:
                    if not self._changed.wait(_EXPIRY_SECONDS):
                        return self._store.trim
                elif self.is_idle:
                    return self._when_idle
                else:
                    self._changed.wait(self._last_busy + IDLE_SECONDS - time.monotonic())
            return self._jobs[0].work if self._jobs else None
