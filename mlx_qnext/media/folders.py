"""The files in a folder, or those that match a glob, less the hidden ones and what git ignores."""

import os
from collections.abc import Iterator
from pathlib import Path

from mlx_qnext.errors import QNextError, first_line

MOST_FILES = 5_000
_MOST_VISITED = 100_000  # Files and folders that a glob may look at.


def is_glob(text: str) -> bool:
    """A ? at the end is a question mark, and not a wildcard."""
    return any(mark in text.rstrip("?") for mark in "*?[{")


def files_at(place: Path) -> tuple[Path, list[Path]]:
    """The folder that is searched, and its files in order. Symbolic links are not followed."""
    from wcmatch import glob

    whole = Path(os.path.abspath(place))  # noqa: PTH100 (Path's keeps "..")
    folder = next(each for each in (whole, *whole.parents) if os.path.isdir(each))  # noqa: PTH112
    parts = whole.relative_to(folder).parts or ("**",)
    pattern, files = "/".join(parts), []
    depth = None if "**" in parts else len(parts)
    if depth is None and folder == folder.parent:
        raise QNextError(f"{place} takes in the whole disk. Name a smaller folder.")
    try:
        matcher = glob.compile(pattern, flags=glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB)
    except Exception:  # The library does not export the exception for this limit.
        raise QNextError(f"The braces in {place} have too many alternatives. Use *.") from None
    for visited, path in enumerate(_walk(folder, depth)):
        is_file = not os.path.islink(path) and os.path.isfile(path)  # noqa: PTH113, PTH114
        if is_file and matcher.match(path.relative_to(folder).as_posix()):
            files.append(path)
        if len(files) > MOST_FILES or visited > _MOST_VISITED:
            raise QNextError(
                f"{place} takes in too many files: the limit is {MOST_FILES:,}, found among "
                f"{_MOST_VISITED:,}. Name a smaller folder."
            )
    if not files:
        raise QNextError(
            f"No file was found for {place}. Hidden files, links and what .gitignore lists are "
            "left out, unless you name each one."
        )
    _check_rules(folder, files)
    return folder, sorted(files)


def _repository(folder: Path) -> Path | None:
    return next((x for x in (folder, *folder.parents) if os.path.lexists(x / ".git")), None)


def _check_rules(folder: Path, files: list[Path]) -> None:
    """The walker stops reading rules at a line that is not UTF-8, without a word. git goes on."""
    top = _repository(folder) or folder
    for each in {parent for file in files for parent in file.parents}:
        if each.is_relative_to(top) and os.path.isfile(rules := each / ".gitignore"):  # noqa: PTH113
            try:
                rules.read_bytes().decode()
            except (OSError, UnicodeDecodeError):
                raise QNextError(
                    f"{rules} cannot be read as UTF-8, so the files that it lists would be "
                    "attached. Save it as UTF-8."
                ) from None


def _walk(folder: Path, depth: int | None) -> Iterator[Path]:
    import rignore

    # As in git, the rules above the folder count only as far up as its repository goes.
    in_repository = _repository(folder) is not None
    try:
        yield from rignore.walk(
            folder,
            read_ignore_files=False,
            read_parents_ignores=in_repository,
            require_git=in_repository,
            max_depth=depth,
        )
    except ValueError:
        raise QNextError(f"A file in {folder} has a name that is not UTF-8. Rename it.") from None
    except OSError as error:
        raise QNextError(
            f"Cannot read all of {folder} ({first_line(error)}). Name a folder inside it."
        ) from None
