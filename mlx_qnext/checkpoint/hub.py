"""Resolves a model's name to a folder on disk, and downloads it from Hugging Face if need be."""

import gc
import glob
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mlx_qnext.checkpoint import preflight
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.draft_config import is_drafter, naming_drafter, parse_draft_config
from mlx_qnext.checkpoint.hub_cache import (
    CachedCopy,
    HubName,
    cached_copy,
    cached_file,
    small_names,
)
from mlx_qnext.checkpoint.hub_requests import HubError, ask
from mlx_qnext.checkpoint.names import full_name, spelling_hint
from mlx_qnext.checkpoint.preflight import Role
from mlx_qnext.checkpoint.tensors import weight_names
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path

T = TypeVar("T")

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parent.parent / "demo"
DEMO_NOTICE = "demo is a toy model for trying the install. It knows only a few phrases."

_LEAST_TIMEOUT = 20  # Seconds.
_REMEDIES: dict[Role, str] = {
    "model": "Name a model folder, a short name such as qwen3.5-4b, a Hugging Face model such as "
    "Qwen/Qwen3.5-4B, or 'demo'.",
    "mtp": "For mtp, name a folder or a Hugging Face repository that has an MTP head.",
    "draft": "For draft, name a drafter's folder, a Hugging Face repository such as "
    "z-lab/Qwen3.5-4B-DFlash, or 'off'. A number of drafts goes in speculate or --draft-depth.",
}


@dataclass(frozen=True)
class HubModel:
    """One commit of a model on the hub. `files` has the size of each file, by its relative path."""

    name: HubName
    commit: str
    files: dict[str, int]

    @classmethod
    def find(cls, name: HubName, commit: str | None = None) -> "HubModel":
        """Ask the hub for `commit`, or else for the name's newest. Nothing is downloaded."""
        from huggingface_hub import HfApi, RepoFile, constants

        def listing() -> tuple[str, dict[str, int]]:
            api, timeout = HfApi(), max(_LEAST_TIMEOUT, constants.HF_HUB_ETAG_TIMEOUT)
            # Unlike the tree's request, this one fails at once when there is no network.
            info = api.model_info(
                name.repository, revision=commit or name.revision, timeout=timeout
            )
            tree = api.list_repo_tree(name.repository, revision=info.sha, recursive=True)
            return str(info.sha), {x.path: x.size for x in tree if isinstance(x, RepoFile)}

        found, sizes = ask(
            listing, f"There is no folder {name}, and Hugging Face did not deliver it"
        )
        files = {file: sizes[name.in_repository(file)] for file in name.own_files(sizes)}
        if name.subfolder and not files:
            whole = replace(name, subfolder="")
            cls(whole, found, sizes)._check_files()  # It may name the right subfolders.
            raise QNextError(f"{whole} has no folder {name.subfolder}. Leave that part out.")
        return cls(name, found, files)

    def checked_folder(self, role: Role | None = "model") -> Path:
        """Download everything but the weights, and refuse what could not be loaded in `role`.

        With None, any role will do.
        """
        self._check_files()
        settings = read_config(folder := self.fetch(small_names(self.files)))
        preflight.check_role(self.name, settings, role)
        if role == "draft" or (role is None and is_drafter(settings)):
            with naming_drafter(self.name):
                parse_draft_config(settings)
        elif not preflight.is_mtp_head(settings):
            preflight.check_settings(self.name, settings)
            if "tokenizer.json" not in self.files:
                raise QNextError(f"{self.name} has no tokenizer.json. Use a release that has one.")
        weights = weight_names(folder, self.files) or ["model.safetensors"]
        if absent := [file for file in weights if file not in self.files]:
            raise QNextError(f"{self.name} lacks {absent[0]} on the hub. Use another release.")
        return folder

    def fetch(self, files: Iterable[str]) -> Path:
        """Download `files` into the cache, and return the model's folder there."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(self.name.in_repository(file)) for file in files]
        snapshot = self._ask(snapshot_download, allow_patterns=patterns)
        if sys.stderr and sys.stderr.isatty():
            gc.collect()  # Its progress bars close only then, and would overwrite our next lines.
        return Path(snapshot, self.name.subfolder)

    def fetch_into(self, folder: Path, file: str) -> Path:
        """Download one file somewhere under `folder`, instead of into the cache."""
        from huggingface_hub import hf_hub_download

        return Path(self._ask(hf_hub_download, self.name.in_repository(file), local_dir=folder))

    def header(self, file: str) -> dict[str, Any]:
        """The `TensorInfo` of each tensor in a safetensors file, which is not downloaded."""
        from huggingface_hub import HfApi

        read = HfApi().parse_safetensors_file_metadata
        return self._ask(read, self.name.in_repository(file)).tensors

    def _check_files(self) -> None:
        name = self.name
        preflight.check_files(
            name, self.files, lambda folder: replace(name, subfolder=name.in_repository(folder))
        )

    def _ask(self, call: Callable[..., T], *arguments: str, **options: object) -> T:
        request = partial(call, self.name.repository, *arguments, revision=self.commit, **options)
        return ask(request, f"Hugging Face did not deliver {self.name}")


def locate(model: str | os.PathLike[str], role: Role = "model") -> Path:
    """The folder of a path, of `demo`, of a conversion, or of a hub name, downloaded if need be.

    `role` is the option that named it. A download that cannot have that role is refused.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
        raise QNextError(f"{model!r} is not a name. {_REMEDIES[role]}")
    if model == DEMO and not Path(DEMO, "config.json").exists():
        return DEMO_FOLDER
    path = user_path(model := full_name(model) if isinstance(model, str) else model)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        if not os.path.exists(path / "config.json"):  # noqa: PTH110
            inside = [*glob.glob("*", root_dir=path), *glob.glob("*/*", root_dir=path)]  # noqa: PTH207
            preflight.check_files(path, inside, path.joinpath)
        return path
    if os.path.lexists(path):
        if path.suffix == ".gguf":
            raise QNextError(
                f"{path} is a GGUF file, which mlx-qnext does not read. {preflight.GGUF_REMEDY}"
            )
        raise QNextError(f"{path} is a file. Name a folder with config.json and safetensors files.")
    if name := HubName.parse(model):
        copy = cached_copy(name)
        return _completed(name, copy, role) if copy else download(name, role)
    refuse_tag(os.fspath(model))
    hint = spelling_hint(str(path)) if role == "model" else ""
    raise QNextError(f"There is no folder {path}.{hint} {_REMEDIES[role]}")


