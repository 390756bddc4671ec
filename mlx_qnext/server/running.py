"""Takes a port, and runs the server on it in a thread of its own."""

import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import uvicorn

from mlx_qnext.engine.service import Service
from mlx_qnext.errors import QNextError
from mlx_qnext.server.app import make_app
from mlx_qnext.server.auth import Auth
from mlx_qnext.server.handler import Handler
from mlx_qnext.server.metrics import Metrics
from mlx_qnext.server.pool import ModelPool
from mlx_qnext.text.messages import Json


def listen(host: str = "127.0.0.1", port: int = 0) -> socket.socket:
    """Port 0 is any that is free."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda f: f[0] != socket.AF_INET)
        with ExitStack() as on_failure:
            # asyncio turns Nagle's delay off only on a socket that names its protocol.
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise QNextError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host."
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serving(service: Service, name: str, **options: Any) -> AbstractContextManager[str]:
    """`serving_pool`, for one model that is already loaded."""
    return serving_pool(ModelPool.around(service, name), **options)


@contextmanager
def serving_pool(
    pool: ModelPool,
    *,
    listener: socket.socket | None = None,
    api_key: str | None = None,
    defaults: Json | None = None,
    keep_alive: float = 5.0,
    json_limits: bool = True,
    allow_origins: Sequence[str] = (),
    allow_hosts: Sequence[str] = (),
) -> Iterator[str]:
    """Yields the base URL, without /v1; by default a free loopback port. `pool` stays open."""
    with listener or listen() as listener:
        metrics = Metrics(pool)
        handler = Handler(pool, defaults or {}, metrics, keep_alive, json_limits)
        app = make_app(pool, handler, metrics)
        config = uvicorn.Config(
            Auth(app, is_loopback(listener), api_key, allow_origins, allow_hosts),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # Longer than clients keep idle connections, so that none is closed as it is reused.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2,
        )
        config.load()
        host, port = listener.getsockname()[:2]
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            handler.stop()
            server.should_exit = True
            thread.join()
