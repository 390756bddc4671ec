"""What a block drafter gains, with its acceptance scripted to DFlash 2's published rates."""

from collections.abc import Iterator
from itertools import pairwise

from mlx_qnext.bench.draft_shapes import DRAFT_SHAPES, random_drafter
from mlx_qnext.bench.drafting import USELESS, Scripted, Trial, gains
from mlx_qnext.bench.long_context import with_random_context
from mlx_qnext.bench.measure import Figures, Workload, random_prompt
from mlx_qnext.bench.shapes import SHAPES
from mlx_qnext.bench.traffic import bytes_per_round, bytes_per_token
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.engine.draft_policy import FixedLength
from mlx_qnext.engine.loading import LoadedModel, NativePlan, build
from mlx_qnext.errors import QNextError
from mlx_qnext.model.interface import MAX_STEP_TOKENS

# The share of rounds in which at least 1, 2, ... 7 drafts are accepted: 4.23 tokens a round.
SURVIVAL = (0.83, 0.65, 0.51, 0.41, 0.33, 0.27, 0.23)
BLOCK_RATES = tuple(later / earlier for earlier, later in pairwise((1.0, *SURVIVAL)))
_STREAMS = 4


def drafter_for(name: str, workload: Workload) -> str | Source:
    """That of --draft, or else the shape's DFlash 2. A shape that is cut has its taps moved up."""
    if (draft := workload.draft or f"{name}-DFlash2") not in DRAFT_SHAPES:
        if not workload.draft:
            raise QNextError(f"Give {name} a --draft: a drafter, or {', '.join(DRAFT_SHAPES)}.")
        return draft
    settings = DRAFT_SHAPES[draft]
    if workload.layers:
        layers, taps = SHAPES[name]["num_hidden_layers"], settings["target_layer_ids"]
        moved = sorted({tap * workload.layers // layers for tap in taps})
        settings = settings | {"target_layer_ids": moved}
    return random_drafter(settings)


class BlockDrafting:
    """The model is loaded again, since one that taps its layers would not be a fair baseline."""

    def __init__(
        self, plain: LoadedModel, plan: NativePlan, drafting: NativePlan, workload: Workload
    ) -> None:
        self._plain, self._workload = plain, workload
        self._vocab_size, self._count = plain.runner.model.vocab_size, 2 * workload.generated
        # Building uses up a plan, so these are calculated first.
        self._step_bytes = {
            x: bytes_per_token(plan, x) for x in (workload.prompt, workload.context)
        }
        self._round_bytes = {
            context: [bytes_per_round(plan, drafting, context, n) for n in range(MAX_STEP_TOKENS)]
            for context in self._step_bytes
        }
        self.loaded = build(drafting)

    def alone(self) -> Iterator[Figures]:
        prompt = random_prompt(self._workload.prompt, self._vocab_size)
        plain = Trial.of(self._plain, None, [prompt], self._count)
        useless = self._trial([prompt], USELESS)
        yield self._gains("block", plain, block_useless=useless)

    def batch(self) -> Iterator[Figures]:
        prompts = self._workload.stream_prompts(_STREAMS, self._vocab_size)
        yield self._gains("block_batch", Trial.of(self._plain, None, prompts, self._count))

    def long(self) -> Iterator[Figures]:
        """The drafter needs the model's real hidden states, so its side prefills the prompt."""
        prompt = random_prompt(self._workload.context, self._vocab_size)
        plain = Trial(with_random_context(self._plain, prompt).engine, [prompt], self._count)
        yield self._gains("block_long", plain)

    def _trial(
        self, prompts: list[list[int]], rates: tuple[float, ...], policy: FixedLength | None = None
    ) -> Trial:
        return Trial.of(self.loaded, Scripted(self.loaded, rates, policy), prompts, self._count)

    def _gains(self, name: str, plain: Trial, **others: Trial) -> Figures:
        adaptive = self._trial(plain.prompts, BLOCK_RATES)
        fixed = self._trial(plain.prompts, BLOCK_RATES, FixedLength(len(SURVIVAL)))
        plain.warm_up()
        adaptive.warm_up(2)
        for trial in (fixed, *others.values()):
            trial.warm_up(like=adaptive)
        trials = {name: adaptive, f"{name}_fixed": fixed}
        figures = gains(name, plain, trials | others, self._workload.runs)
        if len(plain.prompts) == 1:
            context = len(plain.prompts[0])
            figures |= {f"{key}_bytes": self._traffic(x, context) for key, x in trials.items()}
        return figures

    def _traffic(self, trial: Trial, context: int) -> float:
        """The bytes for each token of a trial's runs, over those of a plain step."""
        step, rounds = self._step_bytes[context], self._round_bytes[context]
        moved = sum(passes * (rounds[n] if n else step) for n, passes in trial.lengths.items())
        return moved / trial.tokens / step
