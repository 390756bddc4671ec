"""A conversion as a long job, which may fail, be killed and be resumed."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import hub
from mlx_qnext.conversion import convert as converting
from mlx_qnext.conversion import writer
from tests.support import open_tensors
from tests.support.converted import assert_same_tensors, fail_after, names


def resumed_from(source, destination, **options):
    shares = []
    qn.convert(
        source, destination, progress=lambda done, total: shares.append(done / total), **options
    )
    return shares[0]


@pytest.mark.parametrize("blocks", [9, 40, 41, 42, 90])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.thinned(2)
def test_a_failed_conversion_looks_unfinished_and_resumes(tmp_path, monkeypatch, fault, blocks):
    expected = open_tensors(qn.convert("demo", tmp_path / "whole"))
    monkeypatch.setattr(writer, "BLOCK_ELEMENTS", 16384)
    fail_after(monkeypatch, blocks, fault)
    with pytest.raises((qn.QNextError, KeyboardInterrupt)):
        qn.convert("demo", tmp_path / "out")
    for folder in ("out", "out.partial"):
        with pytest.raises(qn.QNextError):
            qn.load(tmp_path / folder)
    assert 0 < resumed_from("demo", tmp_path / "out") < 1
    assert_same_tensors(open_tensors(tmp_path / "out"), expected)
    assert names(tmp_path / "out") == names(tmp_path / "whole")


KILLED = """
import json, os, sys, time, mlx_qnext
from mlx_qnext.conversion import writer
writer._RECORD_EVERY = 0
def kill(done, total):
    time.sleep(0.01)  # The record is written beside the work.
    if done > total / 2 and json.load(open(sys.argv[1] + ".partial/unfinished.json"))["done"]:
        os.kill(os.getpid(), 9)
mlx_qnext.convert("demo", sys.argv[1], progress=kill)
"""


def test_a_killed_conversion_resumes(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out"]).returncode == -9
    assert 0 < resumed_from("demo", tmp_path / "out") < 1
    whole = qn.convert("demo", tmp_path / "whole")
    assert_same_tensors(open_tensors(tmp_path / "out"), open_tensors(whole))


@pytest.mark.parametrize("change", ["bits", "source"])
def test_another_conversions_work_is_not_taken_up(tmp_path, monkeypatch, change):
    source = shutil.copytree(hub.DEMO_FOLDER, tmp_path / "source")
    fail_after(monkeypatch, 20, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        qn.convert(source, tmp_path / "out")
    if change == "source":
        os.utime(source / "model.safetensors", (0, 0))
    with pytest.warns(UserWarning, match="anew"):
        assert resumed_from(source, tmp_path / "out", bits=8 if change == "bits" else 4) == 0


def test_a_folder_in_the_way_a_rival_and_a_small_disk_are_refused(tmp_path, monkeypatch):
    (partial := tmp_path / "out.partial").mkdir()
    (partial / "mine").write_text("mine")
    with pytest.raises(qn.QNextError, match="in the way"):
        qn.convert("demo", tmp_path / "out")
    fcntl.flock(rival := os.open(partial, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(qn.QNextError, match="Another conversion"):
        qn.convert("demo", tmp_path / "out")
    os.close(rival)
    monkeypatch.setattr(converting, "free_space", lambda _: 1000)
    with pytest.raises(qn.QNextError, match="MB of disk"):
        qn.convert("demo", tmp_path / "out")
    assert names(partial) == ["mine"]


def test_a_failure_at_the_very_end_loses_no_work(tmp_path):
    def intrude(done, total):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "mine").touch()

    with pytest.raises(qn.QNextError, match="goes on"):
        qn.convert("demo", tmp_path / "out", progress=intrude)
    with pytest.raises(qn.QNextError):
        qn.load(tmp_path / "out.partial")
    (tmp_path / "out" / "mine").rename(tmp_path / "out" / ".DS_Store")
    assert resumed_from("demo", tmp_path / "out") == 1
    whole = qn.convert("demo", tmp_path / "whole")
    assert_same_tensors(open_tensors(tmp_path / "out"), open_tensors(whole))


@pytest.mark.parametrize("name", [".", "x" * 250])
def test_a_destination_that_cannot_be_made_is_refused_at_once(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qn.QNextError, match=r"(?i)cannot"):
        qn.convert("demo", name, progress=lambda *_: pytest.fail("It began."))


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for destination in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(qn.QNextError, match="already exists"):
            qn.convert("demo", destination)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
