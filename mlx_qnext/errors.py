"""The exceptions that callers need to catch."""

from collections.abc import Iterator
from contextlib import contextmanager

# Metal's words for a command buffer that macOS ended because it ran too long.
_WATCHDOG = ("Impacting Interactivity", "GPU Timeout Error")


class QNextError(Exception):
    """A problem that the user can put right. The message names the cause and the remedy."""


class ContextError(QNextError):
    """The prompt is longer than the model's context, or than the memory holds."""


class ModelError(QNextError):
    """The model or its files failed while it ran. The request is not at fault."""


class NotANumberError(ModelError):
    """The model's output is not a number, which an overflow or damaged weights can cause."""


class WatchdogError(ModelError):
    """macOS ended the GPU's work. The message is fit to show to a server's client."""


def explained(error: Exception) -> Exception:
    """A WatchdogError in place of MLX's report of one. Any other error is returned as it is."""
    words = next((each for each in _WATCHDOG if each in str(error)), None)
    if not (words and isinstance(error, RuntimeError)):
        return error
    explanation = WatchdogError(
        f"macOS stopped the GPU's work because it held the GPU too long ({words}). Try again with "
        "a smaller prefill_chunk, such as --prefill-chunk 512, with fewer apps that use the GPU, "
        "or with the display asleep."
    )
    explanation.__cause__ = error
    return explanation


@contextmanager
def explaining_watchdog() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (explanation := explained(error)) is error:
            raise
        raise explanation from error


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
