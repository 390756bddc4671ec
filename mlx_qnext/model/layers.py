"""The residual path: layers, and the spans of them that one decode step compiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.pointwise import ADD_NORM
from mlx_qnext.model.attention import Attention
from mlx_qnext.model.delta_net import GatedDeltaNet
from mlx_qnext.model.pacing import Pacer
from mlx_qnext.model.state import DeltaState

Mixer = TypeVar("Mixer", Attention, GatedDeltaNet)


@dataclass(frozen=True)
class AddNorm:
    """Adds a block's output to the residual, and norms the sum for the next block."""

    kernels: Kernels
    gain: mx.array
    eps: float

    def __call__(self, residual: mx.array, update: mx.array) -> Sequence[mx.array]:
        return self.kernels.run(ADD_NORM, residual, update, self.gain, self.eps)


@dataclass(frozen=True)
class Layer(Generic[Mixer]):
    mixer_norm: AddNorm
    mixer: Mixer
    mlp_norm: AddNorm
    mlp: Callable[[mx.array], mx.array]
    traceable: ClassVar[bool] = True  # It evaluates nothing, so its whole span can be compiled.

    def recur(
        self, residual: mx.array, update: mx.array, state: DeltaState, stepwise: bool
    ) -> tuple[mx.array, mx.array, DeltaState]:
        """-> the residual, the recurrent mixer's output, and its next state."""
        mixer: Any = self.mixer
        added: Sequence[mx.array] = self.mixer_norm(residual, update)
        mixed, after = mixer(added[1], state, stepwise)
        return added[0], mixed, after

    def feed_forward(self, residual: mx.array, mixed: mx.array) -> tuple[mx.array, mx.array]:
        """-> the residual, and the MLP's output that is still to be added to it."""
        residual, x = self.mlp_norm(residual, mixed)
        return residual, self.mlp(x)


@dataclass(frozen=True)
class Span:
    """All the work from one read of a KV cache to the next.

    None of its shapes depends on the context's length, so one trace serves every decode step.
    """

    opening: Layer[Attention] | None  # The layer whose attention has just run.
    recurrent: tuple[Layer[GatedDeltaNet], ...]
    closing: Layer[Attention] | AddNorm  # The layer whose attention is next, or the final norm.

    def __call__(
        self,
        flow: list[mx.array],
        angles: mx.array,
        states: list[list[mx.array]],
        stepwise: bool,
        pacer: Pacer | None,
    ) -> tuple[list[mx.array], list[list[mx.array]]]:
        """`flow` in: the embeddings, or the residual, attention's projection and its result.

        `flow` out: the residual and what `Attention.begin` returns, or the final hidden states.
        """
        if self.opening is None:
            residual, update = flow[0], mx.zeros_like(flow[0])
        else:
            residual, update = self.opening.feed_forward(
                flow[0], self.opening.mixer.finish(*flow[1:])
            )
        next_states = []
        for layer, state in zip(self.recurrent, states, strict=True):
            if pacer:
                pacer.submit(update)
            residual, mixed, next_state = layer.recur(
                residual, update, DeltaState(*state), stepwise
            )
            residual, update = layer.feed_forward(residual, mixed)
            next_states.append(list(next_state))
        if isinstance(self.closing, AddNorm):
            return [self.closing(residual, update)[1]], next_states
        if pacer:
            pacer.submit(update)
        residual, x = self.closing.mixer_norm(residual, update)
        return [residual, *self.closing.mixer.begin(x, angles)], next_states


def cut_into_spans(layers: Sequence[Layer], final_norm: AddNorm) -> list[Span]:
    spans: list[Span] = []
    opening = None
    recurrent: list[Layer] = []
    for layer in layers:
        if isinstance(layer.mixer, Attention):
            spans.append(Span(opening, tuple(recurrent), layer))
            opening, recurrent = layer, []
        else:
            recurrent.append(layer)
    return [*spans, Span(opening, tuple(recurrent), final_norm)]
