"""`mlx-qnext bench`."""

import json
import sys
import time
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from mlx_qnext.bench.lending import LENT_TO_MLX_VLM
from mlx_qnext.bench.machine import describe_machine
from mlx_qnext.bench.measure import GROUPS, USUAL_GROUPS, Figures, Workload, memory_bandwidth
from mlx_qnext.bench.shapes import SHAPES
from mlx_qnext.cli.terminal import note, write
from mlx_qnext.engine.scheduler import LARGEST_BATCH
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.util.numbers import parse_size

REPORT_VERSION = 1

# The defaults on a GPU and on a CPU, for the flags whose default depends on that.
_PROMPT, _GENERATED, _LONG_PROMPT = (2048, 16), (96, 4), (32768, 0)
_TURNS, _STREAMS, _RESTART_PROMPT = (50, 0), (8, 0), (15_000, 64)
_CLIENTS = "1,2,4,8,16,32"
_MODELS_HELP = f"Models, or shapes to fill with random weights: {', '.join(SHAPES)}."
_BUDGET_HELP = "Also read experts from disk within this memory; repeatable."
_ONLY_HELP = (
    f"Only these groups of rows, with commas between: {', '.join(GROUPS)}; or all, or none."
)
_DRAFT_HELP = "The drafter for the dflash groups. A shape has its own DFlash 2."
_LAYERS_HELP = "Cut a shape to this many layers, or with `fit` to as many as fit in memory."
_AGAINST_HELP = "Also take turns with the earlier release whose source is in this folder."


def _drafting_rows(name: str, kind: str) -> dict[str, str]:
    return {
        f"{name}_gain": f"  times that with {kind}",
        f"{name}_tokens": "    tokens a pass",
        f"{name}_share": "    passes with drafts (%)",
        f"{name}_length": "    their mean draft length",
        f"{name}_longest": "    the longest",
        f"{name}_bytes": "    bytes a token, calculated, over plain",
    }


def _block_rows(name: str) -> dict[str, str]:
    adaptive = _drafting_rows(name, "the drafter, acceptance scripted")
    return adaptive | _drafting_rows(f"{name}_fixed", "7 drafts, acceptance scripted")


