"""A tree of arrays and JSON values as one safetensors file that carries its own checksum.

It is written an array at a time, because the libraries would first copy the whole KV cache.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.tensors import READ_TYPES, bytes_of, lay_out
from mlx_qnext.util.files import write_private

_CHECKSUM_BYTES = 32
_BLOCK = 2**24
_LONGEST_HEADER = 100_000_000  # Bytes. MLX refuses one that reaches this.


def write_tree(path: Path, tree: dict[str, Any]) -> None:
    tensors: dict[str, mx.array] = {}
    metadata = {"tree": json.dumps(_outline(tree, "", tensors))}
    outputs = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    opening, _ = lay_out(outputs | {"checksum": ((_CHECKSUM_BYTES,), mx.uint8)}, metadata)

    def parts() -> Iterator[bytes | memoryview]:
        yield opening
        digest = hashlib.sha256(opening)
        for tensor in tensors.values():
            if tensor.size:
                yield (data := bytes_of(tensor))
                digest.update(data)
        yield digest.digest()

    write_private(path, parts())


def read_tree(path: Path) -> dict[str, Any]:
    """Its arrays are lazy. Raises OSError, or ValueError if any byte is not as it was written."""
    digest, left = hashlib.sha256(), path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        while left > 0 and (block := file.read(min(left, _BLOCK))):
            digest.update(block)
            left -= len(block)
        if file.read() != digest.digest():
            raise ValueError("its checksum is wrong")
    tensors, metadata = _load(path)
    return json.loads(
        metadata["tree"],
        object_hook=lambda item: tensors[item["tensor"]] if item.keys() == {"tensor"} else item,
    )


def _load(path: Path) -> Any:
    """The tensors and the metadata.

    Format 1 kept a session's photos in the header, which could outgrow MLX's limit. Such a file's
    tensors are read here, and are not lazy.
    """
    with path.open("rb") as file:
        if (size := int.from_bytes(file.read(8), "little")) < _LONGEST_HEADER:
            return mx.load(str(path), format="safetensors", return_metadata=True)
        header, tensors = json.loads(file.read(size)), {}
        metadata = header.pop("__metadata__")
        for name, entry in header.items():
            (start, stop), dtype = entry["data_offsets"], READ_TYPES[entry["dtype"]]
            file.seek(8 + size + start)
            data = np.fromfile(file, f"u{dtype.size}", (stop - start) // dtype.size)
            tensors[name] = mx.array(data.reshape(entry["shape"])).view(dtype)
        return tensors, metadata


def _outline(value: Any, name: str, tensors: dict[str, mx.array]) -> Any:
    """The tree with each array moved to `tensors`, and named in its place."""
    if isinstance(value, mx.array):
        tensors[name[1:]] = value
        return {"tensor": name[1:]}
    if isinstance(value, dict):
        return {key: _outline(item, f"{name}.{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(item, f"{name}.{n}", tensors) for n, item in enumerate(value)]
    return value
