"""Arrays that the host fills in place, while the GPU is not reading that part of them."""

import ctypes
import math
import weakref

import mlx.core as mx

from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.cuda import run_on_cuda
from mlx_qnext.kernels.launch import Launch
from mlx_qnext.kernels.runners import gpu_backend


class Arena:
    def __init__(self, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        self.bytes = mx.zeros((shape[0], math.prod(shape[1:]) * dtype.size), mx.uint8)
        mx.eval(self.bytes)
        self.array = self.bytes.view(dtype).reshape(shape)
        mx.eval(self.array)


class Filler:
    """A Mac's GPU shares the host's memory, so a window is a part of the array itself."""

    def __init__(self) -> None:
        self._memory: dict[Arena, memoryview] = {}

    def arena(self, shape: tuple[int, ...], dtype: mx.Dtype) -> Arena:
        arena = Arena(shape, dtype)
        self._add(arena)
        self.window(arena, arena.bytes.size - dtype.size, dtype.size)[:] = b"\x01" * dtype.size
        self.commit()
        if not (arena.array[-1].flatten()[-1:].view(mx.uint8) == 1).all():
            raise QNextError("This MLX does not let arrays be filled in place. Use more memory.")
        return arena

    def window(self, arena: Arena, offset: int, size: int) -> memoryview:
        """Any thread may write to it, and the arena has those bytes after `commit`."""
        return self._memory[arena][offset : offset + size]

    def commit(self) -> None:
        pass

    def abandon(self) -> None:
        """The open windows' parts of their arenas may then hold anything."""

    def _add(self, arena: Arena) -> None:
        self._memory[arena] = memoryview(arena.bytes).cast("B")  # type: ignore[arg-type]


class _CudaFiller(Filler):
    """Windows are parts of a pinned buffer, from which the card copies."""

    def __init__(self, size: int) -> None:
        from cuda.bindings import runtime

        self._cuda, (self._pointer,) = runtime, _checked(runtime.cudaMallocHost(size))
        pinned = (ctypes.c_ubyte * size).from_address(self._pointer)
        weakref.finalize(pinned, runtime.cudaFreeHost, self._pointer)
        self._pinned, self._used = memoryview(pinned).cast("B"), 0
        self._addresses: dict[Arena, int] = {}
        self._copies: list[tuple[int, int, int]] = []

    def window(self, arena: Arena, offset: int, size: int) -> memoryview:
        start, self._used = self._used, self._used + size
        self._copies.append((self._addresses[arena] + offset, self._pointer + start, size))
        return self._pinned[start : self._used]

    def commit(self) -> None:
        cuda, copies = self._cuda, self._copies
        self.abandon()
        kind, stream = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, cuda.cudaStream_t(0)
        for target, source, size in copies:
            _checked(cuda.cudaMemcpyAsync(target, source, size, kind, stream))
        _checked(cuda.cudaStreamSynchronize(stream))

    def abandon(self) -> None:
        self._copies, self._used = [], 0

    def _add(self, arena: Arena) -> None:
        # A kernel tells the address. Asking on the host would move the array there.
        inputs, outputs, one = {"x": arena.bytes}, {"at": ((2,), mx.uint32)}, (1, 1, 1)
        launch = Launch("address", "*(const void**)at = x;", "", inputs, outputs, {}, one, one)  # type: ignore[arg-type]
        self._addresses[arena] = int(run_on_cuda(launch)[0].view(mx.uint64))


def make_filler(most: int) -> Filler:
    """For windows of up to `most` bytes in all, between commits."""
    return _CudaFiller(most) if gpu_backend() == "cuda" else Filler()


def _checked(result: tuple) -> tuple:
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0]!r}")
    return result[1:]
