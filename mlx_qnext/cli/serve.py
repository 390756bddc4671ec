"""`mlx-qnext serve`."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Annotated, Any, TextIO

import typer

from mlx_qnext.checkpoint.tensors import allow_open_files
from mlx_qnext.cli.options import MODEL_HELP, LoadFlags, ReplyFlags, with_flags
from mlx_qnext.cli.precision import ADVICE, prefers_float16
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.scheduler import DEFAULT_BATCH, LARGEST_BATCH
from mlx_qnext.engine.service import Service
from mlx_qnext.errors import QNextError

_QUEUE = 256
ApiKey = Annotated[
    str | None, typer.Option(envvar="MLX_QNEXT_API_KEY", help="The key that clients must send.")
]


@with_flags
def serve(
    *,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Admit this web page's or app's origin; repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Admit this name in the Host header; repeatable.")
    ] = None,
    max_batch: Annotated[
        int, typer.Option(min=1, max=LARGEST_BATCH, help="The most replies made at once.")
    ] = DEFAULT_BATCH,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests that wait.")] = _QUEUE,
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
    loading.follow(model)
    check_key(api_key)
    if not quiet:
        log_to(sys.stderr)
    access: dict[str, Any] = {"allow_origins": allow_origin or (), "allow_hosts": allow_host or ()}
    access["json_limits"] = json_limits
    server = running(model, flags, loading, host, port, api_key, max_batch, max_queue, **access)
    with suppress(KeyboardInterrupt), server as url:
        note(f"Serving {model} at {url}. Ctrl-C stops it.")
        while True:
            time.sleep(1)  # A signal that lands on another thread does not end a wait.


@contextmanager
def running(
    model: str,
    flags: ReplyFlags,
    loading: LoadFlags,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    max_batch: int = DEFAULT_BATCH,
    max_queue: int = _QUEUE,
    **access: Any,
) -> Iterator[str]:
    """Takes the port, loads the model, and yields the server's URL."""
    from mlx_qnext.server.running import is_loopback, listen, serving  # FastAPI is slow to import.

    allow_open_files(max_batch + max_queue + 1024)  # Each connection is one.
    with listen(host, port) as listener:
        if api_key is None and not is_loopback(listener):
            note(f"Warning: anyone who can reach {host} can use the model. Set --api-key.")
        with closing(Service(lambda: loading.load(model), max_batch, max_queue)) as service:
            _check(service, defaults := dict(flags))
            if not loading.get("dtype") and prefers_float16(model):
                note(ADVICE, dim=True)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            access |= {"listener": listener, "api_key": api_key}
            with serving(service, model, defaults=defaults, **access) as url:
                yield url


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise QNextError("The API key must be one word of ASCII. Choose another.")


def log_to(stream: TextIO) -> None:
    logging.basicConfig(stream=stream, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlx_qnext").setLevel(logging.INFO)


def _check(service: Service, defaults: dict[str, Any]) -> None:
    """A bad flag should stop the command, not every request. A base model has no template."""
    template = ("thinking", "reasoning_effort", "preserve_thinking")
    if any(defaults[name] is not None for name in template):
        service.engine.chat_request([{"role": "user", "content": "Hi"}], **defaults)
    else:
        service.engine.text_request("Hi", **{k: defaults[k] for k in defaults.keys() - template})
