"""The models of one server, which are loaded on demand and share one memory budget.

A request holds a `Lease` on its model, and a model is unloaded only when it has none. One thread
does all the loading and unloading, and the engines' threads are reused, because each thread that
uses MLX leaves an idle MLX thread behind.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import TypeVar

import mlx.core as mx

from mlx_qnext.engine import process
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.service import DEFAULT_QUEUE, BusyError, Service

T = TypeVar("T")

_log = logging.getLogger(__package__)

_WANTED_CONTEXT = 32768  # A model is loaded beside others only if this many tokens then fit.
_COUNTERS = ("steps", "evictions", "batch_failures")
STOPPING = "The server is stopping. Ask again once it is back."


@dataclass(frozen=True)
class Prepared:
    """A model whose weights `start` will read. `memory` and `context` are for it alone."""

    memory: MemoryPlan
    context: float
    start: Callable[[Executor], Service]  # Takes the threads that the service may run on.


@dataclass(eq=False)
class PooledModel:
    """`context` is the longest that it takes when it has the budget to itself."""

    name: str
    prepare: Callable[[], Prepared]
    aliases: Sequence[str] = ()
    context: float = 0
    service: Service | None = None
    leases: set["Lease"] = field(default_factory=set)
    last_used: float = 0
    is_leaving: bool = False  # It takes no new lease, so that those that it has can end.


@dataclass(eq=False)
class Lease:
    """`ready` gives the model's service once it is loaded, and if `alone` once no other is."""

    model: PooledModel
    alone: bool = False
    ready: Future[Service] = field(default_factory=Future)


