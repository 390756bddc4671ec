"""Checkpoints and saved state that the release wrote. The state must be used, not made again."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlx_qnext as qn

from . import probes
from .probes import DATA, MODELS, SETUPS, recorded

pytestmark = pytest.mark.filterwarnings("error::mlx_qnext.SessionWarning")

LOGITS = load_file(DATA / "logits.safetensors")
SESSIONS = recorded("sessions")
SAVED = [(name, kind) for name, setup in SETUPS.items() for kind in setup.states]


@pytest.fixture(scope="module")
def engine_of():
    return functools.cache(lambda name: SETUPS[name].load())


@pytest.fixture
def copy_of(tmp_path):
    return functools.partial(probes.unpack, folder=tmp_path)


def assert_close(actual, expected, name):
    # In 16-bit types, another order of operations rounds differently.
    tolerance = 1e-4 if SETUPS[name].float32 else 0.1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", SETUPS)
def test_checkpoints_give_the_same_logits(engine_of, name):
    assert_close(probes.logits(engine_of(name), probes.PROMPT), LOGITS[name], name)


@pytest.mark.parametrize("source", ["llama", "qwen3"])
def test_a_new_conversion_gives_the_logits_of_the_released_one(tmp_path, source):
    name = f"{source}-4bit"
    qn.convert(MODELS / source, tmp_path / name)
    engine = SETUPS[name].load(tmp_path.joinpath)
    assert_close(probes.logits(engine, probes.PROMPT), LOGITS[name], name)


@pytest.mark.parametrize("name", [name for name, kind in SAVED if kind == "sequence"])
def test_sequences_go_on(engine_of, copy_of, name):
    engine = engine_of(name)
    assert engine.load_sequence(copy_of(f"{name}-sequence"), "old") == len(probes.PROMPT)
    found = probes.logits(engine, probes.CONTINUATION, "old")
    assert_close(found, LOGITS[f"{name}-sequence"], name)


@pytest.mark.parametrize(("name", "kind"), [pair for pair in SAVED if pair[1] != "sequence"])
def test_sessions_go_on_from_their_state(engine_of, copy_of, name, kind):
    before = SESSIONS[f"{name}-{kind}"]
    now = probes.next_reply(engine_of(name), copy_of(f"{name}-{kind}"))
    assert now["prompt_tokens"] == before["prompt_tokens"]
    # These states hold mlx-lm's logits, so another graph may have to run the last token again.
    allowance = 1 if name.startswith(("llama", "qwen3")) else 0
    assert 0 <= before["cached_tokens"] - now["cached_tokens"] <= allowance
    if SETUPS[name].float32:
        assert now["tokens"] == before["tokens"]
        assert_close(now["top"], before["top"], name)
    else:  # Rounding may change a token, and with it all that follows.
        assert_close(now["top"][0], before["top"][0], name)


@pytest.mark.parametrize("saved", [key for key, entry in SESSIONS.items() if "drafted" in entry])
@pytest.mark.thinned(3)
def test_the_mtp_head_goes_on_from_its_state(engine_of, copy_of, saved):
    engine = engine_of(saved.rpartition("-")[0])
    assert probes.drafted_replies(engine, copy_of(saved)) == SESSIONS[saved]["drafted"]


@pytest.mark.parametrize("saved", ["hybrid-kv8-finished", "qwen3-lora-awaiting"])
def test_a_session_has_what_its_file_says(engine_of, copy_of, saved):
    path = copy_of(saved)
    document = json.loads(path.with_suffix(".json").read_text())
    session = engine_of(saved.rpartition("-")[0]).load_session(path)
    assert isinstance(session, qn.Session)
    for field in recorded("fields")["Session"]:
        assert getattr(session, field) == document[field]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("hybrid", "hybrid-lora"),
        ("hybrid", "hybrid-kv8"),
        ("llama", "llama-4bit"),
        ("llama", "llama-lora"),
        ("llama-lora", "llama"),
        ("qwen3", "qwen3-float32"),
    ],
)
def test_state_is_still_refused_by_another_model(engine_of, copy_of, name, other):
    with pytest.warns(qn.SessionWarning):
        reply = probes.resume(engine_of(other), copy_of(f"{name}-finished"), max_tokens=1)
    assert reply.usage.cached_tokens == 0
    with pytest.raises(qn.QNextError):
        engine_of(other).load_sequence(copy_of(f"{name}-sequence"), "other")
