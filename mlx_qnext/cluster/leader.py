"""The whole model as rank 0's engine sees it."""

import atexit
import itertools
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import mlx.core as mx

from mlx_qnext.cluster.ranks import NAP, Order, Rank
from mlx_qnext.engine.footprint import Footprint
from mlx_qnext.errors import QNextError
from mlx_qnext.model.hybrid import Glimpse
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear


class Conductor:
    """Gives the orders from a thread of its own, so that Ctrl-C cannot leave a pass half done."""

    def __init__(self, rank: Rank, needs: Footprint, timeout: float) -> None:
        self.needs, self.numbers = needs, itertools.count()
        self._rank, self._timeout, self._closed = rank, timeout, False
        # A finalizer may put to this kind of queue.
        self._queue: SimpleQueue[tuple[Order | None, Sequence[mx.array], Any]] = SimpleQueue()
        self._thread = threading.Thread(target=self._conduct, name="ranks", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def tell(self, *order: Any) -> None:
        """It goes out with the next pass, or when the ranks next meet."""
        self._queue.put(([*order], (), None))

    def run(self, order: Order, inputs: Sequence[mx.array]) -> mx.array:
        if self._closed:
            raise QNextError("The engine is closed. Load the model again.")
        mx.eval(inputs)  # Unevaluated work belongs to its thread.
        answer: SimpleQueue[mx.array] = SimpleQueue()
        self._queue.put((order, inputs, answer))
        return answer.get()

    def close(self) -> None:
        self._closed = True
        self._queue.put((None, (), None))
        self._thread.join()
        atexit.unregister(self.close)

    def _conduct(self) -> None:
        with self._rank.link.watched(self._timeout):
            while self._meet():
                pass
            self._rank.link.exchange(None)

    def _meet(self) -> bool:
        orders: list[Order] = []
        inputs: Sequence[mx.array] = ()
        answer = None
        with suppress(Empty):
            while answer is None:
                order, inputs, answer = self._queue.get(timeout=NAP)
                if order is None:
                    return False
                orders.append(order)
        self._rank.link.exchange(orders)
        result = self._rank.obey(orders, *inputs)
        if answer is not None:
            answer.put(result)
        return True


@dataclass(frozen=True, eq=False)
class SplitState:
    """Stands for a state whose parts the ranks keep, for as long as this lives.

    `shadow` is a KV cache of two bytes a token that grows and branches as theirs do, so that the
    engine can tell what states share. `memory` stands for the recurrent state in the same way.
    """

    conductor: Conductor
    shadow: KVCache
    lag: int = 0
    memory: object = field(default_factory=object)
    number: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "number", next(self.conductor.numbers))
        weakref.finalize(self, self.conductor.tell, "drop", self.number)

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.shadow.length,)

    def arrays(self) -> list[mx.array]:
        return self.shadow.buffer.arrays

    def halfway(self) -> None:
        return None

    def fork(self) -> "SplitState":
        return self

    def compact(self) -> "SplitState":
        return self

    def reserve(self, total: int, anew: bool = False) -> "SplitState":
        state = replace(self, shadow=self.shadow.reserve(total, anew))
        self.conductor.tell("reserve", state.number, self.number, total, anew)
        return state

    def moved(self, old: "SplitState", new: "SplitState") -> "SplitState":
        state = replace(self, shadow=self.shadow.moved(old.shadow, new.shadow))
        self.conductor.tell("move", state.number, self.number, old.number, new.number)
        return state

    def holdings(self) -> dict[int, int]:
        needs, buffer = self.conductor.needs, self.shadow.buffer
        return {
            id(self.memory): needs.recurrent_state,
            id(buffer): buffer.capacity * needs.kv_per_token,
        }


class SplitModel:
    recurrent = True
    separate_head = True
    keeps_old_states = True

    def __init__(self, rank: Rank, conductor: Conductor, embedding: Linear, head: Linear) -> None:
        self.vocab_size = rank.config.vocab_size
        self.context_length: int | None = rank.config.context_length
        self.dtype, self.conductor = rank.dtype, conductor
        self._embedding, self._head = embedding, head

    def new_state(self, capacity: int = 0) -> SplitState:
        state = SplitState(self.conductor, KVCache.empty(1, 1, mx.uint8, capacity))
        self.conductor.tell("new", state.number, capacity)
        return state

    def __call__(self, tokens: mx.array, state: SplitState) -> tuple[mx.array, SplitState]:
        """tokens [1, T] -> the final norm's output [1, T, hidden], and the next state."""
        return self._run(state, state.lag, state.lengths[0] - state.lag, self._embed(tokens))

    def see(self, glimpse: Glimpse, state: SplitState) -> tuple[mx.array, SplitState]:
        x = self._embed(glimpse.tokens)
        x[0, glimpse.rows] = glimpse.embeddings.astype(self.dtype)
        lag = state.lengths[0] + x.shape[1] - glimpse.following
        return self._run(state, lag, None, x, glimpse.positions)

    def logits(self, features: mx.array) -> mx.array:
        return self._head(features)

    def export_states(self, states: object) -> NoReturn:
        raise QNextError("A split model's state cannot be saved or loaded. Use one machine.")

    import_states = export_states

    def _embed(self, tokens: mx.array) -> mx.array:
        return self._embedding.take_rows(tokens).dense().astype(self.dtype)

    def _run(
        self, state: SplitState, lag: int, start: int | None, *inputs: mx.array
    ) -> tuple[mx.array, SplitState]:
        count = inputs[0].shape[1]
        shadow = state.shadow.append(mx.zeros((1, 2, count, 1), mx.uint8))
        after = SplitState(self.conductor, shadow, lag)
        return self.conductor.run(["pass", after.number, state.number, count, start], inputs), after
