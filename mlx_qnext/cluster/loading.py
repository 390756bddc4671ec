"""`load_split`: the ranks agree on a model, each reads its share, and rank 0 gets the engine."""

import hashlib
import json
import math
import warnings
from collections.abc import Hashable
from dataclasses import astuple, dataclass, replace
from typing import Any, NoReturn

import mlx.core as mx

from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.cluster.driver import Driver, SplitModel
from mlx_qnext.cluster.link import Link
from mlx_qnext.cluster.ranks import Rank, build_stack
from mlx_qnext.cluster.shares import pipeline_share, tensor_share
from mlx_qnext.engine import sessions
from mlx_qnext.engine.engine import DirectEngine, Messages
from mlx_qnext.engine.footprint import Footprint
from mlx_qnext.engine.loading import MlxLmPlan, assemble, open_model, settle_memory
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import ModelOptions, PathLike, option, with_keywords_of
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.sessions import Session, SessionWarning
from mlx_qnext.errors import QNextError
from mlx_qnext.version import __version__


@dataclass(frozen=True, kw_only=True)
class SplitOptions(ModelOptions):
    timeout: float = option(300, float, "", 1, math.inf)


class SplitEngine(DirectEngine):
    """Rank 0's engine. Its sessions hold only messages, as the cache is spread over the ranks."""

    def _shut_down(self) -> None:
        """Closing also lets the other ranks return from `load_split`."""
        if not self.scheduler.is_closed and isinstance(self.model, SplitModel):
            self.model.driver.close()
        super()._shut_down()

    def save_session(self, path: PathLike, messages: Messages, **options: Any) -> None:
        file, _ = sessions.session_files(path)
        sessions.require_replaceable(file)
        sessions.write_session(file, self.session(messages, options))

    def load_session(self, path: PathLike) -> Session:
        session, notice = sessions.read_session(path)
        if notice:
            warnings.warn(notice, SessionWarning, stacklevel=2)
        return session

    def save_sequence(self, path: PathLike, sequence_id: Hashable) -> NoReturn:
        SplitModel.export_caches(())

    def load_sequence(self, path: PathLike, sequence_id: Hashable) -> NoReturn:
        SplitModel.import_caches(None)


@with_keywords_of(SplitOptions)
def load_split(model: PathLike, split: str, **options: Any) -> SplitEngine | None:
    """Call it on every rank of an `mlx.launch` job, with "pipeline" or "tensor".

    Rank 0 gets the engine. The others work for it until it is closed, and then get None. The
    options are those of `load`, and `memory` is each rank's own. A rank that loses another, or
    hears nothing for `timeout` seconds, prints an error and ends its process.
    """
    if options.pop("draft", None) not in (None, "off"):
        raise QNextError("A split model does not speculate. Leave out draft.")
    link, is_pipeline = Link(), split == "pipeline"
    with link.together():
        if split not in ("pipeline", "tensor"):
            raise QNextError(f"split must be 'pipeline' or 'tensor', not {split!r}.")
        plan = open_model(model, chosen := SplitOptions(**options))
        if isinstance(plan, MlxLmPlan):
            raise QNextError(f"{plan.reason}, so this model cannot be split. Leave out the split.")
        terms = {
            "version of mlx-qnext": __version__,
            "split": split,
            "checkpoint or adapter": _fingerprint(plan.source.settings, plan.checkpoint.weights),
            "dtype": str(plan.dtype),
            "kv_bits": chosen.kv_bits,
            "kernels": chosen.kernels,
        }
    _require_same(link.exchange(terms))
    budgets = link.exchange(plan.memory.budget)
    with link.together():
        if is_pipeline:
            share = pipeline_share(plan.checkpoint, link.rank, budgets)
        else:
            share = tensor_share(plan.checkpoint, link.rank, link.size)
        plan = replace(plan, checkpoint=share.checkpoint).estimated()
        hint = f" Those sizes are for the share of rank {link.rank}, so more ranks may do."
        plan.memory.require_loadable(0, hint)
    memory = _tightest(plan.memory, link)
    with link.together():
        builder = plan.builder()
        stack = build_stack(share, builder, link, is_pipeline)
        rank = Rank(link, stack, is_pipeline, share.checkpoint.config, plan.dtype)
        if link.rank == 0:
            embeddings = share.checkpoint.architecture.build_embeddings(builder)
            network = SplitModel(rank, Driver(rank, memory.footprint, chosen.timeout), *embeddings)
            loaded = assemble(replace(plan, memory=memory), ModelRunner(network))
    if link.rank:
        settle_memory(chosen)
        rank.follow(chosen.timeout)
        return None
    network.driver.start()
    return SplitEngine(loaded)


def _fingerprint(settings: dict[str, Any], weights: Weights) -> str:
    """A digest of the config, the adapter and each tensor's first row. No rank reads it all."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for weight in weights.values():
        factors = weight.lora.arrays if weight.lora else ()
        for array in (*(part.rows(0, 1) for part in weight.parts), *factors):
            digest.update(bytes(array.flatten().view(mx.uint8)))
    return digest.hexdigest()


def _require_same(every: list[dict[str, Any]]) -> None:
    for rank, terms in enumerate(every):
        for name in terms:
            if terms[name] != every[0].get(name):
                raise QNextError(
                    f"Ranks 0 and {rank} differ in their {name}. "
                    "Give every machine the same mlx-qnext, files and options."
                )


def _tightest(plan: MemoryPlan, link: Link) -> MemoryPlan:
    """A plan that fits every rank: the least room beside the weights, and the largest needs."""
    every = link.exchange([plan.budget, astuple(plan.footprint)])
    ranks = [(budget, Footprint(*needs)) for budget, needs in every]
    budget, tight = min(ranks, key=lambda rank: rank[0] - rank[1].weights)
    most = Footprint(*map(max, zip(*(needs for _, needs in every), strict=True)))
    return replace(plan, budget=budget, footprint=replace(most, weights=tight.weights))
