"""Converting from a mock of the hub, a shard at a time, and uploading to it."""

import json
import re
import shlex
import shutil

import huggingface_hub
import pytest
from safetensors import safe_open

import mlx_qnext as qn
from mlx_qnext.checkpoint.hub import DEMO_FOLDER, locate
from tests.support import assert_close, open_tensors
from tests.support.converted import assert_same_tensors, fail_after, names, our_logits, their_logits
from tests.support.hub import files_of, refusal, sharded_files
from tests.support.terminal import in_process

INDEX = "model.safetensors.index.json"


@pytest.fixture
def files(request, tiny_folder, tmp_path, mock_hub):
    """The files of a tiny model in six shards, which the hub serves as Some/Qwen."""
    files = sharded_files(tiny_folder(getattr(request, "param", "next")), 6, tmp_path)
    files["README.md"] = b"---\nlicense: apache-2.0\n---\nlicense: not this"
    mock_hub.publish("Some/Qwen", files)
    return files


def cached_weights(tmp_path):
    return list((tmp_path / "hub").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("files", "name"), [(x, x) for x in ("next", "llama", "qwen3")], indirect=["files"]
)
@pytest.mark.thinned(3)
def test_streaming_fetches_each_shard_once_and_keeps_few(
    files, name, mock_hub, tiny_folder, tmp_path
):
    kept, shards = [], tmp_path / "out.partial" / ".mlx-qnext-shards"
    mock_hub.on_request = lambda _: kept.append(len(list(shards.glob("*.safetensors"))))
    out = qn.convert("Some/Qwen", tmp_path / "out", stream=True)
    assert len(mock_hub.downloads()) == len(set(mock_hub.downloads())) == 6 and max(kept) <= 1
    assert not cached_weights(tmp_path)
    whole = qn.convert(tiny_folder(name), tmp_path / "whole")
    assert_same_tensors(open_tensors(out), open_tensors(whole))
    assert names(out) == names(whole)
    with safe_open(out / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "mlx"}
    card = huggingface_hub.ModelCard.load(out / "README.md").data
    assert (card.license, card.base_model, card.library_name) == ("apache-2.0", "Some/Qwen", "mlx")


