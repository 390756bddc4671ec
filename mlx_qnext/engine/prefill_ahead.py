"""Prefills a conversation up to its next message, on a thread, while that message is being typed.

The work only leaves snapshots in the prefix cache, which compares tokens. So a wrong guess at the
next prompt costs time, and cannot change a reply.
"""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.sequence import Progress, Sequence
from mlx_qnext.errors import QNextError
from mlx_qnext.text.messages import Json

_CHUNK = 512  # Tokens. Whoever needs the engine next waits for at most this many.

_log = logging.getLogger(__name__)


class PrefillAhead:
    def __init__(self) -> None:
        # One lasting thread, because MLX traces compiled functions again on each new one.
        self._worker = ThreadPoolExecutor(1, "prefill-ahead")
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._sequence: Sequence | None = None

    def start(
        self,
        engine: DirectEngine,
        messages: list[Json],
        opening: list[Json],
        options: Json,
        progress: Progress = lambda done, total: None,
    ) -> Future[None]:
        """The next message will start with the content parts `opening`. This returns at once."""
        self.stop()
        stopped = self._stopped = threading.Event()

        def work() -> None:
            if not stopped.is_set():
                self._run(engine, _request(engine, messages, opening, options), stopped, progress)

        (done := self._worker.submit(work)).add_done_callback(lambda x: _report(x.exception()))
        return done

    def stop(self) -> None:
        """Does not wait. The chunk that is running still leaves its snapshot."""
        with self._lock:
            self._stopped.set()
            if self._sequence:
                self._sequence.cancel()

    def close(self) -> None:
        self.stop()
        self._worker.shutdown()

    def _run(
        self, engine: DirectEngine, sequence: Sequence, stopped: threading.Event, progress: Progress
    ) -> None:
        scheduler = engine.scheduler
        with self._lock:
            if stopped.is_set():
                return
            self._sequence = sequence
            sequence.open(_report, progress)
            scheduler.submit(sequence)
        while not sequence.ended:
            with scheduler.lock():
                if not sequence.ended:
                    scheduler.step()


def _request(
    engine: DirectEngine, messages: list[Json], opening: list[Json], options: Json
) -> Sequence:
    """The part of the prompt that two different next messages share."""

    def request(*turns: Json) -> Sequence:
        return engine.chat_request([*turns], **options | {"max_tokens": 1})

    sequence, other = (
        request(*messages, {"role": "user", "content": [*opening, {"type": "text", "text": text}]})
        for text in "a?"
    )
    pairs = enumerate(zip(sequence.prompt, other.prompt, strict=False))
    shared = next((n for n, (ours, theirs) in pairs if ours != theirs), 0)
    # The last question's boundaries keep their snapshots, for a retry or an edit.
    is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
    earlier = request(*messages[:-1]).turns if is_answered else ()
    turns = sorted(turn for turn in {*sequence.turns, *earlier, shared} if turn <= shared)
    # One token more, since a prompt can resume from a boundary's snapshot only if it goes past it.
    sequence.truncate(shared + 1, turns)
    sequence.chunk = min(sequence.chunk, _CHUNK)
    return sequence


def _report(outcome: Reply | BaseException | None) -> None:
    """A QNextError, such as a full context, reaches the user when the message itself meets it."""
    if isinstance(outcome, BaseException):
        level = logging.DEBUG if isinstance(outcome, QNextError) else logging.WARNING
        _log.log(level, "The background prefill failed: %r", outcome)
