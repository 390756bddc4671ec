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
from mlx_qnext.engine.service import BusyError, Service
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
from mlx_qnext.server.protocols.base import Translator, encode
from mlx_qnext.server.protocols.openai import Chat, Completions
from mlx_qnext.server.protocols.responses import Responses
from mlx_qnext.text.messages import Json

TRANSLATORS: dict[str, Callable[[Json, Served], Translator]] = {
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
# Keep-alive intervals for which a stream waits for its model in silence. Once it has started, a
# refusal can no longer have its own status.
_LOAD_PATIENCE = 6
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
    streaming: Translator | None = None  # Once the response has started, errors are its events.
    notes: list[str] = field(default_factory=list)
    lease: Lease | None = None

    async def write(self, text: str, more: bool = True) -> None:
        await self.send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def open_stream(self, translator: Translator) -> None:
        """Start the response, unless it has started."""
        if not self.streaming:
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self.send(start)
            self.streaming = translator
            await self.write(encode(translator.opening()))


class Handler:
    """The ASGI application behind the routes of `TRANSLATORS`. `defaults` are reply options."""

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
        if translator := call.streaming:
            last = encode(translator.failed(failure)) if failure else last
            await call.write(last + translator.ending, more=False)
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
            route, model = call.http.scope["path"], self._pool.find(fields.get("model"))
            translator = await self._off_loop(TRANSLATORS[route], fields, self._served(model))
            service = await self._build(call, translator, model)
            self._ignored.note(route, translator.body.model_extra or ())
            if len(requests := translator.requests) > (most := service.capacity):
                raise QNextError(f"This server takes {most} prompts at once. Split the request.")
            for request in requests:
                service.submit(request, outputs.open(), self._progress(call.label))
            if translator.streams:
                return await self._stream(call, translator)
            while outputs.unfinished:
                await outputs.wait(None)
                outputs.take()
            # The logprobs of long prompts take a while to write.
            return await self._off_loop(lambda: json.dumps(translator.whole(outputs.replies())))
        finally:
            watcher.cancel()
            for request in requests:
                request.cancel()

    async def _build(self, call: _Call, translator: Translator, model: PooledModel) -> Service:
        """Make the engine's requests. Other models are unloaded if they leave too little room."""

        def build(service: Service) -> None:
            served = self._served(model)
            builder = RequestBuilder(served, service.engine, self._decoders, call.cancelled)
            translator.build(builder)
            if builder.left_out:
                call.notes = [f"parts that could not be shown: {builder.left_out}"]

        service = await self._lease(call, translator, model)
        was_crowded = self._pool.crowds(model, math.inf)  # The others may go during the build.
        try:
            await self._off_loop(build, service)
        except ContextError:
            if not (was_crowded or self._pool.crowds(model, math.inf)):
                raise
        else:
            wanted = max(map(_wanted_context, translator.requests), default=0)
            if not self._pool.crowds(model, wanted):
                return service
        service = await self._lease(call, translator, model, alone=True)
        await self._off_loop(build, service)
        return service

    async def _lease(
        self, call: _Call, translator: Translator, model: PooledModel, alone: bool = False
    ) -> Service:
        if call.lease:  # Holding it while waiting could block the model that is waited for.
            self._pool.release(call.lease)
        call.lease = lease = self._pool.lease(model, alone)
        if not lease.ready.done():
            ready = asyncio.wrap_future(lease.ready)
            ready.add_done_callback(asyncio.Future.exception)  # Or asyncio would log it as unread.
            patience = self._keep_alive * (1 if call.streaming else _LOAD_PATIENCE)
            timeout = max(patience, _PACE) if translator.streams else None
            while not (await asyncio.wait([ready], timeout=timeout))[0]:
                await call.open_stream(translator)
                await call.write(encode(translator.keep_alive()))
                timeout = max(self._keep_alive, _PACE)
        try:
            return lease.ready.result()
        except BusyError:
            raise
        except QNextError as error:
            raise Failure(503, f"{model.name} cannot be loaded. {error}", "server_error") from error

    def _served(self, model: PooledModel) -> Served:
        return Served(model.name, self._defaults, self._items)

    async def _stream(self, call: _Call, translator: Translator) -> str:
        def events(pieces: dict[int, Reply]) -> str:
            return "".join(encode(translator.piece(*item)) for item in pieces.items())

        await call.open_stream(translator)
        outputs, due = call.outputs, time.monotonic() + self._keep_alive
        while outputs.unfinished:
            await outputs.wait(due - time.monotonic(), eager=True)
            new = outputs.take()
            is_long = any(piece.prompt_logprobs for piece in new.values())
            text = await self._off_loop(events, new) if is_long else events(new)
            # Pieces can come and give no text, all through a long tool call.
            if text or (outputs.unfinished and time.monotonic() >= due):
                await call.write(text or encode(translator.keep_alive()))
                due = time.monotonic() + self._keep_alive
            if new and outputs.unfinished:
                pace = max(_PACE, _PACE_PER_REQUEST * len(self._tasks))
                await outputs.wait(min(pace, _SLOWEST_PACE))
        return encode(translator.closing(outputs.replies()))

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
