"""That the benchmark compares like with like. No test here depends on a timing."""

import inspect
import json
import os
import shutil
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.bench import compare, lending, shapes, traffic
from mlx_qnext.bench.baseline import Baseline
from mlx_qnext.bench.block_drafting import BLOCK_RATES
from mlx_qnext.bench.draft_shapes import DRAFT_SHAPES, random_drafter
from mlx_qnext.bench.drafting import MTP_RATES, Scripted, Trial
from mlx_qnext.bench.launches import count_launches
from mlx_qnext.bench.long_context import with_random_context
from mlx_qnext.bench.measure import GREEDY, Ours, Workload, settled_memory
from mlx_qnext.bench.memory import under_budget
from mlx_qnext.bench.serving import served_streams
from mlx_qnext.bench.vlm_baseline import VlmBaseline, load_in_mlx_vlm
from mlx_qnext.engine import process
from mlx_qnext.engine.draft_policy import FixedLength
from mlx_qnext.engine.loading import build, open_model, plan_load
from mlx_qnext.engine.options import LoadOptions
from tests.support import assert_close, open_tensors, run
from tests.support.drafters import TRAINED
from tests.support.published import SMALL
from tests.support.terminal import in_process

BRIEF = ["--json", "--runs", 1, "--prompt", 4, "--generated", 3]


@pytest.fixture
def known_bandwidth(monkeypatch):
    """Measuring it takes seconds on a CPU."""
    monkeypatch.setattr("mlx_qnext.cli.bench.memory_bandwidth", lambda: 10.0)


@pytest.fixture
def small_shape(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "0.8B", shapes.SHAPES["0.8B"] | SMALL)


def small_model(**options):
    source = shapes.random_source(shapes.SHAPES["0.8B"] | SMALL)
    return build(open_model(source, LoadOptions(speculate=False, **options)))


def results(capsys, *arguments):
    code, out, err = in_process(capsys, "bench", *BRIEF, *arguments)
    assert code == 0, err
    report = json.loads(out)
    assert report["version"] == 1
    return report["results"]


@pytest.mark.parametrize("shape", ["0.8B", "Next-80B-A3B"])
def test_both_runtimes_get_the_same_weights(shape):
    settings = shapes.SHAPES[shape] | SMALL | ({"num_experts": 16} if "A3B" in shape else {})
    options = LoadOptions(dtype="float32", speculate=False)
    ours = Ours(build(open_model(shapes.random_source(settings), options)))
    theirs = Baseline.from_tensors(settings, shapes.random_tensors(settings))
    theirs._model.set_dtype(mx.float32)
    replies = [list(runtime.tokens([5, 6, 7], 6, GREEDY)) for runtime in (ours, theirs)]
    assert replies[0] == replies[1] and len(replies[0]) == 6


@pytest.fixture
def small_flash_next(monkeypatch):
    small = SMALL | {"num_experts": 16, "moe_intermediate_size": 32, "hc_lowrank": 32}
    small |= {"shared_expert_intermediate_size": 32, "ple_embed_dim": 512, "eos_token_id": 1}
    small |= {"ngram_vocab_size_base": 101, "split_ngram_parts": 4, "num_hidden_layers": 8}
    small |= {"indexer_budget": 8, "indexer_n_heads": 16, "indexer_head_dim": 32}
    monkeypatch.setitem(shapes.SHAPES, "Flash-Next", shape := shapes.SHAPES["Flash-Next"] | small)
    monkeypatch.setitem(shapes._TOWER, "depth", 1)
    return shape


@pytest.mark.oracle
@pytest.mark.usefixtures("known_bandwidth")
def test_flash_next_is_measured_beside_mlx_vlm_on_the_same_weights(small_flash_next, capsys):
    flags = ["--layers", 4, "--long-prompt", 20, "--only", "decode,long,verify,mtp"]
    (result,) = results(capsys, "Flash-Next", *flags)
    assert result["baseline"] == "mlx-vlm" and not result["failures"]
    assert result["ratios"].keys() >= {"prefill", "decode", "long_prefill", "long_decode"}

    with shapes.shape_folder(shapes.with_tower("Flash-Next"), weights=False) as folder:
        (theirs := load_in_mlx_vlm(folder, is_shape=True)).set_dtype(mx.float32)
    options = LoadOptions(dtype="float32", speculate=False)
    ours = build(open_model(shapes.random_source(small_flash_next), options)).runner.model
    expected = theirs.language_model(mx.array([tokens := [*range(5, 25)]])).logits[0]
    assert_close(run(ours, [tokens])[0], expected)


