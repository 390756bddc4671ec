"""Published configs and tensor inventories, and settings that shrink the benchmark's shapes."""

import csv
import json

import mlx.core as mx

from mlx_qnext.checkpoint.architectures import architecture_of
from tests.support.paths import DATA

SMALL = {
    "num_hidden_layers": 4,
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}

CHECKPOINTS = DATA / "checkpoints"

TYPES = {"BF16": mx.bfloat16, "F32": mx.float32, "F8_E4M3": mx.uint8, "I64": mx.int64}


def folders(pattern):
    return sorted(path.parent.name for path in CHECKPOINTS.glob(f"*/{pattern}"))


def settings_of(name):
    return json.loads(next((CHECKPOINTS / name).glob("config*.json")).read_text())


def parse_config(settings):
    return architecture_of(settings).parse_config(settings)


def rows(name):
    with next((CHECKPOINTS / name).glob("tensors*.tsv")).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def inventory(name, config):
    tensors = {}
    for row in rows(name):
        pattern, count = row["pattern"], int(row["count"])
        experts = config.layers[0].mlp.routing.experts if "{E}" in pattern else 1
        layers = range(count // experts)
        if not pattern.startswith("mtp.") and ("self_attn" in pattern or "linear_attn" in pattern):
            wanted = "self_attn" in pattern
            layers = [n for n in range(len(config.layers)) if (n % 4 == 3) == wanted]
        tensor = mx.zeros(json.loads(row["shape"]), TYPES[row["dtype"]])
        names = [pattern.format(L=n, S=n, E=expert) for n in layers for expert in range(experts)]
        assert len(set(names)) == count
        tensors |= dict.fromkeys(names, tensor)
    return tensors


def write_hollow(folder, settings, tensors):
    """A checkpoint whose data is a hole in its file, so that it takes no room on the disk."""
    names, header, end = {x: name for name, x in TYPES.items()} | {mx.uint32: "U32"}, {}, 0
    for name, x in tensors.items():
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": names[x.dtype], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    (folder / "config.json").write_text(json.dumps(settings))
