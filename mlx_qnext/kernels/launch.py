"""One call of a Metal kernel, described so that Metal, CUDA or a test's emulator can run it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Generic, NamedTuple, ParamSpec

import mlx.core as mx

SIMD_WIDTH = 32
# Metal's limit is per pipeline and falls with register use; 256 leaves room on an M1.
MAX_THREADS = 256
MAX_SEQUENCES = 16  # With a buffer each, in one launch. Metal binds at most 31 buffers.

Triple = tuple[int, int, int]


def kernel_folder() -> Path:
    """`metal_kernels/`: inside the package, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    installed = package / "metal_kernels"
    return installed if installed.is_dir() else package.parent / "metal_kernels"


@cache
def metal_source(name: str) -> str:
    return (kernel_folder() / f"{name}.metal").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    """The arguments of `mx.fast.metal_kernel` and of one call to it. `grid` counts threads.

    `numbers` are sizes that change from call to call, which the kernel reads under that name.
    `checks` compare with the reference's those outputs that are rounded more than once.
    """

    name: str
    source: str
    header: str
    inputs: dict[str, mx.array]
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]
    template: dict[str, int | bool | mx.Dtype]
    grid: Triple
    threadgroup: Triple
    numbers: Sequence[int] = ()
    checks: dict[str, Callable[[mx.array, mx.array], bool]] = field(default_factory=dict)

    @property
    def buffers(self) -> dict[str, mx.array]:
        """The inputs as Metal takes them."""
        numbers = {"numbers": mx.array(list(self.numbers), mx.uint32)} if self.numbers else {}
        return self.inputs | numbers

    @property
    def variant(self) -> Hashable:
        """What Metal compiles separately. Inputs of under 8 elements change address space."""
        inputs = tuple([(x.dtype, x.size < 8) for x in self.inputs.values()])
        return self.name, self.header, tuple(self.template.values()), inputs


Runner = Callable[[Launch], list[mx.array]]
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Operation(Generic[Arguments]):
    """A kernel and its plain-MLX reference. Both compute in float32 and round once, at the end."""

    name: str
    reference: Callable[Arguments, Sequence[mx.array]]
    launch: Callable[Arguments, Launch]


class Threads(NamedTuple):
    grid: Triple
    threadgroup: Triple


def group_per_row(rows: int, size: int = MAX_THREADS) -> Threads:
    return Threads((size * rows, 1, 1), (size, 1, 1))


def thread_per_element(rows: int, width: int) -> Threads:
    """Group x is the row; group y and the thread make the column, which may pass `width`."""
    return Threads((MAX_THREADS * rows, math.ceil(width / MAX_THREADS), 1), (MAX_THREADS, 1, 1))


def simd_group_per_head(rows: int, heads: int) -> Threads:
    """Group x is the row and thread y the head."""
    together = math.gcd(heads, MAX_THREADS // SIMD_WIDTH)
    return Threads((SIMD_WIDTH * rows, heads, 1), (SIMD_WIDTH, together, 1))


def launch_of(
    name: str,
    threads: Threads,
    inputs: dict[str, mx.array],
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]],
    template: dict[str, int | bool | mx.Dtype],
    helpers: tuple[str, ...] = (),
    **floats: float,
) -> Launch:
    """A launch of one of our kernels. `floats` become macros: a template cannot take them.

    `helpers` names the sources that it needs besides `common`.
    """
    header = metal_header(*helpers, **floats)
    return Launch(name, metal_source(name), header, inputs, outputs, template, *threads)


@cache
def metal_header(*helpers: str, **floats: float) -> str:
    macros = "".join(f"#define {macro} {value:.9e}f\n" for macro, value in floats.items())
    return macros + "".join(map(metal_source, ("common", *helpers)))


def buffer_slots(buffers: Sequence[mx.array]) -> dict[str, mx.array]:
    """Each sequence's buffer as an input. Several are padded to the most, to make one variant."""
    spare = 0 if len(buffers) == 1 else MAX_SEQUENCES - len(buffers)
    return {f"slot{n}": x for n, x in enumerate([*buffers, *[buffers[0]] * spare])}


@cache
def slots_header(slots: int, macros: str = "", **floats: float) -> str:
    """The header of a kernel that reads `buffer_slots` through `BUFFER_OF(row)`."""
    choices = "".join(f"row == {n} ? slot{n} : " for n in range(1, slots))
    return f"#define BUFFER_OF(row) ({choices}slot0)\n{macros}{metal_header(**floats)}"
