"""Every cache is a snapshot, and ordinary decoding never copies keys and values."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import mlx_qnext as qn
from mlx_qnext.bench.launches import count_launches
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import AppendEntry, ModelCache
from mlx_qnext.model.interface import ForwardBatch, ForwardOutput
from mlx_qnext.model.kv_cache import KVCache
from tests.support import assert_close, build, forward, run, steps, submit, tiny


def address(cache):
    ((kv,),) = cache.appended.values()
    mx.eval(kv.buffer.array)
    mx.synchronize()
    return np.asarray(kv.buffer.array).ctypes.data


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 200), st.booleans()), max_size=15))
def test_continuing_from_one_cache_never_alters_another(actions):
    live, written = [(KVCache.empty(2, 1, mx.float32, 0), [])], 0
    for pick, count, keep_parent in actions:
        cache, held = live[pick % len(live)] if keep_parent else live.pop(pick % len(live))
        new = list(range(written, written + count + 1))
        written += len(new)
        block = mx.array([new, [-n for n in new]], mx.float32)[None, :, :, None]
        live.append((cache.append(block), held + new))
        for cache, held in live:
            (keys,), (values,) = cache.read(range(1), cache.length)
            assert keys.flatten().tolist() == held == (-values).flatten().tolist()


def test_branching_below_a_live_cache_copies_once():
    block = mx.ones((1, 2, 3, 4))
    trunk = KVCache.empty(2, 4, mx.float32, 0).append(block)
    ahead, branch = trunk.append(block), trunk.append(block)
    assert ahead.buffer is trunk.buffer is not branch.buffer
    assert branch.append(block).buffer is branch.buffer


def step(model, token, cache):
    hidden_states, cache = forward(model, [token], cache)
    return model.logits(hidden_states)[0, 0], cache


def test_decoding_verifying_and_cancelling_write_in_place(tiny_folder):
    model, expected = build(tiny_folder("dense")), tiny.reference("dense")["decode"]
    with mx.stream(mx.cpu):  # Only there does NumPy see the array's own address.
        logits, snapshot = run(model, [tiny.TOKENS[:5]])
        mx.eval(logits)
        before = address(snapshot)
        for abandoned in ([1], [2, 3, 4, 5]):
            mx.eval(forward(model, abandoned, snapshot)[0])
            mx.synchronize()
        block = ForwardBatch(mx.array([[*tiny.TOKENS[5:7], 1, 2]]), verify=True)
        output = model.forward(block, snapshot)
        mx.eval(output.hidden_states)
        cache = output.commit([2])
        del output  # It can still commit the rejected tokens, so they may not be overwritten.
        assert address(cache) == before
        for position in range(7, 11):
            logits, cache = step(model, tiny.TOKENS[position], cache)
            assert_close(logits, expected[position])
            assert address(cache) == before


def test_a_commit_keeps_the_entries_that_are_not_the_models(tiny_folder):
    model = build(tiny_folder("dense"))
    cache = ModelCache.join([model.new_cache(), model.new_cache()])
    cache = replace(cache, fixed=cache.fixed | {"drafter": mx.array([[3], [4]])})
    output = model.forward(ForwardBatch(mx.ones((2, 3), mx.int32), verify=True), cache)
    assert output.commit([1, 2]).fixed["drafter"].tolist() == [[3], [4]]


def test_the_graph_behind_a_step_does_not_grow(tiny_folder):
    model, sizes = build(tiny_folder("dense")), []
    cache = model.new_cache()
    for _ in range(40):
        logits, cache = step(model, 1, cache)
        sizes.append(count_launches(logits, cache.arrays()).total())
        mx.eval(logits)
    assert len(set(sizes[1:])) == 1


class SlowReader:
    """Two layers of few, slow operations, so that the host gets far ahead of the device."""

    vocab_size, context_length, recurrent = 64, None, False
    separate_lm_head = immutable_cache = batches = True
    reads_tokens = False
    entry, capacity = AppendEntry(2, 64, mx.float32), 2**16

    def __init__(self):
        self.kernels, self.weight = Kernels(None), mx.ones((64, 50_000))

    def new_cache(self, capacity=0):
        return ModelCache.empty({"first": self.entry, "second": self.entry}, self.capacity)

    def forward(self, batch, cache):
        x, appended, outputs = mx.ones((1, 64)) * batch.tokens, {}, []
        for name, (kv,) in cache.appended.items():
            appended[name] = (kv := kv.append(mx.broadcast_to(x, (1, 2, 1, 64))),)
            (keys,), _ = kv.read(range(1), kv.length)
            outputs.append(x := (x @ self.weight)[:, :64] * keys[0, 0, -1:])
        after = replace(cache, lengths=(cache.lengths[0] + 1,), appended=appended)
        return ForwardOutput((mx.zeros_like(x) * mx.isnan(x))[None], after, outputs[0])

    def logits(self, hidden_states):
        return hidden_states


def test_a_step_that_is_submitted_ahead_does_not_copy_the_buffers(tiny_folder):
    engine = qn.load(tiny_folder("llama"), speculate=False, snapshot_memory=0)
    engine.scheduler.runner.model = model = SlowReader()
    submit(engine, request := engine.text_request([0], temperature=0, max_tokens=40))
    steps(engine, 5)  # Two start the sequence, and each of the others adds a token.
    assert request.reply == [0] * 3
    with engine.scheduler.lock():
        mx.synchronize()
    settled = mx.get_active_memory()
    mx.reset_peak_memory()
    steps(engine, 30)
    assert request.reply == [0] * 33
    assert mx.get_peak_memory() - settled < model.capacity * model.entry.bytes_per_token / 2
