"""Reads on glibc's own threads, which never wait for Python's lock. For 64-bit Linux."""

import ctypes
import errno
import os
import struct
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlx_qnext.checkpoint.streaming.readers import Read, WeightFile

_LANES = 9
_LIO_NOWAIT, _SIGEV_NONE = 1, 1
# struct aiocb: descriptor, buffer, size, how to notify, and offset. Opcode 0 reads.
_REQUEST = struct.Struct("i12xPN12xi80xq32x")
_POLLS = 500  # Bytes in the page cache come sooner than a sleeping thread would wake.


class _Batch:
    def __init__(self, libc: ctypes.CDLL, reads: Sequence[Read]) -> None:
        self._libc, self._reads = libc, reads  # They keep their memory alive.
        self._descriptors: dict[tuple[WeightFile, int], int] = {}
        self._requests = ctypes.create_string_buffer(_REQUEST.size * len(reads))
        first = ctypes.addressof(self._requests)
        self._each = range(first, first + len(self._requests), _REQUEST.size)

    def start(self) -> None:
        for n, (file, offset, into) in enumerate(self._reads):
            # glibc takes one descriptor's requests one at a time.
            if (lane := (file, n % _LANES)) not in self._descriptors:
                self._descriptors[lane] = _duplicate(file)
            address = ctypes.addressof(ctypes.c_char.from_buffer(into))
            fields = self._descriptors[lane], address, len(into), _SIGEV_NONE, offset
            _REQUEST.pack_into(self._requests, n * _REQUEST.size, *fields)
        pointers = struct.pack(f"{len(self._each)}P", *self._each)
        self._libc.lio_listio(_LIO_NOWAIT, pointers, len(self._each), None)

    def wait(self) -> None:
        error, polls = self._libc.aio_error, _POLLS
        for request in self._each:
            while error(request) == errno.EINPROGRESS:
                if (polls := polls - 1) < 0:
                    self._libc.aio_suspend(struct.pack("P", request), 1, None)
        while self._descriptors:
            (file, _), descriptor = self._descriptors.popitem()
            if descriptor != file.descriptor:
                os.close(descriptor)

    def complete(self) -> None:
        """Finish the reads that fell short or never started, or name their fault."""
        counts = map(self._libc.aio_return, self._each)
        for count, (file, offset, into) in zip(counts, self._reads, strict=True):
            if count != len(into):
                file.read(offset, into)


class AioReaders:
    """As `Readers`."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.aio_error.argtypes = libc.aio_return.argtypes = [ctypes.c_void_p]
        libc.aio_return.restype = ctypes.c_ssize_t
        self._started: list[_Batch] = []
        weakref.finalize(self, _settle, self._started)

    @staticmethod
    def is_available() -> bool:
        return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "lio_listio")

    @contextmanager
    def reading(self, reads: Sequence[Read], ways: int) -> Iterator[None]:
        self._started.append(batch := _Batch(self._libc, reads))
        try:
            batch.start()
            yield
        finally:
            self.settle()
        batch.complete()

    def settle(self) -> None:
        _settle(self._started)


def _settle(started: list[_Batch]) -> None:
    while started:
        started[-1].wait()
        started.pop()


def _duplicate(file: WeightFile) -> int:
    try:
        return os.dup(file.descriptor)
    except OSError:  # With none to spare it is only slower.
        return file.descriptor
