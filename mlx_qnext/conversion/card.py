"""The converted model's card."""

import warnings
from pathlib import Path

from mlx_qnext.checkpoint.hub_cache import HubName
from mlx_qnext.checkpoint.lora import Adapter
from mlx_qnext.errors import first_line
from mlx_qnext.util.files import read_text
from mlx_qnext.version import __version__

_LICENCE_FIELDS = ("license", "license_name", "license_link")


def model_card(
    source: Path, name: HubName | None, method: str, adapter: Adapter | None, runtime: str
) -> str:
    """A local source or adapter is not named, because its path may be private."""
    from huggingface_hub import ModelCardData

    fields = ModelCardData(
        library_name="mlx",
        pipeline_tag="text-generation",
        tags=["mlx", "mlx-qnext"],
        base_model=name.repository if name else None,
        base_model_relation="finetune" if name and adapter else None,
        **_licence(source / "README.md"),
    )
    origin, licences = _link(name) if name else "A checkpoint", "The source's licence applies."
    if adapter:
        on_hub = HubName.parse(adapter.hub_name)
        named = f"the LoRA adapter {_link(on_hub)}" if on_hub else "a LoRA adapter"
        origin += f" with {named} merged in"
        licences = "The licences of the source and the adapter apply."
    return (
        f"---\n{fields.to_yaml()}\n---\n\n"
        f"{origin}, converted to MLX by mlx-qnext {__version__}: {method}.\n{licences}\n\n"
        f"Run it with `mlx-qnext chat`, or load it with {runtime}.\n"
    )


def _licence(card: Path) -> dict:
    from huggingface_hub import RepoCard

    try:
        text = read_text(card) if card.exists() else ""
        # The library would log a complaint about a card that has no metadata.
        fields = RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except Exception as error:  # It passes on the errors of its YAML parser.
        warnings.warn(
            f"The licence in {card} cannot be read ({first_line(error)}), "
            "so the new card names none.",
            stacklevel=2,
        )
        return {}
    return {key: fields[key] for key in _LICENCE_FIELDS if key in fields}


def _link(name: HubName) -> str:
    return f"[{name}](https://huggingface.co/{name.repository})"
