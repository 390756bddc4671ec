"""What a conversion reads: a folder, or a hub repository that is streamed a shard at a time."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.hub_cache import HubName, cached_copy
from mlx_qnext.checkpoint.lora import Adapter
from mlx_qnext.checkpoint.mlx_lm_fallback import NeedsMlxLm, open_native
from mlx_qnext.checkpoint.stored import Stored, held
from mlx_qnext.checkpoint.tensors import (
    StoredTensors,
    in_file,
    joined,
    open_stored,
    read_type,
    weight_files,
    weight_names,
)
from mlx_qnext.engine.options import PathLike
from mlx_qnext.text.tokenizer import Tokenizer


class RemoteShards:
    """Downloads each weight file into `scratch` when it is first read.

    `folder` is the hub cache's snapshot, which has the small files.
    """

    def __init__(self, model: hub.HubModel, folder: Path, scratch: Path) -> None:
        self._model, self._scratch = model, scratch
        self._fetched: dict[str, Path] = {}
        self.sizes = {file: model.files[file] for file in weight_names(folder, model.files)}
        self._header = cache(model.header)

    def tensors(self) -> StoredTensors:
        """Reads only the headers. A tensor's `rows` fetch its file; its `array` is just zeros."""
        return joined({file: self._tensors_in(file) for file in self.sizes})

    def _tensors_in(self, file: str) -> StoredTensors:
        tensors, named, find = {}, frozenset([file]), partial(self._fetch, file)
        for name, info in self._header(file).items():
            stand_in = _stand_in(tuple(info.shape), read_type(name, info.dtype, file))
            tensors[name] = in_file(stand_in, named, find, info.data_offsets[0])
        return tensors

    def keep_only(self, files: Collection[str]) -> None:
        for file in self._fetched.keys() - set(files):
            self._fetched.pop(file).unlink(missing_ok=True)

    def _fetch(self, file: str) -> Path:
        if file not in self._fetched:
            self._fetched[file] = self._model.fetch_into(self._scratch, file)
        return self._fetched[file]


@cache
def _stand_in(shape: tuple[int, ...], dtype: mx.Dtype) -> Stored:
    return held(mx.zeros(shape, dtype))


@dataclass(frozen=True)
class ConversionSource:
    folder: Path
    settings: dict[str, Any]
    hub_name: HubName | None
    remote: RemoteShards | None  # If it is set, `folder` has no weights.
    adapter: Adapter | None

    @classmethod
    def find(
        cls, model: PathLike, scratch: Path | None, adapter: Adapter | None, calibrates: bool
    ) -> "ConversionSource":
        """With `scratch`, a model that is not cached is downloaded there a shard at a time."""
        name, remote = HubName.parse(model), None
        if name and scratch and not ((copy := cached_copy(name)) and copy.is_current):
            folder = (on_hub := hub.HubModel.find(name)).checked_folder()
            architecture = architecture_of(settings := read_config(folder))
            # A hybrid may be too large to download whole unasked. Another model is downloaded
            # whole if calibration or mlx-lm needs all of its files at once.
            if architecture and (architecture.is_hybrid or not calibrates):
                remote = RemoteShards(on_hub, folder, scratch)
                try:
                    if not architecture.is_hybrid:
                        open_native(settings, remote.tensors, adapter)
                except NeedsMlxLm:
                    remote = None
        if remote is None:
            folder = hub.locate(model)
        settings = read_config(folder)
        Tokenizer.from_folder(folder)  # Without a tokenizer, the result would not load.
        return cls(folder, settings, name, remote, adapter)

    def tensors(self) -> StoredTensors:
        return self.remote.tensors() if self.remote else open_stored(self.folder)

    def version(self) -> Any:
        """JSON data that changes when the weights do."""
        if self.hub_name:
            return self.hub_name.commit_of(self.folder) + self.hub_name.subfolder
        return [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in weight_files(self.folder)]