def test_a_resumed_stream_does_not_fetch_what_is_done(files, mock_hub, tmp_path, monkeypatch):
    fail_after(monkeypatch, 70, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        qn.convert("Some/Qwen", tmp_path / "out", stream=True)
    mock_hub.requests.clear()
    out = qn.convert("Some/Qwen", tmp_path / "out", stream=True)
    assert len(mock_hub.downloads()) < 4 and not list(out.glob(".*"))
    assert_close(our_logits(out), their_logits(out))


@pytest.mark.parametrize("files", ["llama"], indirect=True)
def test_a_stream_survives_a_stale_index_a_rate_limit_and_a_lost_connection(
    files, mock_hub, tiny_folder, tmp_path
):
    stale = json.dumps({"weight_map": {"a": "model-00001-of-00009.safetensors"}}).encode()
    inside = {f"bf16/{name}": data for name, data in (files | {INDEX: stale}).items()}
    mock_hub.publish("Some/Qwen", inside, "v2")
    mock_hub.fail("00002.* ranged", refusal(429, "Slow down.", headers={"Retry-After": 7}), 1)
    mock_hub.fail("GET.*00004-of-00006.safetensors$", None)
    with pytest.warns(match="Waiting 7 s"), pytest.raises(qn.QNextError, match="try again"):
        qn.convert("Some/Qwen/bf16@v2", tmp_path / "out", stream=True)
    mock_hub.faults.clear()
    out = qn.convert("Some/Qwen/bf16@v2", tmp_path / "out", stream=True)
    whole = qn.convert(tiny_folder("llama"), tmp_path / "whole")
    assert_same_tensors(open_tensors(out), open_tensors(whole))
    card = huggingface_hub.ModelCard.load(out / "README.md")
    assert card.data.base_model == "Some/Qwen" and "Some/Qwen/bf16@v2" in card.text


@pytest.mark.parametrize("files", ["llama"], indirect=True)
@pytest.mark.parametrize("index", [{}, {INDEX: b'{"weight_map": {"a": "gone.safetensors"}}'}])
def test_a_dry_run_downloads_no_weights(files, index, mock_hub, tmp_path, capsys):
    mock_hub.publish("Some/Qwen", files | index)
    code, out, _ = in_process(capsys, "convert", "Some/Qwen", tmp_path / "out", "--dry-run")
    assert code == 0 and "with --stream" in out and not mock_hub.downloads()


@pytest.mark.parametrize("files", ["llama"], indirect=True)
def test_a_dry_run_of_calibration_downloads_no_weights_either(files, mock_hub, tmp_path, capsys):
    command = ["convert", "Some/Qwen", tmp_path / "out", "--dry-run", "--calibrate"]
    code, out, _ = in_process(capsys, *command)
    assert code == 0 and "calibrated" in out and "--stream" not in out and not mock_hub.downloads()


@pytest.mark.parametrize("files", ["llama"], indirect=True)
def test_a_model_that_needs_mlx_lm_is_downloaded_whole(files, mock_hub, tmp_path):
    settings = json.loads(files["config.json"]) | {"rope_traditional": True}
    mock_hub.publish("Some/Qwen", files | {"config.json": json.dumps(settings).encode()})
    out = qn.convert("Some/Qwen", tmp_path / "out", bits=None, stream=True)
    assert len(cached_weights(tmp_path)) == len(mock_hub.downloads()) == 6
    assert_close(their_logits(out), their_logits(locate("Some/Qwen")))


@pytest.mark.parametrize("files", ["llama"], indirect=True)
@pytest.mark.lengthy
def test_calibrating_a_llama_downloads_it_whole_as_in_the_first_release(files, tmp_path):
    (text := tmp_path / "text").write_text("word " * 14)
    out = qn.convert("Some/Qwen", tmp_path / "out", calibrate=text, stream=True)
    assert cached_weights(tmp_path) and "calibrated" in (out / "README.md").read_text()


def test_a_streamed_hybrid_cannot_be_calibrated(files, mock_hub, tmp_path):
    with pytest.raises(qn.QNextError, match="Leave out stream"):
        qn.convert("Some/Qwen", tmp_path / "out", calibrate=True, stream=True)
    assert not mock_hub.downloads()


@pytest.mark.parametrize(
    ("header", "licence"),
    [
        ("\ufeff---\r\nlicense:\r\n- mit\r\n- cc0-1.0\r\n---\r\n", {"license": ["mit", "cc0-1.0"]}),
        ("---\nlicense: other\nlicense_name: >-\n  a: b\n---\n", {"license_name": "a: b"}),
        ("No metadata.\nlicense: mit\n", {"license": None}),
    ],
)
@pytest.mark.thinned(3)
def test_the_card_keeps_the_licence_however_it_is_written(header, licence, tmp_path):
    source = shutil.copytree(DEMO_FOLDER, tmp_path / "source")
    (source / "README.md").write_bytes(header.encode())
    card = huggingface_hub.ModelCard.load(qn.convert(source, tmp_path / "out") / "README.md")
    assert {key: card.data[key] for key in licence} == licence


def test_a_damaged_card_is_only_a_warning(tmp_path):
    source = shutil.copytree(DEMO_FOLDER, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.warns(match="licence .* cannot be read"):
        out = qn.convert(source, tmp_path / "out")
    assert huggingface_hub.ModelCard.load(out / "README.md").data.license is None


def account(role, orgs=(), **scopes):
    token = {"role": role}
    if scopes:
        scoped = [{"entity": {"name": x}, "permissions": [y]} for x, y in scopes.items()]
        token["fineGrained"] = {"scoped": scoped}
    orgs = [{"name": "Team", "roleInOrg": role} for role in orgs]
    return {"name": "Me", "orgs": orgs, "auth": {"accessToken": token}}


@pytest.mark.parametrize(
    ("who", "target"),
    [
        (account("write"), "New"),
        (account("write", ["contributor"]), "team/New"),
        (account("fineGrained", Me="repo.write"), "Me/New"),
        ({"name": "Me", "auth": {"type": "oauth"}}, "Team/New"),
    ],
)
@pytest.mark.thinned(4)
def test_an_upload_is_private_and_whole(who, target, mock_hub, tmp_path):
    mock_hub.account = who
    mock_hub.fail("whoami|repos/create", refusal(429, "Slow down."), 1)
    with pytest.warns(match="rate limit"):
        out = qn.convert("demo", tmp_path / "out", upload=target)
    name = target if "/" in target else f"Me/{target}"
    assert mock_hub.created == {name: True}
    assert mock_hub.commits[name, mock_hub.refs[name, "main"]] == files_of(out)


@pytest.mark.parametrize(
    ("who", "target", "words"),
    [
        (account("write"), "Me/Taken", "already exists"),
        (account("write"), "Taken", "already exists"),
        (account("write"), "Me/not a name", "Check the name"),
        (account("read"), "Me/New", "may only read"),
        (account("write"), "Other/New", "may not create"),
        (account("write", ["read"]), "Team/New", "may not create"),
        (account("fineGrained", Me="repo.content.read"), "Me/New", "no write access"),
        (account("fineGrained", Me="repo.write"), "Team/New", "no write access"),
    ],
)
def test_an_upload_that_would_fail_is_refused_first(who, target, words, mock_hub, tmp_path):
    mock_hub.account = who
    mock_hub.publish("Me/Taken", {})
    with pytest.raises(qn.QNextError, match=words):
        qn.convert("Some/Qwen", tmp_path / "out", upload=target)
    assert not any("Some/Qwen" in x or "POST" in x for x in mock_hub.requests)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("step", ["repos/create", "/commit/"])
@pytest.mark.thinned(2)
def test_the_advice_after_a_failed_upload_keeps_the_model_private(step, mock_hub, tmp_path):
    from huggingface_hub.cli.hf import app

    mock_hub.fail(step, refusal(403, "Your storage is full."), 1)
    with pytest.raises(qn.QNextError, match="Your storage is full") as raised:
        qn.convert("demo", out := tmp_path / "my model", upload="Me/New")
    app(shlex.split(re.search("`hf (.*)`", str(raised.value))[1]), standalone_mode=False)
    assert mock_hub.created == {"Me/New": True}
    assert mock_hub.commits["Me/New", mock_hub.refs["Me/New", "main"]] == files_of(out)


def test_a_name_taken_meanwhile_is_never_advised(mock_hub, tmp_path):
    with pytest.raises(qn.QNextError, match="hf upload ANOTHER/NAME"):
        qn.convert(
            "demo",
            tmp_path / "out",
            upload="Me/New",
            progress=lambda *_: mock_hub.publish("Me/New", {}),
        )
    assert not any("/commit/" in request for request in mock_hub.requests)


def test_progress_must_be_a_function(tmp_path):
    with pytest.raises(qn.QNextError, match="progress"):
        qn.convert("demo", tmp_path / "out", progress=True)
