"""The cost of one pass over several tokens, beside that of a pass over one."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import mlx.core as mx

from mlx_qnext.bench.measure import Figures, Workload, alternate, random_prompt, seconds
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.options import DEFAULT_CHUNK
from mlx_qnext.engine.prefill import caps_for, prefill
from mlx_qnext.model.interface import ForwardBatch, LanguageModel

_SHORT_PREFILL = 16
_BLOCKS = {4: "verify_cost", 8: "verify_8_cost", 16: "verify_16_cost"}
_WARM_PASSES, _PASSES, _IN_A_ROW = 3, 6, 5


def short_forward(engine: DirectEngine, workload: Workload) -> Iterator[Figures]:
    """The public `forward`, which continues one sequence with one token and with 16 in turn."""
    engine.forward(random_prompt(workload.prompt, engine.model.vocab_size), "bench")
    passes = [
        partial(engine.forward, random_prompt(count, engine.model.vocab_size), "bench")
        for count in (1, _SHORT_PREFILL)
    ]
    rounds = [[*map(seconds, passes)] for _ in range(_WARM_PASSES + _PASSES * workload.runs)]
    one, several = map(median, zip(*rounds[_WARM_PASSES:], strict=True))
    yield {"forward_1": 1000 * one, "forward_16": 1000 * several, "forward_cost": several / one}


def verify_costs(model: LanguageModel, workload: Workload) -> Iterator[Figures]:
    """A verify pass with its commit, over a plain step. Each is awaited before the next."""
    prompt = random_prompt(workload.prompt, model.vocab_size)
    caps = caps_for(model, DEFAULT_CHUNK, carries_state=True)
    _, cache = prefill(model, prompt, caps, model.new_cache(len(prompt)))

    def one_pass(count: int, eager: bool) -> None:
        nonlocal cache
        tokens = mx.array([random_prompt(count, model.vocab_size)])
        with mx.config.scoped_update(**model.kernels.chip.step_settings):
            output = model.forward(ForwardBatch(tokens, verify=count > 1, eager=eager), cache)
            logits = model.logits(output.hidden_states)
            cache = output.cache
            if output.commit and output.fold:
                # As in the runner, the count comes from the logits and stays on the GPU.
                mx.async_eval(kept := mx.depends(mx.array([count - 1]), logits))
                cache = output.commit([count - 1], output.fold(kept))
            del output
            mx.eval(logits, cache.arrays())

    def some_passes(count: int, eager: bool) -> float:
        passes = range(min(workload.generated // 3, _IN_A_ROW))
        return median([seconds(partial(one_pass, count, eager)) for _ in passes])

    # A verify pass is submitted while it is built, so one token is timed both ways.
    kinds = [(1, False), (1, True), *((count, True) for count in _BLOCKS)]
    timings = [partial(some_passes, *kind) for kind in kinds]
    alternate(timings, 1)
    lazy, eager, *costs = alternate(timings, 2 * workload.runs)
    figures = {"verify_step": 1000 * min(lazy, eager)}
    for (count, name), cost in zip(_BLOCKS.items(), costs, strict=True):
        figures |= {name: cost / min(lazy, eager), f"verify_{count}_ms": 1000 * cost}
    yield figures
