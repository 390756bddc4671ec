"""The vision tower's memory, and images among other requests."""

import pytest

import mlx_qnext as qn
from mlx_qnext.engine.memory import MemoryPlan
from tests.support import (
    assert_close,
    steps,
    submit,
    vision,
)
from tests.support.engines import (
    NO_STOP,
    active_bytes,
    set_budget,
    values,
)

ASKED = [vision.asking(vision.image(vision.picture(64, 64)), "What?")]
OPTIONS = {"max_tokens": 6, "temperature": 0, **NO_STOP}


@pytest.fixture
def engine(tmp_path):
    return qn.load(vision.write(tmp_path), speculate=False, prefill_chunk=64, memory="1GB")


@pytest.mark.parametrize("image_first", [True, False])
@pytest.mark.parametrize("bytes_short", [0, 1])
@pytest.mark.thinned(2)
def test_admission_counts_the_tower_whichever_request_came_first(engine, image_first, bytes_short):
    image, text = engine.chat_request(ASKED, **OPTIONS), engine.text_request([1, 2], **OPTIONS)
    plan = engine.memory.with_tower(image.tower_bytes)
    assert plan.footprint.tower > plan.claim(8)  # So without it, both would always fit.
    set_budget(engine, plan.budget - plan.free(image.length + 6, 64) + plan.claim(8) - bytes_short)
    pieces = [submit(engine, each) for each in ((image, text) if image_first else (text, image))]
    most = max(len(engine.scheduler.running) for _ in iter(lambda: steps(engine, 1), 0))
    assert most == 2 - bytes_short and not engine.scheduler.preemptions
    assert [len(qn.Reply.join(each).tokens) for each in pieces] == [6, 6]


def test_the_tower_counts_once_it_is_loaded_and_not_when_a_request_is_built(engine):
    plan, before = engine.memory, active_bytes()
    request = engine.chat_request(ASKED, **OPTIONS)
    engine.count_tokens(ASKED), engine.stream(ASKED)
    assert (engine.memory, active_bytes()) == (plan, before)
    submit(engine, request), steps(engine), engine.clear_snapshots()
    tower = engine.memory.footprint.tower
    assert tower == pytest.approx(active_bytes() - before, rel=0.1) and tower < request.tower_bytes
    assert engine.memory.longest_context < plan.longest_context


def test_a_request_that_is_preempted_encodes_its_image_again(engine, monkeypatch):
    expected = engine.chat(ASKED, logprobs=True, **OPTIONS)
    engine.clear_snapshots()
    submit(engine, engine.text_request([1, 2], max_tokens=12, **NO_STOP))
    pieces = submit(engine, engine.chat_request(ASKED, logprobs=True, **OPTIONS))
    while len(pieces) < 3:
        assert steps(engine, 1)
    monkeypatch.setattr(MemoryPlan, "holds", lambda *_: False)
    steps(engine, 1), engine.clear_snapshots(), steps(engine)
    reply = qn.Reply.join(pieces)
    assert engine.scheduler.preemptions == 1 and reply.tokens == expected.tokens
    assert_close(values(reply.logprobs), values(expected.logprobs))
