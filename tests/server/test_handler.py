import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import anthropic
import openai
import pytest

from mlx_qnext.engine import service
from mlx_qnext.engine.sequence import Sequence
from mlx_qnext.server.outputs import OutputQueue
from mlx_qnext.server.running import serving
from tests.support import user
from tests.support.server import (
    CHAT,
    MESSAGES,
    ROUTES,
    SUM,
    TEXT,
    body,
    eventually,
    refusal,
    started,
)


def test_models_and_metrics(server):
    for client in (server.openai, server.anthropic):
        assert [model.id for model in client.models.list()] == ["demo"]
        assert client.models.retrieve("demo").id == "demo"
    names = ['tokens_total{kind="completion"}', f'requests_total{{route="{CHAT}",status="200"}}']
    tokens, requests = map(server.metric, names)
    server.post(CHAT, limit=2)
    eventually(lambda: list(map(server.metric, names)) == [tokens + 2, requests + 1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_a_disconnect_stops_the_work(server, submitted, route, stream):
    endless = {"logit_bias": {server.engine.tokenizer.encode("7")[0]: 100}, "stream": stream}
    scheduler = server.engine.scheduler
    steps = scheduler.steps
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", route, json.dumps(body(route, limit=9999) | endless))
        eventually(lambda: scheduler.steps > steps)
    eventually(lambda: submitted[0].ended)
    steps = scheduler.steps
    eventually(lambda: not scheduler.running)
    assert scheduler.steps <= steps + 1


@pytest.fixture
def poisoned(server, monkeypatch):
    """A prompt with a 9 in it fails when its first token comes."""
    append = Sequence.append

    def appending(request, token):
        return 1 / 0 if "9" in server.text(request.prompt) else append(request, token)

    monkeypatch.setattr(Sequence, "append", appending)


def test_a_failing_request_fails_alone(server, poisoned):
    with ThreadPoolExecutor(5) as pool:
        good = pool.submit(server.post, MESSAGES, SUM, 3)
        for response in pool.map(lambda route: server.post(route, "9"), ROUTES):
            assert "ZeroDivisionError" in refusal(response, 503)
    assert good.result().json()["content"][0]["text"] == "3+5"
    assert server.http.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("route", "last"),
    [(CHAT, "data: [DONE]"), (MESSAGES, 'event: message_stop\ndata: {"type": "message_stop"}')],
)
def test_a_streams_framing(route, last, server):
    assert server.post(route, stream=True).text.endswith(f"\n\n{last}\n\n")


def test_a_stream_that_fails_says_so(server, poisoned):
    options = {"model": "demo", "stream": True}
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(server.openai.chat.completions.create(messages=[user("9")], **options))
    with pytest.raises(anthropic.APIError, match="ZeroDivisionError"):
        list(server.anthropic.messages.create(messages=[user("9")], max_tokens=5, **options))
    *_, last = server.openai.responses.create(input="9", **options)
    assert last.type == "response.failed"


def test_health_follows_the_engine(server, poisoned, monkeypatch):
    monkeypatch.setattr(service, "_PROBE_SECONDS", 0.01)
    with monkeypatch.context() as broken:
        broken.setattr(server.engine, "forward", lambda _: 1 / 0)
        server.post(TEXT, "9")
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.metric("healthy") == 0
    eventually(lambda: server.http.get("/health").status_code == 200)


def test_a_queued_stream_is_kept_alive_and_a_full_queue_refuses():
    with started(max_batch=1, max_queue=0, keep_alive=0.01) as server:
        with (
            server.engine.scheduler.lock(),
            server.http.stream("POST", MESSAGES, json=body(MESSAGES) | {"stream": True}) as first,
        ):
            lines = first.iter_lines()
            assert "event: ping" in lines
            for route in ROUTES:
                refusal(response := server.post(route, stream=True), 503)
                assert response.headers["retry-after"]
        eventually(lambda: server.post(CHAT).status_code == 200)


def test_a_stream_is_written_to_less_often_among_many_requests(server, monkeypatch):
    pauses, wait = [], OutputQueue.wait

    async def watched(self, seconds, eager=False):
        pauses.extend([] if eager else [seconds])
        await wait(self, seconds if eager else 0, eager)

    monkeypatch.setattr(OutputQueue, "wait", watched)
    request = body(TEXT, limit=4) | {"stream": True}
    server.http.post(TEXT, json=request)
    assert set(pauses) <= {0.02}
    with ThreadPoolExecutor(5) as clients, server.engine.scheduler.lock():
        for _ in range(5):
            clients.submit(server.http.post, TEXT, json=request)
        eventually(lambda: len(server.engine.scheduler.waiting) == 5)
    assert max(pauses) == pytest.approx(0.04)


def test_a_stop_while_a_body_is_arriving_is_a_503(server):
    with ExitStack() as stack:
        with serving(server.service, "demo") as url:
            connection = stack.enter_context(closing(http.client.HTTPConnection(url[7:])))
            connection.request(
                "POST", MESSAGES, b"{", {"content-length": "9", "expect": "100-continue"}
            )
            assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "overloaded_error")
