"""Times the ways to do one job, because the fastest depends on the chip, and stores the winners.

Two ways round differently, so a stored winner also makes a seeded reply repeat across loads.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.chip import Chip
from mlx_qnext.kernels.launch import kernel_folder
from mlx_qnext.util.files import cache_folder, read_json, write_private

# Calls that run one after another. Each should read weights of its own, as a model's layers do, or
# they would be timed from the GPU's cache.
Contender = Sequence[Callable[[mx.array], mx.array]]

_FORMAT = 1
_MARGIN = 0.9  # A later contender must take less than this share of the first one's time.
_TRIALS = 4
_PACKAGE = Path(__file__).parent

_log = logging.getLogger(__name__)


class Autotuner:
    """With a `file`, what it learns is kept for later loads. `races` counts what it has timed."""

    def __init__(self, file: Path | None = None) -> None:
        self.file, self.races = file, 0
        self._known = self._read()

    @property
    def findings(self) -> Mapping[str, Any]:
        return self._known

    def fastest(
        self,
        job: str,
        x: mx.array,
        contenders: Callable[[], Mapping[str, Contender]],
        time_building: bool = False,
    ) -> str:
        """The name of the fastest contender at `job`. The first is MLX's own, and wins a tie.

        `job` must name every size and type that the speed depends on. The contenders are made and
        timed on `x` only if no winner is known, and then this evaluates arrays. `time_building`
        includes the time to build the graph, which matters for work that will not be compiled.
        """
        if not isinstance(self.recall(job), str):
            if len(offered := contenders()) > 1:
                self.races += 1
                self.remember(job, _race(offered, x, time_building))
            else:  # Ours failed its check. Storing that would hide it, and it may not fail again.
                (self._known[job],) = offered
        return self._known[job]

    def recall(self, job: str) -> Any:
        return self._known.get(job)

    def remember(self, job: str, finding: Any) -> None:
        """Keep a JSON value. The file is read again, since it may have been changed or deleted."""
        self._known[job] = finding
        if self.file:
            stored = {"format": _FORMAT, "jobs": self._read() | {job: finding}}
            try:
                write_private(self.file, [json.dumps(stored, indent=1, sort_keys=True).encode()])
            except QNextError as error:
                _log.warning("%s Until then, each load times its kernels again.", error)
                self.file = None

    def _read(self) -> dict[str, Any]:
        try:
            stored = read_json(self.file, optional=True) if self.file else {}
        except QNextError:
            _log.warning("%s cannot be read, so the kernels are timed again.", self.file)
            return {}
        is_ours = stored.get("format") == _FORMAT and isinstance(stored.get("jobs"), dict)
        return stored["jobs"] if is_ours else {}


def tuning_file(chip: Chip) -> Path:
    """Another chip, system, MLX version or kernel source gets another file.

    This package counts as source too, because it sets each kernel's tiles and threads.
    """
    digest = hashlib.sha256(repr((astuple(chip), mx.__version__)).encode())  # type: ignore[attr-defined]
    for source in sorted(kernel_folder().glob("*.metal")) + sorted(_PACKAGE.glob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder() / f"tuning-{digest.hexdigest()[:16]}.json"


def _race(contenders: Mapping[str, Contender], x: mx.array, time_building: bool) -> str:
    def seconds(calls: Contender) -> float:
        started, last = time.perf_counter(), x
        for call in calls:
            # Each call depends on the last, as in a model. Parallel calls would hide latency.
            last = call(mx.minimum(x, last[..., :1]))
        built = time.perf_counter()
        mx.eval(last)
        return time.perf_counter() - (started if time_building else built)

    # The contenders alternate, so that a rising GPU clock favours none. The first trial does not
    # count: checking a kernel there does its work while the graph is built, which is not timed.
    _, *trials = [[seconds(calls) for calls in contenders.values()] for _ in range(_TRIALS)]
    usual, *ours = map(min, zip(*trials, strict=True))
    times = [_MARGIN * usual, *ours]
    return list(contenders)[times.index(min(times))]
