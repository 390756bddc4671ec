"""`forward`, `score` and `generate`, on our graph and through mlx-lm."""

import itertools
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

import mlx_qnext as qn
from tests.support import (
    assert_close,
    tiny,
)


@pytest.fixture(params=["next", "moe", "llama", "qwen2"])
def subject(request, tiny_folder):
    """A folder, and its logits for `tiny.TOKENS` by another implementation."""
    if request.param in ("llama", "qwen2"):
        folder = request.getfixturevalue(f"{request.param}_folder")
        return folder, np.array(load_model(folder)[0](mx.array([tiny.TOKENS]))[0])
    return tiny_folder(request.param), tiny.reference(request.param)["prefill"]


def test_prompts_with_no_id_are_independent(subject):
    engine = qn.load(subject[0])
    for _ in range(2):
        out = engine.forward(tiny.TOKENS[:3])
        assert out.offset == 3
        assert_close(out.logits, subject[1][2])


def test_an_id_carries_state_until_it_is_released(subject):
    engine = qn.load(subject[0])
    assert engine.forward(tiny.TOKENS[:3], sequence_id=0).offset == 3
    engine.forward([9, 9], sequence_id="other")
    with pytest.raises(qn.QNextError):
        engine.forward([1, tiny.VOCAB], sequence_id=0)
    out = engine.forward(tiny.TOKENS[3:5], sequence_id=0)
    assert out.offset == 5
    assert_close(out.logits, engine.forward(tiny.TOKENS[:5]).logits)
    assert_close(out.logits, subject[1][4])
    engine.release(0)
    assert engine.forward([1], sequence_id=0).offset == 1


@pytest.mark.thinned(2)
def test_every_chunk_size_equals_the_whole_prompt(subject):
    for size in range(1, 12):
        engine = qn.load(subject[0], prefill_chunk=size)
        assert_close(engine.forward(tiny.TOKENS[:10], sequence_id="a").logits, subject[1][9])
        assert_close(engine.forward(tiny.TOKENS[10:11], sequence_id="a").logits, subject[1][10])


@pytest.mark.parametrize("chunk", [1, 5, 2048])
def test_score(subject, chunk):
    logits = subject[1][:-1].astype(np.float64)
    expected = logits[np.arange(23), tiny.TOKENS[1:]] - np.log(np.exp(logits).sum(axis=1))
    engine = qn.load(subject[0], prefill_chunk=chunk)
    assert_close(engine.score(tiny.TOKENS), expected)
    assert engine.score([5]) == []


def test_greedy_generation_follows_the_logits(subject):
    engine = qn.load(subject[0], prefill_chunk=4)
    reply = engine.generate(tiny.TOKENS[:9], max_tokens=4, temperature=0)
    assert reply.tokens[0] == subject[1][8].argmax()
    for n, token in enumerate(reply.tokens):
        assert engine.forward(tiny.TOKENS[:9] + reply.tokens[:n]).logits.argmax() == token


def interrupt_pass(engine, number):
    passes, forward = itertools.count(), engine.model.forward

    def interrupted(batch, cache):
        if next(passes) == number:
            raise KeyboardInterrupt
        return forward(batch, cache)

    engine.model.forward = interrupted


def test_an_interrupt_drops_a_sequence_that_mlx_lm_has_changed_in_place(qwen2_folder):
    engine = qn.load(qwen2_folder, prefill_chunk=4)
    engine.forward(tiny.TOKENS[:3], sequence_id="a")
    interrupt_pass(engine, 1)
    with pytest.raises(KeyboardInterrupt):
        engine.forward([1] * 12, sequence_id="a")
    assert engine.forward([1], sequence_id="a").offset == 1


def test_an_interrupted_call_leaves_the_sequence_as_it_was(tiny_folder):
    engine = qn.load(tiny_folder("moe"), prefill_chunk=4)
    interrupt_pass(engine, 3)
    engine.forward(tiny.TOKENS[:3], sequence_id="a")
    with pytest.raises(KeyboardInterrupt):
        engine.forward([1] * 12, sequence_id="a")
    out = engine.forward(tiny.TOKENS[3:], sequence_id="a")
    assert_close(out.logits, tiny.reference("moe")["prefill"][-1])


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_another_architecture_converts_and_loads_in_both(request, name, tmp_path):
    out = qn.convert(request.getfixturevalue(f"{name}_folder"), tmp_path / "out")
    theirs = load_model(out)[0]
    assert theirs.layers[0].mlp.up_proj.bits == 4
    assert not hasattr(theirs.layers[0].mlp.down_proj, "bits")  # 96 inputs are not whole groups.
    assert_close(qn.load(out).forward(tiny.TOKENS).logits, theirs(mx.array([tiny.TOKENS]))[0, -1])
    again = qn.convert(out, tmp_path / "again")
    assert (again / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_another_architecture_opens_however_its_config_was_saved(request, name, tmp_path):
    original = request.getfixturevalue(f"{name}_folder")
    config = shutil.copytree(original, tmp_path / "copy") / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert qn.load(config.parent).score([1, 2, 3]) == qn.load(original).score([1, 2, 3])


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([], "empty"),
        ([1, tiny.VOCAB], "from 0 to 319, not 320"),
        ([-1], "from 0 to 319"),
        ([1.5], "whole number"),
        ([[1, 2]], "whole number"),
        (None, "list of token IDs"),
        ([1] * 513, "tokens of context"),
    ],
)
def test_a_bad_prompt_is_refused(tiny_folder, prompt, words):
    engine = qn.load(tiny_folder("dense"))
    for call in (engine.forward, engine.generate, engine.score):
        with pytest.raises(qn.QNextError, match=words):
            call(prompt)


def test_arrays_are_prompts_too(tiny_folder):
    engine = qn.load(tiny_folder("dense"))
    assert engine.score(np.array([5, 6])) == engine.score(mx.array([5, 6])) == engine.score((5, 6))
