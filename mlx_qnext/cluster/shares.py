"""Divides a checkpoint's weights among the ranks, without reading them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import mlx.core as mx

from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.stored import Stored, held
from mlx_qnext.checkpoint.weights import TOKEN_TABLES, Weight
from mlx_qnext.errors import QNextError
from mlx_qnext.model.config import AttentionConfig, DeltaNetConfig, MlpConfig, MoeConfig
from mlx_qnext.model.lora import Lora

_REMEDY = "Use another number of ranks, or the pipeline split."


@dataclass(frozen=True)
class Share:
    checkpoint: Checkpoint  # With only this rank's weights, and a config that fits them.
    layers: range  # Their numbers in the whole model.


def pipeline_share(whole: Checkpoint, rank: int, budgets: Sequence[float]) -> Share:
    """Consecutive layers, in proportion to the rank's memory. This consumes `whole`."""
    config, sizes = whole.config, whole.weights.sizes()
    count, ranks = len(config.layers), len(budgets)
    if count < ranks:
        raise QNextError(f"{count} layers are too few for {ranks} ranks. Use fewer ranks.")
    owners = {name: int(name.split(".")[1]) for name in sizes if name.startswith("layers.")}
    layers = (sum(sizes[name] for name in owners if owners[name] == n) for n in range(count))
    before = list(accumulate(layers, initial=sum(sizes.get(name, 0) for name in TOKEN_TABLES)))
    edges = [0]
    for done, budget in enumerate(accumulate(budgets[:-1]), start=1):
        wanted = before[-1] * budget / (sum(budgets) or 1)
        possible = range(edges[-1] + 1, count - (ranks - done) + 1)
        edges.append(min((abs(before[edge] - wanted), edge) for edge in possible)[1])
    mine = range(*[*edges, count][rank : rank + 2])
    for name in sizes:
        if (owners[name] not in mine) if name in owners else (rank and name in TOKEN_TABLES):
            whole.weights.pop(name)
    config = replace(config, layers=config.layers[mine.start : mine.stop])
    return Share(replace(whole, config=config), mine)


def tensor_share(whole: Checkpoint, rank: int, ranks: int) -> Share:
    """A part of every layer's heads, experts and MLP width. This consumes `whole`."""
    cuts, config, weights = _Cuts(rank, ranks), whole.config, whole.weights
    layers = (replace(x, mixer=cuts.mixer(x.mixer), mlp=cuts.mlp(x.mlp)) for x in config.layers)
    config = replace(config, layers=tuple(layers))
    for name, weight in list(weights.items()):
        module = name.removesuffix(".weight").removesuffix(".bias")
        *_, parent, part = ["", *module.split(".")]
        height = weight.parts[0].shape[0]
        # The ranks' outputs are summed, so only rank 0 adds a bias to its own.
        if rank and (name in TOKEN_TABLES or name.endswith(("o_proj.bias", "down_proj.bias"))):
            weights.pop(name)
        elif parent == "switch_mlp" or part in ("gate_proj", "up_proj"):
            weights[name] = _rows(weight, [cuts.part(height, "rows")])
        elif part in ("o_proj", "out_proj", "down_proj") and name.endswith(".weight"):
            weights[name] = _columns(name, weight, rank, ranks)
        elif parent in ("self_attn", "linear_attn") and (runs := cuts.rows.get(part)):
            weights[name] = _rows(weight, runs)
    return Share(replace(whole, config=config), range(len(config.layers)))


