"""The toy model really uses its state, so a state bug changes what it says."""

import json

import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.hub import DEMO_FOLDER

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


@pytest.fixture(scope="module", params=["original", "4-bit, in short chunks"])
def engine(request, tmp_path_factory):
    if request.param == "original":
        return qn.load("demo")
    return qn.load(qn.convert("demo", tmp_path_factory.mktemp("demo") / "4bit"), prefill_chunk=3)


def converse(engine, *lines, **options):
    messages = []
    for line in lines:
        messages.append({"role": "user", "content": line})
        reply = engine.chat(messages, temperature=0, max_tokens=80, **options)
        messages.append({"role": "assistant", "content": reply.text})
    return reply


def test_it_is_small():
    assert sum(file.stat().st_size for file in DEMO_FOLDER.iterdir()) < 8e6


def test_it_says_that_it_is_a_toy(engine):
    assert "toy" in converse(engine, "What are you?").text


@pytest.mark.parametrize("name", ["Ada", "Sam"])
@pytest.mark.thinned(3)
def test_it_recalls_an_earlier_turn(engine, name):
    assert name in converse(engine, f"My name is {name}.", "Hi", "What is my name?").text


def test_it_copies_and_edits(engine):
    assert "the red cat" in converse(engine, "Repeat: the red cat", thinking=False).text
    assert "the red dog" in converse(engine, "Replace cat with dog: the red cat").text


def test_it_adds_in_its_thinking(engine):
    reply = converse(engine, "What is 23 + 45?")
    assert "3+5=8" in reply.reasoning and "68" in reply.text and reply.finish_reason == "stop"


def test_it_calls_a_tool_and_reads_the_result(engine):
    question = "What is the weather in Paris?"
    reply = converse(engine, question, tools=[WEATHER])
    (call,) = reply.tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris"})
    assert reply.finish_reason == "tool_calls"
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    messages = [
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call.id, "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "sunny"},
    ]
    assert "sunny" in engine.chat(messages, tools=[WEATHER], temperature=0, max_tokens=80).text
