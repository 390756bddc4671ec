"""Safetensors files: finding a folder's, opening them lazily, and laying out one to write."""

import json
import math
import re
import resource
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from mlx_qnext.checkpoint.stored import Stored, held
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import read_json, refuse_lfs_pointer

Tensors = dict[str, mx.array]
StoredTensors = dict[str, Stored]

INDEX_FILE = "model.safetensors.index.json"
MTP_FILE = "mtp.safetensors"
TYPE_NAMES = {
    mx.bfloat16: "BF16",
    mx.float16: "F16",
    mx.float32: "F32",
    mx.uint8: "U8",
    mx.uint16: "U16",
    mx.uint32: "U32",
    mx.int8: "I8",
    mx.int16: "I16",
    mx.int32: "I32",
    mx.int64: "I64",
    mx.bool_: "BOOL",
}
_USUAL_NAME = re.compile(r"model[^/]*\.safetensors")
_SHARD_NUMBER = re.compile(r"(\d+)-of-(\d+)")


def indexed_names(folder: Path) -> list[str]:
    index = read_json(folder / INDEX_FILE, optional=True).get("weight_map")
    # Only file names are kept, so that an index cannot lead outside its folder.
    return sorted({Path(str(x)).name for x in index.values()}) if isinstance(index, dict) else []


def weight_names(folder: Path, present: Collection[str]) -> list[str]:
    """The files that the index names; if it is absent or stale, every `model*.safetensors`.

    `present` has the relative paths of the folder's files, on the disk or still on the hub. Only
    the folder's JSON files are read. A shard that is needed is named even if it is not present.
    """
    names = indexed_names(folder)
    if not names or not all(name in present for name in names):
        names = sorted(filter(_USUAL_NAME.fullmatch, present)) or names
    if names:
        names += [*_other_shards(names[0]), *{MTP_FILE}.intersection(present)]
    return list(dict.fromkeys(names))


def weight_files(folder: Path) -> list[Path]:
    names = weight_names(folder, {file.name for file in folder.iterdir() if file.is_file()})
    if not (files := [folder / name for name in names]):
        found = next((f for f in folder.iterdir() if f.suffix in (".gguf", ".bin", ".pt")), None)
        other = f" {found.name} is in a format that mlx-qnext does not read." if found else ""
        raise QNextError(
            f"{folder} has no model*.safetensors files.{other} "
            "Use a Hugging Face or MLX checkpoint in safetensors."
        )
    for file in files:
        if not file.is_file():
            raise QNextError(f"{file} is missing. Download or convert the model again.")
    return files


def open_stored(folder: Path) -> StoredTensors:
    """Every tensor in the folder. No data is read until an array is evaluated."""
    tensors: StoredTensors = {}
    files = weight_files(folder)
    allow_open_files(2 * len(files) + 128)  # A lazy array keeps its file open.
    for path in files:
        loaded = open_file(path)
        if twice := tensors.keys() & loaded.keys():
            raise QNextError(
                f"{folder} holds {min(twice)} in two files, one being {path.name}. "
                "Remove the files that are left from another model."
            )
        tensors |= loaded
    return tensors


def in_file(tensor: Stored, file: frozenset[str], find: Callable[[], Path], offset: int) -> Stored:
    """`tensor`, with its rows read from `offset` in a file's data. `find` may download the file."""
    width = tensor.shape[-1] if tensor.shape else 1
    rows = partial(_read_rows, find, offset, width, tensor.dtype)
    return replace(tensor, rows=rows, files=file, place=(find, offset))


def _read_rows(
    find: Callable[[], Path], offset: int, width: int, dtype: mx.Dtype, start: int, stop: int
) -> mx.array:
    path, row = find(), width * dtype.size
    try:
        with path.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little") + offset + start * row)
            data = file.read((stop - start) * row)
    except OSError as error:
        raise QNextError(f"Cannot read {path}: {error.strerror}. Check the disk.") from None
    if len(data) != (stop - start) * row:
        raise QNextError(f"{path} is truncated. Download the model again.")
    return mx.array(memoryview(data)).reshape(-1, row).view(dtype)  # type: ignore[arg-type]


def allow_open_files(wanted: int) -> None:
    """Raise the limit on open files, which is only 256 by default on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _other_shards(first: str) -> list[str]:
    """Every file in the series that a name like `model-00001-of-00004` belongs to."""
    match = _SHARD_NUMBER.search(first)
    if match is None or int(match[1]) == 0:
        return []
    before, after = first[: match.start(1)], first[match.end(1) :]
    numbers = (str(n).zfill(len(match[1])) for n in range(1, int(match[2]) + 1))
    return [before + number + after for number in numbers]


def open_file(path: Path) -> StoredTensors:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        # safe_open checks the header against the file's length, which MLX does only as it reads.
        with safe_open(path, "numpy"), path.open("rb") as file:
            arrays: Tensors = mx.load(str(path), format="safetensors")  # type: ignore[assignment]
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        named, find = frozenset([path.name]), partial(Path, path)
        return {
            name: in_file(held(array), named, find, header[name]["data_offsets"][0])
            for name, array in arrays.items()
        }
    except (OSError, SafetensorError, RuntimeError, ValueError) as error:
        raise QNextError(
            f"{path} is truncated, damaged or unreadable ({error}). "
            "Download or convert the model again."
        ) from None


def lay_out(
    tensors: Mapping[str, tuple[tuple[int, ...], mx.Dtype]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The header and each tensor's offset, for a writer that cannot hold the file in memory."""
    header: dict[str, dict] = {"__metadata__": metadata}
    start = 0
    for name, (shape, dtype) in tensors.items():
        offsets = [start, start := start + math.prod(shape) * dtype.size]
        header[name] = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    starts = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in tensors}
    return len(text).to_bytes(8, "little") + text, starts


def type_name(dtype: object) -> str:
    """The name of an MLX type without its module, as in `bfloat16`."""
    return str(dtype).rpartition(".")[2]


def as_bytes(array: mx.array) -> mx.array:
    return mx.contiguous(array.reshape(-1)).view(mx.uint8)


def bytes_of(array: mx.array) -> memoryview:
    return memoryview(as_bytes(array))  # type: ignore[arg-type]
