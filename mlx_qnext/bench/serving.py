"""What a server's clients see: the speed of several streams at once, and the cost of HTTP."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from mlx_qnext.bench import client
from mlx_qnext.bench.measure import (
    GREEDY,
    RECOMMENDED,
    Figures,
    Workload,
    alternate,
    random_prompt,
    seconds,
)
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.sequence import Deliver, Progress
from mlx_qnext.engine.sequence import Sequence as Request
from mlx_qnext.engine.service import Service
from mlx_qnext.errors import QNextError
from mlx_qnext.server.running import serving

# Decodes prompts together without end, and yields the number of tokens from each step.
Steps = Callable[[Sequence[list[int]]], Iterator[int]]

_WARM_STEPS = 4
_WARM_TOKENS = 12
_HEADROOM = 1024  # The scheduler admits a request only with memory for this much of a reply.
_NEVER = 1e6  # Seconds between keep-alive events, which a client would take for a first token.


def batch_decode(steps: Steps, workload: Workload, vocab_size: int) -> Figures:
    """Total tokens per second over the best run of steps, once every stream is decoding."""
    streams, count = workload.streams, workload.generated
    prompts = [random_prompt(workload.prompt + n, vocab_size) for n in range(streams)]
    full = (time.perf_counter() for tokens in steps(prompts) if tokens == streams)
    times = [next(full) for _ in range(_WARM_STEPS + workload.runs * count + 1)][_WARM_STEPS::count]
    return {"batch_decode": streams * count / min(map(float.__sub__, times[1:], times))}


def engine_steps(
    engine: DirectEngine, prompts: Sequence[list[int]], **options: Any
) -> Generator[int, None, None]:
    """Our `Steps`. The engine must have no stop tokens."""
    scheduler, pieces = engine.scheduler, list[Reply | Exception]()
    scheduler.max_batch = len(prompts)
    requests = [engine.text_request(prompt, **GREEDY, **options) for prompt in prompts]
    try:
        for request in requests:
            request.open(pieces.append)
            scheduler.submit(request)
        while not scheduler.preemptions and not any(request.ended for request in requests):
            with scheduler.lock():
                scheduler.step()
            for error in (piece for piece in pieces if isinstance(piece, Exception)):
                raise error
            yield len(pieces)
            pieces.clear()
        raise QNextError(f"{len(prompts)} streams could not run together. Ask for fewer.")
    finally:
        for request in requests:
            request.cancel()
        with scheduler.lock():
            scheduler.sweep()


def lone_request(engine: DirectEngine, workload: Workload) -> Figures:
    """Tokens per second of a whole streamed request, whose prompt is in the prefix cache."""
    prompt, count = random_prompt(workload.prompt, engine.model.vocab_size), 2 * workload.generated
    options: dict[str, Any] = GREEDY | {"max_tokens": count}
    body = json.dumps({"prompt": prompt, "stream": True, **options})
    headers = {"content-type": "application/json"}

    def over_http() -> None:
        with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
            connection.request("POST", "/v1/completions", body, headers)
            if b'"length"' not in (answer := connection.getresponse().read()):
                raise QNextError(f"The server did not finish its reply: {answer[-300:]!r}")

    with closing(Service(lambda: engine)) as service, serving(service, "bench") as url:
        ways = (lambda: engine.generate(prompt, **options), over_http)
        _, *runs = ([count / seconds(way) for way in ways] for _ in range(1 + workload.runs))
    return {
        "lone_python": median(python for python, _ in runs),
        "lone_share": median(100 * served / python for python, served in runs),
    }


class _Together(Service):
    """Holds each reply at its first token, until all the `expected` ones have got that far."""

    def expect(self, count: int) -> None:
        self._expected, self._held, self._is_open = count, list[Request](), False

    def submit(self, request: Request, deliver: Deliver, progress: Progress | None = None) -> None:
        self._held.append(request)
        request.is_wanted = lambda: self._all_ready() or not request.is_decoding
        super().submit(request, deliver, progress)

    def _all_ready(self) -> bool:
        if not self._is_open and len(self._held) == self._expected:
            self._is_open = all(each.is_decoding or each.ended for each in self._held)
        return self._is_open


def served_streams(engine: DirectEngine, workload: Workload) -> Iterator[Figures]:
    """Total tokens per second, as a client in another process gets them. No stop tokens."""
    prompts = workload.stream_prompts(max(workload.clients), engine.model.vocab_size)
    count, totals = 2 * workload.generated, dict[int, float]()
    variants: dict[int, tuple[str, dict[str, Any]]] = {
        1: ("serve_logprobs", GREEDY | {"logprobs": 5}),
        8: ("serve_sampled", RECOMMENDED),
    }

    def speed(streams: int, count: int, options: dict[str, Any]) -> float:
        service.expect(streams)
        body, before = options | {"stream": True, "max_tokens": count}, service.stats()
        firsts, lasts = _run_client(url, [body | {"prompt": x} for x in prompts[:streams]])
        after = service.stats()
        if after.steps - before.steps > count or after.batch_failures > before.batch_failures:
            raise QNextError(f"{streams} streams did not decode together. Give fewer --clients.")
        return streams * (count - 1) / (min(lasts) - min(firsts))

    service = _Together(lambda: engine, len(prompts))
    with closing(service), serving(service, "bench", keep_alive=_NEVER) as url:
        for streams in sorted(workload.clients):
            contexts = [len(prompts[0]) + count + _HEADROOM] * streams
            if not engine.memory.holds(contexts, engine.memory.chunk):
                raise QNextError(f"{streams} streams do not fit in memory. Give fewer --clients.")
            kinds = dict([("", GREEDY), *([variants[streams]] if streams in variants else [])])
            for options in kinds.values():
                speed(streams, min(count, _WARM_TOKENS), options)
            timings = [partial(speed, streams, count, options) for options in kinds.values()]
            speeds = dict(zip(kinds, alternate(timings, workload.runs), strict=True))
            totals[streams] = greedy = speeds.pop("")
            figures = {f"serve_{streams}": greedy}
            if streams > 1 and 1 in totals:
                figures[f"serve_{streams}_gain"] = greedy / totals[1]
            yield figures | {name: value / greedy for name, value in speeds.items()}


def _run_client(url: str, bodies: list[dict[str, Any]]) -> Iterator[tuple[float, ...]]:
    """-> the times of the streams' first events, and those of their last."""
    job = json.dumps([urlsplit(url).netloc, bodies])
    command = [sys.executable, "-I", client.__file__]
    done = subprocess.run(command, input=job, capture_output=True, text=True, check=False)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise QNextError(f"The client failed ({last}). Try fewer --clients.")
    return zip(*json.loads(done.stdout), strict=True)