def refuse_tag(model: str) -> None:
    repository, _, tag = model.partition(":")
    if tag and HubName.parse(repository):
        raise QNextError(
            f"The tag :{tag} picks a GGUF file, which mlx-qnext does not read. "
            f"{preflight.GGUF_REMEDY} A branch or a commit goes after an @."
        )


def download(name: HubName, role: Role | None = "model") -> Path:
    """Download the name's newest commit, less the files that the cache already has."""
    folder = _download_commit(HubModel.find(name), role)
    _move_branch(name)
    return folder


def download_size(model: str) -> int:
    """The bytes of a model's small files and of the safetensors files beside them."""
    files = HubModel.find(HubName.parse(model) or HubName(model)).files
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    return sum(files[file] for file in (*small_names(files), *weights))


def cached_folder(model: str) -> Path | None:
    """The cached copy, if it can be loaded without the network."""
    copy = (name := HubName.parse(model)) and cached_copy(name)
    return copy.folder if copy else None


def small_repository(name: HubName, config: str, weights: list[str]) -> Path:
    """The cache's folder with `config` and whichever of `weights` the repository has."""
    cached = cached_file(name, config)
    if cached and any(cached.with_name(file).exists() for file in weights):
        return cached.parent
    model = HubModel.find(name)
    if config not in model.files:
        raise QNextError(f"{name} has no {config}. Name a repository or a subfolder that has one.")
    folder = model.fetch([config, *weights])
    _move_branch(name)
    return folder


def _completed(name: HubName, copy: CachedCopy, role: Role) -> Path:
    """Fetch what `copy` lacks. If the hub does not deliver that, the copy serves as it is."""
    commit = name.commit_of(copy.folder)
    try:
        if not copy.is_current:
            return download(name, role)
        if copy.missing != []:
            return _download_commit(HubModel.find(name, commit), role)
    except HubError as error:
        if copy.missing or not copy.is_current:
            lack = f" without {', '.join(copy.missing)}" if copy.missing else ""
            warnings.warn(f"Using the cached commit {commit[:7]}{lack}. {error}", stacklevel=3)
    return copy.folder


def _download_commit(model: HubModel, role: Role | None) -> Path:
    return model.fetch(weight_names(model.checked_folder(role), model.files))


def _move_branch(name: HubName) -> None:
    """This follows a download, so that until it is whole the name finds any earlier copy."""
    from huggingface_hub import HfApi

    request = partial(HfApi().resolve_revision, name.repository, revision=name.revision)
    ask(request, f"Hugging Face did not deliver {name}")
