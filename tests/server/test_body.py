import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlx_qnext.server import body as bodies
from tests.support import user
from tests.support.agents import claude_code, codex
from tests.support.server import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ROUTES,
    TEXT,
    VERDICT,
    WEATHER,
    body,
    refusal,
    started,
)

every_route = pytest.mark.parametrize("route", ROUTES)


@every_route
def test_a_large_body_is_refused_with_or_without_a_length(server, route, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BYTES", 1000)
    refusal(server.post(route, "x" * 1000), 413)
    refusal(server.http.post(route, content=iter([b" " * 600] * 2)), 413)


@every_route
def test_a_body_that_is_no_plain_json_object_is_refused(server, route):
    nested = [b'{"a":' * depth + b"1" + b"}" * depth for depth in (101, 100_000)]
    for content in nested:
        assert "nested" in refusal(server.http.post(route, content=content), 400)
    for content in (b"", b"[]", b"\xff{", b'{"a":NaN}', b'{"a":1e999}', rb'{"a":"\ud800"}'):
        assert "JSON" in refusal(server.http.post(route, content=content), 400)


@every_route
def test_a_long_prompt_is_refused_before_a_stream_starts(server, route):
    for length in (33_000, 1_000_000):
        assert "too long" in refusal(server.post(route, "7" * length, stream=True), 400)


def test_long_tools_are_refused_without_being_tokenized(server):
    tools = [{"type": "function", "function": WEATHER | {"description": "7" * 1_000_000}}]
    assert "characters" in refusal(server.post(CHAT, tools=tools), 400)


@pytest.mark.parametrize("fields", [{"n": 2}, {"mirostat": 1}, {"stop": ["ab"] * 3000}])
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    for route in (CHAT, TEXT):
        assert f" {next(iter(fields))}" in refusal(server.post(route, **fields), 400)


def test_an_unknown_route_or_method(server):
    refusal(server.http.post("/v1/embeddings"), 404)
    refusal(server.http.get(MESSAGES), 405)


@pytest.mark.parametrize("name", ["max_tokens", "top_k", "seed", "thinking_budget"])
def test_a_huge_number_runs(server, name):
    fields = {name: 10**400, "temperature": 1, "reasoning_effort": "none", "stop": list("aeiou")}
    assert server.post(CHAT, **{"top_k": 1} | fields).status_code == 200


def test_a_huge_token_id_is_refused(server):
    refusal(server.post(CHAT, logit_bias={"1" * 5000: 1}), 400)


CALL = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
SAMPLING = {"temperature": 1, "top_p": 1, "seed": 1, "stop": ["x"], "logit_bias": {"1": 1}}
FULL_CHAT = {
    "messages": [
        user([{"type": "text", "text": "Hi"}]),
        {"role": "assistant", "content": None, "reasoning_content": "x", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "x"},
    ],
    "tools": [{"type": "function", "function": WEATHER}],
    "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": VERDICT}},
    "chat_template_kwargs": {"enable_thinking": True},
    "stream_options": {"include_usage": True},
}
VALID = [
    (CHAT, body(CHAT) | SAMPLING | FULL_CHAT),
    (TEXT, body(TEXT, [[1, 2], "Hi"]) | SAMPLING | {"echo": True, "logprobs": 1}),
    (RESPONSES, codex() | {"tool_choice": "required"}),
    (MESSAGES, claude_code() | {"tool_choice": {"type": "any"}}),
    (f"{MESSAGES}/count_tokens", claude_code()),
]
WORDS = st.sampled_from(["", "type", "text", "name", "user", "assistant", "tool", "$ref", "enum"])
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 0.5, 10**400]) | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


@pytest.mark.parametrize(("route", "valid"), VALID, ids=[route for route, _ in VALID])
@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(data=st.data())
@pytest.mark.thinned(3)
def test_a_damaged_body_is_answered_or_refused(server, prompts, route, valid, data):
    damaged = json.loads(json.dumps(valid))
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(damaged))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.integers(0, 4)):
            node[key] = data.draw(JUNK)
        else:
            del node[key]
    response = server.http.post(route, json=damaged)
    if response.status_code == 200:
        assert "internal" not in response.text
    else:
        refusal(response, 400)


def test_a_property_named_image_counts_as_text(server):
    schema = {"properties": {"image": {"description": "a b " * 2_000_000}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert "characters" in refusal(server.post(CHAT, tools=tools), 400)


def test_more_prompts_than_the_queue_holds_are_not_told_to_retry(server, monkeypatch):
    monkeypatch.setattr(server.service, "capacity", 2)
    assert "Split" in refusal(server.post(TEXT, prompt=["a"] * 3), 400)


def test_a_continued_message_takes_no_format_and_an_open_call_has_a_length(server):
    asked = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]
    options = {"continue_final_message": True, "response_format": {"type": "json_object"}}
    assert "continued" in refusal(server.post(CHAT, messages=asked, **options), 400)
    asked[1]["content"] = [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    assert server.anthropic.messages.count_tokens(model="demo", messages=asked).input_tokens > 9


def test_a_damaged_model_is_not_the_clients_fault(server, monkeypatch, caplog):
    logits = server.engine.model.logits
    monkeypatch.setattr(server.engine.model, "logits", lambda x: logits(x) * float("nan"))
    assert "log" in refusal(server.post(CHAT), 503) and "not a number" in caplog.text


def test_a_body_of_very_many_values_is_refused_unparsed(server, prompts):
    for value, count in ((b"[],", 300_000), (b'"",', 2_000_000), (b"1,", 3_000_000)):
        content = b'{"a": [' + value * count + b"1]}"
        assert "too many" in refusal(server.http.post(CHAT, content=content), 413)
    assert server.post(CHAT, metadata='\\"[{,' * 1_000_000).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, {"stream": 1}, "stream must be true or false."),
        (CHAT, {"messages": {}}, "messages must be a list."),
        (CHAT, {"tools": [1]}, "tools must be a list of objects."),
        (CHAT, {"stream_options": []}, "stream_options must be an object."),
        (TEXT, {"logprobs": True}, "logprobs must be a whole number."),
        (MESSAGES, {"tools": [{"input_schema": {}}]}, "name must be a string."),
        (MESSAGES, {"tools": [{"name": "f"}]}, "input_schema must be an object."),
        (RESPONSES, {"instructions": 1}, "instructions must be a string."),
    ],
)
def test_a_field_of_the_wrong_type_is_named(server, route, fields, message):
    assert refusal(server.post(route, **fields), 400) == message


def test_the_limits_on_values_can_be_lifted():
    with started(json_limits=False) as server:
        assert server.post(CHAT, metadata=[[]] * 300_000).status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_may_be_in_any_encoding_of_unicode(server, prompts, encoding):
    content = json.dumps(body(CHAT, "café"), ensure_ascii=False).encode(encoding)
    assert server.http.post(CHAT, content=content).status_code == 200
    assert "café" in server.text(prompts[-1])
    many = json.dumps({"quote": '"', "a": [[]] * 300_000}).encode(encoding)
    assert "--no-json-limits" in refusal(server.http.post(CHAT, content=many), 413)
