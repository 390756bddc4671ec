"""Sampling gives the right frequencies, and drafts share their noise with the samples."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.sampler import Sampler, Sampling
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.top_tokens import top_tokens

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


def sample(sampling, logits, inputs=None):
    """logits [T, vocab] of one row -> its tokens."""
    inputs = None if inputs is None else mx.array([inputs], mx.int32)
    return Sampler(Kernels(None), logits.shape[1])([sampling], logits[None], inputs).values[0][0]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        # Top-p applies to what top-k and the temperature leave.
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 0.5, "top_p": 0.7}, [0, 0.16, 0, 0.0625, 0]),
        ({"logit_bias": {1: -100.0, 0: np.log(4).item()}}, [0.2, 0, 0.1, 0.25, 0.2]),
    ],
)
def test_tokens_come_with_the_right_frequencies(options, weights):
    sampling, logits = Sampling(Options(seed=1, **options), 5), mx.array(np.log(PROBABILITIES))
    draws = sample(sampling, mx.tile(logits, (2000, 1)), [0] * 2000)
    seen, expected = (
        np.bincount(np.array(draws), minlength=5) / 2000,
        np.divide(weights, sum(weights)),
    )
    assert np.abs(seen - expected).max() < 0.035
    assert np.array_equal(seen > 0, expected > 0)


@given(st.integers(1, 9000), st.integers(1, 30), st.booleans())
def test_top_tokens_are_the_top_tokens(size, count, crowded):
    values = np.random.RandomState(size).randint(0, 500, size).astype(np.float32)
    values = np.sort(values) if crowded else values  # Then the best share one block.
    found = np.array(top_tokens(Kernels(None), mx.array(values)[None], count)[0][0])
    assert len(set(found)) == len(found)
    assert values[found].tolist() == sorted(values, reverse=True)[:count]


@pytest.mark.parametrize(
    ("options", "logit", "penalized"),
    [
        ({"presence_penalty": 1.5}, 4.0, 2.5),
        ({"frequency_penalty": 0.5}, 4.0, 2.5),
        ({"repetition_penalty": 2.0}, 4.0, 2.0),
        ({"repetition_penalty": 2.0}, -4.0, -8.0),
    ],
)
def test_penalties_reach_back_through_the_whole_reply(options, logit, penalized):
    sampling = Sampling(Options(temperature=0, **options), 300)
    for token in [0] * 3 + [*range(2, 300)]:
        sampling.record(token)
    for rival, winner in ((penalized - 0.01, 0), (penalized + 0.01, 1)):
        assert sample(sampling, mx.array([[logit, rival, *[-99.0] * 298]])) == [winner]


def test_a_block_is_sampled_as_its_tokens_would_be_one_by_one():
    logits = mx.random.normal((100, 4000), key=mx.random.key(0)) + 3 * (mx.arange(4000) < 90)
    options = Options(top_k=20, top_p=0.95, presence_penalty=1.5, frequency_penalty=0.2, seed=0)
    stepped, tokens = Sampling(options, 4000), [7]
    for row in logits:
        stepped.record(tokens[-1])
        tokens += sample(stepped, row[None])
    assert sample(Sampling(options, 4000), logits, tokens[:-1]) == tokens[1:]
    assert tokens[1:] != logits.argmax(axis=-1).tolist() and 64 < len(set(tokens)) < 100


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7}])
def test_a_draft_from_the_same_logits_is_the_sample(options):
    sampler = Sampler(Kernels(None), 50)
    options = Options(presence_penalty=1.5, logit_bias={3: 1.0}, seed=0, **options)
    logits, sampling = mx.random.normal((40, 50), key=mx.random.key(0)), Sampling(options, 50)
    for token, row in enumerate(logits):
        perturb = sampler.perturb([sampling], mx.array([token]), 1)
        assert [(row + perturb.offsets).argmax().item()] == sample(sampling, row[None], [token])
        sampling.record(token)


@pytest.mark.parametrize("options", [{"top_k": 5, "top_p": 0.9}, {"min_p": 0.01}])
def test_a_chain_of_drafts_from_a_shortlist_is_the_samples(options):
    logits = mx.random.normal((6, 8), key=mx.random.key(0))
    sampling = Sampling(Options(presence_penalty=1.5, seed=0, **options), 50)
    sampling.record(40)
    perturb, drafts = Sampler(Kernels(None), 50).perturb([sampling], mx.array([3]), 6), []
    for row in logits:
        drafts.append(perturb.sample(row[None, None], drafts))
    drafts, whole = (
        [x.item() for x in drafts],
        mx.pad(logits, [(0, 0), (0, 42)], constant_values=-99),
    )
    assert sample(sampling, whole, [3, *drafts[:-1]]) == drafts != logits.argmax(axis=-1).tolist()


MIXED = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 3.0, "logprobs": True},
    {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5, "top_logprobs": 2, "logprobs": True},
    {"top_k": 100, "temperature": 2.0, "logit_bias": {5: 4.0}},
    {"top_p": 0.9, "top_logprobs": 5, "logprobs": True},
    {"min_p": 0.1},
    {},
]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.lengthy)])
@given(batch=st.lists(st.sampled_from(MIXED), min_size=2, max_size=5), seed=st.integers(0, 99))
@settings(max_examples=12)
def test_a_row_is_sampled_alike_in_any_batch_and_when_compiled(compiles, batch, seed):
    random, sampler = np.random.RandomState(seed), Sampler(Kernels(None, compiles), 700)
    logits = mx.array(random.normal(size=(len(batch), 3, 700)), mx.float32)
    inputs = logits[:, ::-1].argmax(axis=-1).astype(mx.int32)
    rows = [Sampling(Options(seed=seed + n, **each), 700) for n, each in enumerate(batch)]
    together = [sampler(rows, logits, inputs) for _ in range(2)][-1]
    exact = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for n, row in enumerate(rows):
        tokens = sample(row, logits[n], inputs[n].tolist())
        assert together.values[0][n] == tokens
        if row.top_logprobs is not None:
            found = together.logprob(n, 2, row.top_logprobs)
            assert (found.token, found.logprob) == (
                tokens[2],
                pytest.approx(exact[n, 2, tokens[2]]),
            )
            assert [x for x, _ in found.top] == [*np.argsort(-exact[n, 2])[: row.top_logprobs]]
