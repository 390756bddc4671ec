"""Turns checked weights into the matrices and vectors of a graph, a layer at a time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.matmul import QuantizedMatmul
from mlx_qnext.model.config import ModelConfig
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import Experts
from mlx_qnext.model.ngram import Rows
from mlx_qnext.model.stack import Stage


@dataclass
class Builder:
    """Consumes `weights`, and adds each tensor to `identity`.

    `open_table` gives the reader of a tensor that stays on disk.
    Offloading and tensor parallelism change the graph through two hooks: `make_experts` builds the
    routed experts under a name, and the stages `after_block` follow every mixer and MLP.
    """

    config: ModelConfig
    weights: Weights
    identity: Identity
    kernels: Kernels
    dtype: mx.Dtype
    kv_bits: int | None = None
    make_experts: Callable[["Builder", str, Projection], Experts] | None = None
    open_table: Callable[["Builder", str], Rows] | None = None
    after_block: Sequence[Stage] = ()
    cache_prefix: str = ""  # Keeps a drafter's cache entries apart from the model's.
    taps: Collection[int] = ()  # The layers whose outputs a drafter reads.
    pending: list[mx.array] = field(default_factory=list)  # Arrays for `finish` to evaluate.

    def __post_init__(self) -> None:
        self.matmul = QuantizedMatmul(self.kernels)

    def read(self, prefix: str) -> None:
        """Finish what is built so far, and read the tensors under `prefix` from disk.

        Reading is a step of its own, because macOS ends GPU work that waits long for a disk.
        """
        self.finish()
        mx.eval(self.weights.arrays(prefix))

    def finish(self) -> None:
        mx.eval(self.pending)
        self.pending.clear()

    def take(self, name: str) -> Linear:
        stored = self.weights.pop(name).whole()
        self.pending += self.identity.add(name, stored.arrays)
        if stored.lora:
            self.pending += self.identity.add(f"{name} adapter", stored.lora.arrays)
        return stored

    def vector(self, name: str, dtype: mx.Dtype = mx.float32) -> mx.array:
        vector = self.take(name).dense().astype(dtype)
        self.pending.append(vector)
        return vector

    def matrix(self, name: str) -> Linear:
        """A module's matrix and bias in the model's type, unevaluated, for `merge`."""
        dtype = self.weights[f"{name}.weight"].running_type(self.dtype)
        stored = self.take(f"{name}.weight")
        arrays = tuple(
            x.astype(dtype) if mx.issubdtype(x.dtype, mx.floating) else x for x in stored.arrays
        )
        has_bias = f"{name}.bias" in self.weights
        bias = self.take(f"{name}.bias").dense().astype(dtype) if has_bias else None
        return Linear(arrays, stored.quant, bias, self.matmul, stored.lora)

    def merge(self, linears: list[Linear]) -> Projection:
        projection = Projection.merge(linears)
        for part in projection.parts:
            self.pending += part.arrays if part.bias is None else (*part.arrays, part.bias)
            self.pending += part.lora.arrays if part.lora else ()
            if part.quant:
                self.matmul.expect(part.arrays, part.quant)
        return projection

    def linear(self, name: str) -> Linear:
        return self.merge([self.matrix(name)]).parts[0]
