"""Decides when a model goes to mlx-lm, and opens it there. Only then is mlx-lm imported."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import Settings, stated_context
from mlx_qnext.checkpoint.folder import Checkpoint, open_checkpoint
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.lora import Adapter, PeftSettings
from mlx_qnext.checkpoint.lora_weights import adapt_module, adapted
from mlx_qnext.checkpoint.preflight import refuse_own_code
from mlx_qnext.checkpoint.schemes.refusals import Unreadable
from mlx_qnext.checkpoint.tensors import StoredTensors, open_stored
from mlx_qnext.errors import QNextError
from mlx_qnext.model.mlx_lm_fallback import MlxLmModel
from mlx_qnext.util.files import read_json


class NeedsMlxLm(Exception):
    """The model cannot run on our own graph. The message says why, in a sentence."""

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """If mlx-lm fails in the block too, the error also says why it was asked."""
        try:
            yield
        except QNextError as error:
            raise QNextError(f"{self}, so the model went to mlx-lm. {error}") from error


def open_native(
    settings: Settings, open_tensors: Callable[[], StoredTensors], adapter: Adapter | None
) -> Checkpoint:
    """The checkpoint with its adapter, for our own graph. Raises NeedsMlxLm otherwise."""
    if (architecture := architecture_of(settings)) is None:
        raise NeedsMlxLm(f"Our graph has no {settings['model_type']!r} architecture")
    tensors, checkpoint = open_tensors(), None
    try:
        return adapted(checkpoint := open_checkpoint(settings, tensors), adapter)
    except Unreadable:
        raise  # mlx-lm ignores the settings that it does not know, so it would misread the weights.
    except QNextError as error:
        is_peft_fault = checkpoint and adapter and isinstance(adapter.settings, PeftSettings)
        if architecture.is_hybrid or is_peft_fault:  # mlx-lm takes no adapter from PEFT.
            raise
        raise NeedsMlxLm(str(error).partition(". ")[0]) from None


def open_module(folder: Path, settings: Settings) -> tuple[Any, Settings]:
    """mlx-lm's module, with no data read, and the config as mlx-lm completed it."""
    open_stored(folder)  # Its errors for a missing or damaged file are clearer than mlx-lm's.
    refuse_own_code(folder, settings)
    from mlx_lm.utils import load_model

    try:
        # mlx-lm cannot read a config with a byte-order mark, so it gets plain copies of those.
        with TemporaryDirectory() as view:
            for file in folder.iterdir():
                if file.name in ("config.json", "generation_config.json"):
                    Path(view, file.name).write_text(json.dumps(read_json(file)))
                else:
                    Path(view, file.name).symlink_to(file.absolute())
            return load_model(Path(view), lazy=True)
    except QNextError:
        raise
    except Exception as error:  # Each architecture fails in its own way.
        reason = " ".join(str(error).split())[:200]
        raise QNextError(
            f"{folder} holds a {settings['model_type']!r} model, which mlx-lm could not load "
            f"({reason}). Use a language model that mlx-qnext or mlx-lm knows."
        ) from error


def open_merged(folder: Path, settings: Settings, adapter: Adapter | None) -> tuple[Any, Settings]:
    """Like `open_module`, but merges the adapter into its matrices, which dequantizes them."""
    module, config = open_module(folder, settings)
    if adapter:
        adapt_module(module, adapter)
        layers = [(path, x) for path, x in module.named_modules() if "lora_a" in x]
        module.update_modules(tree_unflatten([(path, x.fuse(True)) for path, x in layers]))
    return module, config


def lazy_model(
    folder: Path, settings: Settings, dtype: mx.Dtype | None, adapter: Adapter | None
) -> tuple[MlxLmModel, dict[str, mx.array]]:
    """The model and its parameters, which have not been read yet."""
    module, _ = open_module(folder, settings)
    if dtype is not None:
        module.set_dtype(dtype)
    if adapter:
        adapt_module(module, adapter)
    return MlxLmModel(module, stated_context(settings)), dict(tree_flatten(module.parameters()))


def parameters_identity(parameters: dict[str, mx.array], settings: Settings) -> str:
    """Empties `parameters` as it goes, so that lazy ones are never all in memory at once."""
    identity = Identity()
    for name in list(parameters):
        mx.eval(array := parameters.pop(name))
        mx.eval(identity.add(name, [array]))
    return identity.digest(settings)
