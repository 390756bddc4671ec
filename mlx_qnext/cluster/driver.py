"""Rank 0's side of a split: the driver of all ranks, and the model that the engine sees."""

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

from mlx_qnext.cluster.ranks import IDLE_SECONDS, Command, Rank
from mlx_qnext.engine.footprint import Footprint
from mlx_qnext.engine.process import clean_up_at_thread_exit
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.interface import ForwardBatch, ForwardOutput
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.model import Embedding


class Driver:
    """Sends commands from a thread of its own, so that Ctrl-C cannot leave a pass half done."""

    def __init__(self, rank: Rank, needs: Footprint, timeout: float) -> None:
        self.needs, self.numbers = needs, itertools.count()
        self._rank, self._timeout = rank, timeout
        # A SimpleQueue, because finalizers put commands in it.
        self._queue: SimpleQueue[tuple[Command | None, Sequence[mx.array], Any]] = SimpleQueue()
        self._thread = threading.Thread(target=self._drive, name="ranks", daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self.close)

    def tell(self, *command: Any) -> None:
        """Queue a command. It is sent with the next pass, or when the idle ranks next meet."""
        self._queue.put(([*command], (), None))

    def run(self, command: Command, inputs: Sequence[mx.array]) -> mx.array:
        if not self._thread.is_alive():
            raise QNextError("The engine is closed. Load the model again.")
        mx.eval(inputs)  # Only this thread can evaluate what it has built.
        answer: SimpleQueue[mx.array] = SimpleQueue()
        self._queue.put((command, inputs, answer))
        return answer.get()

    def close(self) -> None:
        self._queue.put((None, (), None))
        self._thread.join()
        atexit.unregister(self.close)

    def _drive(self) -> None:
        clean_up_at_thread_exit()
        with self._rank.link.watched(self._timeout):
            while self._meet():
                pass
            self._rank.link.exchange(None)

    def _meet(self) -> bool:
        commands: list[Command] = []
        inputs: Sequence[mx.array] = ()
        answer = None
        with suppress(Empty):
            while answer is None:
                command, inputs, answer = self._queue.get(timeout=IDLE_SECONDS)
                if command is None:
                    return False
                commands.append(command)
        self._rank.link.exchange(commands)
        result = self._rank.execute(commands, *inputs)
        if answer is not None:
            answer.put(result)
        return True


@dataclass(frozen=True, eq=False)
class SplitCache:
    """A handle to a cache whose parts the ranks keep for as long as the handle lives.

    `shadow` is a KV cache of two bytes a token that grows and branches as the real ones do, so that
    the engine can tell which caches share memory. `fixed` does the same for the fixed entries.
    """

    driver: Driver
    shadow: KVCache
    rope_delta: int = 0
    fixed: object = field(default_factory=object)
    number: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "number", next(self.driver.numbers))
        weakref.finalize(self, self.driver.tell, "drop", self.number)

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.shadow.length,)

    def arrays(self) -> list[mx.array]:
        return [self.shadow.buffer.array]

    def fork(self) -> "SplitCache":
        return self

    def compact(self) -> "SplitCache":
        return self

    def reserve(self, total: int, copy: bool = False) -> "SplitCache":
        cache = replace(self, shadow=self.shadow.reserve(total, copy))
        self.driver.tell("reserve", cache.number, self.number, total, copy)
        return cache

    def moved(self, old: "SplitCache", new: "SplitCache") -> "SplitCache":
        cache = replace(self, shadow=self.shadow.moved(old.shadow, new.shadow))
        self.driver.tell("move", cache.number, self.number, old.number, new.number)
        return cache

    def holdings(self) -> dict[int, int]:
        needs, buffer = self.driver.needs, self.shadow.buffer
        kv_bytes = buffer.capacity * needs.kv_per_token
        return {id(self.fixed): needs.fixed_state, id(buffer): kv_bytes}


class SplitModel:
    separate_lm_head = immutable_cache = True
    batches, reads_tokens = False, True

    def __init__(self, rank: Rank, driver: Driver, embedding: Embedding, lm_head: Linear) -> None:
        self.vocab_size, self.recurrent = rank.config.vocab_size, bool(driver.needs.fixed_state)
        self.context_length: int | None = rank.config.context_length
        self.kernels = Kernels(runner=None)  # For the sampler. The ranks have their own.
        self.driver, self._embedding, self._lm_head = driver, embedding, lm_head

    def new_cache(self, capacity: int = 0) -> SplitCache:
        cache = SplitCache(self.driver, KVCache.empty(2, 1, mx.uint8, capacity))
        self.driver.tell("new", cache.number, capacity)
        return cache

    def forward(self, batch: ForwardBatch, cache: SplitCache) -> ForwardOutput:
        x, starts, (delta,) = self._embedding.of_batch(batch, cache.lengths, (cache.rope_delta,))
        count = x.shape[1]
        shadow = cache.shadow.append(mx.zeros((1, 2, count, 1), mx.uint8))
        after = SplitCache(self.driver, shadow, delta)
        start, inputs = (None, [x, starts]) if isinstance(starts, mx.array) else (starts[0], [x])
        command = ["pass", after.number, cache.number, batch.tokens[0].tolist(), start]
        return ForwardOutput(self.driver.run(command, inputs), after)

    def logits(self, hidden_states: mx.array) -> mx.array:
        return self._lm_head(hidden_states)

    @staticmethod
    def export_caches(caches: object) -> NoReturn:
        raise QNextError("A split model's state cannot be saved or loaded. Use one machine.")

    import_caches = export_caches
