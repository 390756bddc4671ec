"""Compiles a function for each shape that comes a second time."""

from collections.abc import Callable
from typing import Generic, TypeVar

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import MAX_BLOCK
from mlx_qnext.kernels.runners import gpu_backend

Result = TypeVar("Result")


def compiles(kernels: Kernels) -> bool:
    return bool(kernels.runner and gpu_backend())


class Traced(Generic[Result]):
    """For a function of arrays [B, T, ...]. Its first call of a shape checks the kernels in it."""

    def __init__(self, function: Callable[..., Result], kernels: Kernels) -> None:
        self._function = function
        self._compiled = mx.compile(function) if compiles(kernels) else function
        self._seen: set[tuple[int, ...]] = set()

    def __call__(self, *arrays: mx.array) -> Result:
        if (shape := arrays[0].shape) in self._seen:
            return self._compiled(*arrays)
        result = self._function(*arrays)
        if shape[1] <= MAX_BLOCK:
            self._seen.add(shape)
        return result
