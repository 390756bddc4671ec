"""Safetensors files: finding a folder's, opening them lazily, and laying out one to write."""

import json
import math
import re
import resource
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from mlx_qnext.checkpoint.stored import Stored, held
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import read_json, refuse_lfs_pointer

Tensors = dict[str, mx.array]
StoredTensors = dict[str, Stored]

INDEX_FILE = "model.safetensors.index.json"
MTP_FILE = "mtp.safetensors"
# An n-gram table in a file of its own: MTPLX's, whose names have the prefix, and mlx-serve's.
TABLE_FILES, TABLE_PREFIX = ("ngram-table.safetensors", "ngram_table.bin"), "ngram."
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
# The types that are read, by their names in a header. MLX reads 8-bit floats as bytes.
READ_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()} | dict.fromkeys(
    ("F8_E4M3", "F8_E8M0"), mx.uint8
)
_TOWER_FILES = ("optiq/optiq_vision.safetensors",)
_HEAD_FILES = (
    *(MTP_FILE, "optiq/mtp.safetensors", "mtp/weights.safetensors"),
    *("model_mtp.safetensors", "model-mtp.safetensors"),
)
_SIDE_PART = re.compile(r"(?:model\.|language_model\.)*(?:(mtp)|visual|vision_tower)\.")
_USUAL_NAME = re.compile(r"model[^/]*\.safetensors")
_SHARD_NUMBER = re.compile(r"(\d+)-of-(\d+)")


def indexed_names(folder: Path) -> list[str]:
    index = read_json(folder / INDEX_FILE, optional=True).get("weight_map")
    return (
        sorted(set(map(_inside, set(map(str, index.values()))))) if isinstance(index, dict) else []
    )


def weight_names(folder: Path, present: Collection[str]) -> list[str]:
    """The files that the index names; if it is absent or stale, every `model*.safetensors`.

    Any separate files of a vision tower, an MTP head and an n-gram table follow those. `present`
    has the relative paths of the folder's files, on the disk or still on the hub. Only the folder's
    JSON files are read. A shard that is needed is named even if it is not present.
    """

    def found(name: str) -> str:
        flat = PurePosixPath(name).name  # LM Studio downloads subfolders into the top folder.
        return flat if name not in present and flat in present else name

    choices = [[found(name) for name in each] for each in _sidecar_choices(folder)]
    sidecars = {name for each in choices for name in each}
    names = [name for name in map(found, indexed_names(folder)) if name not in sidecars]
    absent = [name for name in names if name not in present]
    # Where only some are absent, they are needed, unless the unsharded file is there.
    if absent == names or (absent and "model.safetensors" in present):
        usual = sorted(filter(_USUAL_NAME.fullmatch, present))
        names = [name for name in usual if name not in sidecars] or names or usual
    if names:
        names += _other_shards(names[0])
        names += [x for each in choices for x in [name for name in each if name in present][:1]]
    return list(dict.fromkeys(names))


def _sidecar_choices(folder: Path) -> list[list[str]]:
    """Where a tower's, a head's and a table's own file may be, with the config's choice first."""
    config = read_json(folder / "config.json", optional=True)

    def named(section: object, key: str) -> list[str]:
        name = section.get(key) if isinstance(section, dict) else None
        return [_inside(name)] if isinstance(name, str) else []

    tower = named(config.get("optiq_vision"), "sidecar")
    head = named(config, "mtp_file") + named(config.get("mlx_lm_extra_tensors"), "mtp_file")
    return [[*tower, *_TOWER_FILES], [*head, *_HEAD_FILES], [*TABLE_FILES]]


def _inside(name: str) -> str:
    """`name`, or only its last part if it would lead outside its folder."""
    path = PurePosixPath(name)
    return path.name if path.is_absolute() or ".." in path.parts else str(path)


def weight_files(folder: Path) -> list[Path]:
    present = (*folder.iterdir(), *folder.glob("*/*.safetensors"))
    names = weight_names(folder, {str(x.relative_to(folder)) for x in present if x.is_file()})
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
    files = weight_files(folder)
    allow_open_files(2 * len(files) + 128)  # A lazy array keeps its file open.
    return joined({str(path): open_file(path) for path in files})


def joined(files: Mapping[str, StoredTensors]) -> StoredTensors:
    """The tensors of several files, given in the order of `weight_names`.

    A file of only an MTP head or a vision tower replaces a copy of that part in earlier files.
    """
    tensors: StoredTensors = {}
    for file, held_there in files.items():
        if tensors and "pre_fc_norm_hidden.weight" in held_there:  # A head without its prefix.
            held_there = {f"mtp.{name}": x for name, x in held_there.items()}
        if file.endswith(TABLE_FILES):
            held_there = {
                TABLE_PREFIX + name.removeprefix(TABLE_PREFIX): x for name, x in held_there.items()
            }
        if all(map(_SIDE_PART.match, held_there)):
            earlier = {name: key for name in tensors if (key := _side_key(name))}
            repeated = {
                key[0] for key in {*map(_side_key, held_there)} & {*earlier.values()} if key
            }
            for name in [name for name, (part, _) in earlier.items() if part in repeated]:
                del tensors[name]
        if twice := tensors.keys() & held_there.keys():
            raise QNextError(
                f"The model holds {min(twice)} in two files, one being {file}. "
                "Remove the files that are left from another model."
            )
        tensors |= held_there
    return tensors


def _side_key(name: str) -> tuple[str, str] | None:
    """The part that a head's or a tower's tensor belongs to, and its name within that."""
    match = _SIDE_PART.match(name)
    return (match[1] or "vision", name[match.end() :]) if match else None


def read_type(name: str, stored: str, file: object) -> mx.Dtype:
    """The type in which the tensor `name` is read, given the one that its header names."""
    if stored not in READ_TYPES:
        raise QNextError(
            f"The tensor {name} in {file} is of a type ({stored}) that mlx-qnext does not read. "
            "Use the model's original release."
        )
    return READ_TYPES[stored]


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
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        try:
            arrays: Tensors = mx.load(str(path), format="safetensors")  # type: ignore[assignment]
        except RuntimeError:
            header.pop("__metadata__", None)
            for name, entry in header.items():  # A sound file may hold a type that MLX lacks.
                read_type(name, entry["dtype"], path)
            raise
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
