"""`pull`, `list`, `rm`, and `convert` into the library."""

import io
import json
import os
import shutil
import sys
from functools import partial

import pytest
from huggingface_hub import scan_cache_dir

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.hub import DEMO_FOLDER, locate
from mlx_qnext.checkpoint.names import library_folder
from mlx_qnext.cli import choose
from mlx_qnext.engine.disk_store import default_folder, folder_size
from tests.support.drafters import TRAINED
from tests.support.hub import files_of, refusal
from tests.support.terminal import in_process

MODEL, DRAFTER = "mlx-community/Qwen3.8-27B-4bit", "z-lab/Qwen3.8-27B-DFlash2"


@pytest.fixture
def run(capsys, mock_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    return partial(in_process, capsys)


@pytest.fixture
def files():
    return {name: data for name, data in files_of(DEMO_FOLDER).items() if name != "README.md"}


def listed(run):
    code, out, _ = run("list", "--json")
    assert code == 0
    return {row["name"]: row for row in json.loads(out)}


def with_other_weights(files):
    weights = files["model.safetensors"]
    return files | {"model.safetensors": weights[:-2] + bytes([weights[-2] ^ 1, weights[-1]])}


def bytes_under(folder):
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file() and not x.is_symlink())


def test_pull_fetches_a_model_and_its_drafter_and_list_describes_them(run, mock_hub, files):
    assert listed(run) == {} and "pull" in run("list")[2]
    mock_hub.publish(MODEL, files)
    mock_hub.publish(DRAFTER, files_of(TRAINED))
    code, _, said = run("pull", "qwen3.8-27b")
    assert code == 0 and "mlx-qnext chat qwen3.8-27b" in said
    assert "up to date" in run("pull", MODEL)[2] and len(mock_hub.downloads()) == 2
    mock_hub.requests.clear()
    rows, table = listed(run), run("list")[1]
    assert not mock_hub.requests and not library_folder().exists()
    assert {name: row["kind"] for name, row in rows.items()} == {
        "qwen3.8-27b": "model",
        DRAFTER: "drafter",
    }
    row = rows["qwen3.8-27b"]
    assert row["size"] == sum(map(len, files.values())) and row["repository"] == MODEL
    assert (row["drafter"], row["vision"], row["fits"]) == (DRAFTER, False, True)
    assert row["context"] == read_config(DEMO_FOLDER)["text_config"]["max_position_embeddings"]
    assert table.splitlines()[1].split()[3:6] == [row["width"], "no", "DFlash2"]


def test_a_drafter_that_cannot_be_had_is_a_warning_unless_it_was_named(run, mock_hub, files):
    mock_hub.publish(MODEL, files)
    code, _, said = run("pull", MODEL)
    assert code == 0 and "without its drafter" in said
    assert listed(run)["qwen3.8-27b"]["drafter"] == "MTP"
    assert run("pull", MODEL, "--draft", "No/Such")[0] == 1
    mock_hub.publish(DRAFTER, files_of(TRAINED))
    assert run("pull", MODEL, "--draft", "off")[0] == 0 and DRAFTER not in listed(run)
    assert run("pull", DRAFTER)[0] == 0 and DRAFTER in listed(run)


def test_pull_updates_a_model_and_a_failed_update_keeps_it(run, mock_hub, files, tmp_path):
    first = mock_hub.publish("Some/Qwen", files)
    run("pull", "Some/Qwen")
    second = mock_hub.publish("Some/Qwen", with_other_weights(files))
    mock_hub.fail("safetensors", refusal(403, "No."))
    assert run("pull", "Some/Qwen")[0] == 1 and locate("Some/Qwen").name == first
    assert [*listed(run)] == ["Some/Qwen"]
    mock_hub.faults.clear()
    assert f"mlx-qnext rm Some/Qwen@{first}" in run("pull", "Some/Qwen")[2]
    assert locate("Some/Qwen").name == second
    assert run("rm", f"Some/Qwen@{first}", "--yes")[0] == 0
    assert files_of(locate("Some/Qwen")) == with_other_weights(files)
    blobs = tmp_path / "hub" / "models--Some--Qwen" / "blobs"
    assert bytes_under(blobs) == sum(map(len, files.values()))
    assert not scan_cache_dir(tmp_path / "hub").warnings


def test_an_interrupted_download_is_listed_and_can_be_removed(run, mock_hub, files, tmp_path):
    mock_hub.publish("Some/Qwen", files)
    mock_hub.fail("safetensors", refusal(403, "No."))
    assert run("pull", "Some/Qwen")[0] == 1 and not listed(run)["Some/Qwen"]["complete"]
    assert run("rm", "Some/Qwen", "-y")[0] == 0 and not [*(tmp_path / "hub").glob("models--*")]


