"""Everything that depends on the chip: which one it is, and how MLX 0.32.5 behaves on it."""

import os
import platform
import re
from dataclasses import dataclass

import mlx.core as mx

_BUFFER_LIMIT = "MLX_MAX_MB_PER_BUFFER"
_GATED_DELTA_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


@dataclass(frozen=True)
class Chip:
    """`backend` is `"metal"`, `"cuda"` or `"cpu"`.

    On a Mac, `architecture` is like `applegpu_g16s`: the GPU's generation, then its size, which is
    p for a phone's chip, g for a base chip, s for a larger one and d for an Ultra.
    """

    backend: str = "cpu"
    name: str = ""
    architecture: str = ""
    macos: tuple[int, ...] = ()

    @property
    def generation(self) -> int:
        """1 for the M1, 2 for the M2 and so on. 0 for anything else, a virtual machine included.

        A phone's chip is numbered one higher, so the MacBook Neo's A18 Pro, g17p, counts as an M4.
        """
        found = re.fullmatch(r"applegpu_g(\d+)([a-z])", self.architecture)
        return int(found[1]) - (13 if found[2] == "p" else 12) if found else 0

    @property
    def emulates_bfloat16(self) -> bool:
        return self.generation in (1, 2)

    @property
    def fewest_rows_for_tiles(self) -> int:
        """A SIMD-group matrix costs as much for one row as for eight, so fewer are not timed."""
        return 3 if self.backend == "metal" else 2

    @property
    def registers(self) -> int:
        """The most that a thread can use before it spills to memory."""
        return 255 if self.backend == "cuda" else 128

    @property
    def bytes_to_time(self) -> int:
        """Weights enough to outlast the GPU's cache and a launch's delay."""
        return 2**28 if self.architecture.endswith(("p", "g")) else 2**30

    @property
    def has_tensor_units(self) -> bool:
        return self.generation >= 5 and self.macos >= (26, 2)

    def fuses_gated_delta(self, key_heads: int, value_heads: int, *head_sizes: int) -> bool:
        """Whether `mx.fast.gated_delta_update` is one kernel, and not a loop over the tokens."""
        is_served = (key_heads, value_heads) in _GATED_DELTA_HEADS and {*head_sizes} == {128}
        return is_served and self.backend != "cpu"

    @property
    def step_settings(self) -> dict[str, int]:
        """MLX's settings for decode steps. A variable that the user has set is left as it is.

        Metal's command buffer is committed once its inputs pass about 50 million elements, and a
        stack of experts counts in full. Without that limit, only the count of operations ends a
        buffer. A prefill needs the limit, because its temporaries live as long as their buffer.
        """
        is_ours = self.backend == "metal" and _BUFFER_LIMIT not in os.environ
        return {_BUFFER_LIMIT: 2**20} if is_ours else {}

    @property
    def threadgroups(self) -> int:
        """How many small threadgroups fill the GPU."""
        if self.backend == "metal":
            return {"s": 384, "d": 768}.get(self.architecture[-1:], 192)
        return 384 if self.backend == "cuda" else 1

    def short_attention_tokens(self, group: int, earlier: int) -> int:
        """The most tokens that MLX's kernels for short queries take, after `earlier` keys."""
        has_split_kv = self.backend == "metal" and earlier >= 128
        return min(max((128 if has_split_kv else 32) // group, 1), 8)

    def fuses_attention(
        self, dim: int, dtype: mx.Dtype, heads: int, tokens: int, earlier: int
    ) -> bool:
        """Whether MLX is known to build no scores for a prefill, after `earlier` keys."""
        if self.backend != "metal":
            return False
        if dim != 256 or dtype == mx.float32:
            return dim in (64, 80, 128)
        if self.has_tensor_units:
            return tokens >= (512 if heads >= 8 else 1024)
        return tokens >= 2048 and not earlier

    def can_force_fused_attention(self, dim: int, dtype: mx.Dtype) -> bool:
        """Whether MLX has a fused kernel that it passes over for most of a prefill."""
        is_slow_path = dim == 256 and dtype != mx.float32 and not self.has_tensor_units
        return self.backend == "metal" and is_slow_path

    @property
    def fused_scores(self) -> int:
        """The scores in one fused call that take the smallest GPU some tenths of a second."""
        return 2**31 if self.has_tensor_units else 2**29


def this_chip() -> Chip:
    """The chip that MLX's default device is on."""
    if mx.default_device().type != mx.DeviceType.gpu:
        return Chip("cpu", platform.machine())
    info = mx.device_info()
    return Chip(
        "metal" if mx.metal.is_available() else "cuda",
        str(info["device_name"]),
        str(info["architecture"]),
        tuple(map(int, re.findall(r"\d+", platform.mac_ver()[0]))),
    )
