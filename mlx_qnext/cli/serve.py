"""`mlx-qnext serve`."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Annotated, Any, TextIO

import typer

from mlx_qnext.checkpoint.hub_requests import offline
from mlx_qnext.checkpoint.names import full_name, short_name
from mlx_qnext.checkpoint.tensors import allow_open_files
from mlx_qnext.cli.choose import choose_model, remember
from mlx_qnext.cli.options import (
    LoadFlags,
    ReplyFlags,
    context_limit,
    make_engine,
    model_argument,
    with_flags,
)
from mlx_qnext.cli.precision import ADVICE, prefers_float16
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.disk_store import default_folder
from mlx_qnext.engine.scheduler import DEFAULT_BATCH, LARGEST_BATCH
from mlx_qnext.engine.service import DEFAULT_QUEUE, Service
from mlx_qnext.errors import QNextError
from mlx_qnext.server.pool import ModelPool, PooledModel, Prepared
from mlx_qnext.util.numbers import checked_number

_LONGEST_IDLE = 525_600  # Minutes: a year.
_MODELS_HELP = "By default, the Qwen that you used last. With several, a request's model picks one."
ApiKey = Annotated[
    str | None, typer.Option(envvar="MLX_QNEXT_API_KEY", help="The key that clients must send.")
]


@with_flags
def serve(
    *,
    models: Annotated[list[str] | None, model_argument(_MODELS_HELP, metavar="MODEL")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    idle_unload: Annotated[
        float | None,
        typer.Option(metavar="MINUTES", help="Free a model's memory after this long unused."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Admit this web page's or app's origin; repeatable."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Admit this name in the Host header; repeatable.")
    ] = None,
    max_batch: Annotated[
        int, typer.Option(min=1, max=LARGEST_BATCH, help="The most replies made at once.")
    ] = DEFAULT_BATCH,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most requests that wait.")
    ] = DEFAULT_QUEUE,
    json_limits: Annotated[
        bool, typer.Option(help="Refuse a body with so many values that it would stall others.")
    ] = True,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Log only failures of the server.")
    ] = False,
    flags: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Reply and sampling flags are the requests' defaults."""
    models = [*{full_name(name): name for name in models or ()}.values()]
    _check_sharing(models, idle_unload, loading)
    loading.follow(models[0] if models else None)
    check_key(api_key)
    models = models or [choose_model(or_demo=False)]
    if not quiet:
        log_to(sys.stderr)
    access: dict[str, Any] = {"allow_origins": allow_origin or (), "allow_hosts": allow_host or ()}
    access["json_limits"] = json_limits
    limits = max_batch, max_queue, idle_unload
    server = running(models, flags, loading, host, port, api_key, *limits, **access)
    with suppress(KeyboardInterrupt), server as url:
        note(f"Serving {', '.join(models)} at {url}. Ctrl-C stops it.")
        while True:
            time.sleep(1)  # A signal that lands on another thread does not end a wait.


@contextmanager
def running(
    models: list[str],
    flags: ReplyFlags,
    loading: LoadFlags,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    max_batch: int = DEFAULT_BATCH,
    max_queue: int = DEFAULT_QUEUE,
    idle_minutes: float | None = None,
    **access: Any,
) -> Iterator[str]:
    """Takes the port, loads the first model, and yields the server's URL."""
    # FastAPI is slow to import.
    from mlx_qnext.server.running import is_loopback, listen, serving_pool

    allow_open_files(max_batch + max_queue + 1024)  # Each connection is one.
    with listen(host, port) as listener:
        if api_key is None and not is_loopback(listener):
            note(f"Warning: anyone who can reach {host} can use the model. Set --api-key.")
        is_serving = threading.Event()
        if loading.split:
            service = Service(partial(loading.load, models[0]), max_batch, max_queue)
            pool = ModelPool.around(service, models[0])
        else:
            if loading.get("prompt_cache") is None:
                loading = LoadFlags(loading | {"prompt_cache": str(default_folder())})
            prepare = partial(_prepare, loading, max_batch, max_queue, is_serving)
            pooled = [PooledModel(x, partial(prepare, x), _aliases(x)) for x in models]
            pool = ModelPool(pooled, idle_minutes and idle_minutes * 60, max_queue)
        with closing(pool):
            _open(pool, defaults := dict(flags), loading)
            is_serving.set()
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            access |= {"listener": listener, "api_key": api_key}
            with serving_pool(pool, defaults=defaults, **access) as url:
                yield url


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise QNextError("The API key must be one word of ASCII. Choose another.")


def log_to(stream: TextIO) -> None:
    logging.basicConfig(stream=stream, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlx_qnext").setLevel(logging.INFO)


def _check_sharing(models: list[str], idle_minutes: float | None, loading: LoadFlags) -> None:
    if idle_minutes is not None:
        checked_number("--idle-unload", idle_minutes, False, 0, _LONGEST_IDLE)
    if loading.split and (len(models) > 1 or idle_minutes is not None):
        raise QNextError("A split serves one model, and keeps it. Name one, with no --idle-unload.")
    for flag in ("adapter", "draft", "mtp"):
        if len(models) > 1 and loading.get(flag) not in (None, "off"):
            raise QNextError(f"--{flag} belongs to one model. Name one, or leave the flag out.")


def _aliases(model: str) -> list[str]:
    return [full_name(model), short_name(full_name(model))]


def _prepare(
    loading: LoadFlags, max_batch: int, max_queue: int, is_serving: threading.Event, model: str
) -> Prepared:
    """Whatever a model needs is downloaded as the server starts, and never for a request."""
    with offline() if is_serving.is_set() else nullcontext():
        plan = loading.plan(model, alone=True)

    def start(threads: Executor) -> Service:
        engine = make_engine(plan, shares_budget=True)  # On the pool's thread, not the service's.
        return Service(lambda: engine, max_batch, max_queue, threads)

    return Prepared(plan.memory, context_limit(plan), start)


def _open(pool: ModelPool, defaults: dict[str, Any], loading: LoadFlags) -> None:
    """Check every model and load the first, so that a mistake stops the command at once."""
    first, *others = pool.models
    for model in others:
        model.context = model.prepare().context
    lease = pool.lease(first)
    _check(service := lease.ready.result(), defaults)
    if not loading.get("dtype") and any(prefers_float16(model.name) for model in pool.models):
        note(ADVICE, dim=True)
    if folder := service.engine.prompt_cache:
        note(f"Prompts are cached on disk in {folder}. `--prompt-cache off` turns that off.")
    remember(first.name)
    pool.release(lease)


def _check(service: Service, defaults: dict[str, Any]) -> None:
    """A bad flag should stop the command, not every request. A base model has no template."""
    template = ("thinking", "reasoning_effort", "preserve_thinking")
    if any(defaults[name] is not None for name in template):
        service.engine.chat_request([{"role": "user", "content": "Hi"}], **defaults)
    else:
        service.engine.text_request("Hi", **{k: defaults[k] for k in defaults.keys() - template})
