"""Finding and downloading models, against a mock of the hub."""

import json
import shutil
import warnings

import huggingface_hub
import mlx.core as mx
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

import mlx_qnext as qn
from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.hub_cache import HubName, cached_names
from tests.support.hub import files_of, refusal, sharded_files
from tests.support.paths import DATA
from tests.support.terminal import in_process

INDEX, TEMPLATE = "model.safetensors.index.json", "chat_template.jinja"
NAME = "Some/Qwen"


@pytest.fixture
def files(mock_hub):
    """The demo's files, with a small second weight file as compressed-tensors writes one."""
    index = {"weight_map": {"a": "model.safetensors", "b": "model_mtp.safetensors"}}
    empty = (8).to_bytes(8, "little") + b"{}      "
    files = files_of(hub.DEMO_FOLDER)
    files |= {INDEX: json.dumps(index).encode(), "model_mtp.safetensors": empty}
    mock_hub.publish(NAME, files | {"pytorch_model.bin": b"x", "onnx/config.json": b"{}"})
    return files


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_model_is_downloaded_once_and_then_needs_no_request(files, mock_hub):
    assert hub.download_size(NAME) == sum(map(len, files.values()))
    assert (
        "toy"
        in qn.load(NAME).chat([{"role": "user", "content": "What are you?"}], temperature=0).text
    )
    mock_hub.requests.clear()
    assert files_of(hub.locate(NAME)) == files and not mock_hub.requests


@pytest.mark.parametrize("file", ["model.safetensors", "model_mtp.safetensors", TEMPLATE, INDEX])
@pytest.mark.thinned(2)
def test_an_interrupted_download_completes_on_the_next_try(file, files, mock_hub):
    mock_hub.fail(f"GET .*/{file}( ranged)?$", None)
    with pytest.raises(qn.QNextError, match="try again"):
        hub.locate(NAME)
    assert hub.cached_folder(NAME) is None
    mock_hub.faults.clear()
    mock_hub.requests.clear()
    assert files_of(hub.locate(NAME)) == files
    assert len(mock_hub.downloads()) == (1 if file.endswith(".safetensors") else 2)


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    "file", ["model.safetensors", "model_mtp.safetensors", TEMPLATE, "tokenizer.json"]
)
@pytest.mark.thinned(3)
def test_what_another_program_left_out_is_fetched(file, is_listed, files):
    if is_listed:
        huggingface_hub.snapshot_download(NAME, allow_patterns=list(files.keys() - {file}))
    else:
        for each in files.keys() - {file}:
            huggingface_hub.hf_hub_download(NAME, each)
    assert files_of(hub.locate(NAME)) == files


def test_a_copy_that_lacks_only_extras_serves_offline(files, mock_hub, go_offline):
    mock_hub.publish(NAME, files | {"mtp.safetensors": files["model_mtp.safetensors"]})
    huggingface_hub.snapshot_download(NAME, ignore_patterns="mtp.safetensors")
    go_offline()
    with pytest.warns(match="without mtp.safetensors"):
        assert files_of(hub.locate(NAME)) == files


def test_the_hub_is_asked_only_once_about_a_model_that_has_no_template(files, mock_hub):
    del files[TEMPLATE]
    mock_hub.publish(NAME, files)
    for each in files:
        huggingface_hub.hf_hub_download(NAME, each)
    mock_hub.publish(NAME, files | {"model.safetensors": b"newer"})
    assert files_of(hub.locate(NAME)) == files
    mock_hub.requests.clear()
    hub.locate(NAME)
    assert not mock_hub.requests


def test_shards_of_any_name_are_fetched_and_a_stale_index_is_ignored(mock_hub, tmp_path):
    files = sharded_files(hub.DEMO_FOLDER, 2, tmp_path)
    stale = files | {INDEX: files[INDEX].replace(b"of-00002", b"of-00007")}
    odd = {
        x.replace("model-0", "[a]-0"): y.replace(b'"model-0', b'"[a]-0') for x, y in files.items()
    }
    for name, each in (("Some/Stale", stale), ("Some/Odd", odd)):
        mock_hub.publish(name, each)
        assert files_of(hub.locate(name)) == each
        assert hub.cached_folder(name)


def test_an_index_may_also_name_a_file_that_was_never_published(files, mock_hub, go_offline):
    index = {"weight_map": {"a": "model.safetensors", "b": "model-visual.safetensors"}}
    mock_hub.publish(NAME, files := files | {INDEX: json.dumps(index).encode()})
    assert files_of(hub.locate(NAME)) == files
    go_offline()
    assert qn.load(NAME).forward([1, 2]).logits.size


