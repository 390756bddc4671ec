"""Integer levels of 1 to 8 bits, packed into 32-bit words from the low bits up.

As in MLX, a level may straddle two words. A `padded` layout leaves a word's spare bits unused
instead. The two are the same at 1, 2, 4 and 8 bits.
"""

import math
from collections.abc import Sequence
from functools import reduce

import mlx.core as mx

from mlx_qnext.checkpoint.stored import Read, Stored, derived

_STRIP_BYTES = 2**25


def word_count(levels: int, bits: int, padded: bool = False) -> int:
    return math.ceil(levels / (32 // bits) if padded else levels * bits / 32)


def as_words(tensor: Stored, plus: int = 0) -> Stored:
    """Reinterpret each row as uint32, and add `plus` with wraparound."""

    def make(read: Read, start: int, stop: int) -> mx.array:
        words = read(tensor, start, stop).view(mx.uint32)
        return words + mx.array(plus, mx.uint32) if plus else words

    shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.size // 4)
    return derived(shape, mx.uint32, [tensor], make)


def unpacked_across(words: Stored, width: int, bits: int, padded: bool = False) -> Stored:
    """Words [out, N], packed along their rows -> uint8 [out, width]."""

    def make(read: Read, start: int, stop: int) -> mx.array:
        return _unpack(read(words, start, stop), width, bits, padded)

    return derived((words.height, width), mx.uint8, [words], make)


def unpacked_down(
    words: Stored, height: int, bits: int, padded: bool = False, slots: Sequence[int] = ()
) -> Stored:
    """uint32 [N, width], packed down its columns -> uint8 [height, width].

    `slots` gives the place in a word of each of its rows, if they are not in order.
    """
    per_word = 32 // bits

    def within_words(read: Read, start: int, stop: int) -> mx.array:
        first = start // per_word
        shifts = mx.array([bits * slot for slot in slots or range(per_word)], mx.uint32)
        shifted = read(words, first, -(-stop // per_word))[:, None] >> shifts[:, None]
        levels = shifted.astype(mx.uint8).flatten(0, 1) & (2**bits - 1)
        return levels[start - first * per_word : stop - first * per_word]

    def straddling(read: Read, start: int, stop: int) -> mx.array:
        first = start // 32  # Every 32nd level starts a word.
        block = mx.contiguous(read(words, first * bits, word_count(stop, bits)).T)
        return _unpack(block, stop - 32 * first, bits, padded=False).T[start - 32 * first :]

    make = straddling if 32 % bits and not padded else within_words
    return derived((height, words.shape[1]), mx.uint8, [words], make)


def packed_across(levels: Stored, bits: int) -> Stored:
    """uint8 [out, in] -> uint32 [out, in * bits / 32], as MLX packs them."""
    period = 8 // math.gcd(bits, 8)  # This many levels fill whole bytes.

    def byte(block: mx.array, first_bit: int) -> mx.array:
        shifts = {n: bits * n - first_bit for n in range(period)}
        fields = (
            block[:, n::period] << shift if shift >= 0 else block[:, n::period] >> -shift
            for n, shift in shifts.items()
            if -bits < shift < 8
        )
        return reduce(mx.bitwise_or, fields)

    def make(read: Read, start: int, stop: int) -> mx.array:
        block = read(levels, start, stop)
        filled = [byte(block, first_bit) for first_bit in range(0, period * bits, 8)]
        return mx.stack(filled, axis=-1).flatten(1).view(mx.uint32)

    return derived((levels.height, levels.shape[1] * bits // 32), mx.uint32, [levels], make)


def transposed(matrix: Stored) -> Stored:
    """A block of the result's rows is spread over the whole file, so it is read in strips."""
    height, width = matrix.shape
    step = max(_STRIP_BYTES // (width * matrix.dtype.size), 1)

    def rows(start: int, stop: int) -> mx.array:
        pieces = []
        for first in range(0, height, step):
            strip = matrix.rows(first, min(first + step, height))
            pieces.append(mx.contiguous(strip[:, start:stop].T))
            mx.eval(pieces[-1])  # Otherwise the piece would keep its whole strip in memory.
        return mx.concatenate(pieces, axis=1)

    return Stored(
        matrix.shape[::-1], matrix.dtype, lambda: mx.contiguous(matrix.array.T), rows, matrix.files
    )


def _unpack(words: mx.array, count: int, bits: int, padded: bool) -> mx.array:
    """Works on bytes, so that no intermediate array is larger than the result."""
    data, index, per_word = words.view(mx.uint8), mx.arange(count), 32 // bits
    first_bit = index // per_word * 32 + index % per_word * bits if padded else index * bits
    at, shift = first_bit // 8, (first_bit % 8).astype(mx.uint8)
    levels = data[:, at] >> shift
    if 8 % bits:
        levels |= data[:, mx.minimum(at + 1, data.shape[1] - 1)] << 1 << (7 - shift)
    return levels & (2**bits - 1)
