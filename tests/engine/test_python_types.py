"""Python's own values in place of OpenAI's dicts: strings, functions, models and MLX's types."""

import dataclasses
import functools
import json
import os
import pickle
import subprocess
import sys
from typing import Annotated, Literal

import mlx.core as mx
import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

import mlx_qnext as qn
from mlx_qnext.text.messages import plain_format, plain_tools
from tests.support import answer, user
from tests.support.paths import ROOT


def get_weather(city: str):
    """Get the weather."""


class Place(BaseModel):
    """A point on the map."""

    city: Literal["Paris"]


class Refusing(Place):
    @field_validator("city")
    @classmethod
    def refuse(cls, value):
        raise ValueError("not there")


@pytest.fixture(scope="module")
def engine(shallow_folder):
    return qn.load(shallow_folder, dtype=mx.float32, speculate=False)


def function(tool):
    return plain_tools([tool])[0]["function"]


def test_a_string_is_one_message_and_a_reply_goes_back_whole(demo):
    asked, options = "What is the weather in Paris?", {"tools": [get_weather], "temperature": 0}
    assert demo.chat_request(asked).prompt == demo.chat_request([user(asked)]).prompt
    assert demo.count_tokens(asked) == demo.count_tokens([user(asked)])
    reply = demo.chat(asked, **options)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, reply.parsed) == ("get_weather", {"city": "Paris"}, None)
    assert reply.message["reasoning_content"] == reply.reasoning != ""
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    sent = (json.loads(json.dumps(reply.message)), answer(reply) | {"tool_calls": [call]})
    ours, by_hand = (demo.chat_request([user(asked), x, result], **options).prompt for x in sent)
    assert ours == by_hand


DOCSTRINGS = [
    "Find it.\n\n  Slowly.\n\n  Args:\n    schema: Where.\n\n  Returns:\n    It.\n  ",
    "Find it.\n\nSlowly.\n\nParameters\n----------\nschema : str\n    Where.\n",
    "Find it.\n\nSlowly.\n\n:param schema: Where.\n",
]


@pytest.mark.parametrize("docstring", DOCSTRINGS)
def test_a_signature_and_a_docstring_become_a_definition(docstring):
    def find(
        schema: "str",
        _id,
        title: Annotated[int, Field(ge=1, description="How many.")] = 3,
        *rest,
        unit: Literal["m", "ft"] | None = None,
        **more,
    ): ...

    find.__doc__ = docstring
    unit = [{"enum": ["m", "ft"], "type": "string"}, {"type": "null"}]
    assert function(find) == {
        "name": "find",
        "description": "Find it.\n\nSlowly.",
        "parameters": {
            "type": "object",
            "required": ["schema", "_id"],
            "properties": {
                "schema": {"type": "string", "description": "Where."},
                "_id": {},
                "title": {
                    "type": "integer",
                    "minimum": 1,
                    "description": "How many.",
                    "default": 3,
                },
                "unit": {"anyOf": unit, "default": None},
            },
        },
    }


def test_methods_partials_and_models_are_tools():
    class Shop:
        async def order(self, place: Place, key: os.stat_result): ...

    bound = function(functools.partial(Shop().order, key="secret"))
    assert bound["name"] == "order" and [*bound["parameters"]["properties"]] == ["place"]
    assert "Place" in bound["parameters"]["$defs"] and "secret" not in json.dumps(bound)
    assert function(Place)["description"] == "A point on the map."
    assert function(Place)["parameters"]["required"] == ["city"]


def unknown(x: "Missing"): ...  # noqa: F821


def opaque(x: type(sys)): ...


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tools": [lambda x: x]}, "has no name"),
        ({"tools": [unknown]}, "unknown .*Missing"),
        ({"tools": [opaque]}, "parameters of the tool opaque"),
        ({"tools": get_weather}, "not a list"),
        ({"response_format": type(sys)}, "response_format cannot be"),
        ({"response_format": Place(city="Paris")}, "model's class"),
    ],
)
def test_what_has_no_schema_is_refused(engine, options, said):
    with pytest.raises(qn.QNextError, match=said):
        engine.chat("Hi", max_tokens=1, **options)


