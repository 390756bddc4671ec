"""Judges whether a checkpoint is read correctly, for `doctor --verify`.

Comparing our graph with mlx-lm's finds a fault in one of them. A fault in the checkpoint misleads
both alike, so the perplexity, the matrices' sizes and the norms are also judged by themselves.
Only one copy of the model is in memory at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_qnext.bench.quality import predictions
from mlx_qnext.checkpoint.mlx_lm_fallback import lazy_model
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.weights import Weight
from mlx_qnext.conversion.calibration import require_in_vocabulary
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import MlxLmPlan, NativePlan, build, plan_load
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.errors import NotANumberError, QNextError, first_line
from mlx_qnext.model.interface import LanguageModel
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.tokenizer import Tokenizer

MAX_PERPLEXITY, MAX_KL, MIN_ACCEPTANCE = 100, 0.1, 0.2
MAX_SPREAD = 1.0  # Trained matrices are far below this, and codes without their scales far above.

# Model-written, plain enough for the smallest model to predict well.
TEXT = (
    "The Earth goes around the Sun once a year, and it turns on its own axis once a day. When our "
    "side of the planet faces the Sun, it is day, and when it faces away, it is night. Because the "
    "axis is tilted, each half of the planet gets more light in one part of the year than in the "
    "other, and this is the reason that we have four seasons: spring, summer, autumn and winter. "
    "In summer the days are long and warm, and in winter they are short and cold. The Moon goes "
    "around the Earth about once a month. It makes no light of its own, but reflects the light of "
    "the Sun."
)
_QUESTION = "Explain in a few sentences why it rains."
# A toy such as `demo` knows no English, and is judged on a task that it was taught.
_TOY_VOCABULARY = 4096
_TOY_TASK, _TOY_ANSWER = "Repeat: the red cat", "You said: the red cat"
_TOY_QUESTION = "What are you?"
_DRAFT_LENGTH, _REPLY_TOKENS, _FEWEST_DRAFTS = 2, 48, 8
_SAMPLED_ROWS = 8
_AS_WELL = 0.5  # Nats. Lowering a sound model's norms adds many times this to its loss.


@dataclass(frozen=True)
class Finding:
    label: str
    text: str
    fault: str | None = None  # What is wrong, in a sentence or two.
    remedy: str = "Download the model again, or convert it from its original release."


@dataclass(frozen=True)
class _Probe:
    tokens: list[int]
    given: int  # So many of them do not count in the loss.
    question: str

    def predicted_by(self, model: LanguageModel) -> np.ndarray:
        """Log-probabilities [tokens - 1, vocab], which outlive the model."""
        require_in_vocabulary([max(self.tokens)], model.vocab_size)
        chunks = [np.array(logprobs) for _, logprobs in predictions(model, self.tokens)]
        return np.concatenate(chunks)

    def loss(self, logprobs: np.ndarray) -> float:
        """The mean, in nats. It is infinite if the model's output is not a number."""
        targets = self.tokens[self.given :]
        loss = -float(logprobs[self.given - 1 + np.arange(len(targets)), targets].mean())
        return math.inf if math.isnan(loss) else loss


def verify(source: Source, options: LoadOptions) -> Iterator[Finding]:
    """Yields each finding as soon as it is known. The model passes if none has a fault."""
    probe = _probe(source)
    if isinstance(plan := plan_load(source, options), MlxLmPlan):
        yield _perplexity(probe, probe.predicted_by(plan.model))
        yield Finding("mlx-lm", "not compared, because it is mlx-lm that runs this model")
        return
    yield _scales(plan)
    their_type, has_drafter = _type_for_mlx_lm(plan), bool(plan.mtp or plan.drafter)
    # The adaptive policy might not draft at all.
    plan = replace(plan, options=replace(options, speculate=_DRAFT_LENGTH))
    with DirectEngine(build(plan)) as engine:
        ours = probe.predicted_by(engine.model)
        yield _perplexity(probe, ours)
        if has_drafter:
            yield _acceptance(engine, probe)
        else:
            yield Finding("drafter", f"none measured, because {plan.no_mtp or 'it has none'}")
    if any(spec.zero_centred for spec in plan.checkpoint.weights.table.values()):
        yield _norms(source, options, probe, probe.loss(ours))
    if plan.checkpoint.config.streams:
        yield Finding("mlx-lm", "not compared, because it does not have this architecture")
    elif plan.offload:
        yield Finding("mlx-lm", "not compared, because it needs the whole model in memory")
    else:
        yield _comparison(source, their_type, probe, ours)


def _probe(source: Source) -> _Probe:
    tokenizer = Tokenizer.from_folder(source.folder)
    if tokenizer.size >= _TOY_VOCABULARY:
        return _Probe(tokenizer.encode_prompt(TEXT), 1, _QUESTION)
    template = ChatTemplate.from_folder(source.folder, tokenizer)
    prompt = template.encode([{"role": "user", "content": _TOY_TASK}], thinking=False).tokens
    return _Probe(prompt + tokenizer.encode(_TOY_ANSWER), len(prompt), _TOY_QUESTION)


