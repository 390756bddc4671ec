"""An array that other threads fill in place, while the GPU is not reading that part of it."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable

import mlx.core as mx

from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.cuda import run_on_cuda
from mlx_qnext.kernels.launch import Launch
from mlx_qnext.kernels.runners import gpu_backend

Write = Callable[[memoryview], object]


class Arena:
    """A Mac's GPU shares the host's memory, so a file is read straight into the array."""

    def __init__(self, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        self._bytes = mx.zeros((shape[0], math.prod(shape[1:]) * dtype.size), mx.uint8)
        mx.eval(self._bytes)
        self.array = self._bytes.view(dtype).reshape(shape)
        mx.eval(self.array)
        self._window = None if gpu_backend() == "cuda" else memoryview(self._bytes).cast("B")  # type: ignore[arg-type]
        self._address = 0 if self._window else _device_address(self._bytes)
        self._check()

    def fill(self, offset: int, size: int, write: Write, staging: "Staging") -> None:
        """`write` gets the place for `size` bytes. It does no MLX work."""
        if self._window:
            write(self._window[offset : offset + size])
        else:
            staging.send(self._address + offset, size, write)

    def _check(self) -> None:
        size = self.array.itemsize
        self.fill(self._bytes.size - size, size, copying(b"\x01" * size), Staging())
        if not (self.array[-1].flatten()[-1:].view(mx.uint8) == 1).all():
            raise QNextError(
                "This MLX does not let arrays be filled in place. Use a larger budget."
            )


class Staging(threading.local):
    """On CUDA, each thread's pinned buffer, from which the card copies."""

    buffer: memoryview = memoryview(b"")
    pointer = 0

    def send(self, address: int, size: int, write: Write) -> None:
        from cuda.bindings import runtime

        if len(self.buffer) < size:
            (self.pointer,) = _checked(runtime.cudaMallocHost(size))
            memory = (ctypes.c_ubyte * size).from_address(self.pointer)
            weakref.finalize(memory, runtime.cudaFreeHost, self.pointer)
            self.buffer = memoryview(memory).cast("B")
        write(self.buffer[:size])
        to_device = runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        _checked(runtime.cudaMemcpy(address, self.pointer, size, to_device))


def copying(data: bytes | memoryview) -> Write:
    return lambda place: place.__setitem__(slice(None), data)


def _device_address(array: mx.array) -> int:
    """Asking on the host would move the array there."""
    source, one = "*(const void**)at = x;", (1, 1, 1)
    launch = Launch("address", source, "", {"x": array}, {"at": ((2,), mx.uint32)}, {}, one, one)
    return int(run_on_cuda(launch)[0].view(mx.uint64))


def _checked(result: tuple) -> tuple:
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0]!r}")
    return result[1:]
