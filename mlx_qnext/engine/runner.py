"""Runs the model for sequences: a chunk of one prefill, or one decode step for any number of them.

There is one kind of decode step. Each sequence proposes its next token and any drafts, one pass
runs over all the proposals, and each sequence commits the part of its own that the model agrees
with. Plain decoding, a batch and speculation differ only in the sizes.
"""

import time
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.draft_policy import DraftPlan
from mlx_qnext.engine.prefill import caps_for, plan_prefill, release_scratch
from mlx_qnext.engine.sampler import Sampler, Sampling, chunk_logprobs
from mlx_qnext.engine.sequence import Prediction, Sequence, failing
from mlx_qnext.engine.speculation import Drafting, Speculator
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.draft_model import DraftModel
from mlx_qnext.model.interface import ForwardBatch, ForwardOutput, LanguageModel


@dataclass(frozen=True)
class Step:
    """A pass that has been built, and has not yet changed any sequence."""

    sequences: list[Sequence]
    plan: DraftPlan | None
    started: float  # The time from which the draft policy is charged for it.
    batch: ForwardBatch
    output: ForwardOutput
    prediction: Prediction


class ModelRunner:
    def __init__(self, model: LanguageModel, speculator: Speculator | None = None) -> None:
        self.model, self.speculator = model, speculator
        self.sampler = Sampler(model.kernels, model.vocab_size)

    @property
    def draft_model(self) -> DraftModel | None:
        return self.speculator.draft_model if self.speculator else None

    def new_cache(self, capacity: int) -> Any:
        return self.adopt(self.model.new_cache(capacity), capacity)

    def adopt(self, cache: Any, capacity: int = 0) -> Any:
        """The cache with empty entries for the drafter, if it lacks them."""
        return self.speculator.adopt(cache, capacity) if self.speculator else cache

    def prefill(
        self, sequence: Sequence, most: int, most_snapshots: int = 0
    ) -> tuple[list[Any], mx.array | None]:
        """Run the next chunk, of at most `most` tokens.

        Returns the caches at the turn boundaries in it, and the prompt's last hidden state if any.
        """
        tokens = sequence.tokens
        chunk = self._next_chunk(sequence, most, most_snapshots)
        batch = sequence.multimodal and sequence.multimodal.batch(tokens, chunk)
        batch = batch or ForwardBatch(mx.array([tokens[chunk.start : chunk.stop]]))
        cuts = [turn - chunk.start for turn in sequence.turns if turn in chunk[1:]]
        upcoming = tokens[chunk.stop : chunk.stop + min(sequence.chunk, most)]
        batch = replace(batch, cuts=cuts, eager=True, upcoming=upcoming)
        output = self.model.forward(batch, sequence.cache)
        caches = [*output.snapshots, output.cache]
        if self.speculator and self.draft_model:
            for n, piece in enumerate(pairwise([0, *cuts, len(chunk)])):
                cache = self.speculator.continued(caches[n], caches[n - 1]) if n else caches[0]
                seen, states = (x[:, slice(*piece)] for x in (batch.tokens, _for_drafter(output)))
                # A copy, because a slice in a snapshot would keep the whole chunk in memory.
                caches[n] = self.speculator.observe(cache, seen, mx.contiguous(states))
            del seen, states
        sequence.cache = caches[-1]
        if sequence.scores_prompt and not sequence.reply:
            sequence.outputs.prompt_logprobs += chunk_logprobs(
                self.model, output.hidden_states[0], tokens, chunk, sequence.options.top_logprobs
            )
        is_last = chunk.stop == len(tokens)
        hidden_state = mx.contiguous(output.hidden_states[0, -1:]) if is_last else None
        del output  # Unevaluated hidden states would pin the KV buffer.
        mx.eval([cache.arrays() for cache in caches], hidden_state)
        if not is_last:
            release_scratch(len(chunk))
        return caches[:-1], hidden_state

    def start_decoding(self, sequence: Sequence, hidden_state: mx.array) -> None:
        if sequence.sampling is None:
            sequence.sampling = Sampling(sequence.options, self.model.vocab_size)
            if self.speculator:
                sequence.drafters = self.speculator.drafters(sequence.prompt)
        sequence.expect(Prediction(self.sampler, self.model.logits(hidden_state)[None]))
        sequence.in_flight = [None, sequence.next_token()]

    def build(self, sequences: list[Sequence]) -> Step:
        """Draft, and build the pass. If this fails, the sequences can still be run one by one."""
        with mx.config.scoped_update(**self.model.kernels.chip.step_settings):
            started, cache, plan = time.perf_counter(), _gather(sequences), None
            if speculator := self.speculator:
                rows = list(map(_drafting, sequences))
                plan = speculator.plan(rows, cache, not any(x.is_pipelined for x in sequences))
            if speculator and plan:
                for sequence in sequences:  # A step that still read the KV buffers would be copied.
                    sequence.peek()
                started = time.perf_counter()  # That wait was the earlier step's cost.
                tokens, cache = speculator.draft(plan, rows, cache, self.sampler)
            else:
                tokens = _next_tokens(sequences)
            eager = bool(plan) or self.model.reads_tokens  # The GPU has no earlier step to run.
            batch = ForwardBatch(tokens, verify=bool(plan), eager=eager)
            output = self.model.forward(batch, cache)
            prediction = Prediction(self.sampler, self.model.logits(output.hidden_states))
            # With a grammar, each sample must wait until the token before it has advanced that.
            if not all(sequence.grammar for sequence in sequences):
                samplings = [sequence.sampling for sequence in sequences if sequence.sampling]
                samples = self.sampler(samplings, prediction.logits, tokens)
                prediction = replace(prediction, samples=samples)
            return Step(sequences, plan, started, batch, output, prediction)

    def run(self, step: Step) -> None:
        """Submit the pass, and commit each proposal. A plain step is not waited for."""
        with mx.config.scoped_update(**self.model.kernels.chip.step_settings):
            if step.plan:
                self._run_verify(step, step.plan)
            else:
                self._run_plain(step)

    def _next_chunk(self, sequence: Sequence, most: int, most_snapshots: int) -> range:
        """It ends at a turn boundary only if the snapshot there cannot be taken inside the pass."""
        caps = caps_for(self.model, min(sequence.chunk, most), carries_state=True)
        tokens, start = sequence.tokens, sequence.computed
        chunk = plan_prefill(caps, len(tokens), start)[0]
        # An image changes the RoPE delta within a pass.
        is_text = not sequence.multimodal or min(tokens[start : chunk.stop]) >= 0
        turns = [turn for turn in sequence.turns if turn in chunk[1:]]
        inside = most_snapshots if self.model.batches and is_text else 0
        return range(start, min(turns[inside:], default=chunk.stop))

    def _run_plain(self, step: Step) -> None:
        sequences, cache = step.sequences, step.output.cache
        if self.speculator:
            cache = self.speculator.observe(cache, step.batch.tokens, _for_drafter(step.output))
        # Before the pass runs, so that MLX can free the old entries as it goes.
        for row, sequence in enumerate(sequences):
            sequence.batch, sequence.row = cache, row
        _submit(sequences, step.output.midpoint, step.prediction.arrays)
        was_pipelined = all(sequence.is_pipelined for sequence in sequences)
        for row, sequence in enumerate(sequences):
            with failing(sequence):
                sequence.append(sequence.peek())
                sequence.expect(step.prediction, row)
                sequence.is_pipelined = True
        if self.speculator and was_pipelined:  # Otherwise the time includes no wait for the GPU.
            self.speculator.policy.stepped(time.perf_counter() - step.started, len(sequences))

    def _run_verify(self, step: Step, plan: DraftPlan) -> None:
        sequences, output, speculator = step.sequences, step.output, self.speculator
        assert speculator and output.commit and output.fold
        prediction, lengths = step.prediction, [x[1] if x else 0 for x in plan.choices]
        agreed = folded = None
        if prediction.samples and not any(sequence.grammar for sequence in sequences):
            agreed = speculator.agreed(step.batch.tokens, prediction.samples.tokens, lengths)
        _submit(sequences, None, [*prediction.arrays, *([] if agreed is None else [agreed])])
        if agreed is not None:  # Built while the GPU verifies. Only a stop can make it useless.
            mx.async_eval(folded := output.fold(agreed))
        limits: Any = None if agreed is None else agreed.tolist()
        proposals: Any = step.batch.tokens.tolist()
        counts = [1] * len(sequences)
        for row, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
            with failing(sequence):
                sequence.outputs.draft_tokens += length
                drafts = proposals[row][1 : limits[row] if limits else 1 + length]
                counts[row] = _accept(sequence, drafts, prediction, row, bool(limits))
        mx.eval(prediction.arrays)  # With a grammar and no drafts, nothing has waited yet.
        cache = output.commit(counts, folded if counts == limits else None)
        cache = speculator.observe(cache, step.batch.tokens, _for_drafter(output), counts)
        for row, sequence in enumerate(sequences):
            sequence.batch, sequence.row, sequence.is_pipelined = cache, row, False
        if not any(sequence.is_complete or sequence.ended for sequence in sequences):
            accepted = [count - 1 for count in counts]
            speculator.policy.verified(plan, accepted, time.perf_counter() - step.started)


