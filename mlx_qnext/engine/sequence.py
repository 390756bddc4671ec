"""One request, from its prompt to the end of its reply."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.drafters import Drafter
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import Options
from mlx_qnext.engine.output_processor import OutputProcessor
from mlx_qnext.engine.outputs import Logprob, Reply
from mlx_qnext.engine.prompts import Prompt
from mlx_qnext.engine.sampler import (
    NOT_A_NUMBER,
    Sampler,
    Samples,
    Sampling,
    logprobs_of,
    not_a_number,
)
from mlx_qnext.errors import QNextError, explained
from mlx_qnext.text.constraints.mask import GrammarMask

Deliver = Callable[[Reply | Exception], None]
Progress = Callable[[int, int], None]

UPKEEP_EVERY = 256  # Tokens of a reply between checks of the memory that it has grown into.


@dataclass(frozen=True)
class Prediction:
    """A pass's logits [B, T, vocab], and their samples unless every row has a grammar."""

    sampler: Sampler
    logits: mx.array
    samples: Samples | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return self.samples.arrays if self.samples else [self.logits]


class Sequence:
    """Any thread may make or cancel one, which does no MLX work. It is submitted once.

    It prefills until it has a prediction, and then decodes. If it is preempted it drops its cache,
    and later prefills the prompt and the reply so far.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: Options,
        outputs: OutputProcessor,
        grammar: GrammarMask | None,
        memory: MemoryPlan,
        context_length: int | None,
    ) -> None:
        self.prompt, self.turns, self.multimodal = prompt.tokens, prompt.turns, prompt.multimodal
        self.options, self.outputs, self.grammar = options, outputs, grammar
        self.scores_prompt = prompt.is_scored
        self.reply: list[int] = []  # With the stop token, if it came.
        self.ended = False
        self.is_wanted: Callable[[], bool] = lambda: True  # If not, it waits for its reader.
        self._deliver: Deliver = lambda item: None
        self._progress: Progress | None = None

        memory = self.multimodal.planned(memory) if self.multimodal else memory
        self.tower_bytes = memory.footprint.tower
        self.chunk = memory.chunk_for(len(self.prompt) + 1)
        self.max_drafts = memory.max_drafts(len(self.prompt) + UPKEEP_EVERY)
        wanted = math.inf if options.max_tokens is None else options.max_tokens
        self._limit = min(wanted, memory.context_limit(context_length) - len(self.prompt))

        self.stamp = 0  # Orders its snapshots among those of other requests.
        self.sampling: Sampling | None = None
        self.drafters: list[Drafter] = []
        self._forced = outputs.forced
        self.release()

    def release(self) -> None:
        """Drop everything that a prefill can bring back."""
        self.batch: Any = None  # The cache of the latest pass, in which this is one `row`.
        self.row = 0
        self.in_flight: list[Any] = [None, None]  # The latest step's midpoint and result.
        self.is_pipelined = False  # The latest step was a plain one, and may still be running.
        self._next: tuple[Prediction, int, int] | None = None  # With a row and a column in it.
        self._sample: tuple[Samples, int, int] | None = None
        if self.multimodal:
            self.multimodal.release()
        if self.ended:  # Its reader may keep it for longer than the model should stay in memory.
            self.sampling, self.drafters, self.multimodal = None, [], None

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.reply]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)

    @property
    def left(self) -> float:
        """The tokens that `max_tokens`, the context and the memory still allow."""
        return self._limit - len(self.reply)

    @property
    def computed(self) -> int:
        """The tokens that are in its cache."""
        return self.batch.lengths[self.row] if self.batch else 0

    @property
    def is_decoding(self) -> bool:
        return self._next is not None

    @property
    def is_complete(self) -> bool:
        needs_prefill = self.scores_prompt and not self.is_decoding
        return self.outputs.stopped or (self.left <= 0 and not needs_prefill)

    @property
    def is_forced(self) -> bool:
        """Its next token is fixed in advance, as at the end of a thinking budget."""
        return bool(self._forced)

    @property
    def cache(self) -> Any:
        is_alone = len(self.batch.lengths) == 1
        return self.batch if is_alone else self.batch.select(self.row, self.row + 1)

    @cache.setter
    def cache(self, cache: Any) -> None:
        self.batch, self.row = cache, 0

    def open(self, deliver: Deliver, progress: Progress | None = None) -> None:
        """`deliver` gets each piece of the reply, or one error, from the thread that steps."""
        self._deliver, self._progress = deliver, progress
        self.outputs.start()

    def truncate(self, length: int, turns: list[int]) -> None:
        """Keep only the prompt's start, with these turn boundaries. Call it before submitting."""
        self.prompt, self.turns = self.prompt[:length], turns

    def cancel(self) -> None:
        self.ended = True

    def report_progress(self) -> None:
        if self._progress and not self.reply:
            self._progress(self.computed, self.length)

    def expect(self, prediction: Prediction, row: int = 0, column: int = 0) -> None:
        """Say where the next token's logits are."""
        self._next = prediction, row, column
        samples = None if self.grammar else prediction.samples
        self._sample = (samples, row, column) if samples else None

    def next_place(self) -> tuple[mx.array, int, int]:
        """An int32 array, perhaps not computed yet, and the next token's row and column in it."""
        if self._forced:
            return mx.array([[self._forced[0]]], mx.int32), 0, 0
        samples, row, column = self._sampled()
        return samples.tokens, row, column

    def next_token(self) -> mx.array:
        """int32 [1, 1]."""
        tokens, row, column = self.next_place()
        return tokens[row : row + 1, column : column + 1]

    def peek(self) -> int:
        """The next token's value, which may mean waiting for the GPU."""
        if self._forced:
            return self._forced[0]
        samples, row, column = self._sampled()
        return samples.values[0][row][column]

    def append(self, token: int) -> None:
        """Add the next token to the reply, and deliver whatever text it completes."""
        if token == NOT_A_NUMBER:
            raise not_a_number()
        assert self.sampling
        logprob = self._logprob(token) if self.options.logprobs else None
        if self._forced:
            self._forced.popleft()
        self.reply.append(token)
        self.sampling.record(token)
        for drafter in self.drafters:
            drafter.note(token)
        piece = self.outputs.feed(token, logprob)
        if piece and self.grammar:
            self.grammar.accept(token)
        if piece and not self.ended:
            self._deliver(piece)

    def end(self, last: Reply | Exception) -> None:
        if not self.ended:
            self.ended = True
            self._deliver(explained(last) if isinstance(last, Exception) else last)

    def _sampled(self) -> tuple[Samples, int, int]:
        if self._sample is None:
            assert self.sampling and self._next
            prediction, row, column = self._next
            allowed = self.grammar.allowed() if self.grammar else None
            logits = prediction.logits[row : row + 1, column : column + 1]
            mask = None if allowed is None else mx.array(allowed)
            samples = prediction.sampler([self.sampling], logits, allowed=mask)
            mx.async_eval(samples.arrays)
            self._sample = samples, 0, 0
        return self._sample

    def _logprob(self, token: int) -> Logprob:
        top = self.options.top_logprobs
        if not self._forced:
            samples, row, column = self._sampled()
            return samples.logprob(row, column, top)
        assert self._next
        prediction, row, column = self._next
        logits = prediction.logits[row, column : column + 1]
        return logprobs_of(prediction.sampler.kernels, logits, [token], top)[0]


@contextmanager
def failing(*sequences: Sequence) -> Iterator[None]:
    """An error in the block ends these sequences only. An interrupt also reaches the caller."""
    try:
        yield
    except BaseException as error:
        interrupted = QNextError("The engine was interrupted. Ask again.")
        for sequence in sequences:
            sequence.end(error if isinstance(error, Exception) else interrupted)
        if not isinstance(error, Exception):
            raise
