"""`convert`, and the `Conversion` that plans and runs it."""

import hashlib
import json
import os
import re
import shutil
import warnings
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlx_qnext.checkpoint.lora import open_adapter
from mlx_qnext.checkpoint.tensors import type_name
from mlx_qnext.conversion import card
from mlx_qnext.conversion.calibration import Calibration
from mlx_qnext.conversion.plan import make_plan
from mlx_qnext.conversion.recipes import Recipe, best_first, requested_recipe
from mlx_qnext.conversion.source import ConversionSource
from mlx_qnext.conversion.staging import Staging, free_space, require_free, shards_folder
from mlx_qnext.conversion.upload import require_uploadable, upload_folder
from mlx_qnext.conversion.writer import write_tensors
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import PathLike, checked_dtype
from mlx_qnext.errors import QNextError, explaining_watchdog
from mlx_qnext.util.files import flush_to_disk, read_user_text, user_path
from mlx_qnext.util.numbers import parse_size, refuse_arrays, shortfall_texts, size_text
from mlx_qnext.version import __version__

Progress = Callable[[int, int], None]

_FIT_CONTEXT = 8192
_CALIBRATION_FOLDER = ".calibration"
_COPIED = re.compile(
    r"(tokenizer|chat_template\.|LICENSE).*|merges\.txt"
    r"|(vocab|special_tokens_map|added_tokens|generation_config|.*processor_config)\.json"
)