@pytest.mark.oracle
def test_on_cuda_mlx_vlm_is_never_told_that_it_has_no_metal(small_flash_next, monkeypatch):
    """Each kernel gives zeros here. A module that asked MLX itself would take a slower path."""
    launched, asked = set(), set()

    def cuda_kernel(name, inputs, outputs, source, header):
        def launch(output_shapes, output_dtypes, **_):
            launched.add(name)
            return list(map(mx.zeros, output_shapes, output_dtypes))

        assert "T" not in inputs and "#include" not in header
        return launch

    def generate():
        with shapes.shape_folder(settings, weights=False) as folder:
            model = load_in_mlx_vlm(folder, is_shape=True)
        assert len(list(VlmBaseline(model).tokens([5, 6, 7, 8], 2, GREEDY))) == 2

    # Its kernel for the experts needs a multiple of 512.
    shape = small_flash_next | {"hidden_size": 512, "num_hidden_layers": 4}
    settings = shapes.with_tower("Flash-Next", shape)
    with monkeypatch.context() as on_cuda:
        on_cuda.setattr(lending, "gpu_backend", lambda: "cuda")
        on_cuda.setattr(mx, "gpu", mx.default_device())
        on_cuda.setattr(mx.fast, "cuda_kernel", cuda_kernel)
        with lending.lend_to_mlx_vlm():
            on_cuda.setattr(
                mx.metal, "is_available", lambda: asked.add(inspect.stack()[1].filename)
            )
            generate()
    kinds = ("gated_delta_step", "qsa_sparse_attention", "mrope_apply", "switch_gate_up")
    assert all(any(kind in name for name in launched) for kind in kinds), launched
    assert not asked
    launched.clear()
    generate()
    assert not launched


@pytest.mark.usefixtures("known_bandwidth")
@pytest.mark.parametrize(("share", "layers"), [(0.999, 4), (1.001, 8), (100, 12)])
def test_a_shape_is_cut_to_the_layers_that_fit(monkeypatch, capsys, share, layers):
    shape = shapes.SHAPES["0.8B"] | SMALL | {"num_hidden_layers": 12}
    monkeypatch.setitem(shapes.SHAPES, "0.8B", shape)
    eight = open_model(shapes.random_source(shape | {"num_hidden_layers": 8}), LoadOptions())
    needed = eight.memory.budget - eight.memory.free(7, 64)
    memory = int(share * needed / 0.85)
    monkeypatch.setattr("mlx_qnext.bench.compare.machine_memory", lambda: memory)
    (result,) = results(capsys, "--layers", "fit", "--only", "none", "--long-prompt", 0)
    assert result["layers"] == layers


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="macOS cannot drop a file's pages")
def test_the_cold_rows_drop_the_ngram_tables_own_files_too(small_flash_next, monkeypatch):
    dropped = set()
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: dropped.add(os.fstat(file).st_ino))
    monkeypatch.setattr(shapes, "_SHARD_BYTES", 2**14)
    with shapes.shape_folder(small_flash_next | {"num_hidden_layers": 4}) as folder:
        whole = open_model(folder, LoadOptions()).memory
        budget = int(whole.budget - whole.free(4096, 64)) - 1000
        under_budget(folder, f"{budget}B", Workload(2, 1, 0, 0, 0, 0, 1, False))
        assert dropped == {file.stat().st_ino for file in folder.glob("*.safetensors")}


def test_views_and_finished_work_are_not_launches():
    x = mx.exp(mx.ones((2, 3)))
    mx.eval(x)
    found = count_launches(mx.sin(x.T.reshape(-1)[:2]) + mx.cos(x[:, 0]))
    assert found == {"Sin": 1, "Cos": 1, "Add": 1}


def test_a_token_reads_only_the_experts_that_it_uses():
    plan = open_model(shapes.random_source(shapes.SHAPES["35B-A3B"]), LoadOptions())
    # About 3 billion active weights at 4.5 bits, and 30 states of 2 MB read and written.
    expected = 3e9 * 4.5 / 8 + 30 * 4.2e6
    assert traffic.bytes_per_token(plan, 0) == pytest.approx(expected, rel=0.03)


