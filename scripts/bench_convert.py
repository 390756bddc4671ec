#!/usr/bin/env python3
"""Time a 4-bit conversion and take its peak memory, on a made-up bfloat16 checkpoint.

Usage: bench_convert.py small|large|SHAPE SCRATCH_FOLDER. `small` has the 0.8B's shape, and is
converted by mlx-lm too. `large` is ten times its size, with the 27B's embedding and fused experts.
A SHAPE, such as 27B or 35B-A3B, calibrates two layers of that model on the built-in text instead.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx

from mlx_qnext import convert
from mlx_qnext.bench.shapes import SHAPES
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.tensors import bytes_of, lay_out

LARGE = {
    "hidden_size": 5120,
    "num_experts": 320,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}
SIZES = {"small": SHAPES["0.8B"], "large": SHAPES["35B-A3B"] | LARGE}
RUNS = 5
TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 4096}


def write_original(settings: dict, folder: Path) -> int:
    """In Hugging Face's layout. One block of random values is repeated, to save time."""
    settings = {key: value for key, value in settings.items() if key != "quantization"}
    shapes = {}
    architecture = architecture_of(settings)
    for name, spec in architecture.tensors(architecture.parse_config(settings)).items():
        shape = spec.shape
        if "switch_mlp.up_proj" in name:
            continue
        if "switch_mlp.gate_proj" in name:
            shape = (shape[0], 2 * shape[1], shape[2])
        name = name.replace("switch_mlp.gate_proj.weight", "experts.gate_up_proj")
        name = name.replace("switch_mlp.down_proj.weight", "experts.down_proj")
        prefix = "" if name.startswith("lm_head") else "model.language_model."
        shapes[prefix + name] = (shape[0], 1, shape[1]) if "conv1d" in name else shape
    header, _ = lay_out({name: (x, mx.bfloat16) for name, x in shapes.items()}, {"format": "pt"})
    block = bytes_of(mx.random.normal((2**22 + 1,), scale=0.02).astype(mx.bfloat16))
    size = 2 * sum(map(math.prod, shapes.values()))
    shutil.copytree(DEMO_FOLDER, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.md"))
    config = {"model_type": settings["model_type"], "text_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.writelines(block[: size - done] for done in range(0, size, len(block)))
    os.sync()
    return size


def measure(label: str, arguments: list[str], output: Path) -> None:
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{label} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{label}: {time.perf_counter() - started:.1f} s, peak {peak / 1e9:.2f} GB", flush=True)
    shutil.rmtree(output)


def measure_calibration(source: Path, output: Path) -> None:
    """The first layer also compiles and checks the kernels, so the second is the typical one."""
    layers, times = TWO_LAYERS["num_hidden_layers"], []

    def progress(done: int, total: int) -> None:
        if total != layers + 1 or done > layers:  # The LM head, or the writer.
            return
        times.append(time.perf_counter())
        if done:
            seconds, peak = times[-1] - times[-2], mx.get_peak_memory() / 1e9
            print(f"layer {done}: {seconds:.1f} s, MLX's peak {peak:.2f} GB", flush=True)
        else:
            print(f"calibrating on {mx.default_device()}", flush=True)
        mx.reset_peak_memory()

    convert(source, output, calibrate=True, progress=progress)


def main(size: str, scratch: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        settings = SIZES.get(size) or SHAPES[size] | TWO_LAYERS
        print(f"source: {write_original(settings, source) / 1e9:.1f} GB", flush=True)
        if size in SHAPES:
            return measure_calibration(source, output)
        theirs = ["mlx_lm", "convert", "-q", "--hf-path", str(source), "--mlx-path", str(output)]
        for _ in range(RUNS if size == "small" else 1):
            measure("mlx-qnext", ["mlx_qnext", "convert", str(source), str(output)], output)
            if size == "small":
                measure("mlx-lm", theirs, output)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SIZES | SHAPES:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
