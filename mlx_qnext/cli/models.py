"""`mlx-qnext pull`, `list` and `rm`."""

import json
import math
import os
import shlex
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from mlx_qnext.checkpoint import hub, library
from mlx_qnext.checkpoint.block_draft.published import published_drafter
from mlx_qnext.checkpoint.hub_cache import HubName, cached_copy
from mlx_qnext.checkpoint.mtp import published_mtp
from mlx_qnext.checkpoint.names import SHORT_NAMES, full_name, short_name, spelling_hint
from mlx_qnext.checkpoint.preflight import Role
from mlx_qnext.checkpoint.tensors import type_name
from mlx_qnext.cli.help import complete_download, complete_entry
from mlx_qnext.cli.options import context_limit
from mlx_qnext.cli.terminal import note, write
from mlx_qnext.engine.disk_store import default_folder, empty_folder, folder_size
from mlx_qnext.engine.loading import LoadPlan, MlxLmPlan, NativePlan, fit_to_budget, open_model
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path
from mlx_qnext.util.numbers import size_text

_KINDS = {"model": "model", "draft": "drafter", "mtp": "MTP head"}
# A width is listed if this share of the parameters has it. Routers and norms are always wider.
_NOTABLE_SHARE = 0.05


@dataclass
class _Row:
    """One object of `list --json`. The fields from `width` on are for a complete model."""

    name: str
    kind: str
    repository: str | None
    path: str
    size: int
    complete: bool
    width: str | None = None
    vision: bool | None = None
    drafter: str | None = None
    fits: bool | None = None
    offloads: bool | None = None
    context: int | None = None
    problem: str | None = None


def pull(
    name: Annotated[
        str,
        typer.Argument(
            help=f"A Hugging Face name, or a short name: {', '.join(SHORT_NAMES)}.",
            autocompletion=complete_download,
        ),
    ],
    draft: Annotated[
        str | None, typer.Option(help="Another drafter than the published one, or off for none.")
    ] = None,
) -> None:
    """Download or update a model and its drafter."""
    wanted, drafter = _hub_name(name), None if draft in (None, "off") else _hub_name(str(draft))
    folder = _update(wanted, None)
    if library.role_of(folder) != "model":
        return
    if drafter:
        _update(drafter, "draft")
    elif draft is None and (published := published_drafter(str(wanted))):
        try:
            _update(HubName(published), "draft")
        except QNextError as error:
            note(f"Warning: the model will run without its drafter. {error}")
    row = _describe(library.Entry(name, folder, 0, "model", True, wanted))
    if row.problem:
        note(f"Warning: {row.problem}")
    else:
        flags = ["--draft", str(drafter)] if drafter else []
        note(f"Try it: {shlex.join(['mlx-qnext', 'chat', short_name(str(wanted)), *flags])}")


