"""Arrays that the host fills in place, while the GPU is not reading that part of them."""

import math
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_qnext.errors import QNextError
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
        """No window may be open."""
        arena = Arena(shape, dtype)
        self._add(arena)
        self.window(arena, arena.bytes.size - dtype.size, dtype.size)[:] = b"\x01" * dtype.size
        self.commit()
        if not (arena.array[-1].flatten()[-1:].view(mx.uint8) == 1).all():
            raise QNextError("This MLX does not let arrays be filled in place. Use more memory.")
        return arena

    def to_host(
        self, indices: mx.array, earlier: mx.array | None, meanwhile: Callable[[], object]
    ) -> np.ndarray:
        """The values of uint32 `indices`, once `earlier` too is done."""
        mx.async_eval(indices, earlier)
        meanwhile()
        mx.eval(indices, earlier)
        return np.array(indices)

    def window(self, arena: Arena, offset: int, size: int) -> memoryview:
        """Any thread may write to it. Work that is submitted after `commit` sees those bytes."""
        return self._memory[arena][offset : offset + size]

    def commit(self) -> None:
        pass

    def abandon(self) -> None:
        """The open windows' parts of their arenas may then hold anything."""

    def _add(self, arena: Arena) -> None:
        self._memory[arena] = memoryview(arena.bytes).cast("B")  # type: ignore[arg-type]


def make_filler(most: int) -> Filler:
    """For windows of up to `most` bytes in all, between commits."""
    if gpu_backend() != "cuda":
        return Filler()
    from mlx_qnext.kernels.cuda_arena import CudaFiller

    return CudaFiller(most)
