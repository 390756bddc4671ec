"""Whoever its neighbours are, and whatever becomes of them, a request gets its solo reply."""

import gc
import random

import pytest

import mlx_qnext as qn
from mlx_qnext.engine import scheduler
from mlx_qnext.engine.sampler import Sampling
from mlx_qnext.model.kv_cache import KVBuffer, KVCache
from tests.support import (
    spied,
    steps,
    submit,
    tiny,
)
from tests.support.engines import (
    NO_STOP,
    set_budget,
    solo,
)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.lengthy
def test_state_is_released_exactly_once_under_churn(shallow_folder, seed, monkeypatch):
    """Four places, and memory that replies outgrow, for many requests that end in every way."""
    chance, cold = random.Random(seed), qn.load(shallow_folder, speculate=False)
    engine = qn.load(shallow_folder, speculate=2, prefill_chunk=8)
    engine.scheduler.max_batch = 4
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)
    monkeypatch.setattr(type(engine.memory), "holds", lambda _, sizes, chunk: sum(sizes) < 50)
    record = Sampling.record

    def fragile(sampling, token):
        owner = next(options for each, options, _ in asked if each.sampling is sampling)
        if owner["seed"] == 13 and sampling.position == 2:
            raise RuntimeError("planted")
        record(sampling, token)

    monkeypatch.setattr(Sampling, "record", fragile)
    gc.collect()
    buffers = sum(type(each) is KVBuffer for each in gc.get_objects())
    asked, cancelled = [], set()
    for _ in range(60):
        prompt = tiny.TOKENS[: chance.choice([1, 6, 6, 14])] + [7] * chance.randrange(3)
        options = {"max_tokens": chance.randrange(16), "seed": chance.choice([1, 2, 3, 4, 5, 13])}
        request = engine.text_request(prompt, frequency_penalty=0.5, **options)
        asked.append((request, options, submit(engine, request)))
        if chance.random() < 0.25 and not (victim := chance.choice(asked[-4:])[0]).ended:
            victim.cancel()
            cancelled.add(victim)
        steps(engine, chance.randrange(8))
        running = engine.scheduler.running
        holding = {each for each, *_ in asked if each.batch}
        assert len({*running}) == len(running) <= 4 and holding <= {*running}
    steps(engine)
    assert engine.scheduler.preemptions > 3 and not engine.scheduler.waiting
    assert not any(each.batch for each, *_ in asked)

    monkeypatch.setattr(Sampling, "record", record)
    for request, options, items in asked:
        expected = solo(cold, request.prompt, frequency_penalty=0.5, **options).tokens
        errors = [item for item in items if isinstance(item, Exception)]
        tokens = [token for item in items if item not in errors for token in item.tokens]
        endings = len(errors) + sum(bool(getattr(item, "finish_reason", None)) for item in items)
        assert endings == (request not in cancelled)
        assert all(str(error) == "planted" and options["seed"] == 13 for error in errors)
        assert tokens == (expected[: len(tokens)] if errors or not endings else expected)
        items.clear()  # A traceback holds whatever its frames did.
    errors = None
    engine.clear_snapshots(), cold.clear_snapshots(), gc.collect()
    assert sum(type(each) is KVBuffer for each in gc.get_objects()) == buffers


def test_a_budget_that_holds_two_conversations_runs_two_at_a_time(shallow_folder):
    engine = qn.load(shallow_folder, speculate=False, prefill_chunk=64, memory="1GB")
    memory = engine.memory
    set_budget(engine, memory.budget - memory.free(64, 64) + memory.claim(64))
    pieces = [submit(engine, engine.text_request([n] * 50, max_tokens=9, seed=1)) for n in range(5)]
    most = max(len(engine.scheduler.running) for _ in iter(lambda: steps(engine, 1), 0))
    assert most == 2 and all(each[-1].finish_reason for each in pieces)


def test_a_long_prompt_does_not_stop_the_others(shallow_folder, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHARED_CHUNK", 32)
    engine = spied(shallow_folder, speculate=False)
    talking = submit(engine, engine.text_request([1], max_tokens=400, seed=0, **NO_STOP))
    steps(engine, 3)
    long = submit(engine, engine.text_request([5] * 320, max_tokens=1))
    short = submit(engine, engine.text_request([6], max_tokens=1))
    while not short:
        steps(engine, 1)
    assert not long
    while not long:
        steps(engine, 1)
    assert max(engine.model.passes) == 32 and len(talking) > 10


def test_a_cancel_stops_the_work_within_a_step_and_a_retry_goes_on(shallow_folder):
    engine, prompt = spied(shallow_folder, prefill_chunk=4), (tiny.TOKENS * 2)[:40]
    items = submit(engine, request := engine.text_request(prompt, max_tokens=5))
    steps(engine, 4)
    request.cancel()
    assert steps(engine) == 0 and engine.model.passes == [4, 4, 4] and not items
    assert engine.generate(prompt, max_tokens=1).usage.cached_tokens == 12


def test_a_pass_that_one_row_breaks_fails_that_row_alone(shallow_folder, monkeypatch):
    engine, options = qn.load(shallow_folder, speculate=False), {"max_tokens": 9, "temperature": 0}
    expected, append = solo(engine, [1, 2], **options).tokens, KVCache.append

    def fragile(cache, keys_values):
        if cache.length == 22:
            raise MemoryError("planted")
        return append(cache, keys_values)

    monkeypatch.setattr(KVCache, "append", fragile)
    good, bad = (submit(engine, engine.text_request(p, **options)) for p in ([1, 2], [3] * 20))
    steps(engine)
    assert qn.Reply.join(good).tokens == expected and isinstance(bad[-1], MemoryError)


def test_a_batch_that_keeps_failing_is_counted_and_logged_ever_more_rarely(shallow_folder, caplog):
    engine, options = qn.load(shallow_folder, speculate=False), {"max_tokens": 10, "seed": 0}
    expected = [solo(engine, [n], **options, **NO_STOP).tokens for n in (1, 2)]
    forward = engine.model.forward

    def fragile(batch, cache):
        output = forward(batch, cache)
        if len(batch.tokens) > 1:
            failures.append(output.hidden_states.shape)
            raise RuntimeError("planted")
        return output

    engine.model.forward, failures = fragile, []
    pieces = [submit(engine, engine.text_request([n], **options, **NO_STOP)) for n in (1, 2)]
    steps(engine)
    assert [qn.Reply.join(each).tokens for each in pieces] == expected
    assert 4 <= len(failures) == engine.scheduler.batch_failures < 16
    counts = [n for n in (1, 2, 4, 8) if n <= len(failures)]
    assert [(x.levelname, x.args) for x in caplog.records] == [
        ("WARNING", (n, "planted")) for n in counts
    ]
