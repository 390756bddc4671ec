"""`mlx-qnext launch`: runs a coding agent against a server, and edits none of its files."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_qnext.checkpoint.hub import DEMO
from mlx_qnext.checkpoint.names import full_name
from mlx_qnext.cli.choose import choose_model
from mlx_qnext.cli.help import Command
from mlx_qnext.cli.options import LoadFlags, ReplyFlags, model_argument, with_flags
from mlx_qnext.cli.serve import ApiKey, check_key, log_to, running
from mlx_qnext.cli.terminal import note
from mlx_qnext.errors import QNextError, first_line
from mlx_qnext.util.files import state_folder

_PROVIDER, _KEY_VARIABLE = "qnext", "MLX_QNEXT_AGENT_KEY"
_PATIENCE_MS = 3_600_000  # A long prefill outlasts the agents' own timeouts.

Setup = tuple[list[str], dict[str, str]]  # An agent's arguments and environment.


class Agent(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"


@dataclass(frozen=True)
class Target:
    url: str
    key: str
    model: str
    context: int

    @property
    def reply(self) -> int:
        """Agents set this much of the context aside, and compact the conversation before it."""
        return min(32_000, self.context // 4)


class LaunchCommand(Command):
    """Keeps what follows `--` for the agent, even when MODEL is left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.obj = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@with_flags
def launch(
    *,
    ctx: typer.Context,
    agent: Annotated[Agent, typer.Argument(help="claude, codex or opencode, installed by you.")],
    model: Annotated[str | None, model_argument("By default, the running server's.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    flags: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Run a coding agent on a local model. Arguments after -- go to the agent."""
    if (program := shutil.which(agent)) is None:
        raise QNextError(f"There is no {agent} on the PATH. Install it first.")
    check_key(api_key)
    with ExitStack() as stack:
        if (cards := _served_models(port, api_key) if port else None) is None:
            model = model or choose_model(or_demo=False)
            port = _start_server(stack, model, port, api_key, flags, loading)
            cards = _served_models(port, api_key) or []
        elif any(
            group.get(f.name, f.default) != f.default
            for group in (flags, loading)
            for f in group.parameters
        ):
            raise QNextError(
                f"A server is already running on port {port}, so these flags cannot apply. "
                "Leave them out, or choose another --port."
            )
        card = _choose(cards, model, port)
        context = card.get("max_input_tokens") or 131_072  # Some models state no limit.
        target = Target(f"http://127.0.0.1:{port}", api_key or "none", card["id"], context)
        note(f"Running {agent} with {target.model} at {target.url}, context {context:,} tokens.")
        arguments, environment = _SETUPS[agent](target)
        status = _run([program, *arguments, *ctx.obj], environment)
    raise typer.Exit(status)


def _served_models(port: int, key: str | None) -> list[dict[str, Any]] | None:
    """The models of our server on `port`, or None if nothing listens there."""
    from http.client import HTTPConnection, HTTPException  # Other commands need not wait for it.

    other = f"Port {port} is taken by a program that is not mlx-qnext. Choose another --port."
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            headers = {"authorization": f"Bearer {key}"} if key else {}
            connection.request("GET", "/v1/models", headers=headers)
            if (response := connection.getresponse()).status == 401:
                raise QNextError(
                    f"The server on port {port} wants its key. Give it with --api-key."
                )
            cards = [
                card for card in json.load(response)["data"] if card["owned_by"] == "mlx-qnext"
            ]
    except ConnectionRefusedError:
        return None
    except TimeoutError:
        raise QNextError(
            f"The server on port {port} does not answer. If it is still loading, wait for it. "
            "Otherwise choose another --port."
        ) from None
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise QNextError(other) from error
    if not cards:
        raise QNextError(other)
    return cards


def _start_server(
    stack: ExitStack, model: str, port: int, key: str | None, flags: ReplyFlags, loading: LoadFlags
) -> int:
    """Returns its port. It logs to a file, because the agent has the terminal."""
    if loading.split:
        raise QNextError("launch starts no split model. Start it with serve, and then launch.")
    log = state_folder() / "launch.log"
    try:
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        log_to(stack.enter_context(log.open("a")))
    except OSError as error:
        raise QNextError(f"Cannot write {log} ({first_line(error)}). Set XDG_STATE_HOME.") from None
    url = stack.enter_context(running([model], flags, loading, port=port, api_key=key))
    note(f"The server runs until the agent exits. Its log is {log}.", dim=True)
    return int(url.rpartition(":")[2])


def _choose(cards: list[dict[str, Any]], model: str | None, port: int) -> dict[str, Any]:
    def resolved(name: str) -> Path:
        return Path(full_name(name)).resolve()

    for card in cards:
        if resolved(card["id"]) == resolved(model) if model else card["id"] != DEMO:
            return card
    served = ", ".join(card["id"] for card in cards)
    lack = f"not {model}" if model else "which is a toy and is used only if you name it"
    raise QNextError(
        f"The server on port {port} has {served}, {lack}. Stop it, or choose another --port."
    )


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Returns the exit status, as a shell reports it."""
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]
    proxies = dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct)))
    try:
        process = subprocess.Popen(command, env=os.environ | proxies | environment)
    except OSError as error:
        raise QNextError(f"Cannot run {command[0]} ({error.strerror}). Install it again.") from None
    # Ctrl-C reaches the agent from the terminal, and must not stop the server under it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    return status if (status := process.wait()) >= 0 else 128 - status


def _claude(target: Target) -> Setup:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"))
    settings = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers), target.model),
        **dict.fromkeys(("ANTHROPIC_API_KEY", *clouds), ""),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply),
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    # The user's settings files overrule the environment, and --settings overrules them. The key
    # stays off the command line, which other users can read.
    arguments = ["--settings", json.dumps({"env": settings})]
    return arguments, settings | {"ANTHROPIC_AUTH_TOKEN": target.key}


def _codex(target: Target) -> Setup:
    provider = {"name": "mlx-qnext", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    settings = {
        "model": target.model,
        "model_provider": _PROVIDER,
        "model_context_window": target.context,
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
        f"model_providers.{_PROVIDER}.env_key": _KEY_VARIABLE,
    }
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return [word for pair in pairs for word in ("-c", pair)], {_KEY_VARIABLE: target.key}


def _opencode(target: Target) -> Setup:
    model = {
        "limit": {"context": target.context, "output": target.reply},
        # If the model cannot see an image, the server tells it so.
        "modalities": {"input": ["text", "image", "pdf"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "mlx-qnext",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"},
        "models": {target.model: model},
    }
    chosen = dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{target.model}")
    config = json.dumps({"provider": {_PROVIDER: provider}, **chosen})
    return [], {"OPENCODE_CONFIG_CONTENT": config, _KEY_VARIABLE: target.key}


_SETUPS = {Agent.claude: _claude, Agent.codex: _codex, Agent.opencode: _opencode}
