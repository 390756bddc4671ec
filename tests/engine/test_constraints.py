"""Grammars and tool choices, as the engine applies them."""

import json

import pytest

import mlx_qnext as qn
from tests.support import (
    spied,
    steps,
    submit,
    user,
)

WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 1, "top_k": 3}])
@pytest.mark.lengthy
def test_a_schema_holds_under_speculation_and_in_a_batch(sampling, budget):
    fields = {"sum": {"type": "integer", "minimum": 0, "maximum": 999}, "ok": {"type": "boolean"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "object", **schema}}}
    options = {"response_format": wanted, "thinking_budget": budget, "max_tokens": 200, **sampling}
    plain, drafting = (qn.load("demo", dtype="float32", speculate=s) for s in (False, 3))
    expected = plain.chat(asked := [user("What is 23 + 45?")], **options)
    assert [*map(type, json.loads(expected.text).values())] == [int, bool] and expected.reasoning
    reply = drafting.chat(asked, **options)
    assert reply.tokens == expected.tokens and reply.usage.draft_tokens
    together = [submit(plain, plain.chat_request(asked, **options)) for _ in range(2)]
    steps(plain)
    assert [qn.Reply.join(each).tokens for each in together] == [expected.tokens] * 2


def test_tool_choice_forces_or_forbids_a_call(demo):
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 120}
    forced = demo.chat([user("What are you?")], tool_choice="required", **options)
    assert forced.finish_reason == "tool_calls" and forced.tool_calls[0].name == "get_weather"
    asked = [user("What is the weather in Paris?")]
    (call,) = demo.chat(asked, parallel_tool_calls=False, **options).tool_calls
    assert call.arguments == {"city": "Paris"}
    forbidden = demo.chat(asked, tool_choice="none", **options)
    assert not forbidden.tool_calls and "<tool_call>" not in forbidden.text


@pytest.mark.lengthy
def test_tool_rounds_do_not_get_dearer():
    engine, messages, work = spied("demo"), [user("What is the weather in Paris?")], []
    for n in range(10):
        engine.model.reset()
        engine.chat(messages, tools=TOOLS, temperature=0, max_tokens=30)
        work.append(engine.model.prefilled)
        function = {"name": "get_weather", "arguments": '{"city":   "Paris"}'}
        call = {"id": str(n), "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(n), "content": "rain"})
    assert max(work[2:]) <= work[1] < 80