@pytest.mark.usefixtures("known_bandwidth")
@pytest.mark.lengthy
def test_memory_rows_count_one_model_without_its_mtp_head(tiny_folder, tmp_path, capsys):
    """Each model is freed before the next is loaded, whichever runtime had it."""
    folders = [qn.convert(tiny_folder(x), tmp_path / x, None) for x in ("dense_text", "llama")]
    estimates = [qn.load(x, speculate=False).memory.expected_peak(4 + 3) for x in folders]
    before = settled_memory()
    found = results(capsys, "--only", "decode,mtp", *folders)
    for folder, estimate, result in zip(folders, estimates, found, strict=True):
        size = sum(x.nbytes for name, x in open_tensors(folder).items() if "mtp." not in name)
        ours, theirs = result["mlx-qnext"], result["mlx-lm"]
        assert theirs["weights"] * 1e9 - before == pytest.approx(size, rel=0.02)
        # We also keep up to 4 kB of checksums for each tensor, which is much at this size.
        checksums = 4096 * len(open_tensors(folder))
        assert 0.99 * size < ours["weights"] * 1e9 - before < size + checksums
        assert ours["total"] == ours["weights"] + ours["peak"]
        assert ours["estimate"] == estimate / 1e9
    assert "draft_gain" in found[0]["mlx-qnext"] and "draft_gain" not in found[1]["mlx-qnext"]


@pytest.mark.usefixtures("known_bandwidth", "small_shape")
def test_its_engines_do_not_count_each_others_weights(monkeypatch, capsys):
    """Three engines run on one copy of the weights, which may be most of the machine's memory."""
    monkeypatch.setattr(process, "held_by_engines", lambda *_: process.machine_memory())
    (result,) = results(capsys, "--only", "mtp")
    assert result["mlx-qnext"]["draft_gain"] > 0


@pytest.mark.lengthy
def test_the_json_report(monkeypatch, capsys):
    monkeypatch.setitem(shapes.SHAPES, "0.8B", shapes.SHAPES["0.8B"] | SMALL)
    lengths = ["--long-prompt", 6, "--soak", 128, "--turns", 3, "--longest-prompt", 9]
    (result,) = results(capsys, *lengths, "--streams", 3)
    assert result["random_weights"]
    for key in ("prefill", "decode", "decode_sampled", "launches", "long_peak", "startup"):
        assert result["ratios"][key] == result["mlx-qnext"][key] / result["mlx-lm"][key]
    ours = result["mlx-qnext"]
    assert ours["turn_share"] == 100 * ours["turn"] / ours["turn_cold"]
    assert ours["turn_cached"] > 60  # The first question.
    assert result["ratios"]["batch_decode"] > 0 and ours["lone_share"] > 0
    assert ours["longest_scratch"] >= ours["longest_early_scratch"] > 0
    assert min(ours[key] for key in ("verify_cost", "draft_gain", "useless_gain")) > 0


@pytest.mark.usefixtures("known_bandwidth", "small_shape")
def test_only_the_named_groups_run_and_a_failure_loses_no_others(monkeypatch, capsys):
    def broken(*_):
        yield {"forward_1": 5.0}
        raise RuntimeError("out of memory")

    monkeypatch.setattr(compare, "short_forward", broken)
    flags = ["--only", "Forward, kv", "--long-prompt", 9]
    code, out, err = in_process(capsys, "bench", *BRIEF, *flags)
    (result,) = json.loads(out)["results"]
    assert code == 1 and "RuntimeError: out of memory" in result["failures"]["forward"]
    assert not result["mlx-lm"]
    assert {key.split("_")[0] for key in result["mlx-qnext"]} == {
        "forward",
        "kv16",
        "kv8",
        "fallbacks",
    }
    assert err.index("forward of 1 token (ms): 5.00") < err.index("out of memory")


@pytest.mark.usefixtures("known_bandwidth")
@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--only", "decod"], "They are decode, "),
        (["--clients", "1,65"], "from 1 to 64"),
        (["--against", "."], "checkout of a release"),
        (["demo", "--layers", 2], "only a shape"),
        (["--layers", "most"], "a number of layers, or `fit`"),
    ],
)
def test_bad_flags_are_refused(monkeypatch, tmp_path, capsys, flags, remedy):
    monkeypatch.chdir(tmp_path)
    code, _, err = in_process(capsys, "bench", *flags)
    assert code == 1 and remedy in err


def test_served_streams_decode_together_from_their_first_step(monkeypatch):
    """Left alone, the scheduler would decode the first reply between the others' prefills."""
    engine, sizes = Ours(small_model()).engine, []
    forward = engine.model.forward
    monkeypatch.setattr(
        engine.model, "forward", lambda x, *rest: sizes.append(x.tokens.shape) or forward(x, *rest)
    )
    workload = Workload(8, 2, 0, 0, 0, 0, 1, False, clients=(3,))
    (figures,) = served_streams(engine, workload)
    assert figures["serve_3"] > 0
    assert [size for size in sizes if size[1] == 1] == [(3, 1)] * 6  # A warm-up and a run.