def test_a_revision_is_a_branch_or_a_commit(files, mock_hub, go_offline):
    changed = files | {TEMPLATE: b"changed"}
    commit = mock_hub.publish(NAME, changed, "refs/pr/1")
    wanted = {f"{NAME}@refs/pr/1": changed, f"{NAME}@{commit}": changed, NAME: files}
    assert {name: files_of(hub.locate(name)) for name in wanted} == wanted
    assert len(mock_hub.downloads()) == 2
    with pytest.raises(qn.QNextError, match=r"Invalid rev id: v9.*branches"):
        hub.locate(f"{NAME}@v9")
    go_offline()
    assert {name: files_of(hub.locate(name)) for name in wanted} == wanted


def test_download_updates_a_model_and_a_failed_update_loses_nothing(files, mock_hub):
    hub.locate(NAME)
    mock_hub.publish(NAME, newer := files | {"model.safetensors": b"newer"})
    mock_hub.fail("safetensors", refusal(403, "Not now."))
    with pytest.raises(qn.QNextError, match="Not now"):
        hub.download(HubName(NAME))
    assert files_of(hub.locate(NAME)) == files
    mock_hub.faults.clear()
    hub.download(HubName(NAME))
    assert files_of(hub.locate(NAME)) == newer


def test_an_earlier_whole_copy_serves_offline_but_another_branch_does_not(
    files, mock_hub, go_offline
):
    hub.locate(NAME)
    mock_hub.publish(NAME, files | {TEMPLATE: b"other"}, "other")
    hub.locate(f"{NAME}@other")
    mock_hub.publish(NAME, files | {TEMPLATE: b"newer"})
    huggingface_hub.hf_hub_download(NAME, TEMPLATE)
    go_offline()
    with pytest.warns(match="Using the cached commit"):
        assert files_of(hub.locate(NAME)) == files


def test_a_model_in_a_subfolder(mock_hub, go_offline):
    both = files_of(hub.DEMO_FOLDER, "mlx/4bit/") | files_of(hub.DEMO_FOLDER, "mlx/8bit/")
    mock_hub.publish(NAME, both | {"README.md": b""})
    for wrong in (NAME, f"{NAME}/mlx", f"{NAME}/5bit"):
        with pytest.raises(qn.QNextError, match=f"Name one: {NAME}/mlx/4bit, {NAME}/mlx/8bit"):
            qn.load(wrong)
    qn.load(f"{NAME}/mlx/8bit")
    assert mock_hub.downloads() == ["mlx/8bit/model.safetensors"]
    go_offline()
    assert cached_names() == [f"{NAME}/mlx/8bit"]
    assert files_of(hub.locate(f"{NAME}/mlx/8bit")) == files_of(hub.DEMO_FOLDER)


def test_a_subfolder_that_is_advised_can_be_named(mock_hub):
    mock_hub.publish(NAME, files_of(hub.DEMO_FOLDER, "4 bits (g=64)/"))
    with pytest.raises(qn.QNextError, match="Name one") as raised:
        hub.locate(NAME)
    advised = str(raised.value).partition("Name one: ")[2].removesuffix(".")
    assert files_of(hub.locate(advised)) == files_of(hub.DEMO_FOLDER)


def test_an_adapter_takes_a_subfolder_and_a_revision(mock_hub, go_offline):
    adapter = files_of(DATA / "adapters" / "peft", "step-9/")
    mock_hub.publish("Some/Lora", adapter, "v1")
    online = qn.load("demo", adapter="Some/Lora/step-9@v1").forward([1, 2]).logits
    go_offline()
    assert mx.array_equal(
        online, qn.load("demo", adapter="Some/Lora/step-9@v1").forward([1, 2]).logits
    )
    assert not mx.array_equal(online, qn.load("demo").forward([1, 2]).logits)


def test_local_folders_are_explained_too(tmp_path):
    (tmp_path / "a.gguf").touch()
    for name in (tmp_path, tmp_path / "a.gguf", "Some/Qwen-GGUF:Q4_K_M", "hf.co/Some/Qwen:Q8_0"):
        with pytest.raises(qn.QNextError, match=r"GGUF.*MLX release"):
            qn.load(name)
    shutil.copytree(hub.DEMO_FOLDER, tmp_path / "4bit")
    with pytest.raises(qn.QNextError, match=f"Name one: {tmp_path}/4bit"):
        qn.load(tmp_path)


def with_config(**changes):
    def change(files):
        settings = json.loads(files["config.json"]) | {"quantization": None} | changes
        return files | {"config.json": json.dumps(settings).encode()}

    return change


