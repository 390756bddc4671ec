"""Replies as generators, whose readers run the scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mlx_qnext as qn
from tests.support import (
    user,
)


@pytest.mark.lengthy
def test_threads_share_the_engine_and_its_steps():
    engine, options = qn.load("demo", dtype="float32"), {"temperature": 0}
    asked = [[user(f"What is {n + 10} + {3 * n + 20}?")] for n in range(12)]
    expected, before = (
        [engine.chat(each, **options).tokens for each in asked],
        engine.scheduler.steps,
    )
    gate, scores = threading.Barrier(6), engine.score([5, 6, 7])

    def ask(messages):
        gate.wait()
        return engine.chat(messages, **options).tokens, engine.score([5, 6, 7])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, asked)) == [(tokens, scores) for tokens in expected]
    assert engine.scheduler.steps - before < sum(map(len, expected))


def test_a_stream_that_is_set_aside_waits_and_then_goes_on(demo):
    asked, options = [user("What is 12 + 34?")], {"temperature": 0}
    expected, stream = demo.chat(asked, **options), demo.stream(asked, **options)
    first = next(stream)
    demo.chat([user("What are you?")], **options)
    assert demo.scheduler.running[0].length < expected.usage.prompt_tokens + 8
    with ThreadPoolExecutor(1) as pool:
        assert qn.Reply.join([first, *pool.submit(list, stream).result()]).text == expected.text
    assert not demo.scheduler.running
