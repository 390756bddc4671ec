"""Python functions as tools, and Python types as answers. pydantic writes their JSON Schemas.

Importing pydantic takes a while, so this module is imported only for a request that needs it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import docstring_parser
from pydantic import (
    Field,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema

from mlx_qnext.errors import QNextError, first_line

_NO_SCHEMA = (PydanticUserError, PydanticUndefinedAnnotation)


class _ToolSchema(GenerateJsonSchema):
    """A title only repeats its parameter's name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _AnswerSchema(GenerateJsonSchema):
    """pydantic would discard keys that a type does not declare, so the model may write none."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def tool_of(function: Callable[..., Any]) -> dict[str, Any]:
    """OpenAI's definition of a tool, from a signature and a docstring in any common style."""
    bound = function.keywords if isinstance(function, partial) else {}
    named = function.func if isinstance(function, partial) else function
    if not (name := getattr(named, "__name__", "")).isidentifier():
        raise QNextError(f"The tool {function!r} has no name. Define it with `def`.")
    docstring = docstring_parser.parse(inspect.cleandoc(named.__doc__ or ""))
    try:
        if inspect.isclass(function):
            schema = TypeAdapter(function).json_schema(schema_generator=_ToolSchema)
        else:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            schema = _schema_of([each for each in parameters if each.name not in bound])
    except (*_NO_SCHEMA, NameError, TypeError, ValueError) as error:
        raise QNextError(
            f"Cannot describe the parameters of the tool {name} ({first_line(error)}). Give them "
            "types that JSON can hold, or pass the tool's definition as a dict."
        ) from None
    for each in docstring.params:
        if each.description and each.arg_name in schema.get("properties", ()):
            schema["properties"][each.arg_name].setdefault("description", each.description)
    paragraphs = filter(None, (docstring.short_description, docstring.long_description))
    description = ("\n\n" if docstring.blank_after_short_description else "\n").join(paragraphs)
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    definition = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": definition}


def format_of(answer: Any) -> dict[str, Any]:
    """OpenAI's `response_format` for a pydantic model, or any other type that pydantic knows."""
    try:
        schema = TypeAdapter(answer).json_schema(schema_generator=_AnswerSchema)
    except _NO_SCHEMA as error:
        raise QNextError(
            f"response_format cannot be {answer!r} ({first_line(error)}). "
            "Pass a pydantic model whose fields JSON can hold."
        ) from None
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def parse_answer(answer: Any, text: str) -> Any:
    try:
        return TypeAdapter(answer).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the answer"
        raise ValueError(f"{where}: {first['msg']}") from error


def _schema_of(parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Each name is an alias, since a model's fields cannot be called `schema` or `_id`."""
    fields: dict[str, Any] = {}
    for n, each in enumerate(parameters):
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            kind = Any if each.annotation is each.empty else each.annotation
            default = ... if each.default is each.empty else each.default
            fields[f"field_{n}"] = Annotated[kind, Field(alias=each.name)], default
    return create_model("Parameters", **fields).model_json_schema(schema_generator=_ToolSchema)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    return {"additionalProperties": False, **schema} if "properties" in schema else schema
