"""Parallel file reads. Each thread gets a batch, as one read costs less than taking the GIL."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from mlx_qnext.errors import ModelError

_THREADS = 8


class WeightFile:
    """An open weight file, which stays readable even if its folder is moved or replaced."""

    def __init__(self, path: Path) -> None:
        self._path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.data_start = 8 + int.from_bytes(os.pread(self.descriptor, 8, 0), "little")

    def read(self, offset: int, into: memoryview) -> None:
        try:
            while into and (count := os.preadv(self.descriptor, [into], offset)):
                offset, into = offset + count, into[count:]
        except OSError as error:
            reason = f"Cannot read {self._path}: {error.strerror}. Check the disk."
            raise ModelError(reason) from None
        if into:
            raise ModelError(f"{self._path} has been cut short. Convert or download it again.")


Read = tuple[WeightFile, int, memoryview]


class Batch:
    """One thread's reads, prepared so that it runs no Python between them."""

    def __init__(self, reads: Sequence[Read]) -> None:
        files, offsets, places = zip(*reads, strict=True)
        descriptors = [file.descriptor for file in files]
        self.reads, self.total, self._size = reads, 0, sum(map(len, places))
        self._counts: Iterator[int] = map(os.preadv, descriptors, zip(places), offsets)
        self._lock = threading.Lock()

    def run(self) -> None:
        """Do the reads, or wait for the thread that is doing them."""
        with self._lock:
            with suppress(OSError):  # The batch is then incomplete, which its owner checks.
                self.total += sum(self._counts)
            self._counts = iter(())

    def cancel(self) -> None:
        """Skip the reads, unless a thread has begun them."""
        self._counts = iter(())

    @property
    def is_complete(self) -> bool:
        return self.total == self._size


class Readers:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Batch | None] = SimpleQueue()
        self._started: list[Batch] = []
        for _ in range(_THREADS - 1):
            threading.Thread(target=_work, args=(self._queue,), daemon=True).start()
            weakref.finalize(self, self._queue.put, None)

    @contextmanager
    def reading(self, reads: Iterable[Read], large: int) -> Iterator[None]:
        """Read during the block, and wait at its end. At most `large` threads share the work."""
        ways = min(large, _THREADS, len(every := list(reads)))
        own, *others = batches = [Batch(every[first::ways]) for first in range(ways)]
        try:
            self._submit(others)
            own.run()
            yield
        finally:
            self.settle()
        for batch in batches:
            if not batch.is_complete:
                for file, offset, into in batch.reads:  # Retry, to finish or to report the error.
                    file.read(offset, into)

    def start(self, reads: Sequence[Read], ways: int) -> list[Batch]:
        """Read in the background, in up to `ways` threads, until `settle`."""
        self._submit(batches := [Batch(reads[n::ways]) for n in range(min(ways, len(reads)))])
        return batches

    def _submit(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._started.append(batch)  # First, so that no interrupt loses track of it.
            self._queue.put(batch)

    def settle(self) -> None:
        """Wait for every read, including any that an interrupt left running."""
        while self._started:
            self._started[-1].run()
            self._started.pop()


def _work(queue: SimpleQueue[Batch | None]) -> None:
    while batch := queue.get():
        batch.run()
        del batch  # Its memoryviews would keep their arrays alive.
