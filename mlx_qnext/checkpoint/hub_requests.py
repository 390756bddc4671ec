"""Calls to huggingface_hub: waiting out a rate limit, and explaining a failure."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from mlx_qnext.errors import QNextError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

T = TypeVar("T")

_MOST_WAITS = 5
_LONGEST_WAIT = 600  # Seconds. The hub counts requests in windows of five minutes.
_LONGEST_REASON = 500
_is_offline = ContextVar("is_offline", default=False)


class HubError(QNextError):
    """A request to the hub failed. `status` is that of its answer, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def offline() -> Iterator[None]:
    """Within the block, this thread makes no request: `ask` fails as it would with no network."""
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


def ask(call: Callable[[], T], failure: str, remedy: str | None = None) -> T:
    """The result of `call`. An error says `failure`, then the hub's reason, and then a remedy.

    huggingface_hub waits out a rate limit during a transfer, but not in most other requests.
    """
    if _is_offline.get():
        raise HubError(f"{failure} (a running server downloads nothing). Run `mlx-qnext pull`.")
    waits = itertools.count()
    while True:
        try:
            return call()
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            answer = _answer(error)
            status = answer.response.status_code if answer else None
            wait = _seconds_to_wait(answer, next(waits)) if answer and status == 429 else None
            if wait is None:
                reason, remedy = _reason(answer or error), remedy or _remedy(answer or error)
                raise HubError(f"{failure} ({reason}). {remedy}", status) from error
        warnings.warn(f"Hugging Face's rate limit was reached. Waiting {wait} s.", stacklevel=2)
        time.sleep(wait)


def _answer(error: BaseException | None) -> "HfHubHTTPError | None":
    """The hub's own answer, which the library may have wrapped in a vaguer error."""
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _seconds_to_wait(answer: "HfHubHTTPError", waits: int) -> int | None:
    from huggingface_hub.utils import parse_ratelimit_headers

    headers, wait = answer.response.headers, 2 ** (waits + 1)
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        wait = limit.reset_in_seconds + 1  # It is rounded down.
    elif headers.get("Retry-After", "").isdecimal():
        wait = int(headers["Retry-After"])
    return wait if waits < _MOST_WAITS and wait <= _LONGEST_WAIT else None


def _reason(error: BaseException) -> str:
    text = getattr(error, "server_message", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:_LONGEST_REASON].rstrip(".")


def _remedy(error: BaseException) -> str:
    from huggingface_hub import errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.GatedRepoError):
        login = ", and run `hf auth login`" * (status == 401)
        return f"It is gated: ask for access on its page{login}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "After the @, name one of its branches, tags or commits."
    if status == 401 or isinstance(error, errors.RepositoryNotFoundError):
        return "Check the name. A private model needs `hf auth login`."
    if status == 403:
        return "Check that your token may read it, or run `hf auth login`."
    if status == 429:
        return "That is a rate limit. Try again later; `hf auth login` raises the limit."
    if status >= 500:
        return "The fault is the server's. Try again later."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return "Check that the disk has room and that you may write there, and try again."
    return "Check the name and the connection, and try again. Finished files are kept."