def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print an array of objects.")] = False,
) -> None:
    """List the downloaded and converted models."""
    rows = [*map(_describe, library.entries())]
    if as_json:
        print(json.dumps([*map(asdict, rows)], indent=2))
        return
    if rows:
        table = [["NAME", "SIZE", "WIDTH", "VISION", "DRAFTER", "FITS"], *map(_cells, rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for cells in table:
            write(sys.stdout, "  ".join(map(str.ljust, cells, widths)).rstrip() + "\n")
    else:
        note("There are no models yet. `mlx-qnext pull qwen3.5-4b` downloads a small one.")
    if size := folder_size(folder := default_folder()):
        where = f"\nThe prefix cache holds {size_text(size)} in {folder}."
        write(sys.stdout, f"{where}\n`mlx-qnext rm --prompt-cache` empties it.\n")


def remove(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="As `list` shows it.", autocompletion=complete_entry),
    ] = None,
    prompt_cache: Annotated[
        bool,
        typer.Option(
            "--prompt-cache", help="Empty the prefix cache on disk. NAME is its folder, if given."
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a model, or the prefix cache on disk."""
    if prompt_cache:
        for folder in map(user_path, names or [str(default_folder())]):
            _empty_prefix_cache(folder, bool(names), yes)
        return
    if not names:
        raise QNextError("Name a model from `mlx-qnext list`, or give --prompt-cache.")
    names = [*{full_name(name): name for name in names}.values()]
    for name in names:
        library.plan_removal(name)  # A mistyped name stops the command before anything is deleted.
    for name in names:
        removal = library.plan_removal(name)  # The one before may have shared files with it.
        _confirm(f"Delete {name} ({size_text(removal.size)}) from {removal.folder}?", yes)
        removal.run()
        note(f"Deleted {name} ({size_text(removal.size)}).")


def _hub_name(name: str) -> HubName:
    if parsed := HubName.parse(name):
        return parsed
    if name == hub.DEMO or os.path.lexists(user_path(full_name(name))):
        raise QNextError(f"{name} is on this disk, so there is nothing to pull. Name a repository.")
    hub.refuse_tag(name)
    raise QNextError(
        f"{name} is neither a short name nor OWNER/REPOSITORY."
        f"{spelling_hint(name, [*SHORT_NAMES])} `mlx-qnext pull --help` lists the short names."
    )


def _update(name: HubName, role: Role | None) -> Path:
    before = cached_copy(name)
    note(f"{'Checking' if before else 'Downloading'} {name}.")
    folder = hub.download(name, role)
    if before is None:
        return folder
    if (earlier := name.commit_of(before.folder)) == name.commit_of(folder):
        note("It is up to date.")
        return folder
    note(f"Updated it to commit {name.commit_of(folder)[:7]}.")
    # It is not deleted unasked, because a running server or another program may be using it.
    for entry in library.entries():
        if entry.hub_name == HubName(name.repository, name.subfolder, earlier):
            note(f"To delete the earlier weights: mlx-qnext rm {shlex.quote(entry.name)}")
    return folder


def _describe(entry: library.Entry) -> _Row:
    repository, kind = entry.hub_name.repository if entry.hub_name else None, _KINDS[entry.role]
    row = _Row(entry.name, kind, repository, str(entry.folder), entry.size, entry.is_complete)
    if entry.role == "model" and entry.is_complete:
        try:
            plan = open_model(entry.folder, options := LoadOptions())
            row.width, row.vision, row.fits = _width(plan), False, False
            if isinstance(plan, NativePlan):
                row.vision = bool(plan.checkpoint.parts.vision)
                row.drafter = _drafter(repository or entry.name, plan)
            plan = fit_to_budget(plan, options)
        except QNextError as error:
            row.problem = str(error)
        else:
            row.fits, row.offloads = True, isinstance(plan, NativePlan) and bool(plan.offload)
            row.context = int(context_limit(plan))
    return row


def _width(plan: LoadPlan) -> str:
    """Such as "4-bit", "3/6-bit", "mxfp4" or "bfloat16"."""
    if isinstance(plan, MlxLmPlan):
        if isinstance(quant := plan.source.settings.get("quantization"), dict) and "bits" in quant:
            return f"{quant['bits']}-bit"
        return type_name(max(plan.parameters.values(), key=lambda array: array.nbytes).dtype)
    weights, counts = plan.checkpoint.weights, Counter[str]()
    for name, weight in weights.items():
        quant, size = weight.quant, math.prod(weights.table[name].shape)
        if quant is None:
            counts[type_name(weight.parts[0].dtype)] += size
        else:
            counts[f"{quant['bits']}-bit" if quant["mode"] == "affine" else quant["mode"]] += size
    notable = sorted(x for x, size in counts.items() if size >= _NOTABLE_SHARE * counts.total())
    return "/".join(notable).replace("-bit/", "/")


def _drafter(model: str, plan: NativePlan) -> str | None:
    """What the commands would draft with: a downloaded block drafter, or else "MTP"."""
    if (name := published_drafter(model)) and hub.cached_folder(name):
        return name
    head = published_mtp(model)
    return "MTP" if plan.checkpoint.parts.mtp or (head and hub.cached_folder(head)) else None


def _cells(row: _Row) -> list[str]:
    if not row.complete or row.kind != "model":
        fits = f"({row.kind if row.complete else 'unfinished'})"
    elif row.context is None:
        fits = "(unreadable)" if row.fits is None else "no"
    else:
        context = f"{row.context // 1024}K" if row.context >= 1024 else row.context
        fits = f"{'offloaded' if row.offloads else 'yes'}, {context}"
    vision = {True: "yes", False: "no", None: "-"}[row.vision]
    drafter = (row.drafter or "").rpartition("-")[2] or "-"
    return [
        row.name.replace("\n", " "),
        size_text(row.size),
        row.width or "-",
        vision,
        drafter,
        fits,
    ]


def _empty_prefix_cache(folder: Path, is_named: bool, yes: bool) -> None:
    if is_named and not os.path.isdir(folder):  # noqa: PTH112 (Path's raises for a long name)
        raise QNextError(f"There is no folder {folder}. With --prompt-cache, name no model.")
    if size := folder_size(folder):
        _confirm(f"Empty the prefix cache ({size_text(size)}) in {folder}?", yes)
        note(f"Emptied the prefix cache ({size_text(empty_folder(folder))}).")
    else:
        note(f"The prefix cache in {folder} is empty.")


def _confirm(question: str, yes: bool) -> None:
    if not yes:
        write(sys.stderr, f"{question} [y/N] ")
        answer = sys.stdin.readline()
        if not (answer and sys.stdin.isatty()):
            note("")  # No terminal has echoed the end of the line.
        if answer.strip().lower() not in ("y", "yes"):
            raise QNextError("It was not deleted. Answer y, or give --yes.")
