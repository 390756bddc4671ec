"""Chooses between a kernel and its reference, and lets no kernel variant run unchecked."""

import warnings
from collections.abc import Hashable, Sequence

import mlx.core as mx

from mlx_qnext.kernels.autotune import Autotuner, tuning_file
from mlx_qnext.kernels.backend import gpu_runner
from mlx_qnext.kernels.chip import Chip, this_chip
from mlx_qnext.kernels.launch import Arguments, Launch, Operation, Runner


class KernelFallbackWarning(UserWarning):
    """A kernel was replaced by its reference. Results stay right, and come more slowly."""


class Kernels:
    """Runs operations through `runner`, or as their references if there is none.

    A variant's first call evaluates both and compares them, so that call must not be traced.
    `compiles` says whether the code around the kernels goes through `mx.compile`.
    """

    def __init__(
        self,
        runner: Runner | None,
        compiles: bool = False,
        chip: Chip | None = None,
        tuner: Autotuner | None = None,
    ) -> None:
        self.runner, self.compiles = runner, compiles
        self.chip, self.tuner = chip or this_chip(), tuner or Autotuner()
        self.skipped_checks = 0  # Calls whose reference gave nothing finite to compare with.
        self.verified: dict[Hashable, str] = {}  # Variant to the name of its operation.
        self.fallbacks: dict[str, str] = {}  # Name of an operation to the reason.

    def run(
        self, operation: Operation[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Sequence[mx.array]:
        if self.runner is None or operation.name in self.fallbacks:
            return operation.reference(*args, **kwargs)
        try:
            launch = operation.launch(*args, **kwargs)
        except ValueError as unsupported:
            self._fall_back(operation.name, str(unsupported))
            return operation.reference(*args, **kwargs)
        if launch.variant in self.verified:
            return self.runner(launch)

        expected = operation.reference(*args, **kwargs)
        # Evaluated first, so that a fault elsewhere in the graph is not blamed on the kernel.
        mx.eval(expected, launch.inputs)
        if not all(mx.isfinite(output).any() for output in expected):
            self.skipped_checks += 1
            return expected
        try:
            actual = self.runner(launch)
            mx.eval(actual)
        except (RuntimeError, ValueError) as failure:
            self._fall_back(operation.name, f"it failed to build: {failure}")
            return expected
        if (output := first_disagreement(launch, actual, expected)) is not None:
            self._fall_back(operation.name, f"its output `{output}` disagrees with the reference")
            return expected
        self.verified[launch.variant] = operation.name
        return actual

    def _fall_back(self, name: str, reason: str) -> None:
        self.fallbacks[name] = reason
        warnings.warn(
            f"The {name} kernel is replaced by its slower reference, because "
            f"{reason.splitlines()[0].rstrip('.')}. `mlx-qnext doctor` has the details.",
            KernelFallbackWarning,
            stacklevel=2,
        )


def make_kernels(use_ours: bool = True) -> Kernels:
    """Our kernels and compilation on a GPU. Anywhere else, or if not wanted, the references."""
    runner, chip = gpu_runner() if use_ours else None, this_chip()
    tuner = Autotuner(tuning_file(chip) if runner else None)
    return Kernels(runner, runner is not None, chip, tuner)


def first_disagreement(
    launch: Launch, actual: Sequence[mx.array], expected: Sequence[mx.array]
) -> str | None:
    """The name of the first output that differs by more than rounding, if any does."""
    for name, ours, theirs in zip(launch.outputs, actual, expected, strict=True):
        agree = launch.checks.get(name, _agree)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not agree(ours, theirs):
            return name
    return None


def _agree(ours: mx.array, theirs: mx.array) -> bool:
    if not mx.issubdtype(theirs.dtype, mx.floating):
        return bool(mx.array_equal(ours, theirs))
    last_place = mx.finfo(theirs.dtype).eps
    ours, theirs = ours.astype(mx.float32), theirs.astype(mx.float32)
    finite = mx.abs(theirs) < mx.inf
    size = mx.where(finite, mx.abs(theirs), 0)
    # One rounding of the output, plus float32 sums taken in another order.
    allowed = 2 * last_place * size + 1e-4 * size.max() + 1e-7
    return bool(((mx.abs(ours - theirs) <= allowed) | ~finite).all())
