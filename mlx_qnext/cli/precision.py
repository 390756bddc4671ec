"""When the commands choose or advise float16, which is faster on a chip that emulates bfloat16."""

from collections.abc import Callable

import mlx.core as mx

from mlx_qnext.checkpoint.source import Source
from mlx_qnext.cli.options import LoadFlags
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import NativePlan, open_model
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.engine.sessions import Session
from mlx_qnext.kernels.chip import this_chip

Reload = Callable[[str | None], DirectEngine]  # Loads the same model in another type.

ADVICE = "This chip emulates bfloat16, so this model should run faster with --dtype float16."
_CHOSEN = "It runs in float16, because this chip emulates bfloat16. --dtype chooses another type."
# Other runtimes report that these stay within float16's range. Many other families do not.
_FAMILIES = ("qwen3_5", "qwen3_5_moe")


def prefers_float16(model: str | Source) -> bool:
    """Unquantized weights are left out, because float16 cannot hold their smallest values."""
    if not this_chip().emulates_bfloat16:
        return False
    plan = open_model(model, LoadOptions())
    return (
        isinstance(plan, NativePlan)
        and plan.checkpoint.architecture.model_type in _FAMILIES
        and plan.dtype == mx.bfloat16
        and any(weight.quant for weight in plan.checkpoint.weights.values())
    )


def load_for_chat(
    model: str, loading: LoadFlags, saved: Session | None, may_ask: bool, drafter: str | None = None
) -> tuple[DirectEngine, Reload | None]:
    """The engine, and a way to change its type if float16 is in play and no flag fixed the type."""

    def load(dtype: str | None, may_ask: bool = False) -> DirectEngine:
        return LoadFlags(loading | {"dtype": dtype}).load(model, may_ask, drafter)

    if loading["dtype"] or loading.split:
        return loading.load(model, may_ask, drafter), None
    is_preferred = prefers_float16(source := Source.find(model))
    if saved and saved.model in (model, source.name):
        dtype = saved.loading.get("dtype")  # Its saved state is of no use in another type.
    elif dtype := "float16" if is_preferred else None:
        note(_CHOSEN, dim=True)
    return load(dtype, may_ask), load if is_preferred or dtype == "float16" else None