def _scales(plan: NativePlan) -> Finding:
    groups = {"": plan.checkpoint.weights} | ({"mtp.": plan.mtp} if plan.mtp else {})
    spreads = {
        prefix + name: _spread(weight)
        for prefix, weights in groups.items()
        for name, weight in weights.items()
        if weights.table[name].quantizable
    }
    if odd := [name for name, spread in spreads.items() if not _is_plausible(spread)]:
        fault = (
            f"The weights of {odd[0]} have a spread of {spreads[odd[0]]:.3g}, which no trained "
            "matrix has, so its quantization scales were probably lost."
        )
        return Finding("scales", f"{len(odd)} of {len(spreads)} matrices are implausible", fault)
    return Finding("scales", f"all {len(spreads)} matrices have weights of a plausible size")


def _is_plausible(spread: float | None) -> bool:
    return spread is None or 0 < spread < MAX_SPREAD


def _spread(weight: Weight) -> float | None:
    """The standard deviation of a few rows, or None if they are zeros, as unused ones may be.

    It is taken from neighbours' differences, so that it shows a group's scale without its offset.
    """
    height = weight.parts[0].height
    starts = {0, height // 2, max(height - _SAMPLED_ROWS, 0)}
    blocks = [weight.rows(n, min(n + _SAMPLED_ROWS, height)).dense() for n in starts]
    rows = mx.concatenate(blocks).astype(mx.float32)
    spread = math.sqrt(float(mx.square(rows[:, 1::2] - rows[:, :-1:2]).mean()) / 2)
    return spread if rows.any() else None


def _perplexity(probe: _Probe, logprobs: np.ndarray) -> Finding:
    loss, fault = probe.loss(logprobs), None
    if loss == math.inf:
        fault = "The model's output is not a number: its weights are damaged, or float16 overflows."
    elif loss > math.log(MAX_PERPLEXITY):
        fault = f"The model cannot predict plain text: its perplexity is over {MAX_PERPLEXITY}."
    return Finding(
        "perplexity", f"{_shown(loss)}, on {len(probe.tokens) - probe.given} tokens", fault
    )


def _acceptance(engine: DirectEngine, probe: _Probe) -> Finding:
    assert engine.speculator
    engine.speculator.uses_lookup = False  # In a reply that repeats itself, it would hide a fault.
    asked = [{"role": "user", "content": probe.question}]
    try:
        usage = engine.chat(asked, temperature=0, max_tokens=_REPLY_TOKENS).usage
    except NotANumberError as error:
        return Finding("drafter", "none measured, because the reply failed", str(error))
    except QNextError as error:  # A base model has no chat template, for example.
        return Finding("drafter", f"none measured. {error}")
    accepted, drafted, fault = usage.accepted_tokens, usage.draft_tokens, None
    if drafted >= _FEWEST_DRAFTS and accepted < MIN_ACCEPTANCE * drafted:
        fault = "Hardly any draft is accepted, so the drafter is damaged or is another model's."
    share = f" ({accepted / drafted:.0%})" if drafted else ""
    remedy = "Name this model's own with --mtp or --draft, or run it with --no-speculate."
    return Finding("drafter", f"{accepted} of {drafted} drafts accepted{share}", fault, remedy)


def _norms(source: Source, options: LoadOptions, probe: _Probe, loss: float) -> Finding:
    """Taking one from the gains ruins a sound model, and repairs one whose offset was doubled."""
    plan = plan_load(source, LoadOptions(dtype=options.dtype, speculate=False))
    assert isinstance(plan, NativePlan)
    weights = plan.checkpoint.weights
    for name in (name for name, spec in weights.table.items() if spec.zero_centred):
        weights[name] = Weight((weights[name].parts[0].mapped(lambda x: x.astype(mx.float32) - 1),))
    with DirectEngine(build(plan)) as engine:
        lowered = probe.loss(probe.predicted_by(engine.model))
    fault = "Lowering the norms by one does not harm the model, so their offset was doubled."
    is_repaired = lowered < min(loss + _AS_WELL, math.log(MAX_PERPLEXITY))
    text = f"perplexity {_shown(lowered)} with every gain lowered by one, which should ruin it"
    return Finding("norms", text, fault if is_repaired else None)


def _type_for_mlx_lm(plan: NativePlan) -> mx.Dtype | None:
    """The widest type that our graph uses, or None if that is the checkpoint's own."""
    weights = plan.checkpoint.weights
    widest = max((x.running_type(plan.dtype) for x in weights.values()), key=lambda x: x.size)
    return None if widest == weights.dtype else widest


def _comparison(source: Source, dtype: mx.Dtype | None, probe: _Probe, ours: np.ndarray) -> Finding:
    try:
        theirs = probe.predicted_by(lazy_model(source.folder, source.settings, dtype, None)[0])
    except (QNextError, ValueError) as error:
        return Finding("mlx-lm", f"not compared. {first_line(error)}.")
    finally:
        mx.clear_cache()
    if theirs.shape != ours.shape:
        return Finding("mlx-lm", "not compared, because it finds another size of vocabulary")
    with np.errstate(invalid="ignore"):
        terms = np.where(theirs == -np.inf, 0, np.exp(theirs) * (theirs - ours))
    kl, loss, fault = float(np.maximum(terms.sum(axis=-1).mean(), 0)), probe.loss(theirs), None
    if not kl <= MAX_KL and min(loss, probe.loss(ours)) < math.inf:
        worse = "mlx-lm's" if loss > probe.loss(ours) else "ours"
        fault = f"The two graphs read this checkpoint differently, and {worse} predicts worse."
    return Finding("mlx-lm", f"perplexity {_shown(loss)}, and a KL of {kl:.5f} from ours", fault)


def _shown(loss: float) -> str:
    return f"{math.exp(loss):,.2f}" if loss < math.log(1e9) else "beyond measure"
