"""The block drafters' networks, against the dflash package and SpecForge."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_qnext.bench.launches import count_launches
from mlx_qnext.checkpoint.block_draft.build import build_drafter
from mlx_qnext.checkpoint.block_draft.folder import open_drafter
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.block_draft.drafter import LONG_BACKLOG
from mlx_qnext.model.block_draft.heads import TokenHead
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.interface import ForwardBatch
from tests.support import assert_close, drafters
from tests.support.drafters import ANCHORS, TOKENS
from tests.support.kernel_cases import RUNNER, needs_runner


@pytest.fixture(scope="module")
def target():
    """`demo`, and its tapped layers at each of TOKENS."""
    checkpoint = open_checkpoint(read_config(DEMO_FOLDER), open_stored(DEMO_FOLDER))
    builder = replace(checkpoint.builder(Kernels(None), mx.float32), taps=(0, 2))
    model = checkpoint.architecture.build(builder)
    return model, model.forward(ForwardBatch(mx.array([TOKENS])), model.new_cache()).tapped


class Harness:
    def __init__(self, target, folder, name):
        self.model, self.tapped = target
        checkpoint = open_drafter(drafters.write(folder, name), "demo", self.model.config)
        self.drafter = build_drafter(checkpoint, self.model)
        references = drafters.references()
        self.logits, self.drafts = references[f"{name}.logits"], references[f"{name}.drafts"]

    def empty(self):
        return ModelCache.empty(self.drafter.layout)

    def observe(self, cache, start, stop, step=100):
        for at in range(start, stop, step):
            part = slice(at, min(at + step, stop))
            cache = self.drafter.observe(cache, mx.array([TOKENS[part]]), self.tapped[:, part])
        return cache

    def check(self, cache, anchors):
        """Each row's logits and drafts are the references' at its anchor. -> the next cache."""
        drafter, rows = self.drafter, [ANCHORS.index(anchor) for anchor in anchors]
        tokens, length = mx.array([TOKENS[anchor] for anchor in anchors]), drafter.offer(cache)
        hidden, _ = drafter.hidden_states(tokens, cache)
        logits = getattr(drafter.head, "head", drafter.head).logits(hidden[:, -length:])
        assert_close(logits[..., :: drafters.LOGIT_STRIDE], self.logits[rows])
        drafts, cache = drafter.draft(tokens, cache, length, None)
        assert drafts.dtype == mx.int32 and drafts.tolist() == self.drafts[rows].tolist()
        return cache


@pytest.fixture(params=drafters.CONFIGS)
def harness(request, target, tmp_path):
    return Harness(target, tmp_path, request.param)


def test_a_prompt_longer_than_the_window_gives_the_packages_logits_and_drafts(harness):
    harness.check(harness.observe(harness.empty(), 0, ANCHORS[-1]), ANCHORS[-1:])


@pytest.mark.thinned(3)
def test_rounds_and_plain_steps_slide_the_window_and_leave_snapshots_alone(harness):
    cache, snapshots = harness.empty(), []
    for start, anchor in zip([0, *ANCHORS], ANCHORS, strict=False):
        snapshots.append(harness.observe(cache, start, anchor, step=1))
        assert len(snapshots[-1].backlogs[0]) <= LONG_BACKLOG
        cache = harness.check(snapshots[-1], [anchor])
    harness.check(snapshots[2], ANCHORS[2:3])


@pytest.mark.thinned(3)
def test_a_batch_has_rows_of_different_lengths_and_backlogs(harness):
    drafted = harness.check(harness.observe(harness.empty(), 0, 20), [20])
    rows = [harness.observe(harness.empty(), 0, 3), harness.observe(drafted, 20, 33), drafted]
    cache = harness.check(ModelCache.join(rows), [3, 33, 20])
    harness.check(harness.observe(cache.select(2, 3), 20, 21), [21])


@pytest.mark.thinned(4)
def test_a_batch_is_observed_whole(harness):
    rows = [harness.observe(harness.empty(), 0, stop, step=28) for stop in (1, 57)]
    cache = ModelCache.join(rows)
    for step in range(32):
        tapped = harness.tapped[0, mx.array([[1 + step], [57 + step]])]
        cache = harness.drafter.observe(cache, mx.zeros((2, 1), mx.int32), tapped)
    harness.check(cache, [33, 89])


@pytest.mark.thinned(3)
def test_a_short_draft_is_the_start_of_the_whole_block(harness):
    cache = harness.observe(harness.empty(), 0, 11)
    drafts, _ = harness.drafter.draft(mx.array(TOKENS[11:12]), cache, 2, None)
    assert drafts.tolist() == harness.drafts[1:2, :2].tolist()


def test_perturb_is_added_to_each_positions_candidates(harness, monkeypatch):
    cache, anchor = harness.observe(harness.empty(), 0, 11), mx.array(TOKENS[11:12])
    plain, offsets = harness.drafts[1, :4].tolist(), mx.zeros((1, 4, harness.model.vocab_size))
    offsets[0, 2] = 1000 * mx.arange(harness.model.vocab_size)
    rising, falling = (
        harness.drafter.draft(anchor, cache, 4, SimpleNamespace(offsets=x))[0][0].tolist()
        for x in (offsets, -offsets)
    )
    assert rising[:2] == falling[:2] == plain[:2]
    assert rising[2] >= plain[2] >= falling[2] != rising[2]

    seen, candidates = [], TokenHead.candidates
    monkeypatch.setattr(TokenHead, "candidates", lambda *x: seen.append(candidates(*x)) or seen[-1])
    perturb = SimpleNamespace(offsets=mx.zeros_like(offsets))
    harness.drafter.draft(anchor, cache, 4, perturb)
    least_likely = mx.concatenate([tokens for tokens, _ in seen], axis=1)[0, 2, -1].item()
    perturb.offsets[0, 2, least_likely] = 1000
    drafts, _ = harness.drafter.draft(anchor, cache, 4, perturb)
    assert drafts[0, :3].tolist() == [*plain[:2], least_likely] != plain[:3]


def test_a_compiled_draft_is_the_same(target, tmp_path, monkeypatch):
    monkeypatch.setattr(target[0], "kernels", Kernels(None, compiles=True))
    harness = Harness(target, tmp_path, "dflash2")
    cache = harness.check(harness.observe(harness.empty(), 0, 20), [20])
    cache = harness.observe(cache, 20, 21)
    hidden, _ = harness.drafter.hidden_states(mx.array(TOKENS[21:22]), cache)
    assert any(name.startswith("Compiled") for name in count_launches(hidden))
    harness.check(cache, [21])


def test_a_compiled_head_is_traced_once_and_reads_each_drafts_offsets(
    target, tmp_path, monkeypatch
):
    monkeypatch.setattr(target[0], "kernels", Kernels(None, compiles=True))
    harness, anchor = Harness(target, tmp_path, "dflash2"), mx.array(TOKENS[11:12])
    drafter, cache = harness.drafter, harness.observe(harness.empty(), 0, 11)
    hidden = drafter.hidden_states(anchor, cache)[0][:, 1:5]
    each = 9 * mx.random.normal((4, 1, 4, harness.model.vocab_size), key=mx.random.key(0))
    expected = [drafter.head(hidden, anchor, offsets).tolist() for offsets in each]
    calls, logits = [], harness.model.logits
    monkeypatch.setattr(harness.model, "logits", lambda x: calls.append(1) or logits(x))
    found = [drafter.draft(anchor, cache, 4, SimpleNamespace(offsets=x))[0].tolist() for x in each]
    assert found == expected and found[2] != found[3]
    assert len(calls) == 2  # One is not compiled, and one traces.


@pytest.mark.parametrize(
    "name", [pytest.param("dflash2", marks=[*needs_runner, pytest.mark.lengthy])]
)
def test_the_kernels_are_checked_at_load_and_give_the_same_drafts(
    target, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(target[0], "kernels", kernels := Kernels(RUNNER))
    harness = Harness(target, tmp_path, name)
    checked = dict(kernels.verified)
    assert {"slide_window", "dynamic_conv", "select_path"} <= set(checked.values())
    harness.check(harness.observe(harness.observe(harness.empty(), 0, 85), 85, 89), [89])
    assert kernels.verified == checked and not kernels.fallbacks


@pytest.mark.oracle
def test_the_stored_references_are_what_the_packages_compute():
    pytest.importorskip("dflash")
    from tests.support import draft_oracle

    stored, (_, fresh) = drafters.references(), draft_oracle.everything()
    assert stored.keys() == fresh.keys()
    for name, values in fresh.items():
        assert_close(stored[name], values, 1e-5)
