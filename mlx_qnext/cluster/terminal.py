"""The terminal's mode, which a process that ends at once would leave as the line editor set it."""

import os
import termios
from collections.abc import Callable
from contextlib import suppress

_INPUT, _OUTPUT = 0, 1
_AS_USUAL = b"\x1b[?2004l\x1b[?25h\x1b[0m\r\n"  # No bracketed paste, a cursor, and plain text.


def terminal_restorer() -> Callable[[], None]:
    """A function that puts the terminal back as it is now, if there is one."""
    try:
        mode = termios.tcgetattr(_INPUT)
    except termios.error:
        return lambda: None

    def restore() -> None:
        with suppress(OSError, termios.error):
            if os.tcgetpgrp(_INPUT) != os.getpgrp():  # A job in the background would be stopped.
                return
            termios.tcsetattr(_INPUT, termios.TCSANOW, mode)
            if os.isatty(_OUTPUT):
                os.write(_OUTPUT, _AS_USUAL)

    return restore
