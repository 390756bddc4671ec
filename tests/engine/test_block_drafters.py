"""Block drafters through `load`: replies, acceptance, snapshots, sessions, memory and refusals."""

import json
import shutil

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.engine.loading import plan_load
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.model.cache import ModelCache
from tests.support import answer, drafters, steps, submit, user
from tests.support.drafters import QUESTIONS, TRAINED
from tests.support.engines import SAMPLED, active_bytes
from tests.support.hub import files_of


def load(draft=TRAINED, speculate=7, **options):
    """An engine that drafts with `draft` alone. `drafted` has each anchor's position and drafts."""
    engine = qn.load("demo", draft=draft, speculate=speculate, dtype="float32", **options)
    speculator, drafter = engine.speculator, engine.speculator.draft_model
    make_drafts, engine.drafted = drafter.draft, []
    engine.batches = set()
    speculator.uses_lookup = False

    def noting(tokens, cache, length, perturb):
        drafts, after = make_drafts(tokens, cache, length, perturb)
        engine.drafted += zip(cache.lengths, drafts.tolist(), strict=True)
        engine.batches.add(len(tokens))
        return drafts, after

    drafter.draft = noting
    return engine


@pytest.fixture(scope="module")
def trained():
    return load()


@pytest.fixture(scope="module")
def plain():
    return qn.load("demo", speculate=False, dtype="float32")


@pytest.mark.thinned(3)
@pytest.mark.parametrize("question", range(len(QUESTIONS)))
def test_we_draft_and_accept_what_the_packages_forward_pass_gives(trained, question):
    stored = drafters.references()
    prompt, reply, drafts = (
        stored[f"{question}.{x}"].tolist() for x in ("prompt", "reply", "drafts")
    )
    expected, accepted, at = [], 0, 0
    while at < len(reply) - 1:
        expected.append((len(prompt) + at, drafts[at]))
        matches = [a == b for a, b in zip(drafts[at], reply[at + 1 :], strict=False)]
        accepted += (count := [*matches, False].index(False))
        at += count + 1
    trained.drafted.clear()
    ours = trained.generate(prompt, temperature=0, max_tokens=100)
    assert list(ours.tokens) == reply[:-1]  # Without the end of the turn.
    assert trained.drafted[: len(expected)] == expected
    assert ours.usage.accepted_tokens == accepted > len(reply) / 3


@pytest.mark.thinned(5)
@pytest.mark.parametrize("options", [SAMPLED, {"temperature": 0}])
@pytest.mark.parametrize("name", drafters.CONFIGS)
def test_a_random_drafter_of_each_kind_leaves_the_reply_alone(plain, tmp_path, name, options):
    engine = load(drafters.write(tmp_path, name), speculate=15)
    ours, theirs = (x.chat([user(QUESTIONS[1])], max_tokens=10, **options) for x in (engine, plain))
    assert ours.tokens == theirs.tokens
    assert len(engine.drafted[0][1]) == min(engine.speculator.draft_model.config.drafts, 8)


def test_a_batch_of_greedy_and_seeded_replies_is_that_of_plain_decoding(trained, plain):
    stored, options = drafters.references(), [SAMPLED, {"temperature": 0}]
    prompts = [stored[f"{question}.prompt"].tolist() for question in (0, 3)]
    pairs = list(zip(prompts, options, strict=True))
    trained.drafted.clear()
    streams = [submit(trained, trained.text_request(p, max_tokens=20, **x)) for p, x in pairs]
    steps(trained)
    for (prompt, chosen), pieces in zip(pairs, streams, strict=True):
        expected = plain.generate(prompt, max_tokens=20, **chosen).tokens
        assert [token for piece in pieces for token in piece.tokens] == list(expected)
        assert pieces[-1].usage.accepted_tokens
    assert 2 in trained.batches


def test_observing_a_verified_batch_does_not_copy_the_windows(trained):
    cache = ModelCache.join([trained.scheduler.runner.new_cache(0)] * 2)
    tapped = mx.zeros((2, 8, trained.speculator.draft_model.config.tapped_size))
    after = trained.speculator.observe(cache, mx.zeros((2, 8), mx.int32), tapped, [3, 8])
    assert list(map(len, after.backlogs)) == [3, 8]
    assert all(after.fixed[name] is array for name, array in cache.fixed.items())


def follow_up(engine, messages):
    engine.drafted.clear()
    reply = engine.chat([*messages, user(QUESTIONS[1])], temperature=0, thinking=False)
    return reply.usage.cached_tokens, list(engine.drafted)


def test_snapshots_and_sessions_keep_the_drafters_cache(trained, plain, tmp_path):
    messages = [user(QUESTIONS[2])]
    messages.append(answer(trained.chat(messages, temperature=0, thinking=False)))
    trained.save_session(file := tmp_path / "chat.json", messages, thinking=False)
    cached, drafts = follow_up(trained, messages)
    trained.clear_snapshots()
    assert cached and follow_up(trained, messages) == (0, drafts)

    assert json.loads(file.read_text())["loading"]["draft"] == str(TRAINED.resolve())
    (restored := load()).load_session(file)
    assert follow_up(restored, messages) == (cached, drafts)
    # With another drafter or none, the model's own state still serves.
    (other := load(drafters.write(tmp_path / "other", "dflash"))).load_session(file)
    assert follow_up(other, messages)[0] == cached and other.drafted
    plain.load_session(file)


