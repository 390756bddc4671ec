"""`mx.compile` for functions that run kernels, in a process with several threads."""

from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from typing import Any

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels


class Compiled:
    """A pure function of arrays and of constants, such as numbers and strings.

    Checking a kernel evaluates arrays, which a trace forbids. So the first call with each `key`
    runs uncompiled, and the key must differ wherever the kernel variants may.
    """

    def __init__(self, kernels: Kernels, function: Callable[..., Any]) -> None:
        self._kernels, self._function = kernels, function
        self._checked: set[Hashable] = set()
        self._by_thread: dict[int, Callable[..., Any]] = {}

    def __call__(self, key: Hashable, *arguments: Any) -> Any:
        if key in self._checked:
            return self.traced(*arguments)
        kernels, skipped_checks = self._kernels, self._kernels.skipped_checks
        result = self._function(*arguments)
        if kernels.compiles and kernels.skipped_checks == skipped_checks:
            self._checked.add(key)
        return result

    def traced(self, *arguments: Any) -> Any:
        """For a caller that knows the kernels to be checked."""
        # MLX keeps traces by thread, and erases a function's only from the last thread that called
        # it, so a function that threads shared would leave its weights in memory.
        if (thread := get_ident()) not in self._by_thread:
            self._by_thread[thread] = mx.compile(partial(self._function))
        return self._by_thread[thread](*arguments)
