"""The MTP head: where it comes from, and that it agrees with transformers."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.mtp import published_mtp
from mlx_qnext.cli import choose_drafter
from mlx_qnext.cli.options import LoadFlags
from mlx_qnext.engine.sampler import Sampler, Samples
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model import mtp as mtp_module
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.kv_cache import KVCache
from tests.support import (
    assert_close,
    forward,
    open_tensors,
    steps,
    submit,
    tiny,
)
from tests.support.engines import (
    Knowing,
)
from tests.support.kernel_cases import RUNNER, needs_runner
from tests.support.terminal import Terminal


def head_logits(engine, cuts=(5, 6, 8)):
    """At every position of TOKENS but the last, from passes of several lengths."""
    model, cache, found = engine.model, engine.scheduler.runner.new_cache(0), []
    hidden_states, _ = forward(model, tiny.TOKENS, model.new_cache())
    for start, stop in itertools.pairwise((0, *cuts, 23)):
        following = mx.array([tiny.TOKENS[start + 1 : stop + 1]])
        output, cache = engine.speculator.mtp(hidden_states[:, start:stop], following, cache)
        found.append(model.logits(output)[0])
    return mx.concatenate(found)


@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_the_head_agrees_with_transformers(tiny_folder, tmp_path, name):
    for folder in (tiny_folder(name), qn.convert(tiny_folder(name), tmp_path / "out", bits=None)):
        assert_close(head_logits(qn.load(folder)), tiny.reference(name)["mtp"])


@pytest.mark.parametrize("backlog", [32, 4])
def test_the_head_keeps_up_through_prefills_steps_blocks_and_batches(
    tiny_folder, monkeypatch, backlog
):
    """The reply is forced to be TOKENS, and the head's logits are checked whenever it drafts."""
    monkeypatch.setattr("mlx_qnext.model.mtp._MAX_BACKLOG", backlog)
    engine = qn.load(tiny_folder("dense"), speculate=3, prefill_chunk=3)
    expected, checked = tiny.reference("dense")["mtp"], []
    script = {7: 0, 8: 0, 9: 2, 11: 1, 12: 3, 15: 1}  # Position: the tokens kept of a block.

    def sample(sampler, rows, logits, inputs=None, allowed=None):
        firsts = [7 + row.position + (inputs is not None) for row in rows]
        true = [*tiny.TOKENS, 0, 0, 0]
        return Samples(mx.array([true[n : n + logits.shape[1]] for n in firsts], mx.int32))

    class Checking(Knowing):
        def offer(self, cache, most):
            self.cache, self.right = cache, script.get(cache.lengths[0], 1) - 1
            return most if self.right >= 0 else 0

        def draft(self, length):
            """In positions 11 and 12 the head is passed over, as when lookup drafts."""
            if self.cache.lengths[0] in (11, 12):
                return super().draft(length)
            self.drafts = super().draft(length)
            return SimpleNamespace(name="checking", draft=self.check)

        def check(self, tokens, cache, length, perturb):
            position = cache.lengths[0]
            hidden, cache = engine.speculator.mtp.predict(cache, tokens[None])
            assert_close(engine.model.logits(hidden)[0, 0], expected[position - 1])
            checked.append(position)
            return mx.array([self.drafts], mx.int32), cache

    monkeypatch.setattr(Sampler, "__call__", sample)
    engine.speculator.drafters = lambda prompt: [Checking(tiny.TOKENS[7:])] * (len(prompt) > 1)
    pieces = submit(engine, request := engine.text_request(tiny.TOKENS[:7], max_tokens=16))
    while request.length < 16:
        assert steps(engine, 1)
    submit(engine, engine.text_request([1], max_tokens=3))  # It shares the steps at 16 and 17.
    steps(engine)
    assert qn.Reply.join(pieces).tokens == tiny.TOKENS[7:23]
    assert checked == [9, 15, 16, 17, 18, 19, 20]