def _accept(
    sequence: Sequence, drafts: list[int], prediction: Prediction, row: int, are_right: bool
) -> int:
    """Add the sequence's next token and its accepted drafts to the reply. Returns how many."""
    sequence.append(sequence.peek())
    for index, draft in enumerate([*drafts, None]):
        sequence.expect(prediction, row, index)
        if draft is None or sequence.is_complete or sequence.is_forced:
            break
        if not (are_right or draft == sequence.peek()):
            break
        sequence.outputs.accepted_tokens += 1
        sequence.append(draft)
    return index + 1


def _drafting(sequence: Sequence) -> Drafting:
    assert sequence.sampling
    # Two tokens of the reply are already spoken for: this one, and the one after the drafts.
    most = 0 if sequence.is_forced else int(min(sequence.max_drafts, sequence.left - 2))
    return Drafting(sequence.drafters, most, sequence.peek, sequence.sampling)


def _for_drafter(output: ForwardOutput) -> mx.array:
    return output.hidden_states if output.tapped is None else output.tapped


def _gather(sequences: list[Sequence]) -> Any:
    """The sequences' caches as the rows of one. Rows that are already together are not copied."""
    parts = []
    for _, run in groupby(enumerate(sequences), lambda x: (id(x[1].batch), x[1].row - x[0])):
        (_, first), *others = run
        start, stop = first.row, first.row + 1 + len(others)
        is_whole = stop - start == len(first.batch.lengths)
        parts.append(first.batch if is_whole else first.batch.select(start, stop))
    return parts[0] if len(parts) == 1 else ModelCache.join(parts)


def _next_tokens(sequences: list[Sequence]) -> mx.array:
    """[B, 1]. While a batch stays as it is, that is the last step's samples as they are."""
    places = [sequence.next_place() for sequence in sequences]
    tokens = places[0][0]
    is_same = all(x is tokens and row == n for n, (x, row, _) in enumerate(places))
    if is_same and tokens.shape == (len(places), 1):
        return tokens
    return mx.concatenate([sequence.next_token() for sequence in sequences])


def _submit(sequences: list[Sequence], midpoint: Any, results: list[mx.array]) -> None:
    """Submit a step's two halves, each as soon as the same half of the step before is done.

    So the GPU always has work waiting, and no KV buffer is written while an earlier step still
    reads it, which would make MLX copy the buffer.
    """
    for half, later in enumerate((midpoint, results)):
        mx.eval([sequence.in_flight[half] for sequence in sequences])
        for sequence in sequences:
            sequence.in_flight[half] = later
        mx.async_eval(later)
