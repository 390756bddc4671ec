"""A reply as an asynchronous generator. A thread runs the scheduler, so the event loop is free.

Importing asyncio takes a while, so this module is imported only when it is used.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import suppress

from mlx_qnext.engine.output_stream import MAX_UNREAD
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.scheduler import Scheduler
from mlx_qnext.engine.sequence import Progress, Sequence


async def stream_outputs_async(
    scheduler: Scheduler, stepper: Executor, make: Callable[[], Sequence], progress: Progress | None
) -> AsyncGenerator[Reply, None]:
    """`stepper` has one thread, whose steps serve all readers. `progress` runs on the loop."""
    sequence = await asyncio.to_thread(make)  # Tokenizing and decoding images take a while too.
    loop, has_news = asyncio.get_running_loop(), asyncio.Event()
    unread: deque[Reply | Exception | tuple[int, int]] = deque()
    item: object

    def wake(*_: object) -> None:
        try:
            loop.call_soon_threadsafe(has_news.set)
        except RuntimeError:  # The loop has closed, so nobody will read on.
            sequence.cancel()

    def deliver(item: Reply | Exception | tuple[int, int]) -> None:
        unread.append(item)
        wake()

    sequence.is_wanted = lambda: len(unread) < MAX_UNREAD
    sequence.open(deliver, progress and (lambda *counts: deliver(counts)))
    stepping = None
    try:
        scheduler.submit(sequence)
        while True:
            while not unread:
                if stepping is None or stepping.done():
                    if stepping:
                        stepping.result()
                    stepping = stepper.submit(_step_for, scheduler, sequence)
                    stepping.add_done_callback(wake)
                await has_news.wait()
                has_news.clear()
            if isinstance(item := unread.popleft(), Exception):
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
        with suppress(RuntimeError):  # The interpreter is exiting.
            stepper.submit(_step_for, scheduler, sequence)


def _step_for(scheduler: Scheduler, sequence: Sequence) -> None:
    """Step until the sequence's reader is far enough behind, or release it once it has ended."""
    scheduler.adopt_thread()
    while True:
        with scheduler.lock():
            if sequence.ended or not sequence.is_wanted():
                return scheduler.sweep()
            scheduler.step()
        time.sleep(0)  # The lock is not fair, and another thread may be waiting for it.
