"""Uploads a converted model to a new, private repository on Hugging Face."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from mlx_qnext.checkpoint.hub_requests import HubError, ask
from mlx_qnext.errors import QNextError

_WRITE_LOGIN = "Run `hf auth login` with a token that may write there, or choose another name."


def require_uploadable(repository: str) -> None:
    """Check the login, its write access and the name. This changes nothing on the hub."""
    from huggingface_hub import HfApi

    api, failure = HfApi(), f"Cannot upload to {repository}"
    remedy = "Check the name and the connection, and run `hf auth login`."
    account = ask(api.whoami, failure, remedy)
    name = repository if "/" in str(repository) else f"{account['name']}/{repository}"
    if ask(partial(api.repo_exists, name), failure, remedy):
        raise QNextError(f"{name} already exists. Choose another name.")
    if reason := _no_write_access(account, name.partition("/")[0]):
        raise QNextError(f"{failure}, because {reason}. {_WRITE_LOGIN}")


def upload_folder(folder: Path, repository: str) -> None:
    from huggingface_hub import HfApi

    api, failure = HfApi(), f"Cannot upload to {repository}"
    remedy = retry_advice(folder, repository)
    try:
        created = ask(partial(api.create_repo, repository, private=True), failure, remedy)
    except HubError as error:
        if error.status != 409:
            raise
        # The usual advice would put the model into that repository, which may be public.
        raise QNextError(
            f"{repository} was created during the conversion. "
            f"{retry_advice(folder, 'ANOTHER/NAME')}"
        ) from error
    ask(partial(api.upload_folder, repo_id=created.repo_id, folder_path=folder), failure, remedy)


def retry_advice(folder: Path, repository: str) -> str:
    """Without `--private`, that command would create a public repository."""
    command = shlex.join(["hf", "upload", repository, str(folder), "--private"])
    return f"The conversion is whole, and `{command}` uploads it."


def _no_write_access(account: dict[str, Any], owner: str) -> str | None:
    """Why `whoami`'s account cannot create a repository for `owner`, if that shows."""
    user = account["name"]
    token = (account.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "read":
        return "your token may only read"
    if token.get("role") == "fineGrained" and "fineGrained" in token:
        scopes = token["fineGrained"].get("scoped") or []
        writable = [x.get("entity", {}) for x in scopes if "repo.write" in x.get("permissions", ())]
        # An entity with no name could be the owner.
        if owner.lower() not in {entity.get("name", owner).lower() for entity in writable}:
            return f"your token has no write access to the repositories of {owner}"
    # Only a token with the role `write` is sure to be told of all the user's organizations.
    if owner.lower() != user.lower() and token.get("role") == "write":
        roles = {x["name"].lower(): x.get("roleInOrg") for x in account.get("orgs") or []}
        if roles.get(owner.lower(), "read") == "read":
            return f"{user} may not create repositories for {owner}"
    return None
