"""What the engines of one process must share: MLX's streams and threads, and the machine's memory.

This is the runtime's only process-wide state, because the things that it tracks are process-wide.
"""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from weakref import WeakSet

import mlx.core as mx

from mlx_qnext.errors import QNextError

# MLX also charges its heap and whole pages to the wired limit. It fills the limit in no fixed
# order, so a limit that is a little too small can leave out the largest matrix.
_WIRED_FACTOR, _WIRED_MARGIN = 1.005, 64 << 20

# MLX cannot destroy a stream, nor its thread or Metal command queue, so idle ones are reused.
_idle_streams: dict[mx.DeviceType, list[mx.Stream]] = defaultdict(list)
_this_thread = threading.local()
_accounts: WeakSet["MemoryAccount"] = WeakSet()
_accounts_lock = threading.Lock()
_stream_owners: set[int] = set()  # The ID of the process that made the streams, once there are any.


def is_forked() -> bool:
    """Whether this is the child of a process that had loaded a model."""
    return bool(_stream_owners) and os.getpid() not in _stream_owners


def require_unforked() -> None:
    """MLX would wait for ever for threads that the child does not have."""
    if is_forked():
        raise QNextError(
            "This process was forked after a model was loaded, and MLX does not survive that. "
            "Start processes with multiprocessing's 'spawn' method, and load the model in each."
        )


def take_stream() -> mx.Stream:
    """A stream that any thread may use, which MLX's default stream is not."""
    _stream_owners.add(os.getpid())
    device = mx.default_device()
    with suppress(IndexError):
        return _idle_streams[device.type].pop()
    return mx.new_thread_unsafe_stream(device)


def return_stream(stream: mx.Stream) -> None:
    _idle_streams[stream.device.type].append(stream)


def clean_up_at_thread_exit() -> None:
    """Call this on any thread that may run compiled code.

    MLX keeps a compile cache for each thread, which holds Python objects. Unless it is cleared
    before Python lets go of the thread, freeing it can abort the process.
    """
    if threading.current_thread() is not threading.main_thread():
        _this_thread.cleanup = getattr(_this_thread, "cleanup", None) or _ThreadCleanup()


class _ThreadCleanup:
    def __init__(self) -> None:
        self._owner = threading.get_ident()

    def __del__(self) -> None:
        # At exit the main thread may delete a daemon thread's object, and must keep its streams.
        if threading and threading.get_ident() == self._owner:
            mx.clear_streams()


class MemoryAccount:
    """The bytes that one engine holds, which the default budget of the others leaves free."""

    def __init__(self, held: float) -> None:
        self.held = held
        with _accounts_lock:
            _accounts.add(self)


def held_by_engines(but: MemoryAccount | None = None) -> float:
    with _accounts_lock:
        return sum(account.held for account in _accounts if account is not but)


def machine_memory() -> int:
    """What Metal recommends for one process, or else the CUDA card's memory, or the machine's."""
    info = mx.device_info()
    on_gpu = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(on_gpu or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def wire_what_is_loaded(everything: bool = False) -> None:
    """Keep macOS from paging the weights out between tokens.

    Later caches and scratch stay pageable, unless `everything` is to be wired.
    """
    if recommended := mx.device_info().get("max_recommended_working_set_size"):
        mx.synchronize()  # Work in flight frees its buffers late, and they would take the margin.
        mx.clear_cache()
        loaded = int(mx.get_active_memory() * _WIRED_FACTOR) + _WIRED_MARGIN
        mx.set_wired_limit(int(recommended if everything else min(loaded, recommended)))