def test_a_batch_drafts_as_each_row_does_alone(tiny_folder):
    engine = qn.load(tiny_folder("dense"))
    runner, mtp, caches = engine.scheduler.runner, engine.speculator.mtp, []
    for count in (1, 20, 5):
        hidden_states, cache = forward(engine.model, tiny.TOKENS[:count], runner.new_cache(0))
        caches.append(mtp.observe(cache, mx.array([tiny.TOKENS[:count]]), hidden_states))
    tokens = mx.array([tiny.TOKENS[count] for count in (1, 20, 5)])
    alone = [mtp.draft(tokens[n : n + 1], x, 3, None)[0].tolist()[0] for n, x in enumerate(caches)]
    assert [x[0] for x in alone] == [*tiny.reference("dense")["mtp"][[0, 19, 4]].argmax(axis=-1)]
    drafts, cache = mtp.draft(tokens, ModelCache.join(caches), 3, None)
    assert drafts.tolist() == alone
    assert [kv.length for kv in cache.appended["mtp.layers.0.self_attn.kv"]] == [1, 20, 5]


@pytest.mark.parametrize(
    "runner", [None, pytest.param(RUNNER, marks=[*needs_runner, pytest.mark.lengthy])]
)
def test_later_drafts_of_a_long_context_neither_wait_nor_write_its_buffer(
    tiny_folder, monkeypatch, runner
):
    monkeypatch.setattr("mlx_qnext.engine.loading.make_kernels", lambda _: Kernels(runner))
    engine, outputs = qn.load(tiny_folder("dense")), []
    mtp, empty = engine.speculator.mtp, engine.scheduler.runner.new_cache(0)
    hidden_states, cache = forward(engine.model, tiny.TOKENS[:9], empty)
    cache = mtp.observe(cache, mx.array([tiny.TOKENS[:9]]), hidden_states)
    mtp = replace(mtp, lm_head=lambda x: outputs.append(x) or engine.model.logits(x))
    mtp.draft(mx.array([5]), cache, 4, None)
    appended, append = [], KVCache.append
    with monkeypatch.context() as patch:
        patch.setattr("mlx_qnext.model.mtp._LONG_CONTEXT", 9)
        patch.setattr(KVCache, "append", lambda kv, x: appended.append(kv.length) or append(kv, x))
        patch.setattr(mx, "eval", lambda *_: pytest.fail("It waited."))
        mtp.draft(mx.array([5]), cache, 4, None)
    assert appended == [0, 0, 1, 2]
    assert_close(mx.concatenate(outputs[4:]), mx.concatenate(outputs[:4]))


@pytest.mark.parametrize("temperature", [0, 1])
def test_compiled_drafts_are_the_same_and_trace_the_lm_head_once(monkeypatch, temperature):
    options = {"max_tokens": 24, "temperature": temperature, "seed": 0}
    expected = qn.load("demo", dtype="float32", speculate=3).chat("What is 58 + 67?", **options)
    calls, scores = [], mtp_module._logits_and_best
    monkeypatch.setattr(mtp_module, "_logits_and_best", lambda *x: calls.append(1) or scores(*x))
    monkeypatch.setattr("mlx_qnext.engine.loading.make_kernels", lambda _: Kernels(None, True))
    engine = qn.load("demo", dtype="float32", speculate=3)
    reply = engine.chat("What is 58 + 67?", **options)
    assert reply.tokens == expected.tokens
    assert reply.usage.accepted_tokens == expected.usage.accepted_tokens > 5
    engine.chat("What is 12 + 34?", **options)
    assert len(calls) == 2  # One is not compiled, and one traces.