class _Cuts:
    """Shrinks layer configs to one rank's part, and notes its `rows` of each mixer tensor."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.rows: dict[str, list[range]] = {}

    def mixer(self, mixer: AttentionConfig | DeltaNetConfig) -> AttentionConfig | DeltaNetConfig:
        if isinstance(mixer, DeltaNetConfig):
            return self._delta_net(mixer)
        heads = mixer.heads
        queries = self.part(heads.query_heads, "attention heads")
        kv = self._shared(heads.kv_heads, "KV heads")
        self.rows["q_proj"] = [_of(queries, (1 + heads.gated) * heads.dim)]
        self.rows["k_proj"] = self.rows["v_proj"] = [_of(kv, heads.dim)]
        return replace(mixer, heads=replace(heads, query_heads=len(queries), kv_heads=len(kv)))

    def _delta_net(self, mixer: DeltaNetConfig) -> DeltaNetConfig:
        delta = mixer.heads
        values = self.part(delta.value_heads, "GatedDeltaNet value heads")
        keys = self._shared(delta.key_heads, "GatedDeltaNet key heads")
        dk, dv, group = delta.key_dim, delta.value_dim, delta.value_heads // delta.key_heads
        qkv = [_of(keys, dk), _of(keys, dk, delta.keys), _of(values, dv, 2 * delta.keys)]
        qkvz, ba = [], []  # Qwen3-Next keeps each key head's rows together.
        for key in keys:
            own = range(max(values.start - key * group, 0), min(values.stop - key * group, group))
            first = key * 2 * (dk + group * dv) + 2 * dk
            qkvz += [range(first - 2 * dk, first), _of(own, dv, first)]
            qkvz += [_of(own, dv, first + group * dv)]
            ba += [_of(own, 1, 2 * key * group), _of(own, 1, (2 * key + 1) * group)]
        self.rows |= {"in_proj_qkv": qkv, "conv1d": qkv, "in_proj_z": [_of(values, dv)]}
        self.rows |= {part: [values] for part in ("in_proj_b", "in_proj_a", "A_log", "dt_bias")}
        self.rows |= {"in_proj_qkvz": qkvz, "in_proj_ba": ba}
        return replace(mixer, heads=replace(delta, key_heads=len(keys), value_heads=len(values)))

    def part(self, count: int, what: str) -> range:
        if count % self._ranks:
            raise QNextError(
                f"{self._ranks} ranks do not divide the model's {count} {what}. {_REMEDY}"
            )
        return _of(range(self._rank, self._rank + 1), count // self._ranks)

    def _shared(self, count: int, what: str) -> range:
        """Like `part`, but with more ranks than heads each head is replicated on several ranks."""
        first = self._rank * count // self._ranks
        return self.part(count, what) if self._ranks % count else range(first, first + 1)

    def mlp(self, mlp: MlpConfig | MoeConfig) -> MlpConfig | MoeConfig:
        if isinstance(mlp, MlpConfig):
            return replace(mlp, width=len(self.part(mlp.width, "MLP features")))
        self.part(mlp.routing.experts, "experts")
        return replace(mlp, shared=MlpConfig(len(self.part(mlp.shared.width, "shared features"))))


def _of(heads: range, width: int, first: int = 0) -> range:
    return range(first + heads.start * width, first + heads.stop * width)


def _rows(weight: Weight, runs: list[range]) -> Weight:
    """The weight with only these runs of its first axis."""

    def cut(part: Stored) -> Stored:
        shape, each = (sum(map(len, runs)), *part.shape[1:]), math.prod(part.shape[1:-1])

        def build() -> mx.array:
            if len(shape) == 1:
                return mx.concatenate([part.array[run.start : run.stop] for run in runs])
            blocks = [part.rows(run.start * each, run.stop * each) for run in runs]
            return mx.concatenate(blocks).reshape(shape)

        return Stored(shape, part.dtype, build, lambda start, stop: held(build()).rows(start, stop))

    pair = weight.lora and weight.lora.take_rows(mx.array([n for x in runs for n in x]))
    return Weight(tuple(map(cut, weight.parts)), weight.quant, pair)


def _columns(name: str, weight: Weight, rank: int, ranks: int) -> Weight:
    """This rank's columns. A matrix is stored row by row, so the whole of it must be read."""
    if weight.quant and (groups := weight.parts[1].shape[-1]) % ranks:
        raise QNextError(
            f"{ranks} ranks do not divide the {groups} quantization groups in a row of {name}. "
            f"{_REMEDY} Converting with a smaller --group-size may also do."
        )

    def own(array: mx.array) -> mx.array:
        return mx.contiguous(mx.split(array, ranks, axis=-1)[rank])

    def cut(part: Stored) -> Stored:
        def rows(start: int, stop: int) -> mx.array:
            return own(part.rows(start, stop))

        shape = (part.height, part.shape[-1] // ranks)
        return Stored(shape, part.dtype, lambda: rows(0, part.height), rows)

    pair = weight.lora and Lora(own(weight.lora.down), weight.lora.up)
    count = len(weight.parts) - weight.has_global_scale  # A row's factor serves all its columns.
    return Weight((*map(cut, weight.parts[:count]), *weight.parts[count:]), weight.quant, pair)