class ModelPool:
    """It is thread-safe. A model that has had no request for `idle_seconds` is unloaded."""

    def __init__(
        self,
        models: Sequence[PooledModel],
        idle_seconds: float | None = None,
        max_queue: int = DEFAULT_QUEUE,
    ) -> None:
        self.models, self._idle_seconds, self._max_queue = models, idle_seconds, max_queue
        self._changed = threading.Condition()  # Guards the fields below, and those of the models.
        self._waiting: list[Lease] = []
        self._totals: Counter[str] = Counter()  # With the counters of the unloaded services.
        self._closed = self._is_loading = False
        self._thread = threading.Thread(target=self._work, name="loader", daemon=True)
        self._runners = ThreadPoolExecutor(len(models), "engine")

    @classmethod
    def around(cls, service: Service, name: str) -> "ModelPool":
        """One model, which the caller has loaded and will close."""
        engine = service.engine
        prepared = Prepared(engine.memory, engine.context_limit, lambda _: service)
        return cls([PooledModel(name, lambda: prepared, (), prepared.context, service)])

    def find(self, name: object) -> PooledModel:
        """The model that a request names, or else the first. Nothing else is ever looked up."""
        if isinstance(name, str):
            exact = [x for x in self.models if name == x.name]
            similar = [
                x for x in self.models if name.lower() in map(str.lower, (x.name, *x.aliases))
            ]
            return [*exact, *similar, self.models[0]][0]
        return self.models[0]

    def lease(self, model: PooledModel, alone: bool = False) -> Lease:
        """The caller must `release` it, whether or not it ever becomes ready."""
        lease = Lease(model, alone)
        lease.ready.set_running_or_notify_cancel()  # Only `release` withdraws it.
        with self._changed:
            if self._closed:
                raise BusyError(STOPPING)
            if model.service and not (model.is_leaving or alone):
                self._grant(lease)
            elif len(self._waiting) >= self._max_queue:
                raise BusyError(f"{len(self._waiting)} requests wait for a model. Try again soon.")
            else:
                self._waiting.append(lease)
                if self._thread.ident is None:
                    self._thread.start()
                self._changed.notify_all()
        return lease

    def release(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._waiting:
                self._waiting.remove(lease)
            elif lease in lease.model.leases:
                lease.model.leases.remove(lease)
                lease.model.last_used = time.monotonic()
            self._changed.notify_all()

    def crowds(self, model: PooledModel, tokens: float) -> bool:
        """Whether other models take memory that a leased `model` needs for this context."""
        if not (model.service and self._others(model)):
            return False
        return model.service.engine.context_limit < min(tokens, model.context)

    def fault(self) -> str | None:
        """Why a loaded model cannot serve now, if one cannot."""
        with self._changed:
            faults = {x.name: x.service.fault() for x in self.models if x.service}
        name, fault = next((item for item in faults.items() if item[1]), ("", None))
        return f"{name}: {fault}" if fault and len(self.models) > 1 else fault

    def stats(self) -> Counter[str]:
        """The fields of `Stats`, summed over the models, with `loaded_models` and `loads`."""
        with self._changed:
            services = [model.service for model in self.models if model.service]
            totals = self._totals + Counter(waiting=len(self._waiting), loaded_models=len(services))
            for service in services:
                totals.update(asdict(service.stats()))
        totals["active_bytes"] = mx.get_active_memory()
        return totals

    def close(self) -> None:
        """Open requests fail. A load that is under way is not waited for."""
        with self._changed:
            self._closed, is_loading = True, self._is_loading
            self._fail(self._waiting, BusyError(STOPPING))
            self._changed.notify_all()
        if self._thread.is_alive() and not is_loading:
            self._thread.join()
        for model in self.models:
            if model.service:
                model.service.close()
        self._runners.shutdown(wait=not is_loading)

    def _work(self) -> None:
        process.clean_up_at_thread_exit()
        while not self._closed:
            with self._changed:
                lease = self._waiting[0] if self._waiting else None
                model, seconds = self._next_to_expire()
                if lease is None and (seconds is None or seconds > 0):
                    if not self._closed:
                        self._changed.wait(seconds)
                    continue
                if lease is None and model:
                    model.is_leaving = True
            if lease:
                self._make_ready(lease)
            elif model:
                self._unload(model, "after it stood idle")

    def _next_to_expire(self) -> tuple[PooledModel | None, float | None]:
        """The model that has been idle for longest, and the seconds until it is unloaded."""
        idle = [model for model in self.models if model.service and not model.leases]
        if self._idle_seconds is None or not idle:
            return None, None
        model = min(idle, key=lambda each: each.last_used)
        return model, model.last_used + self._idle_seconds - time.monotonic()

    def _make_ready(self, lease: Lease) -> None:
        model = lease.model
        try:
            prepared = None if model.service else self._loading(model.prepare)
            while self._others(model) and (lease.alone or (prepared and not self._fits(prepared))):
                if not self._unload_one_for(model):
                    return
            if prepared and not self._closed:
                self._load(model, prepared)
        except BaseException as error:  # The thread must outlive any one model's failure.
            with self._changed:
                self._fail([each for each in self._waiting if each.model is model], error)
            return
        with self._changed:
            is_alone = not self._others(model)
            for each in self._waiting.copy():
                if each.model is model and (is_alone or not each.alone):
                    self._waiting.remove(each)
                    self._grant(each)

    def _unload_one_for(self, model: PooledModel) -> bool:
        """The least recently used gives way, once its requests end. False if nobody waits now."""

        def is_wanted() -> bool:
            return any(lease.model is model for lease in self._waiting)

        with self._changed:
            other = min(self._others(model), key=lambda each: (bool(each.leases), each.last_used))
            other.is_leaving = True
            self._changed.wait_for(lambda: not (other.leases and is_wanted()))
            if not is_wanted():
                other.is_leaving = False
                return False
        self._unload(other, f"to make room for {model.name}")
        return True

    def _load(self, model: PooledModel, prepared: Prepared) -> None:
        started = time.monotonic()
        service = self._loading(lambda: prepared.start(self._runners))
        _log.info("Loaded %s in %.1f s.", model.name, time.monotonic() - started)
        with self._changed:
            model.service, model.context = service, prepared.context
            model.last_used = time.monotonic()
            self._totals["loads"] += 1
        if self._closed:  # Or its thread would hold up the exit.
            service.close()

    def _loading(self, work: Callable[[], T]) -> T:
        """Marks work that may take minutes, and that `close` does not wait for."""
        with self._changed:
            if self._closed:
                raise BusyError(STOPPING)
            self._is_loading = True
        try:
            return work()
        finally:
            self._is_loading = False

    def _unload(self, model: PooledModel, reason: str) -> None:
        with self._changed:
            service, model.service, model.is_leaving = model.service, None, False
            assert service
            self._totals.update({name: getattr(service.stats(), name) for name in _COUNTERS})
        try:
            service.close()
            service.engine.close()
        except Exception:
            _log.exception("%s could not be unloaded cleanly.", model.name)
        else:
            _log.info("Unloaded %s %s.", model.name, reason)

    def _fits(self, prepared: Prepared) -> bool:
        with self._changed:  # Such a request may not yet hold the memory that was freed for it.
            if any(lease.alone for model in self.models for lease in model.leases):
                return False
        beside = prepared.memory.beside(process.held_by_engines())
        return beside.longest_context >= min(prepared.context, _WANTED_CONTEXT)

    def _others(self, model: PooledModel) -> list[PooledModel]:
        return [each for each in self.models if each.service and each is not model]

    def _grant(self, lease: Lease) -> None:
        assert lease.model.service
        lease.model.leases.add(lease)
        lease.model.last_used = time.monotonic()
        lease.ready.set_result(lease.model.service)

    def _fail(self, leases: list[Lease], error: BaseException) -> None:
        for lease in leases.copy():
            self._waiting.remove(lease)
            lease.ready.set_exception(error)
