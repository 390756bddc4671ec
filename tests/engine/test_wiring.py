"""The wired limit, on a CPU that reports a Mac's recommended working set."""

import mlx.core as mx
import pytest

import mlx_qnext as qn
from tests.support import vision
from tests.support.terminal import in_process

RECOMMENDED = 10**11
HEAP = 1 << 20  # MLX's, which it charges to the limit.


@pytest.fixture
def wired(monkeypatch):
    """Each limit that was set, with the bytes that MLX then held, whether in use or cached."""
    calls = []

    def note(limit):
        calls.append((limit, mx.get_active_memory() + mx.get_cache_memory()))

    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": RECOMMENDED}
    )
    monkeypatch.setattr(mx, "set_wired_limit", note)
    return calls


def test_the_limit_holds_the_model_and_its_drafter_and_little_more(wired):
    with qn.load("demo", speculate=2) as engine:
        ((limit, held),) = wired
        assert held + HEAP < limit < 1.01 * held + 1e8
        assert held >= engine.memory.footprint.weights and not engine.speculator.no_head


def test_the_limit_rises_when_the_vision_tower_is_loaded(wired, tmp_path):
    engine = qn.load(vision.write(tmp_path))
    for seed in range(2):
        engine.chat([vision.asking(vision.image(vision.picture(32, 32, seed)))], max_tokens=1)
    (before, _), (after, held) = wired
    assert after > max(before, held + HEAP)


def test_the_limit_never_exceeds_what_metal_recommends(wired, monkeypatch):
    monkeypatch.setattr(mx, "get_active_memory", lambda: RECOMMENDED - 1)
    qn.load("demo")
    assert wired[0][0] == RECOMMENDED


def test_wiring_can_be_turned_off_or_widened(wired, tmp_path, capsys):
    with qn.load(vision.write(tmp_path), wire_memory=False) as engine:
        engine.chat([vision.asking(vision.image(vision.picture(32, 32)))], max_tokens=1)
    assert not wired
    qn.load("demo", wire_memory="all")
    command = ["generate", "demo", "Hi", "--max-tokens", 1, "--wire-all"]
    assert in_process(capsys, *command)[0] == 0
    assert len(wired) >= 2 and {limit for limit, _ in wired} == {RECOMMENDED}
    assert "contradict" in in_process(capsys, *command, "--no-wire-memory")[2]
    with pytest.raises(qn.QNextError, match="true, false or 'all'"):
        qn.load("demo", wire_memory="16GB")