_ROWS = {
    "prefill": "prefill, {prompt:,} tokens (tok/s)",
    "decode": "decode, greedy (tok/s)",
    "decode_sampled": "decode, Qwen's sampling (tok/s)",
    "bandwidth_share": "decode, share of bandwidth (%)",
    "launches": "launches per token",
    "custom_kernels": "  of them custom kernels",
    "fallbacks": "kernels that fell back",
    "weights": "weights (GB)",
    "peak": "peak above weights (GB)",
    "total": "peak in all (GB)",
    "estimate": "  its estimate (GB)",
    "long_prefill": "prefill, {long_prompt:,} tokens (tok/s)",
    "long_decode": "  decode after it (tok/s)",
    "long_peak": "  peak above weights (GB)",
    "long_total": "  peak in all (GB)",
    "long_estimate": "  its estimate (GB)",
    "longest_prefill": "prefill, {longest_prompt:,} tokens (tok/s)",
    "longest_early_scratch": "  scratch in its first quarter (GB)",
    "longest_scratch": "  scratch at most (GB)",
    "longest_total": "  peak in all (GB)",
    "longest_estimate": "  its estimate (GB)",
    "turn_tokens": "prompt at turn {turns} (tokens)",
    "turn_cached": "  of them in the prefix cache",
    "turn_cold": "  first token, cold (s)",
    "turn": "  with the prefix cache (s)",
    "turn_share": "  as a share of cold (%)",
    "restart_tokens": "prompt after a restart (tokens)",
    "restart_cached": "  of them read from disk",
    "restart_size": "  the folder's size (GB)",
    "restart_cold": "  first token, cold (s)",
    "restart": "  with the prefix cache on disk (s)",
    "restart_share": "  as a share of cold (%)",
    "writing_prefill_ratio": "  its prefill while writing, times that without",
    "writing_decode_quiet": "decode, the disk at rest (tok/s)",
    "writing_decode": "  while segments are written (tok/s)",
    "writing_decode_ratio": "  times that at rest",
    "writing_rate": "  written meanwhile (MB/s)",
    "batch_decode": "decode, {streams} streams in all (tok/s)",
    "batch_gain": "  times one stream",
    "lone_python": "a whole request in Python (tok/s)",
    "lone_share": "  over HTTP, as a share (%)",
    **{
        key: label
        for n in range(1, LARGEST_BATCH + 1)
        for key, label in {
            f"serve_{n}": f"served, {n} at once, in all (tok/s)",
            f"serve_{n}_gain": "  times one stream",
            **({"serve_logprobs": "  with top_logprobs=5, times that"} if n == 1 else {}),
            **({"serve_sampled": "  Qwen's sampling, times greedy"} if n == 8 else {}),
        }.items()
    },
    "forward_1": "forward of 1 token (ms)",
    "forward_16": "forward of 16 tokens (ms)",
    "forward_cost": "  times that of 1",
    "kv16_decode": "decode after {context:,} random KV (tok/s)",
    "kv8_decode": "  with kv_bits=8 (tok/s)",
    "kv8_gain": "  times that without",
    "release_decode": "decode, in turn with a release (tok/s)",
    "release_decode_earlier": "  the release's (tok/s)",
    "release_decode_ratio": "  ours over the release's",
    "release_turn": "first token at turn {turns}, in turn (s)",
    "release_turn_earlier": "  the release's (s)",
    "release_turn_ratio": "  ours over the release's",
    "verify_step": "a plain step, awaited (ms)",
    "verify_cost": "verifying 4 tokens (plain steps)",
    "verify_4_ms": "  in ms",
    "verify_8_cost": "verifying 8 tokens (plain steps)",
    "verify_8_ms": "  in ms",
    "verify_16_cost": "verifying 16 tokens (plain steps)",
    "verify_16_ms": "  in ms",
    "draft_plain": "decode, plain, beside MTP (tok/s)",
    **_drafting_rows("draft", "MTP, acceptance scripted"),
    "draft_acceptance": "    that acceptance, per token",
    **_drafting_rows("useless", "MTP, scripted to accept none"),
    "lookup_plain": "decode, plain, beside lookup (tok/s)",
    **_drafting_rows("lookup", "lookup, scripted to accept all"),
    "block_plain": "decode, plain, beside a drafter (tok/s)",
    **_block_rows("block"),
    **_drafting_rows("block_useless", "it scripted to accept none"),
    "block_batch_plain": "4 streams in all, plain (tok/s)",
    **_block_rows("block_batch"),
    "block_long_plain": "decode after {context:,} tokens, plain (tok/s)",
    **_block_rows("block_long"),
    "soak_decode": "reply of {soak:,} tokens (tok/s)",
    "soak_growth": "  memory gained (MB)",
    "soak_kv": "  its keys and values (MB)",
    "picture_tokens": "prompt with an image (tokens)",
    "picture": "  first token (s)",
    "picture_baseline": "  mlx-vlm's (s)",
    "startup": "start to first token (s)",
}
_BUDGET_ROWS = {
    "budget": "experts from disk, budget (GB)",
    "peak": "  peak in all (GB)",
    "share": "  experts in memory (%)",
    "prefill": "  prefill (tok/s)",
    "decode": "  decode at temperature 1 (tok/s)",
    "decode_unaided": "    without prefetching (tok/s)",
    "cold_prefill": "  prefill, page cache dropped (tok/s)",
    "cold_decode": "  decode, page cache dropped (tok/s)",
    "cold_decode_unaided": "    without prefetching (tok/s)",
    "hit_rate": "  hit rate (%)",
    "prefetched": "  misses read ahead (%)",
    "guessed_right": "  guesses that were right (%)",
    "by_chance": "    by chance (%)",
    "read_per_token": "  read per token (MB)",
}
_BUDGET_SETUP = (
    "Routing is the routers' own, on tokens drawn at temperature 1. Except where it is dropped, "
    "the page cache has had a chance to hold the files."
)


