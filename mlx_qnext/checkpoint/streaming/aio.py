"""Reads on glibc's own threads, which never wait for Python's lock. For 64-bit Linux."""

import ctypes
import errno
import os
import struct
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse, islice

from mlx_qnext.checkpoint.streaming.readers import Read, WeightFile

_LANES = 6  # More take longer to wake than they save.
_LIO_NOWAIT, _SIGEV_NONE, _RWF_NOWAIT = 1, 1, 8
# struct aiocb: the descriptor, the buffer, its size, how to notify, and the offset.
_FIELDS = struct.Struct("i12xPN12xi80xq32x")
_Request = ctypes.c_char * _FIELDS.size
_POLLS = 2000  # Bytes in the page cache come sooner than a sleeping thread would wake.


class _Batch:
    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc = libc
        self._descriptors: dict[tuple[WeightFile, int], int] = {}
        self.requests: list[tuple[ctypes.Array, Read]] = []  # glibc keeps neither alive.

    def start(self, reads: Iterable[Read]) -> None:
        """Together: with a call for each, the woken threads would contend for glibc's lock."""
        first = len(self.requests)
        for n, read in enumerate(reads, first):
            file, offset, into = read
            # glibc takes one descriptor's requests one at a time.
            if (lane := (file, n % _LANES)) not in self._descriptors:
                self._descriptors[lane] = _duplicate(file)
            address = ctypes.addressof(ctypes.c_char.from_buffer(into))
            request, descriptor = _Request(), self._descriptors[lane]
            _FIELDS.pack_into(request, 0, descriptor, address, len(into), _SIGEV_NONE, offset)
            self.requests.append((request, read))
        if each := [ctypes.addressof(request) for request, _ in self.requests[first:]]:
            self._libc.lio_listio(_LIO_NOWAIT, struct.pack(f"{len(each)}P", *each), len(each), None)

    def wait(self) -> None:
        error, polls = self._libc.aio_error, _POLLS
        for request, _ in self.requests:
            while error(request) == errno.EINPROGRESS:
                if (polls := polls - 1) < 0:
                    self._libc.aio_suspend(struct.pack("P", ctypes.addressof(request)), 1, None)
        while self._descriptors:
            (file, _), descriptor = self._descriptors.popitem()
            if descriptor != file.descriptor:
                os.close(descriptor)


class AioReaders:
    """As `Readers`, but the caller makes the small reads itself where that needs no disk."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.aio_return.restype = ctypes.c_ssize_t
        self._started: list[_Batch] = []
        weakref.finalize(self, _settle, self._started)

    @staticmethod
    def is_available() -> bool:
        return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "lio_listio")

    @contextmanager
    def reading(self, reads: Iterable[Read], large: int) -> Iterator[None]:
        self._started.append(batch := _Batch(self._libc))
        try:
            batch.start(islice(rest := iter(reads), large))
            batch.start(filterfalse(_from_page_cache, rest))
            yield
        finally:
            self.settle()
        for request, (file, offset, into) in batch.requests:
            if self._libc.aio_return(request) != len(into):
                file.read(offset, into)  # To finish it, or to name the fault.

    def settle(self) -> None:
        _settle(self._started)


def _from_page_cache(read: Read) -> bool:
    """Whether it was all there. Handing a small read to a thread takes as long as making it."""
    file, offset, into = read
    try:
        return os.preadv(file.descriptor, [into], offset, _RWF_NOWAIT) == len(into)
    except (OSError, NotImplementedError):  # A Python built without preadv2 takes no flags.
        return False


def _settle(started: list[_Batch]) -> None:
    while started:
        started[-1].wait()
        started.pop()


def _duplicate(file: WeightFile) -> int:
    try:
        return os.dup(file.descriptor)
    except OSError:  # With none to spare it is only slower.
        return file.descriptor
