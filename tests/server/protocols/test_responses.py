import json

import pytest

from tests.support import user
from tests.support.server import (
    ANSWER,
    PARIS,
    RESPONSES,
    SUM,
    THOUGHT,
    VERDICT,
    WEATHER,
    refusal,
    two_calls,
)

TOOLS = [{"type": "function", **WEATHER}]
DIRECT = {"reasoning": {"effort": "none"}}


def respond(server, items, **options):
    return server.openai.responses.create(model="demo", input=items, **options)


def streamed(server, items, **options):
    with server.openai.responses.stream(model="demo", input=items, **options) as stream:
        events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = stream.get_final_response()
    # Codex builds its history from these alone.
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    return response


@pytest.mark.lengthy
def test_a_reply_has_its_reasoning_and_usage_streamed_or_not(server):
    first, second = respond(server, SUM), streamed(server, SUM)
    type(first).model_validate(first.to_dict())
    for response in (first, second):
        assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
        assert response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens > 0
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_a_cut_reply_is_incomplete(server):
    response = respond(server, SUM, max_output_tokens=2)
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_tool_round(server):
    choice = {"type": "function", "name": "get_weather"}
    (call,) = streamed(server, PARIS, tools=TOOLS, tool_choice=choice, **DIRECT).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    assert (
        "sunny" in respond(server, [user(PARIS), call, result], tools=TOOLS, **DIRECT).output_text
    )


def test_calls_go_back_in_the_form_of_their_tool(server, monkeypatch):
    two_calls(server, monkeypatch)
    tools = [{"type": "custom", "name": "get_weather"}]
    calls = streamed(server, PARIS, tools=tools, **DIRECT).output
    assert [call.type for call in calls] == ["custom_tool_call"] * 2 and "Oslo" in calls[0].input


def test_a_schema_holds(server):
    text = {"format": {"type": "json_schema", "name": "verdict", "schema": VERDICT}}
    response = respond(server, SUM, text=text, **DIRECT, extra_body=server.terse)
    assert json.loads(response.output_text)["ok"] in (True, False)


def test_no_response_is_continued_by_its_id(server):
    assert "stores no" in refusal(server.post(RESPONSES, previous_response_id="resp_1"), 400)


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def test_a_reference_stands_for_its_item(server, submitted):
    first = respond(server, SUM)
    for turn in (references(first), [item.model_dump() for item in first.output]):
        server.post(RESPONSES, [user(SUM), *turn, user("More")], preserve_thinking=True)
    referred, whole = (server.text(request.prompt) for request in submitted[1:])
    assert referred == whole and THOUGHT in referred and ANSWER in referred


def test_the_model_is_told_of_an_item_that_is_not_kept(server, submitted, monkeypatch):
    unstored, old = respond(server, SUM, store=False), respond(server, SUM)
    monkeypatch.setattr("mlx_qnext.server.items.MAX_CHARACTERS", 400)
    respond(server, SUM)
    for response in (unstored, old):
        server.post(RESPONSES, [user("Hi"), *references(response), user("More")])
        prompt = server.text(submitted[-1].prompt)
        assert "does not have this earlier item" in prompt and ANSWER not in prompt


def test_an_item_is_shown_once(server, submitted):
    server.post(RESPONSES, [user("Hi"), *references(respond(server, SUM)) * 3, user("More")])
    assert server.text(submitted[-1].prompt).count(ANSWER) == 1


def test_a_response_has_the_fields_of_open_responses(server, prompts):
    response = server.post(RESPONSES, truncation="auto").json()
    assert response["completed_at"] >= response["created_at"]
    assert (response["truncation"], response["service_tier"]) == ("auto", "default")
