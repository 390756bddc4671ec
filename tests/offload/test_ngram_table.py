"""An n-gram table gives the rows that its files hold, however they are named and quantized."""

import errno
import os
import threading

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext import QNextError
from mlx_qnext.checkpoint.shards import take_tables
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.checkpoint.weights import TensorSpec
from mlx_qnext.offload import ngram_table
from mlx_qnext.offload.ngram_table import NgramTable

ROWS, WIDTH = 1212, 160
MODULE = "layers.1.ple.ple_embedding.ngram_embedding"
ORIGINAL, MLX = f"model.language_model.{MODULE}", f"language_model.model.{MODULE}"
VALUES = mx.random.normal((ROWS, WIDTH), key=mx.random.key(0)).astype(mx.bfloat16)


def plain(values, n):
    return {"weight": values}, values


def fp8(values, n):
    codes = mx.to_fp8(values.astype(mx.float32))
    return {"weight": codes}, mx.from_fp8(codes, mx.float32)


def quantized(*widths, mode="affine"):
    def store(values, n):
        quant = {"bits": widths[n % len(widths)], "group_size": 32, "mode": mode}
        arrays = mx.quantize(values, **quant)
        named = dict(zip(("weight", "scales", "biases"), arrays, strict=False))
        widened = (x.astype(mx.float32) if x.dtype == values.dtype else x for x in arrays)
        return named, mx.dequantize(*widened, **quant)

    return store


def table_tensors(stem, store=plain, count=12, scale=None):
    """-> the tensors of `count` shards whose names start with `stem`, and the table's values."""
    tensors, values = {}, []
    for n, rows in enumerate(np.array_split(np.arange(ROWS), count)):
        parts, dense = store(VALUES[int(rows[0]) : int(rows[-1]) + 1], n)
        tensors |= {stem.format(n) + suffix: x for suffix, x in parts.items()}
        values.append(dense.astype(mx.float32) * (scale or 1))
    if scale:
        tensors[f"{ORIGINAL}.weight_scale"] = mx.array([scale], mx.bfloat16)
    return tensors, mx.concatenate(values)


def opened(folder, tensors, file=None, files=3, **options):
    names = list(tensors)
    for n in range(files):
        shard = {} if file else {name: tensors[name] for name in names[n::files]}
        path = folder / f"model-{n + 1:05}-of-{files:05}.safetensors"
        mx.save_safetensors(str(path), shard | {f"other.{n}": mx.zeros(3)})
    if file:
        with (folder / file).open("wb") as output:
            mx.save_safetensors(output, tensors)
    return reader(open_stored(folder), **options)


def reader(stored, **options):
    spec = TensorSpec((ROWS, WIDTH), quantizable=True, on_disk=True)
    (table,) = take_tables(stored, {f"{MODULE}.weight": spec}).values()
    assert all(name.startswith("other.") for name in stored)
    return NgramTable(table, mx.float32, **options)


@pytest.mark.parametrize(
    ("stem", "options", "file"),
    [
        (ORIGINAL + ".shard_{}.", {}, None),
        (ORIGINAL + ".shard_{}.", {"store": fp8, "scale": 0.375}, None),
        (ORIGINAL + ".", {"count": 1}, None),
        (MLX + ".shards.{}.", {"store": quantized(4)}, None),
        (MLX + ".shards.{}.", {"store": quantized(4, mode="mxfp4"), "count": 11}, None),
        (MLX + ".shard_{}.", {"store": quantized(3, 8, 5), "scale": 0.375}, None),
        ("ngram.", {"store": quantized(4), "count": 1}, "ngram-table.safetensors"),
        ("", {"store": quantized(4), "count": 1}, "ngram_table.bin"),
    ],
)
def test_rows_are_right_through_evictions_and_prefetches(
    tmp_path, monkeypatch, stem, options, file
):
    monkeypatch.setattr(ngram_table, "_WAVE", 50)
    tensors, values = table_tensors(stem, **options)
    table, chance = opened(tmp_path, tensors, file, size=20_000), np.random.default_rng(0)
    calls = [chance.integers(ROWS, size=(2, count, 4)) for count in [1, 40, 3, 1] * 3]
    for rows in [*calls, np.arange(ROWS)]:
        for _ in range(chance.integers(4)):
            table.prefetch(calls[chance.integers(len(calls))])
        assert mx.array_equal(table(rows), values[mx.array(rows)])
    assert table.traffic.hits and table.traffic.misses
    assert table._data.nbytes + table._held.nbytes <= 20_000


def test_a_table_without_files():
    tensors, values = table_tensors(MLX + ".shards.{}.", quantized(4))
    table = reader({name: held(x) for name, x in tensors.items()})
    assert mx.array_equal(table(np.arange(ROWS)[::-1]), values[::-1])


def test_a_prefetch_reads_in_the_background_and_nothing_is_read_twice(tmp_path, monkeypatch):
    table = opened(tmp_path, table_tensors(ORIGINAL + ".shard_{}.")[0])
    read, gate, threads = os.preadv, threading.Event(), []

    def slow(*arguments):
        threads.append(threading.current_thread())
        assert gate.wait(60)
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", slow)
    table.prefetch(rows := np.array([[5, 700, 5], [1211, 0, 101]]))
    gate.set()
    table(rows)
    table(rows[0])
    assert len(threads) == 5 and threading.current_thread() not in threads
    assert table.traffic == ngram_table.RowTraffic(7, 0, 5 * WIDTH * 2)


def test_shards_share_their_files_descriptors(tmp_path):
    table = opened(tmp_path, table_tensors(MLX + ".shards.{}.", quantized(4), count=300)[0])
    assert len({file.descriptor for parts in table._sources for file, _ in parts}) == 3


def test_a_read_error_fails_one_call_and_no_later_one(tmp_path, monkeypatch):
    tensors, values = table_tensors(ORIGINAL + ".shard_{}.")
    table, rows = opened(tmp_path, tensors), np.arange(9)

    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as broken, pytest.raises(QNextError, match="Check the disk"):
        broken.setattr(os, "preadv", failing)
        table.prefetch(rows)
        table(rows)
    assert mx.array_equal(table(rows), values[:9])
    for file in tmp_path.iterdir():
        os.truncate(file, 1000)
    with pytest.raises(QNextError, match="cut short"):
        table(np.array([ROWS - 1]))


@pytest.mark.parametrize(
    ("without", "added", "message"),
    [
        ("ngram", {}, "lacks its n-gram table"),
        ("ngram", {f"model.{MODULE}.0.weight": VALUES[:9]}, "an unreleased mlx-lm"),
        ("weight_scale", {}, "has no weight_scale"),
        ("shard_3.", {}, "lacks the tensor .*shards.3.weight"),
        ("shard_11.", {}, "has 1,111 rows, not 1,212"),
        ("-", {f"{MLX}.shards.2.weight": VALUES[:101]}, "table twice"),
        ("-", {"ngram.weight": VALUES}, "table twice"),
        ("-", {f"{ORIGINAL}.shard_0.weight_scale": VALUES[:101, :1]}, "does not read"),
        ("-", {f"{ORIGINAL}.weight_scale": VALUES[:, :1]}, "does not read"),
        ("-", {f"{ORIGINAL}.shard_0.weight": VALUES[:101, :64]}, "has shape"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(without, added, message):
    tensors, _ = table_tensors(ORIGINAL + ".shard_{}.", fp8, scale=0.5)
    kept = {name: x for name, x in tensors.items() if without not in name}
    with pytest.raises(QNextError, match=message):
        reader({name: held(x) for name, x in (kept | added).items()})
