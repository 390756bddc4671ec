"""`achat` and `astream`."""

import asyncio
import threading

import pytest

import mlx_qnext as qn
from mlx_qnext.engine.output_stream import MAX_UNREAD
from tests.support import spied
from tests.support.engines import NO_STOP

GREEDY = {"temperature": 0, **NO_STOP}


@pytest.fixture(scope="module")
def engine(shallow_folder):
    return spied(shallow_folder, speculate=False)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def settled(engine):
    """Once the stepping thread has nothing left to do."""
    await asyncio.wrap_future(engine._stepper.submit(int))


def test_replies_that_overlap_are_batched_and_equal_lone_ones(engine):
    questions = ["Hi", "What now?", "A third one"]
    alone = [engine.chat(each, max_tokens=12, **GREEDY).tokens for each in questions]

    async def together():
        with engine.scheduler.lock():  # Until all three are in the queue.
            calls = [engine.achat(each, max_tokens=12, **GREEDY) for each in questions]
            replies = asyncio.gather(*calls)
            await until(lambda: len(engine.scheduler.waiting) == 3)
        return await replies

    before = engine.scheduler.steps
    assert [reply.tokens for reply in run(together())] == alone
    assert engine.scheduler.steps - before < 2 * 12


def test_progress_comes_on_the_loop_and_passes_run_elsewhere(engine, monkeypatch):
    passes, reports, forward = set(), [], engine.model.forward
    monkeypatch.setattr(
        engine.model, "forward", lambda *a: passes.add(threading.get_ident()) or forward(*a)
    )

    def progress(done, total):
        reports.append((threading.get_ident(), done == total))

    assert run(engine.achat("Is this new?", max_tokens=2, progress=progress, **GREEDY)).tokens
    assert reports[-1] == (threading.get_ident(), True)
    assert passes and threading.get_ident() not in passes


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_reader_that_leaves_stops_the_work(engine, how):
    async def leave():
        if how == "cancel":
            task, before = asyncio.create_task(engine.achat("Hi", **GREEDY)), engine.scheduler.steps
            await until(lambda: engine.scheduler.steps > before)
            (sequence,) = engine.scheduler.running
            task.cancel()
        else:
            await anext(stream := engine.astream("Hi", **GREEDY))
            (sequence,) = engine.scheduler.running
            if how == "close":
                await stream.aclose()
            del stream
        await until(lambda: not engine.scheduler.running)
        return sequence

    assert not run(leave()).is_complete


def test_an_unread_stream_pauses_and_goes_on(engine):
    async def read_late():
        stream = engine.astream("Hi", max_tokens=MAX_UNREAD + 10, **GREEDY)
        first = await anext(stream)
        await settled(engine)
        (sequence,) = engine.scheduler.running
        assert len(sequence.reply) <= MAX_UNREAD + 1
        return qn.Reply.join([first, *[piece async for piece in stream]])

    assert len(run(read_late()).tokens) == MAX_UNREAD + 10


def test_errors_reach_the_reader(shallow_folder):
    engine = qn.load(shallow_folder, speculate=False)

    async def closing():
        async for _ in engine.astream("Hi", **GREEDY):
            engine.close()

    with pytest.raises(qn.QNextError, match="temperature"):
        run(engine.achat("Hi", temperature=-1))
    for call in (closing(), engine.achat("Hi")):
        with pytest.raises(qn.QNextError, match="closed"):
            run(call)
