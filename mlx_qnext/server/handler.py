"""Sees each HTTP request through: read, translate, submit, answer, and cancel what is left."""

import asyncio
import itertools
import json
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.sequence import Sequence
from mlx_qnext.engine.service import BusyError
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.server import body
from mlx_qnext.server.errors import GONE, Failure, failure_of
from mlx_qnext.server.items import RecentItems
from mlx_qnext.server.log import IgnoredFields, describe, log_request, logger
from mlx_qnext.server.metrics import Metrics
from mlx_qnext.server.outputs import OutputQueue
from mlx_qnext.server.pool import STOPPING, Lease, ModelPool, PooledModel
from mlx_qnext.server.prompts import RequestBuilder, Served
from mlx_qnext.server.protocols.anthropic import CountTokens, Messages
from mlx_qnext.server.protocols.base import Adapter, encode
from mlx_qnext.server.protocols.openai import Chat, Completions
from mlx_qnext.server.protocols.responses import Responses
from mlx_qnext.text.messages import Json

ADAPTERS: dict[str, Callable[[Json, RequestBuilder], Adapter]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
}

# Seconds between a stream's writes: faster tokens share one. Each write takes the GIL from the
# engine, so the more requests are open, the less often each is written to.
_PACE, _PACE_PER_REQUEST, _SLOWEST_PACE = 0.02, 0.008, 0.2
_LARGE_BODY = 1 << 20  # Bytes.
_REPLY_ROOM = 8192  # Tokens. Other models are unloaded if they leave a reply less than this.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class _Call:
    """The state of one HTTP request."""

    http: Request
    send: Send
    label: str
    outputs: OutputQueue = field(default_factory=OutputQueue)
    cancelled: threading.Event = field(default_factory=threading.Event)
    streaming: Adapter | None = None  # Once the response has started, errors are its events.
    notes: list[str] = field(default_factory=list)
    lease: Lease | None = None

    async def write(self, text: str, more: bool = True) -> None:
        await self.send({"type": "http.response.body", "body": text.encode(), "more_body": more})