def convert(
    source: PathLike,
    dest: PathLike,
    bits: int | None = 4,
    group_size: int = 64,
    *,
    adapter: PathLike | None = None,
    mode: str = "affine",
    recipe: str | None = None,
    fit: int | str | None = None,
    dtype: str | None = None,
    calibrate: bool | PathLike = False,
    stream: bool = False,
    upload: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write `source`, a folder, a Hugging Face name or "demo", to `dest` as an MLX checkpoint.

    `bits=None` leaves it unquantized. `fit` picks the best recipe for a memory budget. `calibrate`
    is True for the built-in text, or a text file. `stream` keeps only the shards in use on disk.
    `progress` is called with the work done and its total: of calibration, then of writing.
    `adapter` is a LoRA adapter to merge in.
    """
    refuse_arrays(locals())
    wanted = requested_recipe(bits, group_size, mode, recipe)
    if progress and not callable(progress):
        raise QNextError(f"progress cannot be {progress!r}. Pass a function of two numbers.")
    conversion = Conversion(source, dest, wanted, fit, dtype, calibrate, stream, adapter, upload)
    with explaining_watchdog():
        return conversion.run(progress or (lambda done, total: None))


class Conversion:
    """The constructor checks and plans everything. Nothing is written before `run`.

    With `dry_run`, it plans from the hub's headers where it can, and is only for `describe`.
    """

    def __init__(
        self,
        source: PathLike,
        dest: PathLike,
        recipe: Recipe,
        fit: int | str | None,
        dtype: str | None,
        calibrate: bool | PathLike,
        stream: bool,
        adapter: PathLike | None = None,
        upload: str | None = None,
        dry_run: bool = False,
    ) -> None:
        if not isinstance(dest, str | os.PathLike) or not os.fspath(dest).strip():
            raise QNextError(f"Name a folder for the converted model, not {dest!r}.")
        activations = checked_dtype(dtype)
        affine = recipe.usual if recipe.usual and recipe.usual["mode"] == "affine" else None
        if fit is not None and not (affine and affine["bits"] == 4 and not recipe.high_bits):
            raise QNextError("fit chooses the width. Leave out bits, mode and recipe.")
        if calibrate and not affine:
            raise QNextError("calibrate fits affine quantization. Give bits, or leave it out.")
        budget = None if fit is None else parse_size("fit", fit)
        self._calibrate = bool(calibrate)
        text = None if isinstance(calibrate, bool | None) else read_user_text(calibrate)
        self.destination = user_path(dest).resolve()
        require_free(self.destination)
        self._upload = upload
        if upload is not None and not dry_run:  # A dry run needs no login.
            require_uploadable(upload)
        scratch = shards_folder(self.destination) if stream or dry_run else None
        lora = None if adapter is None else open_adapter(adapter)
        will_calibrate = self._calibrate and not dry_run
        self._source = ConversionSource.find(source, scratch, lora, will_calibrate)
        self._plan = make_plan(self._source, activations)
        if calibrate and self._plan.has_streams:
            raise QNextError(
                "calibrate does not work with several residual streams, which Qwen3.8-Flash-Next "
                "and Qwen4 have. Leave it out."
            )
        if affine and budget is not None:
            recipe = self._fitting(budget, affine["group_size"])
        self._recipe, self.fallback = recipe, self._plan.fallback
        self._entries = deque(self._plan.entries_for(self._recipe))
        self._config = self._plan.config_for(self._recipe, self._entries)
        self.size = sum(entry.nbytes for entry in self._entries)
        self._plan.entries.clear()  # So that each source tensor is freed once it is written.
        self._check()
        self._calibration = Calibration(self._source, text) if calibrate else None
        # Our graph's calibration keeps what it has rounded on disk, until that is written.
        self._room = self.size * (2 if calibrate and not self.fallback else 1)

    def _disk_needed(self) -> int:
        """The output's room, plus the size of the most streamed shards that are on disk at once."""
        if (remote := self._source.remote) is None:
            return self._room
        uses = [entry.files for entry in self._entries]
        spans = {x: [n for n, files in enumerate(uses) if x in files] for x in remote.sizes}
        return self._room + max(
            sum(remote.sizes[file] for file, at in spans.items() if at and at[0] <= n <= at[-1])
            for n in range(len(uses))
        )

    def describe(self) -> str:
        sizes: Counter[str] = Counter()
        for entry in self._entries:
            kind = str(Recipe(entry.quant)) if entry.quant else type_name(entry.dtype)
            sizes[kind] += entry.nbytes
        adapter, remote = self._source.adapter, self._source.remote
        can_stream = remote and not (self._calibrate or self._plan.reads_all_norms)
        rows = [
            *([("adapter", adapter.name)] if adapter else []),
            ("recipe", self._method()),
            *((f"  {kind}", size_text(size)) for kind, size in sizes.most_common()),
            ("size", size_text(self.size)),
            ("disk needed", size_text(self._room + (sum(remote.sizes.values()) if remote else 0))),
            *([("  with --stream", size_text(self._disk_needed()))] if can_stream else []),
            ("disk free", size_text(free_space(self.destination))),
        ]
        return "\n".join(f"{label:<28}{value}" for label, value in rows)

    def run(self, progress: Progress) -> Path:
        if self._calibrate and self._source.remote:
            raise QNextError("calibrate needs the whole model on disk. Leave out stream.")
        if self._plan.reads_all_norms and self._source.remote:
            raise QNextError(
                "This is not the original release, so it takes the whole model on disk to tell how "
                "its norms are stored. Leave out stream."
            )
        if (free := free_space(self.destination)) < (size := self._disk_needed()):
            needed, available = shortfall_texts(size, free)
            raise QNextError(
                f"{self.destination} needs {needed} of disk, and there is {available}. "
                "Free some, or choose another disk."
            )
        method = self._method()
        source, staging = self._source, Staging(self.destination, self._identity())
        with staging.opened():
            scratch = staging.folder / _CALIBRATION_FOLDER
            if self._calibration:
                self._entries = deque(self._calibration.apply(self._entries, scratch, progress))
            release = source.remote.keep_only if source.remote else lambda files: None
            write_tensors(self._entries, staging, progress, release)
            self._write_small_files(staging.folder, method)
            if self._calibration:
                shutil.rmtree(scratch)
        if self._upload is not None:
            upload_folder(self.destination, self._upload)
        return self.destination

    def _fitting(self, budget: int, group_size: int) -> Recipe:
        context = min(_FIT_CONTEXT, self._plan.context_length or _FIT_CONTEXT)
        for recipe in best_first(group_size):
            entries = self._plan.entries_for(recipe)
            loaded = (e for e in entries if not (e.on_disk or e.name.startswith("vision")))
            needs = replace(self._plan.footprint, weights=sum(entry.nbytes for entry in loaded))
            memory = MemoryPlan(needs, budget)
            if (free := memory.free(context, memory.chunk // 4)) >= 0:
                return recipe
        needed, available = shortfall_texts(budget - free, budget)
        raise QNextError(
            f"Even at {recipe} the model needs {needed}, not {available}. Choose a smaller model."
        )

    def _check(self) -> None:
        if self._recipe.usual and not any(entry.quant for entry in self._entries):
            raise QNextError(
                f"No matrix of this model divides into the groups of {self._recipe}. "
                "Use a smaller group size, or do not quantize."
            )
        kept = sum(entry.nbytes for entry in self._entries if entry.keeps_levels)
        if self._calibrate and 2 * kept > sum(e.nbytes for e in self._entries if e.quant):
            raise QNextError(
                "The source is already rounded to this width, so calibration has nothing to fit. "
                "Convert the original."
            )
        if any(e.source.quant and e.quant and not e.keeps_levels for e in self._entries):
            warnings.warn(
                "The source is already quantized, so its weights are rounded a second time. "
                "Converting the original gives a better model.",
                stacklevel=4,
            )

    def _method(self) -> str:
        limited = self._recipe.at_most and any(entry.keeps_levels for entry in self._entries)
        return "at most " * limited + str(self._recipe) + ", calibrated" * self._calibrate

    def _identity(self) -> str:
        """A digest of everything that the output depends on."""
        source, outputs = self._source, [repr(entry.outputs) for entry in self._entries]
        versions = [__version__, source.version(), source.adapter and source.adapter.version()]
        text = self._calibration and self._calibration.text
        facts = [*versions, self._config, outputs, self._calibrate, text]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def _write_small_files(self, folder: Path, method: str) -> None:
        source = self._source
        for file in source.folder.iterdir():
            if _COPIED.fullmatch(file.name) and file.is_file():
                shutil.copyfile(file, folder / file.name)
        other = "mlx-vlm" if self._plan.has_streams else "mlx-lm"
        text = card.model_card(source.folder, source.hub_name, method, source.adapter, other)
        (folder / "README.md").write_text(text, encoding="utf-8")
        (folder / "config.json").write_text(json.dumps(self._config, indent=2) + "\n")
        for file in filter(Path.is_file, folder.iterdir()):
            flush_to_disk(file)
