"""Compares with an earlier release, which runs in another process and takes turns with this one."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import mlx.core as mx

from mlx_qnext.bench import release_worker
from mlx_qnext.bench.measure import Figures, Workload, random_chat
from mlx_qnext.bench.release_worker import decode, first_token
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.errors import QNextError

_AROUND = 2  # The turns on each side of the wanted one that are timed with it.
_WARM_TURNS = 3


class Release:
    """An engine in another process, to which `ask` gives a timing from `release_worker`."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._jobs, self._answers, self._log = process.stdin, process.stdout, log

    def ask(self, timing: Callable[..., float], *arguments: Any) -> None:
        with suppress(BrokenPipeError):  # `answer` says why.
            print(json.dumps([timing.__name__, *arguments]), file=self._jobs, flush=True)

    def answer(self) -> float:
        if line := self._answers.readline():
            return float(line)
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise QNextError(f"The earlier release stopped ({last}). Check the folder of --against.")


def require_release(folder: str) -> None:
    if not (Path(folder) / "mlx_qnext" / "__init__.py").is_file():
        raise QNextError(
            f"{folder} has no mlx_qnext in it. Give --against a checkout of a release."
        )


@contextmanager
def running_release(folder: str, source: Source, shape: dict[str, Any] | None) -> Iterator[Release]:
    """It loads the model in the background."""
    path = [str(Path(folder).resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
    with TemporaryDirectory() as scratch, TemporaryFile() as log:
        if shape:
            weights = shutil.ignore_patterns("*.safetensors*")
            files = shutil.copytree(source.folder, Path(scratch, "shape"), ignore=weights)
            (files / "config.json").write_text(json.dumps(shape), encoding="utf-8")
        model = [str(files), "shape"] if shape else [str(source.folder), "files"]
        process = subprocess.Popen(
            [sys.executable, "-P", release_worker.__file__, *model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        )
        with suppress(BrokenPipeError), process:
            try:
                yield Release(process, log)
            finally:
                process.kill()


def against(engine: DirectEngine, release: Release, workload: Workload) -> Iterator[Figures]:
    """Medians of runs that alternate, since a host's speed drifts."""

    def warm_up(timing: Callable[..., float], *arguments: Any) -> None:
        release.ask(timing, *arguments)
        timing(engine, *arguments)
        release.answer()

    def pair(timing: Callable[..., float], *arguments: Any) -> tuple[float, float]:
        ours = timing(engine, *arguments)
        mx.synchronize()
        release.ask(timing, *arguments)
        return ours, release.answer()

    def medians(name: str, pairs: list[tuple[float, float]]) -> Figures:
        ours, theirs = map(median, zip(*pairs, strict=True))
        return {name: ours, f"{name}_earlier": theirs, f"{name}_ratio": ours / theirs}

    # Words that break off in mid-sentence, so that a real model does not stop.
    text = " ".join(message["content"] for message in random_chat(workload.prompt // 300 + 1))
    prompt = engine.tokenizer.encode(text)[: workload.prompt]
    warm_up(decode, prompt, min(workload.generated, 16))
    runs = range(2 * workload.runs + 1)
    yield medians("release_decode", [pair(decode, prompt, workload.generated) for _ in runs])
    if turns := workload.turns:
        around = min(_AROUND, (turns - 1) // 2)
        first, messages = turns - around, random_chat(turns + around)
        for turn in range(max(first - _WARM_TURNS, 1), first):
            warm_up(first_token, messages[: 2 * turn - 1])
        timed = range(first, turns + around + 1)
        yield medians("release_turn", [pair(first_token, messages[: 2 * n - 1]) for n in timed])
