"""The flags that `chat`, `generate`, `serve` and `launch` share, made from the engine's options."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Annotated, Any

import typer

from mlx_qnext.checkpoint.hub import DEMO_FOLDER, DEMO_NOTICE, locate
from mlx_qnext.cli.choose_drafter import missing_mtp, with_chosen_drafter
from mlx_qnext.cli.help import complete_model
from mlx_qnext.cli.terminal import note
from mlx_qnext.cluster.link import Link
from mlx_qnext.cluster.loading import load_split
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import (
    LoadPlan,
    MlxLmPlan,
    NativePlan,
    build,
    fit_to_budget,
    open_model,
)
from mlx_qnext.engine.options import LoadOptions, Options, TemplateOptions
from mlx_qnext.errors import QNextError

MODEL_HELP = (
    "A name from `mlx-qnext list`, a short name such as qwen3.5-4b, a Hugging Face name, "
    "a folder, or demo (a toy for trying the install)."
)
_SAMPLING = "Sampling (defaults come from the model)"


def model_argument(more: str = "", **options: Any) -> Any:
    """MODEL, which the shell completes. `more` is added to its help."""
    text = f"{MODEL_HELP} {more}".rstrip()
    return typer.Argument(help=text, autocompletion=complete_model, **options)


def _flag(
    name: str, kind: Any, default: Any, panel: str, text: str, *names: str, **more: Any
) -> inspect.Parameter:
    option = typer.Option(*names, help=text, rich_help_panel=panel, **more)
    kind = kind | None if default is None else kind
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _flags_of(declaration: Any, panel: str) -> Iterator[inspect.Parameter]:
    """A reply's flags default to None, so that the model's own defaults apply."""
    for field in fields(declaration):
        if text := (declared := field.metadata).get("help"):
            default = field.default if declaration is LoadOptions else None
            where = _SAMPLING if "sampling" in declared else panel
            names = [declared["flag"]] if "flag" in declared else []
            kind, metavar = declared["kind"], declared.get("metavar")
            yield _flag(field.name, kind, default, where, text, *names, metavar=metavar)


class ReplyFlags(dict[str, Any]):
    """Options for `DirectEngine.stream`."""

    parameters = (*_flags_of(TemplateOptions, "Reply"), *_flags_of(Options, "Reply"))


class LoadFlags(dict[str, Any]):
    """Options for `load`, with `draft_depth` and `split`."""

    parameters = (
        *_flags_of(LoadOptions, "Loading"),
        _flag("draft_depth", int, None, "Loading", "Draft this many, memory allowing."),
        _flag("split", str, None, "Loading", "pipeline or tensor, under mlx.launch."),
        _flag("wire_all", bool, False, "Loading", "Keep the caches resident too.", "--wire-all"),
    )

    def __init__(self, flags: Any = (), /, **more: Any) -> None:
        super().__init__(flags, **more)
        if self.pop("wire_all", False):
            if not self.get("wire_memory", True):
                raise QNextError("--wire-all and --no-wire-memory contradict. Give one of them.")
            self["wire_memory"] = "all"

    @property
    def split(self) -> str | None:
        return self.get("split")

    def load(self, model: str, may_ask: bool = False, drafter: str | None = None) -> DirectEngine:
        """`drafter` is a saved chat's. It yields to the flags, and is left out if it cannot run."""
        if self.split is not None:
            return self._load_split(model)
        return make_engine(self.plan(model, may_ask, drafter))

    def plan(
        self, model: str, may_ask: bool = False, drafter: str | None = None, alone: bool = False
    ) -> LoadPlan:
        """With `alone`, it plans for the whole budget, whatever other engines hold now."""
        given = {name: value for name, value in self.items() if name != "split"}
        if locate(model) == DEMO_FOLDER:
            note(DEMO_NOTICE)
        if (length := given.pop("draft_depth", None)) is not None:
            if not given.get("speculate", True):
                raise QNextError("--draft-depth and --no-speculate contradict. Give one of them.")
            given["speculate"] = length
        options = LoadOptions(**given)
        plan, spare = open_model(model, options), None
        if alone:
            plan = replace(plan, memory=plan.memory.beside(0))
        if isinstance(plan, NativePlan) and options.leaves_drafter_open:
            if options.draft is None:
                plan = with_chosen_drafter(plan, may_ask, drafter)
            spare = None if plan.drafter else missing_mtp(model, may_ask)
        plan = fit_to_budget(plan, options, spare)
        if isinstance(plan, MlxLmPlan):
            note(f"{plan.reason}, so this model runs through mlx-lm.", dim=True)
        elif spare and plan.mtp:
            note(f"Drafting with {spare}.", dim=True)
        return plan

    def follow(self, model: str | None) -> None:
        """In a split, every rank but 0 stays in this call to serve rank 0, and then exits."""
        if self.split is None:
            return
        if model is None:
            raise QNextError("With --split, every rank needs the model's name. Give it.")
        if self.get("draft_depth") or self.get("mtp") or self.get("draft") not in (None, "off"):
            raise QNextError(
                "A split model does not speculate. Leave out --draft, --draft-depth and --mtp."
            )
        if Link().rank:
            self._load_split(model)

    def _load_split(self, model: str) -> DirectEngine:
        if self.get("prompt_cache") not in (None, "off"):
            note("A split model keeps no prompts on disk, so --prompt-cache is not used.")
        unused = ("draft", "draft_depth", "mtp", "speculate", "prompt_cache", "prompt_cache_size")
        options = {name: x for name, x in self.items() if name not in unused}
        if (engine := load_split(model, **options)) is None:
            raise typer.Exit
        return engine


def context_limit(plan: LoadPlan) -> float:
    """What `DirectEngine.context_limit` will be."""
    config = plan.checkpoint.config if isinstance(plan, NativePlan) else plan.model
    return plan.memory.context_limit(config.context_length)


def make_engine(plan: LoadPlan, shares_budget: bool = False) -> DirectEngine:
    """With `shares_budget`, even a budget that `memory` set is shared with the other engines."""
    loaded = build(plan)
    if shares_budget:
        loaded = replace(loaded, options=replace(loaded.options, memory=None))
    engine = DirectEngine(loaded)
    if plan.options.memory and engine.experts:  # Without the flag, `build` has warned.
        kept = f"It keeps {engine.experts.share:.0%} of its experts in memory"
        note(f"{kept} and reads the others from disk, which is slower.", dim=True)
    if engine.speculator and (reason := engine.speculator.no_head):
        note(f"It runs without an MTP head, because {reason}.", dim=True)
    return engine


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a command's ReplyFlags and LoadFlags as separate flags."""
    own = inspect.signature(command).parameters
    groups = {n: p.annotation for n, p in own.items() if p.annotation in (ReplyFlags, LoadFlags)}

    @functools.wraps(command)
    def gather(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group({each.name: flags.pop(each.name) for each in group.parameters})
        command(**flags)

    spread = [
        p for name in own for p in (groups[name].parameters if name in groups else [own[name]])
    ]
    gather.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gather


System = Annotated[str | None, typer.Option(help="A system prompt.", rich_help_panel="Reply")]
