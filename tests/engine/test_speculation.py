"""Speculation gives the tokens of plain decoding, and leaves the cache that a cold run has."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_qnext as qn
from mlx_qnext.engine.drafters import LookupDrafter
from mlx_qnext.model.kv_cache import KVCache
from tests.support import (
    answer,
    assert_close,
    chat_like_cold,
    spied,
    user,
)
from tests.support.engines import (
    PROMPT,
    SAMPLED,
    knowing,
)


@pytest.fixture(scope="module")
def engines(tiny_folder):
    return spied(tiny_folder("dense"), speculate=4), spied(tiny_folder("dense"), speculate=False)


@pytest.mark.parametrize("options", [{"temperature": 0, "repetition_penalty": 1.5}, SAMPLED])
@pytest.mark.parametrize("right", range(5))
@pytest.mark.thinned(3)
def test_every_accepted_length_gives_the_plain_reply(engines, right, options, monkeypatch):
    expected = engines[1].generate(PROMPT, max_tokens=16, **options).tokens
    monkeypatch.setattr(KVCache, "_copy", lambda *_: pytest.fail("It was copied."))
    reply = knowing(engines[0], expected, right).generate(PROMPT, max_tokens=16, **options)
    assert reply.tokens == expected and len(expected) == 16
    blocks = [min(right, left - 2) for left in range(16, 2, -right - 1)]
    assert reply.usage.accepted_tokens == sum(blocks) <= reply.usage.draft_tokens


@pytest.mark.parametrize("ending", ["stop token", "stop string", "length", "cancel", "budget"])
@pytest.mark.parametrize("position", range(1, 7))
@pytest.mark.thinned(12)
def test_an_ending_anywhere_in_a_block_leaves_the_next_turn_right(demo, ending, position):
    engine, cold = spied("demo", speculate=4), spied("demo", speculate=False)
    messages = [user("Repeat: big red cat sat on blue mat")]
    options = {"temperature": 0, "preserve_thinking": True, "thinking": ending == "budget"}
    whole = cold.chat(messages, **options).tokens
    if ending == "stop token":
        for each in (engine, cold):
            stop_tokens = {*each._inputs.stop_tokens, whole[position]}
            each._inputs = replace(each._inputs, stop_tokens=stop_tokens)
    endings = {
        "stop string": {"stop": demo.tokenizer.decode(whole[position - 1 : position + 1])},
        "length": {"max_tokens": position},
        "budget": {"thinking_budget": position - 1, "max_tokens": 14},
    }
    ended = options | {"presence_penalty": 0.1} | endings.get(ending, {})
    shown = position if ending == "cancel" else None
    ours, plain = (
        qn.Reply.join(itertools.islice(each.stream(messages, **ended), shown))
        for each in (knowing(engine, whole), cold)
    )
    assert (ours.tokens, ours.text, ours.finish_reason) == (
        plain.tokens,
        plain.text,
        plain.finish_reason,
    )
    del engine.speculator.drafters
    # As raw tokens too, which is what reaches the state kept from inside the block.
    prompt = [
        *engine._inputs.template.encode(messages, thinking=options["thinking"]).tokens,
        *ours.tokens,
    ]
    prompt += [whole[position], 7] if ending == "stop token" else [7]
    engine.model.reset()
    cached = engine.generate(prompt, max_tokens=1).usage.cached_tokens
    assert_close(engine.model.first_logits, cold.forward(prompt).logits)
    assert ending == "cancel" or cached >= len(prompt) - 2
    chat_like_cold(engine, cold, [*messages, answer(ours), user("Hi")], 8, preserve_thinking=True)


@pytest.mark.parametrize("speculate", [1, 3, 15, True])
@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED])
@pytest.mark.thinned(9)
def test_the_demo_says_the_same_with_its_own_head(speculate, options):
    ours, plain = (qn.load("demo", dtype="float32", speculate=s) for s in (speculate, False))
    for text in ("What is 58 + 67?", "Replace cat with dog: the red cat sat on the mat"):
        reply = ours.chat([user(text)], max_tokens=60, **options)
        assert reply == plain.chat([user(text)], max_tokens=60, **options)
        assert (
            speculate is True
            or 0.2 * min(5 / speculate, 1) * reply.usage.draft_tokens < reply.usage.accepted_tokens
        )


@pytest.mark.lengthy
def test_sampled_pairs_come_with_the_models_frequencies(shallow_folder):
    """The draft is right about half of the time, and the second token is under a penalty."""
    engine, allowed, runs = qn.load(shallow_folder, speculate=2), [10, 20, 30], 600
    options = {"logit_bias": dict.fromkeys(allowed, 100), "presence_penalty": 0.7, "max_tokens": 3}

    knowing(engine, [30] * 3)

    def chances(said):
        logits = np.array(engine.forward([*PROMPT, *said]).logits)[allowed]
        weights = np.exp(logits - 0.7 * np.isin(allowed, said))
        return dict(zip(allowed, weights / weights.sum(), strict=True))

    replies = [engine.generate(PROMPT, seed=seed, **options) for seed in range(runs)]
    assert 0.2 < sum(reply.usage.accepted_tokens for reply in replies) / runs < 0.9
    seen = Counter(tuple(reply.tokens[:2]) for reply in replies)
    expected = {
        (a, b): p * q * runs for a, p in chances([]).items() for b, q in chances([a]).items()
    }
    # Chi-squared with 8 degrees of freedom passes 26 once in a thousand.
    assert sum((seen[pair] - count) ** 2 / count for pair, count in expected.items()) < 26


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(0, 2), st.integers(1, 5))
def test_lookup_offers_what_followed_before(history, following, most):
    drafter = LookupDrafter(history[:1])
    for token in history[1:]:
        drafter.note(token)
    text = [*history, following]
    ends = [n for k in (4, 9, 25) for n in range(k, len(text)) if text[n - k : n] == text[-k:]]
    assert bool(drafter.offer(None, most) and drafter.follows(lambda: following)) == bool(ends)
    if ends:  # The last of the longest matches.
        drafts = drafter.draft(most)
        assert [*text, *drafts][ends[-1] :][:most] == drafts and len(drafts) == most


def test_lookup_serves_a_model_with_no_head(tmp_path):
    folder = qn.convert("demo", tmp_path / "model", bits=None)
    (folder / "mtp.safetensors").unlink()
    text = "the big red cat sat on a blue mat with my dog"
    reply = qn.load(folder, speculate=3).chat([user(f"Repeat: {text}")], temperature=0)
    assert text in reply.text and reply.usage.accepted_tokens >= 5