def test_a_random_context_is_not_prefilled_and_has_the_models_type():
    prompt = list(range(20))
    engine = with_random_context(small_model(kv_bits=8), prompt).engine
    (snapshot,) = engine.scheduler.prefix_cache
    ((keys,),) = snapshot.cache.appended.values()
    assert keys.buffer.quant["bits"] == 8 and keys.filled()[0].any().item()
    assert engine.generate(prompt, max_tokens=1).usage.cached_tokens == keys.length == 19


@pytest.mark.lengthy
@pytest.mark.usefixtures("known_bandwidth", "small_shape")
def test_an_earlier_release_runs_from_its_own_folder(tmp_path, capsys):
    package = shutil.copytree(Path(qn.__file__).parent, tmp_path / "mlx_qnext")
    flags = ["--only", "none", "--against", tmp_path, "--turns", 1]
    ours = results(capsys, *flags)[0]["mlx-qnext"]
    for key in ("release_decode", "release_turn"):
        assert ours[f"{key}_ratio"] == ours[key] / ours[f"{key}_earlier"] > 0
    (package / "__init__.py").write_text("raise SystemExit('an old release')")
    code, _, err = in_process(capsys, "bench", *BRIEF, *flags)
    assert code == 1 and "stopped (an old release)" in err


def test_scripted_blocks_survive_at_the_published_rates(demo):
    scripted = Scripted(SimpleNamespace(runner=demo.scheduler.runner), BLOCK_RATES)
    rounds = [sum(takewhile(bool, (scripted.accepts(n) for n in range(15)))) for _ in range(4000)]
    shares = [sum(x >= n for x in rounds) / 40 for n in range(1, 9)]
    assert shares == pytest.approx([83, 65, 51, 41, 33, 27, 23, 0], abs=1)


def test_a_trial_counts_what_its_passes_did():
    loaded = build(plan_load(shapes.random_source(shapes.SHAPES["0.8B"] | SMALL), LoadOptions()))
    trial = Trial.of(loaded, Scripted(loaded, (1, 1, 0), FixedLength(3)), [[5, 6], [7, 8]], 6)
    assert trial.speed() > 0
    assert trial.figures("x") == {"x_tokens": 3, "x_share": 100, "x_length": 3, "x_longest": 3}


def test_the_bytes_of_a_round_with_dflash_2():
    plan = open_model(shapes.random_source(shapes.SHAPES["27B"]), LoadOptions())
    drafting = plan.drafting_with(random_drafter(DRAFT_SHAPES["27B-DFlash2"]))
    more = traffic.bytes_per_round(plan, drafting, 0, 7) - traffic.bytes_per_token(plan, 0)
    # 1.85 billion weights and the LM head at 4.5 bits, the state once more, and five windows.
    expected = (1.85e9 + 248320 * 5120) * 4.5 / 8 + 154e6 + 3 * 5 * 2048 * 2 * 8 * 128 * 2
    assert more == pytest.approx(expected, rel=0.02)


@pytest.mark.lengthy
@pytest.mark.usefixtures("known_bandwidth")
def test_the_rows_of_lookup_and_of_a_block_drafter(capsys):
    groups = "lookup,verify,dflash,dflash-batch,dflash-long"
    flags = ["--only", groups, "--draft", TRAINED, "--prompt", 33, "--long-prompt", 40]
    ours = results(capsys, "demo", *flags)[0]["mlx-qnext"]
    for name in ("block", "block_batch", "block_long"):
        assert ours[f"{name}_fixed_length"] == 7 and ours[f"{name}_gain"] > 0
    assert ours["block_useless_tokens"] == 1 < ours["block_fixed_tokens"]
    assert ours["block_fixed_bytes"] > 1 / ours["block_fixed_tokens"]
    drafts = ours["lookup_length"] * ours["lookup_share"] / 100
    assert ours["lookup_tokens"] == pytest.approx(1 + drafts)  # All were accepted.
    assert ours["verify_16_cost"] == pytest.approx(ours["verify_16_ms"] / ours["verify_step"])


def test_scripted_acceptance_is_per_token(demo):
    scripted = Scripted(SimpleNamespace(runner=demo.scheduler.runner), MTP_RATES)
    verdicts = (takewhile(bool, (scripted.accepts(n) for n in range(3))) for _ in range(4000))
    assert sum(map(sum, verdicts)) / 4000 == pytest.approx(0.7 + 0.7**2 + 0.7**3, rel=0.03)
    assert scripted.accepted / scripted.tried == pytest.approx(0.7, rel=0.03)
