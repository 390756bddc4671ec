"""The name of a model on the hub, and what Hugging Face's cache has of it. No network is used."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.draft_config import is_drafter
from mlx_qnext.checkpoint.names import full_name
from mlx_qnext.checkpoint.preflight import is_mtp_head
from mlx_qnext.checkpoint.tensors import indexed_names, weight_files, weight_names
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import read_json

if TYPE_CHECKING:
    from huggingface_hub import HFCacheInfo

_PART = r"\w[\w.+-]*"
_FOLDER = r"\w[^/@:]*"
_NAME = re.compile(
    rf"({_PART}/{_PART})(?:/({_FOLDER}(?:/{_FOLDER})*))?(?:@({_PART}(?:/{_PART})*))?"
)
_SETTINGS_FILE = re.compile(r"[^/]*\.(json|jinja|txt|model)")
_NOTICE_FILE = re.compile(r"LICENSE[^/]*|README\.md")


@dataclass(frozen=True)
class HubName:
    """`OWNER/REPOSITORY[/SUBFOLDER][@REVISION]`."""

    repository: str
    subfolder: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, model: object) -> "HubName | None":
        """None unless `model` has that form or is a short name, and is not meant as a path."""
        if not (isinstance(model, str) and (match := _NAME.fullmatch(full_name(model)))):
            return None
        # A mistyped name inside an existing `models/qwen` is not a repository's subfolder.
        if os.path.lexists(model) or (match[2] and os.path.lexists(match[1])):
            return None
        return cls(match[1], match[2] or "", match[3])

    def __str__(self) -> str:
        path = f"{self.repository}/{self.subfolder}".rstrip("/")
        return f"{path}@{self.revision}" if self.revision else path

    def in_repository(self, file: str) -> str:
        return f"{self.subfolder}/{file}" if self.subfolder else file

    def own_files(self, paths: Iterable[str]) -> list[str]:
        """Those of the repository's `paths` that are in the subfolder, relative to it."""
        prefix = self.in_repository("")
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def commit_of(self, folder: Path) -> str:
        """The commit that the model's `folder` in the cache belongs to."""
        return folder.parts[-1 - len(Path(self.subfolder).parts)]


@dataclass(frozen=True)
class CachedCopy:
    """A copy that can be loaded, although it may lack a template or an MTP head, for example.

    `missing` is None if only the hub can tell. `is_current` is false for an earlier commit.
    """

    folder: Path
    missing: list[str] | None
    is_current: bool


def small_names(files: Iterable[str]) -> list[str]:
    """The files, other than weights, that are downloaded with a model."""
    return [x for x in files if _SETTINGS_FILE.fullmatch(x) or _NOTICE_FILE.fullmatch(x)]


def cached_file(name: HubName, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):  # The library refuses some names.
        path = name.in_repository(file)
        found = try_to_load_from_cache(name.repository, path, revision=name.revision)
        return Path(found) if isinstance(found, str) else None
    return None


def cached_copy(name: HubName) -> CachedCopy | None:
    config = cached_file(name, "config.json")
    folders = [config.parent] if config else []
    for folder in (*folders, *_earlier_folders(name)):
        with suppress(QNextError, OSError):
            return CachedCopy(folder, _missing(name, folder), is_current=folder in folders)
    return None


def scan_cache() -> "HFCacheInfo | None":
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except (CacheNotFound, OSError, ValueError):
        return None


def cached_names() -> list[str]:
    """The models in the cache, most recently changed first."""
    repositories = cache.repos if (cache := scan_cache()) else ()
    names = (
        str(Path(repository.repo_id, file.file_path.parent.relative_to(revision.snapshot_path)))
        for repository in sorted(repositories, key=lambda x: (-x.last_modified, x.repo_id))
        for revision in repository.revisions
        for file in sorted(revision.files, key=lambda file: file.file_path)
        if repository.repo_type == "model" and file.file_path.name == "config.json"
    )
    return [name for name in dict.fromkeys(names) if _NAME.fullmatch(name)]


def _earlier_folders(name: HubName) -> list[Path]:
    """Newest first. A branch moves on as soon as any program fetches one file of a newer commit."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with suppress(OSError, ValueError):
        folder = repo_folder_name(repo_id=name.repository, repo_type="model")
        root = Path(constants.HF_HUB_CACHE, folder)
        # The cache does not record which branch a commit was on, so only the default is guessed.
        if name.revision is None and (root / "refs" / constants.DEFAULT_REVISION).exists():
            named = {ref.read_text() for ref in (root / "refs").rglob("*") if ref.is_file()}
            snapshots = sorted((root / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
            return [x / name.subfolder for x in snapshots if x.name not in named]
    return []


def _missing(name: HubName, folder: Path) -> list[str] | None:
    """The files that `folder` lacks, or None if that is unknown. Raises if it cannot be loaded."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    weight_files(folder)
    is_head = is_mtp_head(settings := read_config(folder)) or is_drafter(settings)
    if not (is_head or (folder / "tokenizer.json").exists()):
        raise QNextError(f"{folder} has no tokenizer.")
    try:
        tree = get_cached_repo_tree(name.repository, revision=name.commit_of(folder))
    except CachedRepoTreeNotFoundError:  # It was fetched file by file, or by an older library.
        is_indexed = all((folder / file).exists() for file in indexed_names(folder))
        return [] if is_indexed and (is_head or _has_template(folder)) else None
    files = name.own_files(file.path for file in tree)
    wanted = [*filter(_SETTINGS_FILE.fullmatch, files), *weight_names(folder, files)]
    missing = [file for file in wanted if not (folder / file).exists()]
    if any(fnmatchcase(file, "model*.safetensors") for file in missing):
        raise QNextError(f"{folder} lacks some of its weights.")
    return missing


def _has_template(folder: Path) -> bool:
    config = read_json(folder / "tokenizer_config.json", optional=True)
    return "chat_template" in config or any(folder.glob("chat_template.*"))
