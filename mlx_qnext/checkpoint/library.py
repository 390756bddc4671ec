"""The library: the models in Hugging Face's cache, and the conversions in our own folder.

It keeps no index, so it also shows what other programs have downloaded.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_qnext.checkpoint import preflight
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.draft_config import is_drafter
from mlx_qnext.checkpoint.hub import DEMO
from mlx_qnext.checkpoint.hub_cache import HubName, cached_copy, scan_cache
from mlx_qnext.checkpoint.names import (
    conversion_names,
    full_name,
    library_folder,
    short_name,
    spelling_hint,
)
from mlx_qnext.checkpoint.preflight import Role
from mlx_qnext.checkpoint.tensors import weight_files
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo

_MAIN = "main"


@dataclass(frozen=True)
class Entry:
    """`name` is the shortest that loads it, and `size` its bytes on disk."""

    name: str
    folder: Path
    size: int
    role: Role
    is_complete: bool
    hub_name: HubName | None = None  # None for a conversion.


@dataclass(frozen=True)
class Removal:
    """What `rm` would delete: `size` bytes under `folder`."""

    folder: Path
    size: int
    paths: list[Path]
    delete: Callable[[], None]

    def run(self) -> None:
        try:
            self.delete()
        except OSError as error:
            reason = f" ({error.strerror or error})"
        else:
            reason = ""  # huggingface_hub only logs what it may not delete.
        if left := next(filter(os.path.lexists, self.paths), None):
            raise QNextError(f"Cannot delete {left}{reason}. Check that you may write there.")


def entries() -> list[Entry]:
    """Every language model, drafter and MTP head, finished or not, by name."""
    found = [*map(_conversion, conversion_names())]
    if cache := scan_cache():
        found += [x for each in cache.repos if each.repo_type == "model" for x in _downloads(each)]
    return sorted(found, key=lambda entry: entry.name.lower())


def model_names() -> list[str]:
    """The models that load without a download."""
    return [entry.name for entry in entries() if entry.role == "model" and entry.is_complete]


def plan_removal(model: str) -> Removal:
    """Only a folder of the library, or files of one repository in the cache, can be removed."""
    if os.path.lexists(path := user_path(full_name(model))):
        if path.name in conversion_names() and path.parent.resolve() == library_folder().resolve():
            folder = library_folder() / path.name
            delete = folder.unlink if folder.is_symlink() else partial(shutil.rmtree, folder)
            return Removal(folder, 0 if folder.is_symlink() else _size(folder), [folder], delete)
        raise QNextError(
            f"{model} is a path outside the library, and rm deletes only what `mlx-qnext list` "
            "shows. Delete it yourself, or give a name from that list."
        )
    if model == DEMO:
        raise QNextError("demo is part of mlx-qnext. Give a name from `mlx-qnext list`.")
    if (name := HubName.parse(model)) and (cache := scan_cache()):
        for repository in cache.repos:
            is_named = (repository.repo_type, repository.repo_id) == ("model", name.repository)
            if is_named and (removal := _cache_removal(cache, repository, name)):
                return removal
    hint = spelling_hint(model, [entry.name for entry in entries()])
    raise QNextError(f"{model} is not in the library.{hint} `mlx-qnext list` shows what is.")


def _conversion(name: str) -> Entry:
    folder, role, is_complete = library_folder() / name, None, False
    with suppress(QNextError, OSError):
        role, is_complete = role_of(folder), bool(weight_files(folder))
    is_complete &= folder.suffix != ".partial"
    return Entry(short_name(str(folder)), folder, _size(folder), role or "model", is_complete)


def _downloads(repository: "CachedRepoInfo") -> Iterator[Entry]:
    """One entry for each subfolder and branch, and for each other commit with its own weights."""
    revisions = sorted(repository.revisions, key=lambda x: (not x.refs, -x.last_modified))
    for subfolder in {folder for revision in revisions for folder in _subfolders(revision)}:
        usual = HubName(repository.repo_id, subfolder)
        default = cached_copy(usual)
        has_default, seen = bool(default), set[Path]()
        for revision in revisions:
            folder, files = revision.snapshot_path / subfolder, _own_files(revision, subfolder)
            weights = {x.blob_path for x in files if x.file_path.suffix == ".safetensors"}
            branch = min(revision.refs - {_MAIN}, default=None)
            name = replace(usual, revision=branch or revision.commit_hash)
            is_complete = bool(cached_copy(name))
            if default and usual.commit_of(default.folder) == revision.commit_hash:
                name = usual
            elif not (branch or is_complete or has_default):  # A first download was interrupted.
                name, has_default = usual, True
            elif not (branch or (is_complete and weights - seen)):
                continue
            seen |= weights
            with suppress(QNextError):  # Other programs keep other kinds of model here.
                role, size = role_of(folder), _blob_bytes(files)
                yield Entry(short_name(str(name)), folder, size, role, is_complete, name)


def role_of(folder: Path) -> Role:
    """Raises if the folder holds nothing that we can run."""
    if is_drafter(settings := read_config(folder)):
        return "draft"
    if preflight.is_mtp_head(settings):
        return "mtp"
    # The class's name tells which others are language models. Asking mlx-lm would take seconds.
    classes = str(settings.get("architectures") or "")
    is_multimodal = "ForConditionalGeneration" in classes and "text_config" in settings
    if architecture_of(settings) or is_multimodal or re.search("CausalLM|LMHead", classes):
        return "model"
    if classes:
        raise QNextError(f"{folder} holds no language model.")
    preflight.check_settings(folder, settings)
    return "model"


def _cache_removal(
    cache: "HFCacheInfo", repository: "CachedRepoInfo", name: HubName
) -> Removal | None:
    """With no revision, the name stands for the main branch and every commit that has no name."""

    def is_meant(revision: "CachedRevisionInfo") -> bool:
        if name.revision:
            return name.revision in (revision.commit_hash, *revision.refs)
        return not revision.refs or _MAIN in revision.refs

    root, revisions = repository.repo_path, repository.revisions
    meant = [revision for revision in revisions if is_meant(revision)]
    files = {file for revision in meant for file in _own_files(revision, name.subfolder)}
    if not files:
        return None
    kept = {file.blob_path for revision in revisions for file in revision.files - files}
    # A snapshot may link to files anywhere, and only those in this repository's folder are its own.
    freed = [x for x in files if x.blob_path not in kept and x.blob_path.is_relative_to(root)]
    commits = (revision.commit_hash for revision in revisions)
    strategy = replace(cache, repos=frozenset([repository])).delete_revisions(*commits)
    if kept:
        emptied = [revision for revision in meant if revision.files <= files]
        links = (
            x.file_path
            for revision in meant
            if revision not in emptied
            for x in revision.files & files
        )
        strategy = replace(
            strategy,
            repos=frozenset(),
            snapshots=frozenset([*links, *(revision.snapshot_path for revision in emptied)]),
            refs=frozenset(root / "refs" / ref for revision in emptied for ref in revision.refs),
            blobs=frozenset(x.blob_path for x in freed if x.blob_path != x.file_path),
        )
    paths = [*strategy.repos, *strategy.snapshots, *strategy.blobs]
    return Removal(root, _blob_bytes(freed), paths, strategy.execute)


def _subfolders(revision: "CachedRevisionInfo") -> set[str]:
    """The folders that have a config, with the top one as ""."""
    configs = (file.file_path for file in revision.files if file.file_path.name == "config.json")
    return {"/".join(x.parent.relative_to(revision.snapshot_path).parts) for x in configs}


def _own_files(revision: "CachedRevisionInfo", subfolder: str) -> list["CachedFileInfo"]:
    """The files under `subfolder`, less those of other models below it."""
    folder = revision.snapshot_path / subfolder
    inner = {
        x
        for each in _subfolders(revision)
        if folder in (x := revision.snapshot_path / each).parents
    }
    return [
        file
        for file in revision.files
        if folder in file.file_path.parents and inner.isdisjoint(file.file_path.parents)
    ]


def _blob_bytes(files: Iterable["CachedFileInfo"]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A running conversion deletes its scratch files.
            total += path.stat().st_size * path.is_file()
    return total
