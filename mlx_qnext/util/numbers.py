"""Checking the numbers and sizes that users give, and writing sizes for them to read."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from mlx_qnext.errors import QNextError

_SIZE = re.compile(r"(\d{1,99}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)b?|b)", re.IGNORECASE)


def checked_number(name: str, value: Any, whole: bool, least: float, greatest: float) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= greatest or (whole and value % 1 != 0):
        lower = f" from {least}" if least > -math.inf else ""
        upper = f" to {greatest}" if greatest < math.inf else " up" if lower else ""
        kind = "a whole number" if whole else "a number"
        raise QNextError(f"{name} must be {kind}{lower}{upper}, not {value!r}.")
    return int(value) if whole else float(value)


def plain_numbers(value: Any) -> Any:
    """Python's number or list for MLX's, NumPy's or torch's. Anything else stays as it is."""
    return value.tolist() if hasattr(type(value), "tolist") else value


def refuse_arrays(options: Mapping[str, Any]) -> None:
    """No option takes several numbers, and comparing them raises in the array's library."""
    for name, value in options.items():
        if hasattr(type(value), "shape") and math.prod(value.shape) != 1:
            raise QNextError(f"{name} cannot be an array. Pass one plain value.")


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number of them or from text like `16GB` or `512 MiB`."""
    if size == "0" or (type(size) in (int, float) and 0 <= size < math.inf):  # type: ignore[operator]
        return int(size)  # type: ignore[call-overload]
    if not (isinstance(size, str) and (match := _SIZE.fullmatch(size.strip()))):
        raise QNextError(f"{name} must be a size with its unit, such as 16GB, not {size!r}.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def size_text(size: float, rounding: Callable[[float], int] = round) -> str:
    if size >= 1e9:
        return f"{rounding(size / 1e8) / 10:,.1f} GB"
    return f"{rounding(size / 1e5) / 10:.1f} MB" if size >= 1e5 else f"{rounding(size):,} bytes"


def shortfall_texts(needed: float, available: float) -> tuple[str, str]:
    """Round `needed` up and `available` down, so that they never read as equal."""
    return size_text(needed, math.ceil), size_text(available, math.floor)
