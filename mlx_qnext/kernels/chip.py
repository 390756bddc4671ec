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
    def has_tensor_units(self) -> bool:
        return self.generation >= 5 and self.macos >= (26, 2)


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