@pytest.mark.parametrize("name", ["dflash2", "speculators"])
@pytest.mark.thinned(2)
def test_the_estimate_covers_the_drafters_weights_and_cache(tmp_path, name):
    folder = drafters.write(tmp_path, name)

    def measured(**options):
        before = active_bytes()
        with qn.load("demo", **options) as engine:
            weights, cache = active_bytes() - before, engine.scheduler.runner.new_cache(0)
            return engine.memory.footprint, weights, sum(x.nbytes for x in cache.fixed.values())

    base, base_weights, base_fixed = measured(speculate=False)
    needs, weights, fixed = measured(draft=folder)
    checksums = 4096 * len(mx.load(str(folder / "model.safetensors")))
    assert 0 <= (weights - base_weights) - (needs.weights - base.weights) <= checksums
    assert needs.fixed_state - base.fixed_state >= fixed - base_fixed > 0


@pytest.mark.lengthy
def test_a_drafter_that_is_already_quantized_keeps_its_width(trained, tmp_path):
    tensors = {}
    for name, tensor in mx.load(str(TRAINED / "model.safetensors")).items():
        if tensor.ndim == 2 and "codebook" not in name:
            parts = zip(("weight", "scales", "biases"), mx.quantize(tensor, 32, 8), strict=True)
            tensors |= {name.replace("weight", part): x for part, x in parts}
        else:
            tensors[name.replace("codebook", "codebook.weight")] = tensor
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    shutil.copy(TRAINED / "config.json", tmp_path)
    engine = load(tmp_path)
    widths = [x.speculator.draft_model.head.project.quant["bits"] for x in (engine, trained)]
    usage = engine.chat([user(QUESTIONS[0])], temperature=0).usage
    assert widths == [8, 4] and usage.accepted_tokens > usage.completion_tokens / 3


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_drafts_well_in_sixteen_bits(dtype):
    with qn.load("demo", draft=TRAINED, speculate=7, dtype=dtype, kv_bits=8) as engine:
        usage = engine.chat([user(QUESTIONS[0])], temperature=0).usage
    assert usage.accepted_tokens > usage.completion_tokens / 3


def test_a_drafter_comes_from_the_hub_and_a_wrong_one_is_not_downloaded(mock_hub, tmp_path):
    files = files_of(drafters.write(tmp_path / "spark", "speculators"))
    unknown = json.dumps(drafters.CONFIGS["dflash"] | {"dflash_config": {"spine": 1}}).encode()
    mock_hub.publish("Some/Spark", files)
    mock_hub.publish("Some/Spine", files | {"config.json": unknown})
    with pytest.raises(qn.QNextError, match=r"Some/Spine.*has spine"):
        qn.load("demo", draft="Some/Spine")
    with pytest.raises(qn.QNextError, match="Some/Spark is only a drafter"):
        qn.load("Some/Spark")
    mock_hub.publish("Some/Qwen3.5-27B-DSpark", files)
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "Qwen3.6-27B")
    with pytest.raises(qn.QNextError, match=r"it is for qwen3\.5-27b, and the model is qwen3\.6"):
        qn.load(model, draft="Some/Qwen3.5-27B-DSpark")
    assert not mock_hub.downloads()
    plan = plan_load("demo", options := LoadOptions(draft="Some/Spark"))
    assert (plan.drafter.config.name, plan.mtp) == ("dspark", None)
    mock_hub.requests.clear()
    assert plan_load("demo", options).drafter and not mock_hub.requests


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft": TRAINED, "mtp": "demo"}, "Leave out draft or mtp"),
        ({"draft": TRAINED, "speculate": False}, "Leave out draft, or speculate"),
        ({"draft": "demo"}, "Cannot draft with demo. It is not a DFlash"),
        ({"draft": "/no/such/drafter"}, "no folder /no/such/drafter"),
        ({"draft": ""}, "'' is not a name. For draft, name a drafter's folder"),
        ({"draft": "3"}, "no folder 3. For draft, .* goes in speculate or --draft-depth"),
        ({"mtp": "off"}, "no folder off. For mtp, name a folder"),
        ({"mtp": TRAINED}, "is only a drafter. .* give this as draft"),
    ],
)
def test_a_draft_option_that_cannot_work_is_refused(options, cause):
    with pytest.raises(qn.QNextError, match=cause):
        qn.load("demo", **options)


def test_an_mtp_head_that_is_given_as_a_drafter_is_sent_to_its_own_option(tmp_path):
    folder = drafters.write(tmp_path, "dflash")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5_mtp"}))
    with pytest.raises(qn.QNextError, match=r"is only an MTP head.* give this as mtp"):
        qn.load("demo", draft=folder)


def test_a_drafter_is_refused_as_a_model_and_where_nothing_speculates(qwen2_folder):
    with pytest.raises(qn.QNextError, match="only a drafter"):
        qn.load(TRAINED)
    with pytest.raises(qn.QNextError, match=r"through mlx-lm.*draft"):
        qn.load(qwen2_folder, draft=TRAINED)
    with pytest.raises(qn.QNextError, match="split model does not speculate"):
        qn.load_split("demo", "pipeline", draft=TRAINED)