class Handler:
    """The ASGI application behind the routes of `ADAPTERS`. `defaults` are options."""

    def __init__(
        self,
        pool: ModelPool,
        defaults: Json,
        metrics: Metrics,
        keep_alive: float,
        json_limits: bool,
    ) -> None:
        self._pool, self._metrics, self._keep_alive = pool, metrics, keep_alive
        self._defaults, self._json_limits, self._items = defaults, json_limits, RecentItems()
        # Workers mostly wait for the decoders, so a request with many photos holds up no other.
        self._workers, self._decoders = ThreadPoolExecutor(64), ThreadPoolExecutor(2)
        # Parsing holds the GIL, so the event loop would wait for every large body parsed at once.
        self._large_parser = ThreadPoolExecutor(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._numbers, self._ignored = itertools.count(1), IgnoredFields()
        self._stopping = False

    def stop(self) -> None:
        """End every request with an error, so that no connection holds up the exit."""
        self._stopping = True
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, started = scope["path"], time.monotonic()
        call = _Call(Request(scope, receive), send, f"#{next(self._numbers)} POST {route}")
        self._tasks.add(task := asyncio.create_task(self._answer(call)))
        failure: Failure | None = None
        try:
            last = await task
        except asyncio.CancelledError:
            failure = failure_of(BusyError(STOPPING)) if self._stopping else Failure(*GONE)
        except Exception as error:
            failure = failure_of(error)
        self._tasks.discard(task)
        call.cancelled.set()
        if call.lease:
            self._pool.release(call.lease)
            if len(self._pool.models) > 1:
                call.label += f" {call.lease.model.name}"
        status, reason = (failure.status, failure.message) if failure else (200, "")
        seconds, lasts = time.monotonic() - started, call.outputs.lasts()
        self._metrics.produced([piece.usage for piece in lasts])
        self._metrics.answered(route, status, seconds)
        log_request(call.label, status, [f"{seconds:.2f} s", *describe(lasts), *call.notes], reason)
        if adapter := call.streaming:
            last = encode(adapter.failed(failure)) if failure else last
            await call.write(last + adapter.ending, more=False)
        elif failure:
            await failure.response(call.http)(scope, receive, send)
        else:
            await Response(last, media_type="application/json")(scope, receive, send)

    async def _answer(self, call: _Call) -> str:
        """Returns the whole reply, or a stream's last events. A disconnect cancels this task."""
        if self._stopping:
            raise BusyError(STOPPING)
        raw, task = await body.read(call.http), asyncio.current_task()

        async def watch() -> None:
            while (await call.http.receive())["type"] != "http.disconnect":
                pass
            assert task
            task.cancel()

        watcher, requests, outputs = asyncio.create_task(watch()), [], call.outputs
        try:
            parser = self._large_parser if len(raw) > _LARGE_BODY else self._workers
            fields = await asyncio.wrap_future(parser.submit(body.parse, raw, self._json_limits))
            adapter, served = await self._route(call, fields)
            self._ignored.note(call.http.scope["path"], adapter.body.model_extra or ())
            if len(requests := adapter.requests) > (most := served.service.capacity):
                raise QNextError(f"This server takes {most} prompts at once. Split the request.")
            for request in requests:
                served.service.submit(request, outputs.open(), self._progress(call.label))
            if adapter.body.stream and requests:
                return await self._stream(call, adapter)
            while outputs.unfinished:
                await outputs.wait(None)
                outputs.take()
            # The logprobs of long prompts take a while to write.
            return await self._off_loop(lambda: json.dumps(adapter.whole(outputs.replies())))
        finally:
            watcher.cancel()
            for request in requests:
                request.cancel()

    async def _route(self, call: _Call, fields: Json) -> tuple[Adapter, Served]:
        """Translate the request for its model. If other models leave too little room, they go."""
        model = self._pool.find(fields.get("model"))
        served = await self._lease(call, model)
        try:
            adapter = await self._off_loop(self._translate, call, fields, served)
        except ContextError:
            if not self._pool.crowds(model, math.inf):
                raise
        else:
            if not self._pool.crowds(model, max(map(_wanted_context, adapter.requests), default=0)):
                return adapter, served
        served = await self._lease(call, model, alone=True)
        return await self._off_loop(self._translate, call, fields, served), served

    async def _lease(self, call: _Call, model: PooledModel, alone: bool = False) -> Served:
        if call.lease:  # Holding it while waiting could block the model that is waited for.
            self._pool.release(call.lease)
        call.lease = lease = self._pool.lease(model, alone)
        try:
            ready = lease.ready
            service = ready.result() if ready.done() else await asyncio.wrap_future(ready)
        except BusyError:
            raise
        except QNextError as error:
            raise Failure(503, f"{model.name} cannot be loaded. {error}", "server_error") from error
        return Served(service, model.name, self._defaults, self._items)

    def _translate(self, call: _Call, fields: Json, served: Served) -> Adapter:
        builder = RequestBuilder(served, self._decoders, call.cancelled)
        adapter = ADAPTERS[call.http.scope["path"]](fields, builder)
        if builder.left_out:
            call.notes = [f"parts that could not be shown: {builder.left_out}"]
        return adapter

    async def _stream(self, call: _Call, adapter: Adapter) -> str:
        def events(pieces: dict[int, Reply]) -> str:
            return "".join(encode(adapter.piece(*item)) for item in pieces.items())

        await call.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        call.streaming, outputs = adapter, call.outputs
        await call.write(encode(adapter.opening()))
        due = time.monotonic() + self._keep_alive
        while outputs.unfinished:
            await outputs.wait(due - time.monotonic(), eager=True)
            new = outputs.take()
            is_long = any(piece.prompt_logprobs for piece in new.values())
            text = await self._off_loop(events, new) if is_long else events(new)
            # Pieces can come and give no text, all through a long tool call.
            if text or (outputs.unfinished and time.monotonic() >= due):
                await call.write(text or encode(adapter.keep_alive()))
                due = time.monotonic() + self._keep_alive
            if new and outputs.unfinished:
                pace = max(_PACE, _PACE_PER_REQUEST * len(self._tasks))
                await outputs.wait(min(pace, _SLOWEST_PACE))
        return encode(adapter.closing(outputs.replies()))

    def _progress(self, label: str) -> Callable[[int, int], None]:
        """Logs a prefill that goes on for longer than the keep-alive interval."""
        due = time.monotonic() + self._keep_alive

        def report(done: int, total: int) -> None:
            nonlocal due
            if done < total and time.monotonic() >= due:
                due = time.monotonic() + self._keep_alive
                logger.info("%s prefill: %s of %s tokens", label, f"{done:,}", f"{total:,}")

        return report

    async def _off_loop(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._workers.submit(work, *arguments))


def _wanted_context(request: Sequence) -> int:
    return len(request.prompt) + min(request.options.max_tokens or _REPLY_ROOM, _REPLY_ROOM)