def test_the_shortlist_drafts_until_the_text_leaves_it(monkeypatch):
    for module in ("checkpoint.architectures.parts", "engine.drafters"):
        monkeypatch.setattr(f"mlx_qnext.{module}.SHORTLIST", 512)
    engine = qn.load("demo", dtype="float32", speculate=2)
    assert len(engine.speculator.mtp.shortlist.arrays[0]) == 512
    *_, drafter = engine.speculator.drafters([1000] * 5)
    names = []
    for token in [1000] * 20 + [5] * 256:
        names.append(drafter.name)
        drafter.note(token)
    assert [x for x, _ in itertools.groupby(names)] == [
        "mtp",
        "mtp with the whole vocabulary",
        "mtp",
    ]
    asked = [{"role": "user", "content": "What is 58 + 67?"}]
    reply = engine.chat(asked, seed=0)
    assert (
        reply.tokens == qn.load("demo", dtype="float32", speculate=False).chat(asked, seed=0).tokens
    )
    assert reply.usage.accepted_tokens > 5


def sidecar(source, folder, prefix):
    """As mlx-vlm writes a head: without the prefix, its norms are gains."""
    folder.mkdir()
    head = {n.removeprefix("mtp."): x for n, x in open_tensors(source).items() if "mtp." in n}
    tensors = {prefix + n: x + 1 if "norm" in n and not prefix else x for n, x in head.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text('{"model_type": "qwen3_5_mtp"}')
    return folder


@pytest.fixture
def headless(tiny_folder, tmp_path):
    folder = qn.convert(tiny_folder("dense"), tmp_path / "Qwen3.5-9B-4bit", bits=None)
    (folder / "mtp.safetensors").unlink()
    return folder


@pytest.mark.parametrize("prefix", ["", "mtp.", None])
def test_a_head_from_elsewhere(tiny_folder, tmp_path, headless, prefix):
    source = tiny_folder("dense")
    source = source if prefix is None else sidecar(source, tmp_path / "head", prefix)
    assert_close(head_logits(qn.load(headless, mtp=source)), tiny.reference("dense")["mtp"])


def test_a_head_that_does_not_match_is_refused(tiny_folder, headless):
    with pytest.raises(qn.QNextError, match="does not match"):
        qn.load(headless, mtp=tiny_folder("moe"))


@pytest.mark.parametrize("reply", ["y", "n"])
def test_chat_offers_the_published_head_once(
    tiny_folder, tmp_path, headless, hub_cache, monkeypatch, capsys, reply
):
    head, name = (
        sidecar(tiny_folder("dense"), tmp_path / "head", ""),
        "mlx-community/Qwen3.5-9B-MTP-4bit",
    )
    monkeypatch.setattr(hub, "download_size", lambda _: 10**8)
    monkeypatch.setattr(hub, "download", lambda asked, _: hub_cache(str(asked), head))
    monkeypatch.setattr(sys, "stdin", Terminal(f"{reply}\n"))
    assert choose_drafter.missing_mtp(str(headless), may_ask=False) is None
    engines = [LoadFlags(draft="off").load(str(headless), may_ask=True) for _ in range(2)]
    said = capsys.readouterr().err
    assert said.count(f"Fetch {name}") == 1 and ("without an MTP head" in said) == (reply == "n")
    assert [bool(engine.speculator.mtp) for engine in engines] == [reply == "y"] * 2
    assert published_mtp("x/qwen3.6-35b-a3b-8bit") == "mlx-community/Qwen3.6-35B-A3B-MTP-4bit"
    assert (f"Drafting with {name}" in said) == (reply == "y")


def test_a_head_found_in_the_cache_gives_way_to_the_context(
    tiny_folder, tmp_path, headless, hub_cache, capsys
):
    name = "mlx-community/Qwen3.5-9B-MTP-4bit"
    hub_cache(name, sidecar(tiny_folder("dense"), tmp_path / "head", ""))
    plan = qn.load(headless).memory
    budget = f"{int(plan.budget - plan.free(512, 64))}B"
    engine, said = LoadFlags(memory=budget).load(str(headless)), capsys.readouterr().err
    assert (engine.speculator.mtp, engine.context_limit) == (None, 512)
    assert "no room for it" in said and "Drafting" not in said


def test_the_head_gives_way_when_memory_is_short():
    plain = qn.load("demo", speculate=False).memory
    engine = qn.load("demo", memory=plain.budget - plain.free(256, 64))
    assert engine.context_limit == 256 and "no room" in engine.speculator.no_head
