"""A snapshot as bytes: its appended entries in segments, and all the rest in one state file.

Nothing here knows an entry by name. Shapes and types come from an empty cache of the same model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.tensors import READ_TYPES, TYPE_NAMES, as_bytes
from mlx_qnext.engine.disk_store import Header
from mlx_qnext.model.cache import Backlog, ModelCache
from mlx_qnext.model.kv_cache import KVBuffer, KVCache


@dataclass(frozen=True)
class Segment:
    """The rows that follow those of its `parent`, up to the prompt's token `stop`.

    Each entry has its own length, in `lengths`, because a drafter's lags behind the model's.
    """

    parent: str | None
    stop: int
    lengths: list[int]
    tower: str | None  # The vision tower's identity, if the tokens include an image.


def describe_layout(empty: ModelCache) -> Any:
    """JSON data for whatever decides the meaning of the bytes."""
    fixed = [(name, x.shape, str(x.dtype)) for name, x in sorted(empty.fixed.items())]
    appended = [
        (name, x.array.shape[1], x.array.shape[3], str(x.dtype), x.quant, x.stride)
        for name, x in _buffers(empty).items()
    ]
    return [fixed, appended]


def appended_lengths(cache: ModelCache) -> list[int]:
    return [kv.length for _, (kv,) in sorted(cache.appended.items())]


def appended_bytes(cache: ModelCache) -> int:
    """The size of the rows that are in use."""
    return sum(
        kv.buffer.nbytes * kv.length // kv.buffer.capacity for (kv,) in cache.appended.values()
    )


def fixed_bytes(cache: ModelCache) -> int:
    return sum(array.nbytes for array in cache.fixed.values())


def segment_bytes(cache: ModelCache, starts: Sequence[int], stops: Sequence[int]) -> memoryview:
    """A copy, since any reference to a KV buffer would keep MLX from writing to it in place."""
    rows = [
        as_bytes(buffer.array[0, :, start // buffer.stride : stop // buffer.stride])
        for buffer, start, stop in zip(_buffers(cache).values(), starts, stops, strict=True)
        if start // buffer.stride < stop // buffer.stride
    ]
    # With a byte added, even a lone entry is copied.
    joined = mx.concatenate([*rows, mx.zeros(1, mx.uint8)])
    return memoryview(joined)[:-1]  # type: ignore[arg-type]


def state_bytes(
    cache: ModelCache, hidden_state: mx.array | None
) -> tuple[Header, list[memoryview]]:
    """No pass writes to these arrays, so they need no copy."""
    (backlog,) = cache.backlogs
    groups = {
        "fixed": [array for _, array in sorted(cache.fixed.items())],
        "backlog_states": backlog.hidden_states,
        "backlog_tokens": backlog.tokens,
        "hidden_state": [] if hidden_state is None else [hidden_state],
    }
    shapes = {
        group: [[list(x.shape), TYPE_NAMES[x.dtype]] for x in arrays]
        for group, arrays in groups.items()
    }
    mx.eval(raw := [as_bytes(x) for arrays in groups.values() for x in arrays if x.size])
    parts = [memoryview(array) for array in raw]  # type: ignore[arg-type]
    return {"rope_delta": cache.rope_deltas[0], "arrays": shapes}, parts


class BlankSnapshot:
    """The arrays of a snapshot, for any thread to read files into, so that none is copied."""

    def __init__(self, empty: ModelCache, state: Header) -> None:
        self._empty, self._rope_delta = empty, state["rope_delta"]
        self._appended = [_Blank(x.array.shape, x.array.dtype) for x in _buffers(empty).values()]
        self._groups = {
            group: [_Blank(tuple(shape), READ_TYPES[dtype]) for shape, dtype in arrays]
            for group, arrays in state["arrays"].items()
        }

    def state_parts(self) -> Iterator[memoryview]:
        blanks = (blank for group in self._groups.values() for blank in group)
        return (blank.host.reshape(-1).data for blank in blanks if blank.host.size)

    def segment_parts(self, starts: Sequence[int], stops: Sequence[int]) -> Iterator[memoryview]:
        buffers = _buffers(self._empty).values()
        for blank, buffer, start, stop in zip(self._appended, buffers, starts, stops, strict=True):
            for head in blank.host[0, :, start // buffer.stride : stop // buffer.stride]:
                yield head.reshape(-1).data

    def finish(self, length: int, lengths: Sequence[int]) -> tuple[ModelCache, mx.array | None]:
        """The cache after `length` tokens, and the last hidden state if it was saved."""
        appended = {
            name: (KVCache(KVBuffer(blank.array(), x.dtype, x.quant, x.stride), filled),)
            for (name, x), blank, filled in zip(
                _buffers(self._empty).items(), self._appended, lengths, strict=True
            )
        }
        arrays = {group: tuple(x.array() for x in each) for group, each in self._groups.items()}
        cache = replace(
            self._empty,
            lengths=(length,),
            rope_deltas=(self._rope_delta,),
            fixed=dict(zip(sorted(self._empty.fixed), arrays["fixed"], strict=True)),
            appended=dict(appended),
            backlogs=(Backlog(arrays["backlog_states"], arrays["backlog_tokens"]),),
        )
        mx.eval(cache.arrays(), arrays["hidden_state"])
        return cache, next(iter(arrays["hidden_state"]), None)


class _Blank:
    """`host` is the array's own memory, with the last axis in bytes."""

    def __init__(self, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        self._shape, self._dtype = shape, dtype
        *leading, last = shape or (1,)
        self._raw = mx.zeros((*leading, last * dtype.size), mx.uint8)
        # An empty array has no memory to view.
        self.host = np.asarray(memoryview(self._raw)) if self._raw.size else np.empty(0, np.uint8)  # type: ignore[arg-type]

    def array(self) -> mx.array:
        if not self._raw.size:
            return mx.zeros(self._shape, self._dtype)
        return self._raw.view(self._dtype).reshape(self._shape)


def _buffers(cache: ModelCache) -> dict[str, KVBuffer]:
    return {name: kv.buffer for name, (kv,) in sorted(cache.appended.items())}
