"""`doctor --verify`, on sound checkpoints and on ones with a planted fault."""

import re
import shutil

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.bench import verify
from mlx_qnext.checkpoint import weights
from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.engine import loading, process
from mlx_qnext.engine.memory import useful_context
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.offload.expert_files import ExpertFiles
from tests.support import drafters
from tests.support.drafters import TRAINED
from tests.support.engines import active_bytes
from tests.support.terminal import in_process

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ZERO_CENTRED = r"^(?!mtp).*(layernorm|[qk]_norm|model\.norm)\.weight$"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return qn.convert("demo", tmp_path_factory.mktemp("verify") / "demo")


@pytest.fixture
def report(capsys):
    def run(model, *flags):
        code, out, _ = in_process(capsys, "doctor", model, "--verify", *flags)
        lines = {line[:12].strip(): line[13:] for line in out.splitlines()}
        assert code == (lines["verdict"] != "passed")
        return lines

    return run


@pytest.fixture
def planted(tmp_path):
    def plant(source, pattern, change):
        folder, count = shutil.copytree(locate(source), tmp_path / "planted"), 0
        for file in locate(source).glob("*.safetensors"):
            tensors = mx.load(file, format="safetensors")
            changed = {name: change(x) for name, x in tensors.items() if re.search(pattern, name)}
            mx.save_safetensors(folder / file.name, tensors | changed, {"format": "mlx"})
            count += len(changed)
        assert count
        return folder

    return plant


def kl(lines):
    return float(re.search(r"KL of (\S+)", lines["mlx-lm"])[1])


@pytest.mark.lengthy
def test_a_sound_conversion_passes_with_one_model_in_memory_at_a_time(
    quantized, report, monkeypatch
):
    held = []

    def noting(function):
        return lambda *arguments: held.append(active_bytes()) or function(*arguments)

    for name in ("build", "lazy_model"):
        monkeypatch.setattr(verify, name, noting(getattr(verify, name)))
    lines = report(quantized)
    assert lines["verdict"] == "passed" and kl(lines) < 0.01
    assert len(held) == 3
    assert max(held) - held[0] < (quantized / "model.safetensors").stat().st_size
    with qn.load(quantized, speculate=2) as engine:
        asked = [{"role": "user", "content": "What are you?"}]
        usage = engine.chat(asked, temperature=0, max_tokens=48).usage
    assert lines["drafter"].startswith(f"{usage.accepted_tokens} of {usage.draft_tokens} drafts")


@pytest.mark.parametrize("converted", [True, False])
@pytest.mark.thinned(2)
def test_a_doubled_norm_offset_is_caught_though_both_graphs_agree(
    quantized, planted, report, converted
):
    lines = report(planted(quantized if converted else "demo", ZERO_CENTRED, lambda x: x + 1))
    assert "offset was doubled" in lines["verdict"] and kl(lines) < verify.MAX_KL


@pytest.mark.lengthy
def test_a_fault_in_our_graph_alone_shows_in_the_kl(quantized, report, monkeypatch):
    take = weights.take_weight
    monkeypatch.setattr(
        weights, "take_weight", lambda tensors, name, x, _: take(tensors, name, x, True)
    )
    lines = report(quantized)
    assert "offset was doubled" in lines["verdict"]
    assert kl(lines) > verify.MAX_KL and "ours predicts worse" in lines["verdict"]


@pytest.mark.parametrize("change", [mx.ones_like, mx.zeros_like])
@pytest.mark.lengthy
def test_one_matrix_that_lost_its_scales_is_named(quantized, planted, report, change):
    lines = report(planted(quantized, r"model\.layers\.1\.linear_attn\.out_proj\.scales", change))
    assert lines["scales"].startswith("1 of")
    assert re.search(r"layers.1.linear_attn.out_proj.* scales were probably lost", lines["verdict"])


@pytest.mark.lengthy
def test_it_measures_the_block_drafter_that_is_named(quantized, report):
    with qn.load(quantized, draft=TRAINED, speculate=2) as engine:
        asked = [{"role": "user", "content": "What are you?"}]
        usage = engine.chat(asked, temperature=0, max_tokens=48).usage
    lines = report(quantized, "--draft", TRAINED)
    assert lines["drafter"].startswith(f"{usage.accepted_tokens} of {usage.draft_tokens} drafts")
    assert lines["verdict"] == "passed"


@pytest.mark.lengthy
def test_a_damaged_drafter_is_caught(quantized, planted, report):
    lines = report(planted(quantized, r"mtp\.norm\.weight", lambda x: -2 - x))
    assert lines["verdict"].startswith("FAILED. Hardly any draft is accepted")


@pytest.mark.lengthy
def test_a_reply_that_copies_its_prompt_does_not_hide_a_useless_drafter(
    report, tmp_path, monkeypatch
):
    monkeypatch.setattr(verify, "_TOY_QUESTION", "Repeat: the big red cat sat on a blue mat")
    lines = report("demo", "--draft", drafters.write(tmp_path, "dflash2"))
    assert lines["drafter"].startswith("0 of ")
    verdict = lines["verdict"]
    assert verdict.startswith("FAILED. Hardly any draft") and "Download the model" not in verdict


@pytest.mark.lengthy
def test_output_that_is_not_a_number_fails(quantized, planted, report):
    lines = report(planted(quantized, r"model\.norm\.weight", lambda x: x * mx.nan))
    assert "not a number" in lines["verdict"] and "differently" not in lines["verdict"]


@pytest.mark.lengthy
def test_a_model_too_large_for_mlx_lm_is_judged_alone(quantized, report, monkeypatch):
    plan = loading.open_model(quantized, LoadOptions())
    needed = plan.memory.budget - plan.memory.free(useful_context(32768), 64)
    budget = needed - ExpertFiles(plan.checkpoint.weights, plan.dtype).nbytes / 4
    monkeypatch.setattr(process, "machine_memory", lambda: int(budget))
    lines = report(quantized)
    assert lines["mlx-lm"].startswith("not compared, because it needs the whole model")
    assert lines["verdict"] == "passed"


def test_a_model_that_mlx_lm_runs_is_judged_by_its_perplexity(qwen2_folder, report):
    lines = report(qwen2_folder)
    assert "cannot predict" in lines["verdict"] and lines["mlx-lm"].startswith("not compared")


def test_it_needs_a_model(capsys):
    code, _, errors = in_process(capsys, "doctor", "--verify")
    assert code == 1 and "Name one" in errors


@pytest.mark.hub
@pytest.mark.parametrize(
    ("pattern", "change", "verdict"),
    [
        (r"model\.norm\.weight", lambda x: x, "passed"),
        (r"norm\.weight", lambda x: x + 1, "FAILED. The model cannot predict"),
        (r"layers\.7\.mlp\.up_proj", lambda x: x * 448 / x.abs().max(), "FAILED. The weights of"),
    ],
    ids=["sound", "norms", "FP8 scale"],
)
def test_trained_weights(planted, report, monkeypatch, pattern, change, verdict):
    monkeypatch.setattr(verify, "TEXT", verify.TEXT.partition(". ")[0])  # A CPU is slow.
    lines = report(planted(SMOL, pattern, change), "--dtype", "float32")
    assert lines["verdict"].startswith(verdict) and kl(lines) < verify.MAX_KL
