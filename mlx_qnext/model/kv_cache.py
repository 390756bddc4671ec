"""Keys and values, in an append-only buffer that caches of different lengths share.

A cache holds the buffer's owner and a length, never an array or a slice of it, because MLX writes
in place only while nothing else refers to the array.
"""

import math
from collections.abc import Sequence
from weakref import WeakSet

import mlx.core as mx

from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.packed_kv import pack, packed_width, quantized, unpack

_CAPACITY_STEP = 256
_GROWTH, MAX_GROWTH = 0.25, 8192


class KVBuffer:
    """Owns [1, key heads then value heads, rows, D] of `dtype`, packed if quantized.

    A row stands for `stride` positions. Lengths and capacities always count positions.
    """

    def __init__(
        self, array: mx.array, dtype: mx.Dtype, quant: QuantConfig | None, stride: int = 1
    ) -> None:
        self.array, self.dtype, self.quant, self.stride = array, dtype, quant, stride
        self.readers: WeakSet[KVCache] = WeakSet()
        self.longest = 0  # No reader is longer.

    @classmethod
    def of(
        cls, arrays: Sequence[mx.array], quant: QuantConfig | None, stride: int = 1
    ) -> "KVBuffer":
        """From what `KVCache.filled` gave."""
        return cls(pack(arrays) if quant else arrays[0], arrays[-1].dtype, quant, stride)

    @property
    def capacity(self) -> int:
        return self.array.shape[2] * self.stride

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


class KVCache:
    """The first `length` positions of a buffer."""

    def __init__(self, buffer: KVBuffer, length: int) -> None:
        self.buffer = buffer
        self.length = length
        buffer.readers.add(self)
        buffer.longest = max(buffer.longest, length)

    @classmethod
    def empty(
        cls,
        heads: int,
        dim: int,
        dtype: mx.Dtype,
        capacity: int,
        quant: QuantConfig | None = None,
        stride: int = 1,
    ) -> "KVCache":
        """`heads` counts the key heads and the value heads together."""
        width, stored = (packed_width(dim, dtype, quant), mx.uint32) if quant else (dim, dtype)
        array = mx.zeros((1, heads, _rows_for(capacity, stride), width), stored)
        return cls(KVBuffer(array, dtype, quant, stride), 0)

    @property
    def rows(self) -> int:
        """The buffer's rows that are in use. Positions short of a whole stride have none yet."""
        return self.length // self.buffer.stride

    def reserve(self, total: int, copy: bool = False) -> "KVCache":
        """The same positions, with room to grow to `total`.

        The buffer is copied if it is too small, if a longer cache still uses it, or on request.
        """
        buffer = self.buffer
        if buffer.longest > self.length:
            buffer.longest = max(reader.length for reader in buffer.readers)
        if copy or buffer.longest > self.length:
            own = KVBuffer(self._copy(total), buffer.dtype, buffer.quant, buffer.stride)
            return KVCache(own, self.length)
        if total > buffer.capacity:
            buffer.array = self._copy(max(total, grown(buffer.capacity)))
        return self

    def moved(self, old: "KVCache", new: "KVCache") -> "KVCache":
        """If this is a prefix of `old`, the same positions in `new`, which is a copy of `old`."""
        is_prefix = self.buffer is old.buffer and self.length <= old.length
        return KVCache(new.buffer, self.length) if is_prefix else self

    def append(self, keys_values: mx.array) -> "KVCache":
        """keys_values [1, 2 Hkv, T, D], which may be packed already.

        With a stride, only the positions that complete one are stored.
        """
        end = self.length + keys_values.shape[2]
        buffer = self.reserve(end).buffer
        if buffer.quant and keys_values.dtype != mx.uint32:
            keys_values = quantized(keys_values.astype(buffer.dtype), buffer.quant)
        if (stride := buffer.stride) > 1:
            keys_values = keys_values[:, :, -(self.length + 1) % stride :: stride]
        if end // stride > self.rows:
            buffer.array[:, :, self.rows : end // stride] = keys_values
        return KVCache(buffer, end)

    def read(self, heads: range, length: int) -> tuple[list[mx.array], list[mx.array]]:
        """Views of the keys and of the values, each [1, heads, length, ...]. Do not keep them."""
        buffer, count = self.buffer, self.buffer.array.shape[1] // 2
        keys, values = (
            buffer.array[:, first + heads.start : first + heads.stop, :length]
            for first in (0, count)
        )
        return self._unpacked(keys), self._unpacked(values)

    def filled(self) -> list[mx.array]:
        """Views of the positions in use, which are three arrays if quantized. Do not keep them."""
        return self._unpacked(self.buffer.array[:, :, : self.rows])

    def _unpacked(self, stored: mx.array) -> list[mx.array]:
        buffer = self.buffer
        return unpack(stored, buffer.dtype, buffer.quant) if buffer.quant else [stored]

    def _copy(self, capacity: int) -> mx.array:
        room = [(0, 0), (0, 0), (0, _rows_for(capacity, self.buffer.stride) - self.rows), (0, 0)]
        array = mx.pad(self.buffer.array[:, :, : self.rows], room)
        # Copying all layers at once would double the memory, and macOS ends long GPU work.
        mx.eval(array)
        return array


def kv_quant(bits: int | None, dim: int) -> QuantConfig | None:
    return QuantConfig(bits=bits, group_size=math.gcd(dim, 64), mode="affine") if bits else None


def grown(capacity: int) -> int:
    return capacity + min(int(capacity * _GROWTH), MAX_GROWTH)


def _rows_for(capacity: int, stride: int) -> int:
    return math.ceil(round_up(capacity) / stride)


def round_up(positions: int) -> int:
    return max(math.ceil(positions / _CAPACITY_STEP), 1) * _CAPACITY_STEP