def without(*names):
    return lambda files: {name: data for name, data in files.items() if name not in names}


UNSUPPORTED = {
    "GGUF files .Q4/a.gguf": lambda _: {"Q4/a.gguf": b"x"},
    "GGUF files .a.gguf": lambda files: {"a.gguf": b"x", "config.json": files["config.json"]},
    "pytorch_model.bin is in a format": lambda _: {"config.json": b"{}", "pytorch_model.bin": b"x"},
    "has no config.json": without("config.json"),
    "is a LoRA adapter": lambda _: {"adapter_config.json": b"{}", "adapters.safetensors": b"x"},
    "no tokenizer.json": without("tokenizer.json"),
    "lacks model-2-of-2": lambda x: (
        without("model.safetensors")(x) | {"model-1-of-2.safetensors": b"x"}
    ),
    "hqq": with_config(quantization_config={"quant_method": "hqq"}),
    "gptq": with_config(quantization_config={"quant_method": "gptq", "bits": 7}),
    "hidden_act": with_config(text_config={"hidden_act": "gelu"}),
    "only an MTP head": with_config(model_type="qwen3_5_mtp"),
    "'resnet' model": with_config(model_type="resnet"),
    "never runs": with_config(model_type="qwen2", model_file="model.py"),
    "'bitsandbytes'": with_config(
        model_type="qwen2", quantization_config={"quant_method": "bitsandbytes"}
    ),
}


@pytest.mark.parametrize("words", UNSUPPORTED)
@pytest.mark.thinned(2)
def test_what_cannot_run_is_refused_before_any_weight(words, mock_hub, tmp_path, capsys):
    mock_hub.publish(NAME, UNSUPPORTED[words](files_of(hub.DEMO_FOLDER)))
    with pytest.raises(qn.QNextError, match=words) as raised:
        qn.load(NAME)
    convert = ["convert", NAME, tmp_path / "out"]
    for command in (["chat", NAME], convert, [*convert, "--stream"]):
        code, _, said = in_process(capsys, *command)
        assert code == 1 and str(raised.value) in said
    assert not [
        x for x in mock_hub.requests if any(y in x for y in (".safetensors", ".gguf", ".bin"))
    ]


@pytest.mark.parametrize(
    "route", [f"models/{NAME}$", "/tree/", "HEAD.*model.safetensors$", "GET.*model.safetensors$"]
)
@pytest.mark.parametrize("headers", [{"Retry-After": 200}, {"RateLimit": '"api";r=0;t=200'}])
@pytest.mark.thinned(3)
def test_a_rate_limit_is_waited_out(route, headers, files, mock_hub):
    mock_hub.fail(route, refusal(429, "Slow down.", headers=headers), 2)
    with warnings.catch_warnings(action="ignore"):
        assert files_of(hub.locate(NAME)) == files
    assert mock_hub.faults[0][2] == 0 and 200 <= max(mock_hub.waits) <= 201


@pytest.mark.parametrize(
    ("route", "answer", "remedy"),
    [
        ("resolve", refusal(403, "You are not in the authorized list", "GatedRepo"), "its page.$"),
        (
            "resolve",
            refusal(401, "You must be authenticated", "GatedRepo"),
            "page, and run `hf auth",
        ),
        ("resolve", refusal(403, "This token may not read gated models"), "your token"),
        ("api", refusal(401, "Invalid username or password"), "Check the name"),
        ("api", refusal(429, "Your address is limited"), "rate limit. Try again later"),
        ("api", refusal(429, "Come back tomorrow", headers={"Retry-After": 86400}), "rate limit"),
        ("resolve", refusal(503, "Down for maintenance"), "server's"),
    ],
)
@pytest.mark.thinned(2)
def test_an_error_keeps_the_hubs_explanation(route, answer, remedy, files, mock_hub):
    mock_hub.fail(route, answer)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(qn.QNextError, match=remedy) as raised,
    ):
        qn.load(NAME)
    assert answer[2]["error"] in str(raised.value) and sum(mock_hub.waits) < 600


@given(st.text("ab./@-~ ", max_size=12))
def test_a_name_round_trips_and_never_leads_out_of_the_cache(text):
    if name := HubName.parse(text := f"owner/{text}"):
        assert str(name) == text
        assert ".." not in f"{name.repository}/{name.subfolder}/{name.revision}".split("/")


def test_a_mistyped_path_is_not_sent_to_the_hub(mock_hub, tmp_path, monkeypatch):
    (tmp_path / "models" / "qwen").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qn.QNextError, match="There is no folder"):
        qn.load("models/qwen/4bti")
    assert not mock_hub.requests
