"""State that is saved by one engine or process, and used by another."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlx_qnext as qn
from mlx_qnext.engine.state_file import read_tree, write_tree
from tests.support import (
    answer,
    assert_close,
    spied,
    tiny,
    user,
    vision,
)
from tests.support.paths import ROOT

ASKED = [vision.asking(vision.image(vision.picture(40, 24)), "What?")]

MTP_KV = "mtp.layers.0.self_attn.kv"
OPTIONS = {"seed": 1, "max_tokens": 8, "logprobs": True}

ELSEWHERE = """
import sys, mlx_qnext as qn
from tests.engine import test_saved_state
test_saved_state.prefill(qn.load(sys.argv[1], dtype="float32"), sys.argv[2])
"""


def prefill(engine, folder):
    engine.chat(ASKED, max_tokens=1)
    engine.save_session(Path(folder, "chat"), ASKED)
    engine.forward(tiny.TOKENS, sequence_id="a")
    engine.save_sequence(Path(folder, "raw"), "a")


@pytest.mark.lengthy
def test_another_process_goes_on_bit_for_bit_with_no_prefill(tmp_path):
    model = vision.write(tmp_path / "model", "moe")
    command = [sys.executable, "-c", ELSEWHERE, model, tmp_path]
    subprocess.run(command, check=True, cwd=ROOT)
    stayed, moved = (spied(model, speculate=False) for _ in range(2))
    prefill(stayed, tmp_path / "unused")
    reply = moved.chat(moved.load_session(tmp_path / "chat").messages, **OPTIONS)
    assert reply.logprobs == stayed.chat(ASKED, **OPTIONS).logprobs
    assert moved.model.prefilled == 0 and reply.usage.cached_tokens == reply.usage.prompt_tokens
    assert moved.load_sequence(tmp_path / "raw", 7) == len(tiny.TOKENS)
    for tokens in ([5], [6, 7]):
        ours, theirs = moved.forward(tokens, 7), stayed.forward(tokens, "a")
        assert mx.array_equal(ours.logits, theirs.logits) and ours.offset == theirs.offset


def test_a_state_saved_without_the_mtp_head_goes_on_with_it(tmp_path):
    asked, options = [user("Hi")], {"temperature": 0, "max_tokens": 8}
    plain = qn.load("demo", dtype="float32", speculate=False)
    expected = plain.chat(asked, **options)
    plain.save_session(tmp_path / "chat", asked)
    for _ in range(2):  # The second opens a head that was saved empty.
        engine = qn.load("demo", dtype="float32", speculate=2)
        engine.save_session(tmp_path / "chat", engine.load_session(tmp_path / "chat").messages)
        reply = engine.chat(asked, **options)
        assert reply.tokens == expected.tokens and reply.usage.draft_tokens
        assert reply.usage.cached_tokens == reply.usage.prompt_tokens


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_another_architectures_sequence_moves_too(request, name, tmp_path):
    stayed, moved = (qn.load(request.getfixturevalue(f"{name}_folder")) for _ in range(2))
    stayed.forward(tiny.TOKENS, 1)
    stayed.save_sequence(tmp_path / "raw", 1)
    moved.load_sequence(tmp_path / "raw", 1)
    assert mx.array_equal(moved.forward([5], 1).logits, stayed.forward([5], 1).logits)


def test_a_state_that_cannot_be_used_is_an_error_and_loses_nothing(demo, shallow_folder, tmp_path):
    engine = qn.load(shallow_folder)
    demo.forward([1, 2], "a"), engine.forward([1, 2, 3], "a")
    demo.save_sequence(tmp_path / "raw", "a"), demo.release("a")
    for name, words in (("raw", "another model"), ("absent", "missing")):
        with pytest.raises(qn.QNextError, match=words):
            engine.load_sequence(tmp_path / name, "a")
    with pytest.raises(qn.QNextError, match="no sequence 'b'"):
        engine.save_sequence(tmp_path / "raw", "b")
    assert (
        engine.forward([4], "a").offset == 4 and demo.load_session(tmp_path / "raw").messages == []
    )


def test_a_session_keeps_the_heads_state_and_opens_without_the_head(tmp_path):
    old, messages = (
        qn.load("demo", dtype="float32", speculate=2),
        [user("Repeat: " + "red cat " * 5)],
    )
    messages.append(answer(old.chat(messages, temperature=0)))
    old.save_session(tmp_path / "s", messages)
    expected = old.chat(asked := [*messages, user("What is 1 + 2?")], temperature=0)
    for speculate in (False, 2):
        (new := qn.load("demo", dtype="float32", speculate=speculate)).load_session(tmp_path / "s")
        assert (reply := new.chat(asked, temperature=0)) == expected
    longest = [max(e.scheduler.prefix_cache, key=lambda s: s.length) for e in (old, new)]
    assert_close(*(each.cache.appended[MTP_KV][0].filled()[0] for each in longest))
    assert reply.usage.accepted_tokens == expected.usage.accepted_tokens > 0


def arrays_of(cache):
    """A one-row cache's arrays by name, without the unused part of its buffers."""
    filled = {name: kv.filled() for name, (kv,) in cache.appended.items()}
    backlog = {"hidden": cache.backlogs[0].hidden_states, "tokens": cache.backlogs[0].tokens}
    return dict(tree_flatten([cache.fixed, filled, backlog]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {"speculate": 2}),
        ("dense", {"speculate": False, "kv_bits": 4}),
        ("moe", {"speculate": 2, "kv_bits": 8}),
        ("next", {"speculate": 2, "dtype": "bfloat16"}),
        ("llama", {"speculate": 3}),
    ],
)
@pytest.mark.thinned(3)
def test_format_2_brings_back_every_array(tiny_folder, llama_folder, tmp_path, name, options):
    folder = llama_folder if name == "llama" else tiny_folder(name)
    old, new = (qn.load(folder, **options) for _ in range(2))
    asked = [user("ab" * 20), {"role": "assistant", "content": "abab"}, user("abab")]
    a, b = old.tokenizer.encode("ab")  # A reply of these two gives the lookup drafter its matches.
    sampling = {"seed": 0, "max_tokens": 16, "logprobs": True, "logit_bias": {a: 100, b: 100}}
    expected = old.chat(asked, **sampling)
    old.save_session(tmp_path / "s", asked), new.load_session(tmp_path / "s")
    tree = read_tree(tmp_path / "s.state.safetensors")
    has_head = bool(options["speculate"]) and name != "llama"
    assert tree["mlx_qnext_session"] == 2
    assert bool(tree["drafter"]) == (MTP_KV in tree["caches"]["buffers"]) == has_head

    originals = {snapshot.prefix: snapshot.cache for snapshot in old.scheduler.prefix_cache}
    restored = [*new.scheduler.prefix_cache]
    assert len(restored) == 3
    for snapshot in restored:
        ours, theirs = arrays_of(snapshot.cache), arrays_of(originals[snapshot.prefix])
        assert ours.keys() == theirs.keys()
        assert all(
            x.dtype == theirs[n].dtype and mx.array_equal(x, theirs[n]) for n, x in ours.items()
        )
    reply = new.chat(asked, **sampling)
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens
    assert reply.logprobs == expected.logprobs
    assert reply.usage.accepted_tokens == expected.usage.accepted_tokens
    assert bool(reply.usage.accepted_tokens) == bool(options["speculate"])