def test_rm_keeps_other_subfolders_and_branches_with_the_files_that_they_share(
    run, mock_hub, files, tmp_path
):
    other = with_other_weights(files)
    both = {f"{x}/{name}": y[name] for x, y in (("a", files), ("b", other)) for name in files}
    mock_hub.publish("Some/Qwen", both)
    mock_hub.publish("Some/Qwen", files, branch="v2")
    names = {"Some/Qwen/a": files, "Some/Qwen/b": other, "Some/Qwen@v2": files}
    assert [run("pull", name)[0] for name in names] == [0] * 3
    mock_hub.fail("", refusal(500, "Nothing may be fetched again."))
    assert run("rm", "Some/Qwen", "--yes")[0] == 1
    for name in [*names]:
        assert {x: files_of(locate(x)) for x in listed(run)} == names
        assert run("rm", name, "--yes")[0] == 0
        del names[name]
    assert not [*(tmp_path / "hub").glob("models--*")]


@pytest.mark.parametrize(("answer", "goes"), [("", False), ("\n", False), ("Y\r\n", True)])
def test_rm_asks(run, monkeypatch, answer, goes):
    folder = shutil.copytree(DEMO_FOLDER, library_folder() / "mine")
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    code, _, said = run("rm", "mine")
    assert f"from {folder}?" in said and (code, folder.exists()) == (int(not goes), not goes)


def test_rm_deletes_nothing_outside_the_library_and_the_cache(run, hub_cache, tmp_path):
    outside = shutil.copytree(DEMO_FOLDER, tmp_path / "outside")
    shutil.copytree(DEMO_FOLDER, library_folder() / "mine")
    (library_folder() / "link").symlink_to(outside)
    (library_folder() / "mine" / "inner").symlink_to(outside)
    snapshot = hub_cache("Some/Linked", outside)
    (earlier := snapshot.with_name("b" * 40)).mkdir()
    (earlier / "notes.txt").symlink_to(notes := tmp_path / "notes.txt")
    notes.write_text("Mine.")
    climbing = os.path.relpath(outside, library_folder())
    for name in ("outside", outside, climbing, "demo", "", ".", library_folder(), "mine/inner"):
        code, _, said = run("rm", "mine", name, "--yes")
        assert code == 1 and "mlx-qnext list" in said
    assert [*listed(run)] == ["link", "mine", "Some/Linked"]
    assert run("rm", f"Some/Linked@{earlier.name}", "link", "mine", "Some/Linked", "-y")[0] == 0
    assert listed(run) == {} and files_of(outside) == files_of(DEMO_FOLDER) and notes.exists()


def test_list_passes_over_other_programs_models_and_survives_damaged_ones(
    run, hub_cache, tiny_folder, tmp_path, monkeypatch
):
    (bert := tmp_path / "bert").mkdir()
    (bert / "config.json").write_text('{"model_type": "bert", "architectures": ["BertModel"]}')
    hub_cache("Some/Bert", bert)
    hub_cache("Some/Seeing", tiny_folder("dense"))
    damaged = shutil.copytree(DEMO_FOLDER, library_folder() / "damaged\x1b[2J")
    (damaged / "model.safetensors").write_bytes(b"no")
    monkeypatch.setattr("mlx_qnext.engine.process.machine_memory", lambda: 1000)
    rows = listed(run)
    assert [(row["fits"], row["vision"]) for row in rows.values()] == [(None, None), (False, True)]
    assert all(row["problem"] for row in rows.values()) and "\x1b" not in run("list")[1]


def test_convert_with_no_destination_goes_into_the_library(run, tmp_path):
    shutil.copytree(DEMO_FOLDER, tmp_path / "My Qwen-bf16")
    code, _, said = run("convert", "My Qwen-bf16/", "--bits", 6)
    assert code == 0 and "mlx-qnext chat my-qwen-6bit" in said
    assert "already in the library" in run("convert", "My Qwen-bf16", "--bits", 6)[2]
    assert run("convert", "demo", "--dry-run")[0] == 0
    assert "no file notes.txt" in run("convert", "demo", "--calibrate", "notes.txt")[2]
    assert {name: row["width"] for name, row in listed(run).items()} == {"my-qwen-6bit": "6-bit"}
    assert choose.choose_model() == "my-qwen-6bit"
    with qn.load("my-qwen-6bit") as engine:
        assert engine.session([], {}).model == str(library_folder() / "my-qwen-6bit")


def test_list_shows_the_prefix_cache_and_rm_empties_it(run):
    with qn.load("demo", prompt_cache=default_folder()) as engine:
        engine.generate([5] * 300, max_tokens=1)
    assert folder_size(default_folder()) and str(default_folder()) in run("list")[1]
    assert run("rm", "--prompt-cache")[0] == run("rm", "--prompt-cache", "demo", "-y")[0] == 1
    assert folder_size(default_folder())
    assert run("rm", "--prompt-cache", "--yes")[0] == 0 and not folder_size(default_folder())
