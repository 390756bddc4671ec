"""Everything that depends on the chip: which one it is, and how MLX 0.32.5 behaves on it."""

import platform
import re
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Chip:
    """`backend` is `"metal"`, `"cuda"` or `"cpu"`.

    On a Mac, `architecture` is like `applegpu_g16s`: the GPU's generation, then its size.
    """

    backend: str = "cpu"
    name: str = ""
    architecture: str = ""
    macos: tuple[int, ...] = ()

    @property
    def generation(self) -> int:
        """1 for the M1, 2 for the M2 and so on. 0 for anything else, a virtual machine included."""
        found = re.fullmatch(r"applegpu_g(\d+)[a-z]", self.architecture)
        return int(found[1]) - 12 if found else 0

    @property
    def emulates_bfloat16(self) -> bool:
        return self.generation in (1, 2)

    @property
    def fewest_rows_for_tiles(self) -> int:
        """Apple's GPUs pay for all eight rows of a SIMD-group matrix, so fewer are not timed."""
        return 3 if self.backend == "metal" else 1

    @property
    def has_tensor_units(self) -> bool:
        return self.generation >= 5 and self.macos >= (26, 2)

    @property
    def threadgroups(self) -> int:
        """How many small threadgroups fill the GPU. An s marks a Max, and a d an Ultra."""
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
