"""On CUDA, the baselines run their own Metal kernels through our prelude.

Otherwise they would take their slow paths, such as a recurrence that goes token by token, and no
Mac user sees those. Off CUDA, nothing here changes anything.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import mlx.core as mx

from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.cuda import PRELUDE

LENT_TO_MLX_VLM = (
    "On CUDA, mlx-vlm is lent every Metal kernel of its own that it runs for this shape on a Mac: "
    "the recurrence, sparse attention, RoPE, and the experts of a short pass."
)

# Metal promotes a 16-bit float that meets a float, where CUDA finds the operator ambiguous.
_MIXED_OPERATORS = "".join(
    f"inline __device__ float operator{sign}({a} a, {b} b) {{ return float(a) {sign} float(b); }}\n"
    for sign in "*-/"
    for narrow in ("__nv_bfloat16", "__half")
    for a, b in (("float", narrow), (narrow, "float"))
)
# The names that their kernels use, and ours do not.
_MORE_NAMES = """
#define thread
#define constant
namespace metal { using precise::cos; using precise::sin; }
namespace fast { METAL_FUNC float exp(float x) { return __expf(x); } }
"""


@contextmanager
def lend_to_mlx_lm() -> Iterator[None]:
    from mlx_lm.models import gated_delta

    with ExitStack() as patches:
        if gpu_backend() == "cuda":
            _lend_recurrence(patches, gated_delta)
        yield


@contextmanager
def lend_to_mlx_vlm() -> Iterator[None]:
    """Load the model within the block too, because its RoPE chooses a path when it is built."""
    from mlx_vlm.models import fast_ops, rope_utils
    from mlx_vlm.models.qwen3_5 import gated_delta
    from mlx_vlm.models.qwen4_exp import qsa_kernel

    with ExitStack() as patches:
        if gpu_backend() == "cuda":
            _lend_recurrence(patches, gated_delta)
            for module in (qsa_kernel, rope_utils, fast_ops):
                _pretend_metal(patches, module)
            patches.enter_context(patch.object(rope_utils, "_HAS_METAL", True))
        yield


def _lend_recurrence(patches: ExitStack, module: ModuleType) -> None:
    """The module made these kernels when it was imported, and got None."""
    _pretend_metal(patches, module)
    kernels = {
        "_gated_delta_kernel": module._make_gated_delta_kernel(),
        "_gated_delta_kernel_masked": module._make_gated_delta_kernel(has_mask=True),
        "_gated_delta_kernel_packed": module._make_gated_delta_packed_kernel(),
    }
    patches.enter_context(patch.multiple(module, **kernels))


def _pretend_metal(patches: ExitStack, module: ModuleType) -> None:
    with_metal = {
        "metal": SimpleNamespace(is_available=lambda: True),
        "fast": SimpleNamespace(**vars(mx.fast) | {"metal_kernel": _on_cuda}),
    }
    patches.enter_context(patch.object(module, "mx", SimpleNamespace(**vars(mx) | with_metal)))
    for function in vars(module).values():  # Those that make kernels remember them.
        if forget := getattr(function, "cache_clear", None):
            forget()
            patches.callback(forget)


def _on_cuda(
    name: str, input_names: list[str], output_names: list[str], source: str, header: str = ""
) -> Callable[..., list[mx.array]]:
    if "T" in input_names:  # Metal passes this scalar as a reference, and CUDA as a pointer.
        input_names = ["T_pointer" if each == "T" else each for each in input_names]
        source = "const int T = *T_pointer;" + source
    own = re.sub(r"#include <metal_\w+>|using namespace metal;", "", header)
    header = PRELUDE.read_text(encoding="utf-8") + _MIXED_OPERATORS + _MORE_NAMES + own
    return mx.fast.cuda_kernel(name, input_names, output_names, source, header)  # type: ignore[return-value]
