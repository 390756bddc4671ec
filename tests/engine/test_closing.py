"""`close`, a `with` block or dropping an engine gives back all that it took."""

import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.engine import loading
from mlx_qnext.engine.sampler import Sampling
from mlx_qnext.kernels.dispatch import Kernels
from tests.support import (
    steps,
    submit,
    user,
    vision,
)
from tests.support.engines import (
    NO_STOP,
    active_bytes,
)

SHORT = {"max_tokens": 6, "seed": 0, **NO_STOP}
ENDLESS = SHORT | {"max_tokens": 400}
IMAGE = [vision.asking(vision.image(vision.picture(40, 24)), "What?")]


@pytest.fixture(params=["mtp", "offloaded", "vision", "llama", "qwen2"])
def subject(request, tiny_folder, tmp_path):
    """A function that loads an engine, and messages that use all of its model."""
    name, options = request.param, {"speculate": 2} if request.param == "mtp" else {}
    if name in ("llama", "qwen2"):
        folder = request.getfixturevalue(f"{name}_folder")
    else:
        folder = vision.write(tmp_path / "model") if name == "vision" else tiny_folder("next")
    if name == "offloaded":
        folder = qn.convert(folder, tmp_path / "converted")
        plan = qn.load(folder, speculate=False).memory
        options = {"memory": int(plan.budget - plan.free(512, 64) - plan.footprint.weights / 4)}

    def load():
        engine = qn.load(folder, **options)
        assert bool(engine.experts) == (name == "offloaded")
        assert name != "mtp" or engine.speculator.mtp
        return engine

    return load, IMAGE if name == "vision" else [user("Hi")]


@pytest.mark.thinned(3)
def test_close_frees_everything_while_the_engine_and_its_streams_are_held(subject, tmp_path):
    (load, asked), before, threads = subject, active_bytes(), {*threading.enumerate()}
    with load() as engine:
        engine.chat(asked, **SHORT), engine.save_session(tmp_path / "s", asked)
        engine.forward([1, 2, 3], sequence_id="a")
        unfinished, unstarted = (engine.stream(asked, **ENDLESS) for _ in range(2))
        unsubmitted = engine.chat_request(asked)
        next(unfinished)
        assert active_bytes() - before > engine.memory.footprint.weights
    before += 256  # The tower has a compiled function, whose trace keeps a few constants.
    assert mx.get_active_memory() <= before and mx.get_cache_memory() == 0
    for thread in {*threading.enumerate()} - threads:  # Those that read offloaded experts.
        thread.join(60)
        assert not thread.is_alive()
    for stream in (unfinished, unstarted):
        with pytest.raises(qn.QNextError, match="closed"):
            list(stream)
    items = submit(engine, unsubmitted)
    assert steps(engine) == 0 and "closed" in str(*items) and active_bytes() <= before


@pytest.mark.thinned(3)
def test_dropping_an_engine_frees_it_at_once_even_after_a_failed_request(subject, monkeypatch):
    (load, asked), before = subject, active_bytes()
    engine = load()
    gc.collect(), gc.disable()
    try:
        engine.chat(asked, **SHORT)
        with monkeypatch.context() as patch, suppress(ZeroDivisionError):
            patch.setattr(Sampling, "record", lambda *_: 1 / 0)
            engine.chat(asked, **SHORT)
            pytest.fail("It did not fail.")
        scheduler = weakref.ref(engine.scheduler)
        del engine
        assert scheduler() is None
    finally:
        gc.enable()
    assert active_bytes() <= before + 256


@pytest.mark.parametrize("name", ["shallow", "qwen2"])
@pytest.mark.thinned(2)
def test_a_reply_on_another_thread_ends_with_an_error(request, name):
    folder, before = request.getfixturevalue(f"{name}_folder"), active_bytes()
    engine, has_started, pieces = qn.load(folder), threading.Event(), []

    def read():
        while True:  # However soon a reply ends, another is under way when the engine closes.
            for piece in engine.stream([user("Hi")], **ENDLESS):
                pieces.append(piece), has_started.set()

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        assert has_started.wait(60)
        engine.close()
        error = reading.exception(60)
        assert type(error) is qn.QNextError and "closed" in str(error)
        assert active_bytes() <= before


def test_a_signal_handler_may_close_an_engine_in_the_middle_of_a_step(shallow_folder, monkeypatch):
    before, engine, record = active_bytes(), qn.load(shallow_folder), Sampling.record

    def signalled(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return record(*arguments)

    monkeypatch.setattr(Sampling, "record", signalled)
    usual = signal.signal(signal.SIGUSR1, lambda *_: engine.close())
    try:
        with pytest.raises(qn.QNextError, match="closed"):
            engine.generate([1], **ENDLESS)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert active_bytes() <= before


def test_compiled_traces_on_two_threads_do_not_keep_the_weights(shallow_folder, monkeypatch):
    monkeypatch.setattr(loading, "make_kernels", lambda _: Kernels(None, compiles=True))
    before = active_bytes()
    with ThreadPoolExecutor(1) as pool:
        with qn.load(shallow_folder, speculate=False) as engine:
            here = engine.generate([1], **SHORT)
            assert pool.submit(engine.generate, [1], **SHORT).result().tokens == here.tokens
            assert engine.model.stack.compiled_shapes
        assert mx.get_active_memory() <= before


@pytest.mark.parametrize("name", ["shallow", "qwen2"])
def test_every_method_raises_afterwards_and_a_second_close_does_not(request, name, tmp_path):
    folder, asked, file = request.getfixturevalue(f"{name}_folder"), [user("Hi")], tmp_path / "s"
    with pytest.raises(ZeroDivisionError), qn.load(folder) as engine:
        engine.forward([1], "a"), engine.save_sequence(file, "a")
        raise ZeroDivisionError
    calls = {
        **dict.fromkeys(["chat", "stream", "astream", "count_tokens", "chat_request"], (asked,)),
        **dict.fromkeys(["generate", "text_request", "forward", "score"], ([1, 2],)),
        **dict.fromkeys(["prefill_caps", "release"], ("a",)),
        **dict.fromkeys(["save_sequence", "load_sequence"], (file, "a")),
        "clear_snapshots": (),
        "save_session": (file, asked),
        "load_session": (file,),
    }
    methods = {name for name, x in vars(qn.DirectEngine).items() if callable(x) and name[0] != "_"}
    assert methods - {*calls} == {"close", "session", "achat"}
    with pytest.raises(qn.QNextError, match="closed"):
        asyncio.run(engine.achat(asked))
    for method, arguments in calls.items():
        with pytest.raises(qn.QNextError, match="closed"):
            getattr(engine, method)(*arguments)
    # A chat can still record its messages.
    assert engine.session(asked, {}).messages == asked and engine.snapshot_bytes == 0
    successor = qn.load(folder)
    engine.close()
    # The second close did not offer the successor's stream to yet another engine.
    assert successor.scheduler._stream != qn.load(folder).scheduler._stream
