"""What speculation costs and gains, with the MTP head running and its acceptance scripted."""

import random
import time
from collections.abc import Callable, Sequence
from statistics import median

import mlx.core as mx

from mlx_qnext.bench.measure import Figures, Workload, random_prompt
from mlx_qnext.engine.decoding import step
from mlx_qnext.engine.depth import DepthPolicy
from mlx_qnext.engine.drafters import Drafter, HeadDrafter
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import Options
from mlx_qnext.engine.runs import Run
from mlx_qnext.engine.snapshots import Snapshots
from mlx_qnext.engine.speculation import Speculator
from mlx_qnext.model.hybrid import HybridModel
from mlx_qnext.model.mtp import MtpHead
from mlx_qnext.model.state import HybridState

ACCEPTANCE = 0.7


class Scripted(Speculator):
    """Accepts each draft by chance, since with random weights or text none would be right."""

    def __init__(self, model: HybridModel, acceptance: float) -> None:
        super().__init__(model, DepthPolicy())
        self._acceptance, self._random = acceptance, random.Random(0)
        self.accepted = self.tried = 0

    def drafters(self, prompt: Sequence[int]) -> list[Drafter]:
        return [HeadDrafter(self.model)]

    def agreed(self, drafts: Sequence[int], drawn: Sequence[int]) -> int:
        misses = (n for n in range(len(drafts)) if self._random.random() >= self._acceptance)
        count = next(misses, len(drafts))
        self.accepted, self.tried = self.accepted + count, self.tried + min(count + 1, len(drafts))
        return count


def drafting(model: HybridModel, head: MtpHead, memory: MemoryPlan, workload: Workload) -> Figures:
    """Plain decoding, with no head, takes turns with the others, since a host's speed drifts."""
    prompt = random_prompt(workload.prompt, model.vocab_size)
    hopeful, useless = Scripted(model, ACCEPTANCE), Scripted(model, 0)
    plain_snapshots, head_snapshots = Snapshots(), Snapshots()

    def speed(speculator: Speculator | None) -> float:
        model.mtp = head if speculator else None
        snapshots = head_snapshots if speculator else plain_snapshots
        options = Options(max_tokens=2 * workload.generated, temperature=0)
        tokens = Run(model, memory, snapshots, prompt, options, speculator=speculator).tokens()
        times = [time.perf_counter() for _ in tokens]
        return (len(times) - 2) / (times[-2] - times[0])

    for learning in (hopeful, hopeful, useless):
        speed(learning)
    hopeful.accepted = hopeful.tried = 0
    runs = [(speed(hopeful), speed(useless), speed(None)) for _ in range(workload.runs)]
    drafted, wasted, plain = map(median, zip(*runs, strict=True))
    (start,) = (snapshot.state for snapshot in plain_snapshots if snapshot.length == len(prompt))
    token, block = mx.array(1), mx.array([[1, 2, 3, 4]])
    assert isinstance(start, HybridState)
    # A block is submitted while it is built, so a plain step may be too.
    stepped, one, four = _seconds(
        lambda: step(model, token, start)[0],
        lambda: model.logits(model.verify(block[:, :1], start)[0]),
        lambda: model.logits(model.verify(block, start)[0]),
    )
    return {
        "verify_cost": four / min(stepped, one),
        "draft_plain": plain,
        "draft_gain": drafted / plain,
        "draft_acceptance": hopeful.accepted / max(hopeful.tried, 1),
        "useless_gain": wasted / plain,
    }


def _seconds(*passes: Callable[[], mx.array]) -> list[float]:
    """Each one's median, from building it to its result. They take turns."""

    def once(work: Callable[[], mx.array]) -> float:
        mx.synchronize()
        started = time.perf_counter()
        mx.eval(work())
        return time.perf_counter() - started

    rounds = [[once(work) for work in passes] for _ in range(12)]
    return [median(times) for times in zip(*rounds, strict=True)]
