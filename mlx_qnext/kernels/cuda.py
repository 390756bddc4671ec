"""Runs a Metal kernel's text on an NVIDIA GPU, behind a prelude.

Metal keeps compiled kernels between processes. `mx.fast.cuda_kernel` does not, and spends a second
on each, so they are compiled here and kept on disk.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_qnext.kernels.launch import Launch
from mlx_qnext.util.files import cache_folder

PRELUDE = Path(__file__).with_name("cuda_prelude.h")

_INCLUDES = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
_TYPES = {
    mx.float32: "float",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    mx.uint8: "unsigned char",
    mx.uint32: "unsigned",
    mx.int32: "int",
}

Arrays = tuple[tuple[str, mx.Dtype], ...]
Template = tuple[tuple[str, int | bool | mx.Dtype], ...]


def run_on_cuda(launch: Launch) -> list[mx.array]:
    """The grid must be a whole number of groups."""
    name, binary = _built(
        launch.name,
        launch.header,
        launch.source,
        tuple((name, x.dtype) for name, x in launch.inputs.items()),
        tuple((name, dtype) for name, (_, dtype) in launch.outputs.items()),
        tuple(launch.template.items()),
        len(launch.numbers),
    )
    sizes = [launch.inputs[each].shape[axis] for each, axis in _sizes_read(launch.source)]
    return mx.fast.precompiled_cuda_kernel(
        name=name,
        compiled_source=binary,
        inputs=list(launch.inputs.values()),
        output_shapes=[shape for shape, _ in launch.outputs.values()],
        output_dtypes=[dtype for _, dtype in launch.outputs.values()],
        scalars=[*sizes, *launch.numbers],
        grid=launch.grid,
        threadgroup=launch.threadgroup,
        ensure_row_contiguous=True,
    )


@cache
def _sizes_read(source: str) -> list[tuple[str, int]]:
    return sorted({(name, int(axis)) for name, axis in re.findall(r"(\w+)_shape\[(\d)\]", source)})


def _spelled(value: int | bool | mx.Dtype) -> str:
    return _TYPES[value] if isinstance(value, mx.Dtype) else str(value).lower()


def _program(body: str, inputs: Arrays, outputs: Arrays, template: Template, numbers: int) -> str:
    """The kernel as a function named KERNEL, with each size that it reads as a parameter."""
    parameters = [f"const {_TYPES[dtype]}* __restrict__ {name}" for name, dtype in inputs]
    parameters += [f"{_TYPES[dtype]}* {name}" for name, dtype in outputs]
    for name, axis in _sizes_read(body):
        parameters.append(f"int {name}_size_{axis}")
        body = body.replace(f"{name}_shape[{axis}]", f"{name}_size_{axis}")
    constants = "".join(
        f"{'using' if type(x) is mx.Dtype else 'constexpr auto'} {name} = {_spelled(x)};\n"
        for name, x in template
    )
    if names := [f"number_{n}" for n in range(numbers)]:
        parameters += [f"uint {name}" for name in names]
        constants += f"const uint numbers[] = {{{', '.join(names)}}};\n"
    return f'\nextern "C" KERNEL({", ".join(parameters)}) {{\n{constants}{body}}}\n'


@cache
def _built(
    name: str,
    header: str,
    body: str,
    inputs: Arrays,
    outputs: Arrays,
    template: Template,
    numbers: int,
) -> tuple[str, bytes]:
    program = header + _program(body, inputs, outputs, template, numbers)
    text = _INCLUDES + PRELUDE.read_text(encoding="utf-8") + program
    architecture = str(mx.device_info(mx.gpu)["architecture"])
    name = f"qnext_{name}_{hashlib.sha256((architecture + text).encode()).hexdigest()[:16]}"
    file = cache_folder() / name
    with suppress(OSError):  # A kernel that is missing from the cache is compiled below.
        stored = file.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return name, stored[32:]
    binary = _compile(f"#define KERNEL __attribute__((global)) void {name}\n{text}", architecture)
    with suppress(OSError):  # If the cache cannot be written, the next start compiles again.
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_bytes(hashlib.sha256(binary).digest() + binary)
        partial.replace(file)
    return name, binary


def _compile(text: str, architecture: str) -> bytes:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise RuntimeError("cuda-bindings is missing; install mlx-qnext[cuda]") from error

    if (headers := pathfinder.find_nvidia_header_directory("cudart")) is None:
        raise RuntimeError("CUDA's headers are missing; install mlx-qnext[cuda]")
    options = [
        f"--gpu-architecture={architecture}",
        f"--include-path={headers}",
        "--device-as-default-execution-space",
    ]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        if failed:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode(errors="replace"))
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
