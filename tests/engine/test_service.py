"""The engine on a thread of its own."""

import time
from queue import Queue

import pytest

import mlx_qnext as qn
from mlx_qnext.engine import service
from mlx_qnext.engine.sampler import Sampling
from mlx_qnext.engine.service import BusyError, Service
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.util.numbers import checked_number
from tests.support import (
    user,
)


def ask(served, **options):
    request, items = served.engine.chat_request([user("Hi")], temperature=0, **options), Queue()
    served.submit(request, items.put)
    while (item := items.get(timeout=60)) and isinstance(item, qn.Reply) and not item.finish_reason:
        pass
    return item


def settles(served, word):
    deadline = time.monotonic() + 30
    while word not in str(served.fault()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return word in str(served.fault())


def test_the_service_tells_the_truth_about_its_engine(monkeypatch):
    monkeypatch.setattr(service, "_PROBE_SECONDS", 0.01)
    served = Service(lambda: qn.load("demo", dtype="float32"))
    assert ask(served).finish_reason == "stop" and served.fault() is None
    with monkeypatch.context() as refusing:
        refusing.setattr(Sampling, "record", lambda *_: checked_number("n", "", True, 0, 0))
        assert isinstance(ask(served), qn.QNextError)
    assert ask(served).usage.cached_tokens
    with monkeypatch.context() as broken:
        broken.setattr(KVCache, "append", lambda *_: 1 / 0)
        assert isinstance(ask(served, thinking=False), ZeroDivisionError)
        assert settles(served, "does not run")
    assert settles(served, "None") and ask(served).finish_reason == "stop"
    served.engine.scheduler._admit = lambda: 1 / 0
    with pytest.raises(BusyError):
        raise ask(served)
    assert settles(served, "died")
    with pytest.raises(BusyError, match="stopped"):
        ask(served)


def test_a_full_queue_refuses_and_a_cancel_makes_room():
    served = Service(lambda: qn.load("demo"), max_batch=1, max_queue=1)
    with served.engine.scheduler.lock():
        first, second, third = (served.engine.text_request("Hi") for _ in range(3))
        served.submit(first, print), served.submit(second, print)
        with pytest.raises(BusyError, match="2 requests"):
            served.submit(third, print)
        first.cancel(), second.cancel()
    assert ask(served).finish_reason == "stop"
    served.close()
    with pytest.raises(qn.QNextError, match="nowhere"):
        Service(lambda: qn.load("/nowhere"))
