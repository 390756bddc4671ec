"""`mlx-qnext doctor`."""

import re

import pytest

import mlx_qnext as qn
from mlx_qnext.bench import probes
from mlx_qnext.cli import doctor
from mlx_qnext.engine import loading, process
from mlx_qnext.kernels.autotune import Autotuner, tuning_file
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.util.numbers import size_text
from tests.support.chips import M1, M4_MAX, M5
from tests.support.drafters import TRAINED
from tests.support.kernel_cases import CASES
from tests.support.terminal import in_process


def report(capsys, *arguments):
    code, out, _ = in_process(capsys, "doctor", *arguments)
    return code, {line[:12].strip(): line[13:] for line in out.splitlines()}


@pytest.mark.parametrize("name", ["demo", "llama", "qwen2"])
@pytest.mark.parametrize(("budget", "code", "verdict"), [(8e9, 0, "yes"), (1e5, 1, "no")])
def test_it_says_whether_a_model_fits(
    tiny_folder, qwen2_folder, capsys, monkeypatch, name, budget, code, verdict
):
    monkeypatch.setattr(process, "machine_memory", lambda: int(budget))
    model = {"demo": "demo", "qwen2": qwen2_folder}.get(name) or tiny_folder(name)
    found, lines = report(capsys, model)
    assert found == code and ("graph" in lines) == (name == "qwen2")
    assert lines["fits"].startswith(verdict) and lines["mlx-qnext"] == qn.__version__


def test_it_gives_a_plain_models_sizes(tiny_folder, capsys):
    size = (tiny_folder("qwen3") / "model.safetensors").stat().st_size
    _, lines = report(capsys, tiny_folder("qwen3"))
    assert lines["weights"] == f"{size / 1e6:.1f} MB"
    # Two layers of keys and values, each with two heads of 32 floats.
    assert lines["cache"] == f"{2 * 2 * 2 * 32 * 4:,} bytes a token"


def test_an_n_gram_table_is_reported_apart_from_the_weights(tiny_folder, capsys):
    code, lines = report(capsys, tiny_folder("flash_next"))
    size = size_text(432 * 32 * 4)
    assert code == 0 and lines["n-grams"] == f"a table of {size}, which stays on disk"


def test_the_sizes_include_a_drafter_that_is_named(capsys):
    alone, drafting = (report(capsys, "demo", *flags)[1] for flags in ([], ["--draft", TRAINED]))
    assert float(drafting["weights"].split()[0]) > float(alone["weights"].split()[0])


@pytest.mark.parametrize("flag", ["--mtp", "--draft"])
def test_a_wrong_name_is_not_a_lack_of_memory(flag, tmp_path, capsys):
    code, out, error = in_process(capsys, "doctor", "demo", flag, tmp_path / "none")
    assert code == 1 and "fits" not in out and "There is no folder" in error


@pytest.mark.lengthy
def test_it_names_each_kernel_that_fails(tiny_folder, capsys, monkeypatch):
    def refuse(launch):
        raise RuntimeError("Unable to build the library")

    small = {"hidden_size": 64, "num_experts": 32, "shared_expert_intermediate_size": 32}
    monkeypatch.setattr(probes, "PROBE", probes.PROBE | small)
    small |= {"linear_num_value_heads": 16}
    monkeypatch.setattr(probes, "SPARSE_PROBE", probes.SPARSE_PROBE | small)
    monkeypatch.setattr(doctor, "DTYPES", ["bfloat16"])
    monkeypatch.setattr(doctor, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(loading, "make_kernels", lambda _: Kernels(refuse))
    code, out, _ = in_process(capsys, "doctor", tiny_folder("llama"))
    assert code == 1 and "its kernels  0 kernels agree" in out
    named = set(re.findall(r"FELL BACK +(\w+)", out))
    # These two do not run once the dense parts have failed.
    unreached = {"attention_merge", "sparse_attention_parts"}
    assert {operation.name for operation, _, _ in CASES} - named == unreached


@pytest.mark.parametrize(
    ("chip", "described"),
    [
        (M1, "applegpu_g13g, emulates bfloat16"),
        (M4_MAX, "applegpu_g16s"),
        (M5, "applegpu_g17g, tensor units"),
    ],
)
def test_it_shows_the_chip_and_what_the_autotuner_chose(capsys, monkeypatch, chip, described):
    monkeypatch.setattr(doctor, "this_chip", lambda: chip)
    monkeypatch.setattr(doctor, "DTYPES", [])
    Autotuner(file := tuning_file(chip)).remember("a matmul", "few_row_matmul")
    _, lines = report(capsys)
    assert lines["chip"] == described
    assert lines["tuning"].startswith(str(file)) and lines[""] == "a matmul: few_row_matmul"
