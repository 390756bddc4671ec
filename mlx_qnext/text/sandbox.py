"""The Jinja dialect that chat templates are written in."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))


def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        # Functions in place of Jinja's classes, whose attributes a template could reach.
        dict=lambda *pairs, **values: dict(*pairs, **values),
        namespace=_namespace,
    )
    tree = environment.parse(source)
    for target in tree.find_all(nodes.NSRef):
        _require_public(target.attr)
    return environment.from_string(tree)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a quicker way to the same answers. Its checks dominate a long chat."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja decides by the object's type and the attribute's name alone."""
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _Generation(Extension):
    """`{% generation %}` marks text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter, this keeps the order of keys and leaves HTML alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _namespace(*pairs: Any, **values: Any) -> Namespace:
    values = dict(*pairs, **values)
    for name in values:
        _require_public(name)
    return Namespace(values)


def _require_public(name: str) -> None:
    """Libraries call hooks such as `__html__` themselves, outside the sandbox's checks."""
    if name.startswith("_"):
        _refuse(f"a template may not set the attribute {name}")


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
