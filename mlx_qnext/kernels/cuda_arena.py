"""Fills arenas on a card with its own memory, through pinned memory that both sides can reach.

Kernels in MLX's stream do the copying. A call to CUDA for each piece, and each wait that puts the
thread to sleep, would take longer than the bytes do.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable

import mlx.core as mx
import numpy as np
from cuda.bindings import runtime

from mlx_qnext.kernels.arena import Arena, Filler
from mlx_qnext.kernels.cuda import run_on_cuda
from mlx_qnext.kernels.launch import MAX_THREADS, Launch

_MOST_INDICES, _MOST_WINDOWS = 1023, 1024
_GROUPS_PER_WINDOW = 16
_POLLS = 20_000  # About a millisecond. A longer wait may as well sleep.

_ADDRESS = "*(const void**)out = x;"
# The mailbox's first word says that the message is whole.
_SEND = """
volatile uint* mailbox = *(uint**)address;
for (uint n = threadIdx.x; n < numbers[0]; n += blockDim.x) mailbox[n + 1] = indices[n];
__threadfence_system();
__syncthreads();
if (threadIdx.x == 0) mailbox[0] = 1;
"""
# Each of the plan's rows is a target, a source and a size.
_COPY = """
const size_t* row = *(size_t**)address + 3 * blockIdx.y;
const size_t to = row[0], from = row[1], size = row[2];
const size_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
if ((to | from | size) % 16)
  for (size_t n = first; n < size; n += step) ((char*)to)[n] = ((char*)from)[n];
else
  for (size_t n = first; n < size / 16; n += step) ((int4*)to)[n] = ((int4*)from)[n];
"""


class _Pinned:
    def __init__(self, size: int) -> None:
        (self.pointer,) = _checked(runtime.cudaMallocHost(size))
        memory = (ctypes.c_ubyte * size).from_address(self.pointer)
        weakref.finalize(memory, runtime.cudaFreeHost, self.pointer)  # It waits for the card.
        self.bytes = memoryview(memory).cast("B")
        self.address = mx.array([self.pointer], mx.uint64).view(mx.uint32) + 0  # On the card.
        mx.eval(self.address)


class CudaFiller(Filler):
    def __init__(self, size: int) -> None:
        self._staging, self._plan = _Pinned(size), _Pinned(24 * _MOST_WINDOWS)
        self._mailbox = _Pinned(4 * (1 + _MOST_INDICES))
        self._words = self._mailbox.bytes.cast("I")
        self._addresses: dict[Arena, int] = {}
        self._rows: list[int] = []
        self._used, self._is_sending = 0, False
        self._copying: mx.array | None = None
        self._send, self._copy = mx.compile(_send), mx.compile(_copy)

    def to_host(
        self, indices: mx.array, earlier: mx.array | None, meanwhile: Callable[[], object]
    ) -> np.ndarray:
        if indices.size > _MOST_INDICES:
            return super().to_host(indices, earlier, meanwhile)
        if self._is_sending:  # An interrupted message must not pass for this one.
            _checked(runtime.cudaDeviceSynchronize())
        words, self._is_sending = self._words, True
        words[0] = 0
        waited = (indices if x is None else x for x in (earlier, self._copying))
        mx.async_eval(sent := self._send(self._mailbox.address, indices, *waited))
        meanwhile()
        for _ in range(_POLLS):
            if words[0]:
                break
        else:
            mx.eval(sent)
        self._is_sending, self._copying = False, None
        return np.array(words[1 : 1 + indices.size]).reshape(indices.shape)

    def window(self, arena: Arena, offset: int, size: int) -> memoryview:
        if self._copying is not None:
            mx.eval(self._copying)
            self._copying = None
        start = self._used
        self._used += size + -size % 16
        self._rows += self._addresses[arena] + offset, self._staging.pointer + start, size
        return self._staging.bytes[start : start + size]

    def commit(self) -> None:
        if rows := self._rows:
            self.abandon()
            struct.pack_into(f"{len(rows)}Q", self._plan.bytes, 0, *rows)
            self._copying = self._copy(self._plan.address, len(rows) // 3)
            mx.async_eval(self._copying)

    def abandon(self) -> None:
        self._rows, self._used = [], 0

    def _add(self, arena: Arena) -> None:
        # A kernel tells the address. Asking on the host would move the array there.
        self._addresses[arena] = int(_run("address", _ADDRESS, {"x": arena.bytes}).view(mx.uint64))


def _send(address: mx.array, indices: mx.array, earlier: mx.array, copied: mx.array) -> mx.array:
    """The kernel does not read `earlier` and `copied`. It only waits for them."""
    inputs = {"address": address, "indices": indices, "earlier": earlier, "copied": copied}
    return _run("send", _SEND, inputs, numbers=(indices.size,))


def _copy(address: mx.array, windows: int) -> mx.array:
    return _run("copy", _COPY, {"address": address}, (_GROUPS_PER_WINDOW, windows))


def _run(
    name: str,
    source: str,
    inputs: dict[str, mx.array],
    groups: tuple[int, int] = (1, 1),
    numbers: tuple[int, ...] = (),
) -> mx.array:
    threads = (groups[0] * MAX_THREADS, groups[1], 1), (MAX_THREADS, 1, 1)
    launch = Launch(name, source, "", inputs, {"out": ((2,), mx.uint32)}, {}, *threads, numbers)
    return run_on_cuda(launch)[0]


def _checked(result: tuple) -> tuple:
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0]!r}")
    return result[1:]
