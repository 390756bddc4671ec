"""What fits in a budget, and what is refused."""

import random
import re

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.shapes import SHAPES, random_source
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.engine import loading
from mlx_qnext.engine.footprint import estimate
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.util.numbers import parse_size
from tests.support import (
    spied,
)


def plan_27b(gigabytes, **options):
    checkpoint = open_checkpoint(SHAPES["27B"], random_source(SHAPES["27B"]).tensors())
    return MemoryPlan(estimate(checkpoint, **options), gigabytes * 1e9)


@pytest.mark.parametrize(
    ("size", "count"),
    [("16GB", 16e9), (" 1.5 gb", 1.5e9), ("16G", 16e9), ("2MiB", 2**21), (4096, 4096), ("0", 0)],
)
def test_sizes(size, count):
    assert parse_size("memory", size) == count


@pytest.mark.parametrize(
    "size", ["16", "1,5GB", "-1GB", "", "GB", "9" * 400 + "GB", True, -1, float("nan"), [1]]
)
def test_a_size_that_is_unclear_is_refused(size):
    with pytest.raises(qn.QNextError, match="such as 16GB"):
        qn.load("demo", memory=size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_references_temporaries_are_within_the_estimate(dtype):
    engine = qn.load("demo", dtype=dtype, kernels="reference", speculate=False)
    needs, before = engine.memory.footprint, mx.get_active_memory()
    mx.reset_peak_memory()
    engine.forward(range(128))
    assert mx.get_peak_memory() - before < needs.peak(128, 128) - needs.weights


def test_a_size_is_read_to_the_byte():
    assert all(parse_size("memory", f"{n / 10}GB") == n * 10**8 for n in range(2000))


@pytest.mark.parametrize("seed", range(8))
def test_the_budget_that_a_refusal_names_is_larger_and_is_enough(seed):
    context, roomy = random.Random(seed).randrange(1000, 100_000), plan_27b(64)
    short = MemoryPlan(roomy.footprint, roomy.budget - roomy.free(context, 64) - 1)
    with pytest.raises(qn.ContextError) as refusal:
        short.chunk_for(context)
    needed, budget = (parse_size("", x) for x in re.findall(r"[\d.]+ GB", str(refusal.value)))
    assert budget < needed <= budget + 1e8
    assert MemoryPlan(roomy.footprint, needed).longest_context >= context


def test_the_chunk_shrinks_before_a_prompt_is_refused():
    plan = plan_27b(21)
    longest = plan.longest_context
    chunks = [plan.chunk_for(context) for context in (2048, longest - 10_000, longest)]
    assert chunks[0] == 2048 > chunks[1] > chunks[2] == 64
    with pytest.raises(qn.ContextError, match=f"holds {longest:,}.*kv_bits"):
        plan.chunk_for(longest + 1)
    assert plan_27b(21, kv_bits=4).longest_context > 3.4 * longest


def test_scratch_is_bounded_as_the_context_grows():
    needs = plan_27b(64).footprint
    assert needs.scratch(262_144, 2048) == needs.scratch(65_536, 2048) < 2e9


def test_a_model_that_cannot_fit_is_refused_unread_with_what_would(monkeypatch):
    with pytest.raises(qn.QNextError, match=r"at least 1\d\.\d GB.*--bits 3"):
        plan_27b(13).require_loadable(27 * 10**9)
    monkeypatch.setattr(loading.NativePlan, "builder", lambda *_: pytest.fail("It was read."))
    with pytest.raises(qn.QNextError, match=r"budget is 1\.0 MB"):
        qn.load("demo", memory="1MB")


@pytest.mark.parametrize("kv_bits", [None, 8, 4])
def test_the_estimate_counts_the_state_exactly(tiny_folder, kv_bits):
    engine = qn.load(tiny_folder("moe"), kv_bits=kv_bits)
    needs, state = engine.memory.footprint, engine.scheduler.runner.new_cache(256)
    held = sum(array.nbytes for array in state.arrays())
    assert needs.fixed_state + 256 * needs.kv_per_token == held == sum(state.holdings().values())


def test_a_tight_budget_limits_prompts_and_replies_and_truncates_nothing(tiny_folder):
    roomy = qn.load(tiny_folder("dense"), speculate=False).memory
    engine = spied(tiny_folder("dense"), memory=roomy.budget - roomy.free(200, 64))
    assert engine.context_limit == 200
    reply = engine.generate([1] * 197, logit_bias={7: 100})
    assert (reply.tokens, reply.finish_reason) == ([7] * 3, "length")
    assert engine.model.passes[:4] == [64, 64, 64, 5]
    assert engine.generate([1] * 198, max_tokens=1).usage.cached_tokens >= 192
    for call in (engine.generate, engine.score, lambda t: engine.forward(t, sequence_id=1)):
        with pytest.raises(qn.ContextError, match="holds 200"):
            call([1] * 201)
    with pytest.raises(qn.ContextError, match="sequence_id"):
        engine.forward([1] * 150)
