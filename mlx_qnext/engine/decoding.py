"""The decode loop."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.depth import Choice
from mlx_qnext.engine.sampling import NOT_A_NUMBER, Sampler, checked, not_a_number
from mlx_qnext.engine.speculation import Drafting
from mlx_qnext.model.interface import LanguageModel, State

# A token, and how to get a state that has consumed the reply up to it, or up to the one before.
Produced = tuple[int, Callable[[], State]]

_TRIM_EVERY = 256  # Tokens between releases of buffers that a growing context has outgrown.


class Decoder:
    """Up to `limit` tokens, from the logits and state that a prefill left.

    Tokens that the caller puts in `forced` come next, in place of drawn ones.
    """

    def __init__(
        self,
        model: LanguageModel,
        logits: mx.array,
        state: State,
        sampler: Sampler,
        limit: float,
        forced: deque[int] | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self._model, self._sampler, self._drafting = model, sampler, drafting
        self._state: Any = state
        self._left, self._forced = limit, deque() if forced is None else forced
        self._token = checked(sampler.draw(logits), logits)  # The next to be produced.
        self._read: int | None = None  # Its value, if that has come with a verdict.
        self._steps_in_a_row = 0
        mx.async_eval(self._token)

    def __iter__(self) -> Iterator[Produced]:
        count = 0
        while self._left > 0:
            started = time.perf_counter()  # Choosing may wait for the step before.
            choice = self._choice()
            for token, state in self._block(choice) if choice else [self._step(started)]:
                if token == NOT_A_NUMBER:
                    raise not_a_number()
                self._left, count = self._left - 1, count + 1
                if self._drafting:
                    self._drafting.note(token)
                yield token, state
                if count % _TRIM_EVERY == 0:
                    mx.eval(self._state.arrays())  # Some state is read by nothing else.
                    mx.clear_cache()

    def _choice(self) -> Choice | None:
        if self._drafting is None or self._forced:
            return None
        room = self._left - 2  # A block also yields the next and one more.
        is_ready = self._steps_in_a_row == 0
        return self._drafting.choose(self._peek, is_ready, self._state.lengths[0], room)

    def _peek(self) -> int:
        return int(self._token) if self._read is None else self._read

    def _step(self, started: float) -> Produced:
        """Submits the next step before reading the token that goes into it.

        It goes in two halves, each as soon as the same half of the step before is done. So the GPU
        always has work waiting, and no KV buffer is written while an earlier step still reads it,
        which would make MLX copy the buffer.
        """
        before, drawn, self._read = self._state, self._token, None
        token = mx.array(self._forced.popleft(), mx.int32) if self._forced else drawn
        if self._left > 1:
            self._sampler.record(token)
            halfway = before.halfway()
            logits, self._state = step(self._model, token, before)
            self._token = checked(self._sampler.draw(logits), logits)
            del before, logits
            mx.eval(halfway)
            mx.async_eval(self._state.halfway())
            mx.eval(drawn)
            mx.async_eval(self._token)
            self._steps_in_a_row += 1
            if self._drafting and self._steps_in_a_row > 1:  # The first waits for no step.
                self._drafting.stepped(time.perf_counter() - started)
        return int(token), partial(_same, self._state)

    def _block(self, choice: Choice) -> Iterator[Produced]:
        assert self._drafting
        yield self._peek(), partial(_same, self._state)
        self._sampler.record(self._token)
        verdict = self._drafting.verify(choice, self._token, self._state, self._sampler)
        self._state, self._steps_in_a_row = verdict.rewind(len(verdict.accepted) + 1), 0
        self._token, self._read = verdict.on_device, verdict.following
        for consumed, token in enumerate(verdict.accepted, start=1):
            if self._forced:
                self._state = verdict.rewind(consumed)
                return
            self._sampler.record(token)
            self._drafting.accepted += 1
            yield token, partial(verdict.rewind, consumed + 1)


def step(model: LanguageModel, token: mx.array, state: State) -> tuple[mx.array, State]:
    features, state = model(token.reshape(1, 1), state)
    return model.logits(features).reshape(-1), state


def _same(state: State) -> State:
    return state
