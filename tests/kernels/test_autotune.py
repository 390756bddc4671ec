"""The autotuner: ties, what it stores, and the choice between two scans."""

import json
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.kernels import autotune, scan
from mlx_qnext.kernels.autotune import Autotuner, tuning_file
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.gated_delta import GATED_DELTA_SCAN, DeltaHeads
from tests.support import assert_close, kernel_cases, tiny
from tests.support.chips import M1, M4_MAX, M5, Prefers
from tests.support.kernel_cases import RUNNER, Draw

X = mx.zeros((1, 4))


def three():
    return {name: [mx.exp] * 2 for name in ("mlx", "first", "second")}


@pytest.mark.parametrize(
    ("seconds", "winner"), [((0.5, 0.6), "first"), ((0.95, 2), "mlx"), ((0.8, 0.7), "second")]
)
def test_a_near_tie_goes_to_mlx(seconds, winner, monkeypatch):
    # In the first trial MLX's work is done by a check, and the second trial is disturbed. Each
    # reads the clock at its start, once it is built, and at its end.
    trials = [0, 9, 9] + [1, 9, 9] + [1, *seconds] * 2
    clock = iter(reading for length in trials for reading in (0, 0, length))
    monkeypatch.setattr(autotune, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert Autotuner().fastest("job", X, three) == winner


def test_winners_are_shared_by_later_and_simultaneous_processes(tmp_path):
    one, other = (Autotuner(tmp_path / "tuning.json") for _ in range(2))
    winners = [one.fastest("a", X, three), other.fastest("b", X, three)]
    later = Autotuner(tmp_path / "tuning.json")
    assert [later.fastest(job, X, pytest.fail) for job in "ab"] == winners and later.races == 0


def test_a_running_process_does_not_bring_back_a_deleted_file(tmp_path):
    tuner = Autotuner(file := tmp_path / "tuning.json")
    winner = tuner.fastest("a", X, three)
    file.unlink()
    tuner.remember("draft costs", {})
    assert Autotuner(file).findings == {"draft costs": {}}
    assert tuner.fastest("a", X, pytest.fail) == winner


def test_a_kernel_that_failed_its_check_competes_again_at_the_next_load(tmp_path):
    tuner = Autotuner(file := tmp_path / "tuning.json")
    assert tuner.fastest("a", X, lambda: {"mlx": [pytest.fail]}) == "mlx"
    assert tuner.fastest("a", X, pytest.fail) == "mlx"
    tuner.fastest("b", X, three)
    assert Autotuner(file).findings.keys() == {"b"}


def test_each_chip_mlx_version_and_kernel_source_has_its_own_file(monkeypatch, tmp_path):
    files = [*map(tuning_file, (M1, M4_MAX, M5, replace(M5, macos=(26, 1))))]
    monkeypatch.setattr(mx, "__version__", "9.9")
    files.append(tuning_file(M1))
    monkeypatch.setattr(autotune, "kernel_folder", lambda: tmp_path)
    monkeypatch.setattr(autotune, "_PACKAGE", tmp_path)
    for name, source in product(("kernel.metal", "tiling.py"), "ab"):
        (tmp_path / name).write_text(source)
        files.append(tuning_file(M1))
    assert len(set(files)) == 9 and tuning_file(M1) == files[-1]


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"format": 2, "jobs": {"a": "x"}}', '{"format": 1, "jobs": {"a": 1}}']
)
def test_a_damaged_or_foreign_file_only_costs_the_timing(tmp_path, text):
    (file := tmp_path / "tuning.json").write_text(text)
    winner = Autotuner(file).fastest("a", X, three)
    assert winner in three() and json.loads(file.read_text()) == {
        "format": 1,
        "jobs": {"a": winner},
    }


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    tuner = Autotuner(tmp_path / "file" / "tuning.json")
    assert {tuner.fastest(job, X, three) for job in "ab"} <= three().keys()
    assert caplog.text.count("times its kernels again") == 1


@pytest.mark.lengthy
@pytest.mark.parametrize("chip", [pytest.param(M4_MAX, marks=kernel_cases.needs_runner)])
def test_a_second_load_times_nothing_and_a_reply_checks_nothing(
    tiny_folder, tmp_path, monkeypatch, chip
):
    def kernels(_):
        return Kernels(RUNNER, chip=chip, tuner=Autotuner(tuning_file(chip)))

    monkeypatch.setattr("mlx_qnext.engine.loading.make_kernels", kernels)
    monkeypatch.setattr(autotune, "_race", lambda contenders, *_: [*contenders][-1])
    folder, races = qn.convert(tiny_folder("moe"), tmp_path / "model"), []
    for _ in range(2):
        engine = qn.load(folder, speculate=3)
        races.append(engine.model.kernels.tuner.races)
    checked = set(engine.model.kernels.verified)
    for prompt in (tiny.TOKENS, tiny.TOKENS[:2], tiny.TOKENS[:9]):
        assert engine.generate(prompt, max_tokens=6, temperature=0).usage.draft_tokens
    assert races[0] > 0 == races[1] == engine.model.kernels.tuner.races
    assert set(engine.model.kernels.verified) == checked


def scanned(monkeypatch, runner, winner, mlx=mx.fast.gated_delta_update):
    """-> whether MLX's scan ran, after checking the result."""
    monkeypatch.setattr(type(M5), "fuses_gated_delta", lambda *_: True)
    monkeypatch.setattr(scan, "_TIMED_TOKENS", 8)
    calls, heads = [], (1, 2, 32, 32)
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda *x: calls.append(1) or mlx(*x))
    run = scan.Scan(Kernels(runner, chip=M5, tuner=Prefers(winner)), DeltaHeads(*heads), mx.float32)
    run.warm_up()
    calls.clear()
    inputs = kernel_cases.scan(Draw(mx.float32), 1, 9, heads)
    for ours, theirs in zip(run(*inputs), GATED_DELTA_SCAN.reference(*inputs), strict=True):
        assert_close(ours, theirs)
    return bool(calls)


def broken(launch):
    raise RuntimeError("Unable to build metal library")


def as_reference(launch):
    return GATED_DELTA_SCAN.reference(*launch.inputs.values())


@pytest.mark.parametrize("winner", ["mlx", "ours"])
def test_mlxs_scan_runs_where_it_wins(monkeypatch, winner):
    assert scanned(monkeypatch, as_reference, winner) == (winner == "mlx")


def test_mlxs_scan_replaces_ours_after_a_fallback(monkeypatch):
    with pytest.warns(KernelFallbackWarning, match="gated_delta_scan"):
        assert scanned(monkeypatch, broken, "ours")


def test_mlxs_scan_is_checked_too(monkeypatch):
    def wrong(q, k, v, *rest):
        return GATED_DELTA_SCAN.reference(q, k, 1.1 * v, *rest)

    assert not scanned(monkeypatch, as_reference, "mlx", wrong)


def test_a_gpu_that_refuses_mlxs_scan_runs_ours(monkeypatch):
    assert not scanned(monkeypatch, as_reference, "mlx", lambda *inputs: broken(None))


def test_mlxs_scan_competes_for_the_published_heads_only():
    assert all(M1.fuses_gated_delta(16, values, 128, 128) for values in (16, 32, 48, 64))
    assert not M1.fuses_gated_delta(8, 24, 128, 128) and not M1.fuses_gated_delta(16, 32, 64, 128)