def test_another_heads_entries_are_dropped_and_the_models_are_used(tmp_path):
    old, asked = qn.load("demo", dtype="float32", speculate=2), [user("Repeat: " + "red cat " * 20)]
    expected = old.chat(asked, temperature=0, max_tokens=8)
    old.save_session(tmp_path / "s", asked)
    tree = read_tree(file := tmp_path / "s.state.safetensors")
    assert tree["caches"]["caches"][-1]["filled"][MTP_KV] > 0
    write_tree(file, tree | {"drafter": "another"})
    (new := qn.load("demo", dtype="float32", speculate=2)).load_session(tmp_path / "s")
    assert {x.cache.appended[MTP_KV][0].length for x in new.scheduler.prefix_cache} == {0}
    reply = new.chat(asked, temperature=0, max_tokens=8)
    assert reply.tokens == expected.tokens and reply.usage.draft_tokens
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens


def test_a_sessions_state_opens_as_a_sequence_and_a_newer_format_is_refused(demo, tmp_path):
    tokens = demo.chat_request(asked := [user("Hi")]).prompt
    demo.chat(asked, max_tokens=1), demo.save_session(tmp_path / "s", asked)
    assert demo.load_sequence(tmp_path / "s", "session") == len(tokens)
    assert_close(demo.forward([5], "session").logits, demo.forward([*tokens, 5]).logits)
    demo.release("session")
    tree = read_tree(file := tmp_path / "s.state.safetensors")
    write_tree(file, tree | {"mlx_qnext_session": 3})
    with pytest.warns(qn.SessionWarning, match="newer"):
        assert demo.load_session(tmp_path / "s").messages == asked