def test_an_answer_is_parsed_as_its_format(engine):
    def ask(wanted, **options):
        return engine.chat("Hi", response_format=wanted, thinking=False, temperature=0, **options)

    reply = ask(Place)
    assert reply.parsed == pickle.loads(pickle.dumps(reply)).parsed == Place(city="Paris")
    assert "response_format" not in dataclasses.asdict(reply)
    assert ask(plain_format(Place)).parsed == {"city": "Paris"}
    assert ask(None, max_tokens=1).parsed is None
    for failed, said in [(ask(Place, max_tokens=2), "cut short"), (ask(Refusing), "city.*there")]:
        with pytest.raises(qn.QNextError, match=said):
            _ = failed.parsed


def test_only_a_type_that_keeps_extra_keys_allows_them():
    @dataclasses.dataclass
    class Outer:
        place: Place
        counts: dict[str, int]

    class Open(Place):
        model_config = ConfigDict(extra="allow")

    schema = plain_format(list[Outer])["json_schema"]["schema"]
    assert [each["additionalProperties"] for each in schema["$defs"].values()] == [False, False]
    assert schema["$defs"]["Outer"]["properties"]["counts"]["additionalProperties"]
    assert plain_format(Open)["json_schema"]["schema"]["additionalProperties"] is True


def test_a_session_stores_them_as_json(tmp_path):
    engine = qn.load("demo", dtype=mx.float32, speculate=False)
    options = {"tools": [get_weather], "response_format": Place}
    engine.save_session(tmp_path / "chat", "Hi", **options)
    session = engine.load_session(tmp_path / "chat")
    assert session.loading["dtype"] == "float32"
    again = engine.chat_request(session.messages, **session.options)
    assert again.prompt == engine.chat_request("Hi", **options).prompt and again.grammar


def test_token_ids_may_be_arrays(engine):
    best = mx.argmax(engine.forward([1, 2]).logits)
    text = engine.tokenizer.decode([best.item()])
    for ids in ([best], best[None], np.array([best.item()]), iter([np.int64(best.item())])):
        assert engine.tokenizer.decode(ids) == text
    assert mx.array_equal(engine.forward([best]).logits, engine.forward([best.item()]).logits)


@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.tokenizer.decode([1.5]),
        lambda engine: engine.tokenizer.decode(mx.array([[1]])),
        lambda engine: engine.tokenizer.decode("a"),
        lambda engine: engine.tokenizer.token_bytes(None),
        lambda engine: engine.session(None, {}),
        lambda engine: qn.Reply.join(["text"]),
        lambda engine: qn.load("demo", dtype=mx.int8),
        lambda engine: qn.load("demo", kv_bits=mx.array(8)),
        lambda engine: qn.load("demo", promt_cache="off"),
        lambda engine: qn.convert("demo", "unused", progress=True),
    ],
)
def test_a_wrong_type_is_a_qnext_error(engine, call):
    with pytest.raises(qn.QNextError):
        call(engine)


FORKING = """
import os, sys, mlx_qnext as qn
engine = qn.load(sys.argv[1], speculate=False, prompt_cache=sys.argv[2])
first = engine.chat("Hi", max_tokens=1, temperature=0)
print(*{"pydantic", "docstring_parser", "asyncio"} & {*sys.modules}, flush=True)
if os.fork():
    assert os.wait()[1] == 0 and engine.chat("Hi", max_tokens=1, temperature=0).text == first.text
else:
    for call in (lambda: engine.chat("Hi"), lambda: engine.forward([1]), lambda: qn.load("demo")):
        try:
            call()
        except qn.QNextError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
"""


def test_a_fork_is_refused_and_a_plain_chat_imports_nothing_slow(shallow_folder, tmp_path):
    command = [sys.executable, "-c", FORKING, shallow_folder, tmp_path]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=120).stdout
    assert printed.split() == [b"True"] * 3


@pytest.mark.parametrize("array", [np.array([1, 2]), mx.array([1, 2])], ids=["numpy", "mlx"])
def test_an_array_is_no_option_and_its_class_no_token(demo, array, tmp_path):
    for name in ("tool_choice", "reasoning_effort", "continue_final_message"):
        with pytest.raises(qn.QNextError, match=f"{name} cannot be an array"):
            demo.chat("Hi", **{name: array})
    for name in ("kernels", "memory", "wire_memory", "draft"):
        with pytest.raises(qn.QNextError, match=f"{name} cannot be an array"):
            qn.load("demo", **{name: array})
    with pytest.raises(qn.QNextError, match="bits cannot be an array"):
        qn.convert("demo", tmp_path / "out", bits=array)
    for tokens in (type(array), [type(array)]):
        for call in (demo.generate, demo.forward, demo.tokenizer.decode):
            with pytest.raises(qn.QNextError):
                call(tokens)
