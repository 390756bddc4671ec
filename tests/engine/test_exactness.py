"""Random traffic, with any drafter and draft length, gets the replies of plain decoding.

A drafter with a wrong cache only drafts badly, so its state is compared with a cold run's too.
"""

import random

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.engine.draft_policy import DraftPlan, FixedLength
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.prefix_cache import unpack
from mlx_qnext.model.interface import ForwardBatch
from tests.support import assert_close, drafters, forward, steps, submit, user
from tests.support.drafters import QUESTIONS, TRAINED
from tests.support.engines import SAMPLED, values

DRAFTERS = ["trained", "mtp", *drafters.CONFIGS]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}]
_ANSWER = {"type": "json_schema", "json_schema": {"name": "place", "schema": _CITY}}
_SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {30: 2}},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0.01},
    SAMPLED,
]
_FEATURES = [
    {},
    {"thinking": False},
    {"thinking_budget": 3},
    {"thinking_budget": 0, "stop": [" a", "the"]},
    {"thinking": False, "response_format": _ANSWER},
    {"thinking_budget": 2, "response_format": {"type": "json_object"}},
    {"tools": _TOOLS, "tool_choice": "required", "thinking": False},
    {"tools": _TOOLS},
]


class AnyChoice(FixedLength):
    """Gives each sequence any of its drafters and any length, or none."""

    def __init__(self, chance):
        super().__init__(0)
        self._chance = chance

    def choose(self, offers, context):
        pick = self._chance.choice
        choices = [
            pick([None, *((name, pick(range(most)) + 1) for name, most in row.items())])
            for row in offers
        ]
        lead = max(filter(None, choices), key=lambda choice: choice[1], default=None)
        return lead and DraftPlan(lead, choices)


@pytest.fixture(scope="module")
def plain():
    return qn.load("demo", speculate=False, dtype="float32")


def speculating(drafter, folder, chance):
    draft = drafters.write(folder, drafter) if drafter in drafters.CONFIGS else None
    options = {"speculate": chance.choice([True, *range(1, 16)]), "dtype": "float32"}
    options["prefill_chunk"] = chance.choice([7, 40, 2048])
    engine = qn.load("demo", draft=TRAINED if drafter == "trained" else draft, **options)
    if chance.random() < 0.4:
        engine.speculator.policy = AnyChoice(chance)
    return engine


def question(chance):
    text = chance.choice([*QUESTIONS, "What is the weather in Oslo?", "Repeat: " + "a cat " * 9])
    options = {"max_tokens": chance.choice([2, 9, 18, 30]), "top_logprobs": 2}
    options |= chance.choice(_SAMPLING) | chance.choice(_FEATURES)
    return [user(text)], options | {"seed": chance.randrange(1000)}


def run_with_mishaps(engine, requests, chance, monkeypatch):
    """They arrive at random, and some are cancelled or preempted. -> the pieces of each."""
    pieces, scheduler = [], engine.scheduler
    while len(pieces) < len(requests) or scheduler.running or scheduler.waiting:
        while len(pieces) < len(requests) and chance.random() < 0.6:
            pieces.append(submit(engine, requests[len(pieces)]))
        mishap = chance.random()
        if mishap < 0.02 and scheduler.running:
            chance.choice(scheduler.running).cancel()
        with monkeypatch.context() as patch:
            if mishap > 0.96:
                patch.setattr(MemoryPlan, "holds", lambda *_: False)
            steps(engine, 1)
    return pieces


def next_states(engine, cache):
    """The model's and the drafter's hidden states for one more token."""
    drafter, token = engine.speculator.draft_model, mx.array([7])
    if engine.speculator.mtp:
        drafted = drafter.predict(cache, token[None])[0]
    else:
        drafted = drafter.hidden_states(token, cache)[0]
    return forward(engine.model, [7], cache)[0], drafted


@pytest.mark.thinned(57)
@pytest.mark.parametrize("seed", range(42))
def test_replies_and_snapshots_are_those_of_plain_decoding(plain, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    engine = speculating(DRAFTERS[seed % len(DRAFTERS)], tmp_path, chance)
    asked = [question(chance) for _ in range(chance.randint(1, 5))]
    check_traffic(engine, plain, asked, chance, monkeypatch)


@pytest.mark.lengthy
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_so_are_those_of_flash_next(tiny_folder, tmp_path, monkeypatch, drafter):
    chance, folder = random.Random(drafter), tiny_folder("flash_next")
    draft = None if drafter == "mtp" else drafters.write_for_tiny(tmp_path, drafter)
    engine = qn.load(folder, draft=draft, prefill_chunk=19)
    engine.speculator.policy = AnyChoice(chance)
    # With only two tokens to sample from, some drafts are right.
    options = {"max_tokens": 18, "top_logprobs": 2, "logit_bias": {5: 100, 6: 100}}
    asked = [([user("Why?" * n)], options | {"temperature": 1, "seed": n}) for n in (3, 1, 3, 6)]
    check_traffic(engine, qn.load(folder, speculate=False), asked, chance, monkeypatch)


def check_traffic(engine, plain, asked, chance, monkeypatch):
    requests = [engine.chat_request(messages, **options) for messages, options in asked]
    streams = run_with_mishaps(engine, requests, chance, monkeypatch)
    assert not engine.scheduler.batch_failures
    for (messages, options), pieces in zip(asked, streams, strict=True):
        assert not [piece for piece in pieces if isinstance(piece, Exception)]
        if not pieces:  # It was cancelled in its prefill.
            continue
        ours, expected = qn.Reply.join(pieces), plain.chat(messages, **options)
        said = len(ours.tokens)
        assert ours.tokens == expected.tokens[:said]
        assert values(ours.logprobs) == pytest.approx(values(expected.logprobs)[:said], abs=1e-3)
        if ours.finish_reason:
            assert (said, ours.text) == (len(expected.tokens), expected.text)
            assert ours.finish_reason == expected.finish_reason
    for snapshot in [*engine.scheduler.prefix_cache][-5:]:  # Where the next turns would start.
        tokens, runner = unpack(snapshot.prefix), engine.scheduler.runner
        output = engine.model.forward(
            batch := ForwardBatch(mx.array([tokens])), runner.new_cache(0)
        )
        states = output.hidden_states if output.tapped is None else output.tapped
        cold = engine.speculator.observe(output.cache, batch.tokens, states)
        for ours, expected in zip(
            *(next_states(engine, x) for x in (snapshot.cache, cold)), strict=True
        ):
            assert_close(ours, expected)
