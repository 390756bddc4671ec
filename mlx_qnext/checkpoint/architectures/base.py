"""What an architecture must define, and the frame of embedding, layers and LM head around that."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.layouts import Parts
from mlx_qnext.checkpoint.weights import EMBEDDING, LM_HEAD, Table, matrix, under
from mlx_qnext.model.config import LayerConfig, ModelConfig
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.model import Embedding, Model
from mlx_qnext.model.mtp import MtpHead
from mlx_qnext.model.residual import add_residual
from mlx_qnext.model.stack import Stack, Stage


@dataclass(frozen=True)
class Architecture(ABC):
    model_type: str
    model_types: ClassVar[tuple[str, ...]]
    # A Qwen hybrid gets Qwen's sampling by default, and is never handed to mlx-lm instead.
    is_hybrid: ClassVar[bool]
    # Its packs store norms as gains or as offsets from one, and only the values tell which.
    norms_vary: ClassVar[bool] = False

    @abstractmethod
    def parse_config(self, settings: Settings) -> ModelConfig:
        """Raises QNextError for a setting that is not implemented."""

    @abstractmethod
    def layer_tensors(self, config: ModelConfig, layer: LayerConfig) -> Table: ...

    @abstractmethod
    def final_tensors(self, config: ModelConfig) -> Table: ...

    @abstractmethod
    def build_layer(self, builder: Builder, name: str, layer: LayerConfig) -> list[Stage]: ...

    @abstractmethod
    def build_final(self, builder: Builder) -> Stage:
        """The stage that turns the last block's output into hidden states."""

    def build_handoff(self, builder: Builder) -> Stage:
        """In place of `build_final`, if further layers run elsewhere: it gives their input."""
        return Stage(add_residual)

    @abstractmethod
    def normalize(self, parts: Parts, settings: Settings) -> None:
        """Put the stored tensors in MLX's layout, and set `parts.original` if they were not."""

    @abstractmethod
    def config_for_mlx_lm(self, settings: Settings, config: ModelConfig) -> Settings:
        """A conversion's config, which spells out each setting that mlx-lm reads differently."""

    def mtp_tensors(self, config: ModelConfig, layers: int = 1) -> Table:
        """Needed only if `config.mtp_layer` is set, like `build_mtp`."""
        raise NotImplementedError

    def build_mtp(self, builder: Builder, model: Model) -> MtpHead:
        raise NotImplementedError

    def stored_name(self, name: str) -> str:
        """The name that mlx-lm gives one of the language model's tensors."""
        return name if name.startswith("lm_head.") else f"model.{name}"

    def tensors(self, config: ModelConfig) -> Table:
        """Every tensor of the language model, under mlx-lm's name without its prefix."""
        table = {EMBEDDING: matrix(config.vocab_size, config.hidden_size)}
        for index, layer in enumerate(config.layers):
            table |= under(f"layers.{index}", self.layer_tensors(config, layer))
        table |= self.final_tensors(config)
        return table if config.tied_embeddings else table | {LM_HEAD: table[EMBEDDING]}

    def build(self, builder: Builder) -> Model:
        stack = self.build_stack(builder, range(len(builder.config.layers)))
        embedding, lm_head = self.build_embeddings(builder)
        return Model(builder.config, builder.kernels, embedding, stack, lm_head)

    def build_stack(
        self, builder: Builder, numbers: Iterable[int], final: Stage | None = None
    ) -> Stack:
        """The config's layers, whose tensors have these layer `numbers`."""
        layers = []
        for number, layer in zip(numbers, builder.config.layers, strict=True):
            builder.read(f"layers.{number}.")
            layers.append(self.build_layer(builder, f"layers.{number}", layer))
        if final is None:
            builder.read("")
            final = self.build_final(builder)
        builder.finish()
        return Stack(layers, final, builder.config.rope, builder.kernels, builder.taps)

    def build_embeddings(self, builder: Builder) -> tuple[Embedding, Linear]:
        """-> the input embedding and the LM head."""
        builder.read("")
        table = builder.linear("embed_tokens")
        lm_head = table if builder.config.tied_embeddings else builder.linear("lm_head")
        builder.finish()
        return Embedding(table, builder.dtype), lm_head
