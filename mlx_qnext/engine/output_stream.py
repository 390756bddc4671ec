"""A reply as a generator. Whichever reader has nothing left to read runs the scheduler for all."""

import threading
from collections import deque
from collections.abc import Generator

from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.scheduler import Scheduler
from mlx_qnext.engine.sequence import Progress, Sequence

MAX_UNREAD = 64  # Pieces that other threads compute for a reader that is slow, or has gone.
_POLL_SECONDS = 0.005  # Between looks at what another thread's steps have delivered.


def stream_outputs(
    scheduler: Scheduler, sequence: Sequence, progress: Progress | None
) -> Generator[Reply, None, None]:
    """`progress` is called from the reader's thread, and without the scheduler's lock."""
    unread: deque[Reply | Exception | tuple[int, int]] = deque()
    reader, is_waiting = threading.get_ident(), False
    item: object

    def is_wanted() -> bool:
        return is_waiting or (reader != threading.get_ident() and len(unread) < MAX_UNREAD)

    sequence.is_wanted = is_wanted
    sequence.open(unread.append, progress and (lambda *counts: unread.append(counts)))
    try:
        scheduler.submit(sequence)
        while True:
            reader, is_waiting = threading.get_ident(), True
            while not unread:
                with scheduler.lock(_POLL_SECONDS) as is_held:
                    if is_held and not unread:
                        scheduler.step()
            is_waiting, item = False, unread.popleft()
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Reply):
                yield item
                if item.finish_reason:
                    return
            elif progress:
                progress(*item)
    finally:
        item = None  # An error's traceback has this frame, and the cycle would keep the model.
        sequence.cancel()
        with scheduler.lock(0) as is_held:  # If not, the thread that holds it will sweep.
            if is_held:
                scheduler.sweep()
