"""The images and videos among the parts of messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_qnext.errors import QNextError

_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
_SIZING = ("max_pixels", "min_pixels", "resized_height", "resized_width", "fps", "nframes")

Medium = tuple[str, object]  # "image" or "video", and its source.


def kind_of(part: Mapping[str, Any]) -> str | None:
    """Qwen's templates also take a part that has the key and no type."""
    names = [part["type"]] if "type" in part else part
    return next((_KINDS[name] for name in map(str, names) if name in _KINDS), None)


def with_sources(messages: Any, change: Callable[[Medium], object]) -> Any:
    """A copy with `change`'s results as the sources. What is malformed is left for the checks."""

    def changed(part: Any) -> Any:
        if not isinstance(part, Mapping) or not (kind := kind_of(part)):
            return part
        key = next((k for k in (f"{kind}_url", kind, "url", "path") if part.get(k) is not None), "")
        source = part[key].get("url") if isinstance(part.get(key), Mapping) else part.get(key)
        if source is None:
            raise QNextError(
                f'A message has an empty {kind} part. Write {{"type": "{kind}_url", '
                f'"{kind}_url": {{"url": ...}}}} with a path or a data URL.'
            )
        if ignored := next((name for name in _SIZING if part.get(name) is not None), None):
            raise QNextError(f"A part cannot set {ignored}. Give the request's max_pixels option.")
        new = change((kind, source))
        return {**part, key: {**part[key], "url": new} if isinstance(part[key], Mapping) else new}

    def message(item: Any) -> Any:
        has_parts = isinstance(item, Mapping) and isinstance(item.get("content"), list | tuple)
        return {**item, "content": [*map(changed, item["content"])]} if has_parts else item

    is_list = isinstance(messages, Sequence) and not isinstance(messages, str | bytes)
    return [*map(message, messages)] if is_list else messages


def take_media(messages: Any) -> tuple[Any, list[Medium]]:
    """The messages without their sources, and those in order."""
    media: list[Medium] = []
    return with_sources(messages, media.append), media