def _count(text: str, least: int = 0, defaults: tuple[int, int] | None = None, **more: Any) -> Any:
    shown = "{}; {} on a CPU".format(*defaults) if defaults else True
    return typer.Option(min=least, help=text, show_default=shown, **more)


def bench(
    models: Annotated[
        list[str] | None, typer.Argument(help=_MODELS_HELP, show_default="0.8B")
    ] = None,
    prompt: Annotated[int | None, _count("Prompt tokens.", 1, _PROMPT)] = None,
    generated: Annotated[int | None, _count("Tokens to decode.", 3, _GENERATED)] = None,
    long_prompt: Annotated[int | None, _count("A second prompt, or 0.", 0, _LONG_PROMPT)] = None,
    longest_prompt: Annotated[int, _count("Watch scratch memory over a prompt this long.")] = 0,
    turns: Annotated[int | None, _count("Time this turn of a chat.", 0, _TURNS)] = None,
    streams: Annotated[int | None, _count("Decode so many at once.", 0, _STREAMS, max=64)] = None,
    picture: Annotated[int, _count("Time an image this many pixels square, beside mlx-vlm.")] = 0,
    budget: Annotated[list[str] | None, typer.Option(help=_BUDGET_HELP)] = None,
    soak: Annotated[int, _count("Watch memory over a reply this long.")] = 0,
    runs: Annotated[int, _count("Warm runs of each timing.", 1)] = 2,
    drafting: Annotated[bool, typer.Option(help="Measure speculation.")] = True,
    startup: Annotated[bool, typer.Option(help="Time a new process, for small models.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    only: Annotated[str | None, typer.Option(help=_ONLY_HELP)] = None,
    baseline: Annotated[bool, typer.Option(help="Measure mlx-lm too, or mlx-vlm.")] = True,
    against: Annotated[str | None, typer.Option(help=_AGAINST_HELP)] = None,
    clients: Annotated[str, typer.Option(help="The numbers of streams to serve.")] = _CLIENTS,
    draft: Annotated[str | None, typer.Option(help=_DRAFT_HELP)] = None,
    layers: Annotated[str | None, typer.Option(help=_LAYERS_HELP)] = None,
    restart_prompt: Annotated[
        int | None, _count("The chat's tokens in the disk group.", 1, _RESTART_PROMPT)
    ] = None,
) -> None:
    """Measure mlx-qnext and mlx-lm, one after the other, on the same weights."""
    from mlx_qnext.bench.compare import compare  # It imports the server, which is slow.
    from mlx_qnext.bench.release import require_release

    usual = (x[not gpu_backend()] for x in (_PROMPT, _GENERATED, _LONG_PROMPT, _TURNS, _STREAMS))
    given = (prompt, generated, long_prompt, turns, streams)
    prompt, generated, long_prompt, turns, streams = (
        u if g is None else g for g, u in zip(given, usual, strict=True)
    )
    soak = soak and max(soak, 128)
    budgets = tuple(budget or ())
    for size in budgets:
        parse_size("--budget", size)
    if against is not None:
        require_release(against)
    off = {"long": not long_prompt, "turns": not turns, "batch": not streams}
    plain = {"decode", *off, "forward", "serve", "kv", "disk"}
    off |= dict.fromkeys(set(GROUPS) - plain, not drafting)
    groups = tuple(group for group in _groups(only) if not off.get(group))
    lengths = prompt, generated, long_prompt, longest_prompt, soak
    count, fits = _layers(layers)
    workload = replace(
        Workload(*lengths, turns, runs, drafting, streams, picture, budgets, groups),
        clients=_clients(clients),
        layers=count,
        fit_layers=fits,
        baseline=baseline,
        against=against,
        draft=draft,
        restart_prompt=restart_prompt or _RESTART_PROMPT[not gpu_backend()],
    )
    startup = startup and baseline and only is None
    machine, bandwidth = describe_machine(), memory_bandwidth()
    note(f"{machine['device']} ({machine['backend']}), {bandwidth:,.0f} GB/s measured")
    results, watcher = [], _Progress(workload)
    for name in models or ["0.8B"]:
        results.append(compare(name, workload, bandwidth, startup, watcher))
        write(sys.stderr if as_json else sys.stdout, _table(results[-1], workload))
    if as_json:
        report = {
            "version": REPORT_VERSION,
            "machine": machine,
            "bandwidth": bandwidth,
            "workload": asdict(workload),
            "results": results,
        }
        print(json.dumps(report, indent=2))
    if failed := [f"{x['model']}: {group}" for x in results for group in x["failures"]]:
        raise QNextError(f"Some rows failed ({', '.join(failed)}). The reasons are above.")


def _groups(only: str | None) -> tuple[str, ...]:
    names = [] if only is None else only.replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in (*GROUPS, "all", "none")]:
        raise QNextError(f"--only has no group {unknown[0]!r}. They are {', '.join(GROUPS)}.")
    return tuple(x for x in GROUPS if {x, "all"} & {*names}) if names else USUAL_GROUPS


def _layers(text: str | None) -> tuple[int, bool]:
    """The count or 0, and whether to take as many as fit."""
    word = "0" if text is None else text.strip().lower()
    if word != "fit" and not word.isdecimal():
        raise QNextError("--layers takes a number of layers, or `fit`.")
    return (0, True) if word == "fit" else (int(word), False)


def _clients(text: str) -> tuple[int, ...]:
    words, allowed = text.replace(",", " ").split(), [*map(str, range(1, LARGEST_BATCH + 1))]
    if not words or not {*words} <= {*allowed}:
        raise QNextError(f"--clients takes numbers from 1 to {LARGEST_BATCH}, as in {_CLIENTS}.")
    return tuple(sorted({*map(int, words)}))


class _Progress:
    """Shows each figure as soon as it is measured, and when each part began."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._start = workload, time.monotonic()

    def started(self, part: str) -> None:
        note(f"[{time.monotonic() - self._start:.0f} s] {part}")

    def measured(self, figures: Figures) -> None:
        for key in filter(figures.__contains__, _ROWS):
            note(f"  {_label(_ROWS[key], self._workload)}: {_figure(figures[key])}", dim=True)

    def failed(self, message: str) -> None:
        note(f"  Failed: {message}")


def _label(template: str, workload: Workload) -> str:
    return template.format(**asdict(workload), context=workload.context)


def _table(result: dict[str, Any], workload: Workload) -> str:
    title = result["model"] + (", random weights" if result["random_weights"] else "")
    title += f", {result['layers']} layers" if workload.layers or workload.fit_layers else ""
    rows, theirs = [(title, result["baseline"], "mlx-qnext", "ratio")], result[result["baseline"]]

    def add(labels: dict[str, str], ours: dict[str, float], baseline: dict[str, float]) -> None:
        for key in filter(ours.__contains__, labels):
            ratio = f"{ours[key] / baseline[key]:.2f}x" if baseline.get(key) else ""
            label = _label(labels[key], workload)
            rows.append((label, _figure(baseline.get(key)), _figure(ours[key]), ratio))

    add(_ROWS, result["mlx-qnext"], theirs)
    for figures in result["budgets"]:
        add(_BUDGET_ROWS, figures, {key: theirs.get(key) for key in ("prefill", "decode")})
    width = max(len(row[0]) for row in rows)
    lines = [f"{a:<{width}} {b:>10} {c:>10} {d:>7}" for a, b, c, d in rows]
    lines += [f"Failed: {group}. {reason}" for group, reason in result["failures"].items()]
    if result.get("mlx-vlm") and gpu_backend() == "cuda":
        lines.append(LENT_TO_MLX_VLM)
    return "\n".join([*lines, *([_BUDGET_SETUP] if result["budgets"] else []), "\n"])


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    digits = 0 if isinstance(value, int) else sum(value < limit for limit in (1000, 20, 0.2))
    return f"{value:,.{digits}f}"
