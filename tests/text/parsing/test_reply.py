import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_qnext.text.parsing.reply import Delta, ReplyParser
from mlx_qnext.text.parsing.syntax import CALL_TAGS
from tests.support import following_lines
from tests.support.replies import BARE, JSON, TOOLS, XML, F, both_syntaxes, parse, run, xml_call
from tests.text.builders import qwen_tokenizer

seeded = settings(max_examples=150)
RISKY = xml_call(s="rm -r build")


def feed(parser, text):
    return "".join(parser.feed(token).text for token in qwen_tokenizer().encode(text))


def work_to_parse(text):
    """The parser's lines run, plus the characters of each new string that they name."""
    tokenizer, work, named = qwen_tokenizer(), 0, {}
    tokens, parser = tokenizer.encode(text), ReplyParser(tokenizer, chat=True, tools=TOOLS)

    def trace(frame, event, argument):
        nonlocal work
        if not frame.f_globals.get("__name__", "").startswith("mlx_qnext."):
            return None
        work += 1
        for name, value in frame.f_locals.items():
            if isinstance(value, str) and named.get((frame.f_code, name)) is not value:
                named[frame.f_code, name] = value
                work += len(value)
        return trace

    with following_lines(trace):
        for token in tokens:
            parser.feed(token)
        parser.finish(True)
    return work


def test_raw_output_is_verbatim():
    text = f" <think>\n🙂</think>\n{XML}\n"
    assert parse(text, chat=False, thinking=True) == ("", text, [])


@pytest.mark.parametrize(
    ("output", "thinking", "reasoning", "answer"),
    [
        ("a\n\nb\n</think>\n\nc\n", True, "a\n\nb", "c\n"),
        ("\n<think>\na\n</think>\n\nc", False, "a", "c"),
        ("<think>\na</think>c", True, "a", "c"),
        ("\n</think>\n\n", True, "", ""),
        ("a <</thi", True, "a <</thi", ""),
        (" a <think>b</think> ", False, "", " a <think>b</think> "),
        ("a</think>b</think>", True, "a", "b</think>"),
        ("<thin", False, "", "<thin"),
        (XML, False, "", XML),
    ],
)
def test_thinking_is_kept_apart(output, thinking, reasoning, answer):
    assert parse(output, thinking=thinking, tools=None) == (reasoning, answer, [])


def test_thinking_is_reported_as_it_goes():
    parser = ReplyParser(qwen_tokenizer(), chat=True, tools=TOOLS)
    steps = [("<think>a", True), ("<tool_call>", False), (" tags", True), ("\n</think>\n\n", False)]
    for text, thinking in steps:
        feed(parser, text)
        assert parser.thinking == thinking


def test_stop_strings_apply_to_the_answer_only():
    options = {"stop": ["END", "1"], "thinking": True, "tools": TOOLS}
    assert parse(f"END</think>a{XML}EN ENDb{XML}", **options) == ("END", "aEN ", [F])


@pytest.mark.parametrize("chat", [False, True])
def test_a_stop_string_is_met_at_once_and_never_leaks(chat):
    parser = ReplyParser(qwen_tokenizer(), chat=chat, stop=["", "b\n"])
    assert [feed(parser, text) for text in "abcb"] == ["a", "", "bc", ""]
    assert not parser.stopped
    assert feed(parser, "\n") == ""
    assert parser.stopped
    assert (feed(parser, "more"), parser.finish(True)) == ("", Delta())


@seeded
@given(st.text("ab é", max_size=16), st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3))
def test_text_ends_at_the_first_complete_stop_string(text, stops):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    assert parse(text, chat=False, stop=stops)[1] == expected
    assert parse(text, chat=True, stop=stops)[1] == expected


@both_syntaxes
def test_calls_and_the_text_around_them(call):
    assert parse(f"\n{call}\n{call}\n") == ("", "", [F, F])
    assert parse(f"a\n\n{call}\n") == ("", "a", [F])
    assert parse(f"a\n{call}\nb") == ("", "a\nb", [F])
    assert parse(call.replace("\n", "")) == ("", "", [F])


@both_syntaxes
def test_a_call_counts_if_it_ends_the_turn_in_a_thought(call):
    assert parse(f"a\n{call}\n{call}\n", thinking=True) == ("a", "", [F, F])
    assert parse(f"a\n{call}\n</think>\n\n", thinking=True) == ("a", "", [F])
    assert parse(f"{RISKY}\nNo.\n{call}", thinking=True) == (f"{RISKY}\nNo.", "", [F])


@pytest.mark.parametrize(
    "thought",
    [
        "use <tool_call> tags",
        '<tool_call>{"name": "',
        "```",
        BARE,
        f"a\n{RISKY}\nbut that is risky",
        f"a\n{RISKY}\n{JSON}",
        RISKY.replace("</parameter>", "") + "\nbut that is risky",
    ],
)
def test_thinking_about_a_call_is_not_one(thought):
    assert parse(f"{thought}\n</think>\n\n{XML}", thinking=True) == (thought, "", [F])
    assert parse(f"<think>\n{thought}\n</think>\n\nb") == (thought, "b", [])
    assert parse(thought, thinking=True, ended=False) == (thought, "", [])


@pytest.mark.parametrize("start", ["The tag `</think>` ends it.", "a</think>\n<think>"])
def test_a_draft_is_no_call_where_the_end_of_the_thought_is_unclear(start):
    assert parse(f"{start}\n{RISKY}\nNo.\n</think>\n{XML}", thinking=True)[2] == [F]


def test_a_budget_does_not_part_calls_in_a_thought():
    parser = ReplyParser(qwen_tokenizer(), chat=True, thinking=True, tools=TOOLS)
    for text, thinking in [(XML[:20], False), (XML[20:], False), ("\n", False), ("No", True)]:
        feed(parser, text)
        assert parser.thinking == thinking


@pytest.mark.parametrize("call", [RISKY, JSON, BARE, RISKY.replace("\n", "")])
@pytest.mark.parametrize(
    "frame",
    [
        "```\n{}\n```",
        "Like so:\n~~~xml\n\n{0}\n\n{0}\n~~~",
        "````\n```\n{}\n```\n````",
        "1. ```xml\n{}\n   ```",
        "```md\n```xml\na\n```\n{}\n```",
        "Like so: ```xml\n\n{}\n```",
        "Write `{}` for that.",
        "Write ``a ` {}``",
        "You wrote:\n> {}.",
        "Like so:\n\n    {}.",
    ],
)
def test_a_call_that_is_shown_is_text(frame, call):
    if ">" in frame or "    " in frame:
        call = call.replace("\n", "\n" + frame.split("\n")[-1].removesuffix("{}."))
    shown = frame.format(call)
    assert parse(shown) == ("", shown, [])
    assert parse(f"{shown}\n\n{XML}") == ("", shown, [F])


@pytest.mark.parametrize("text", [f"```\n{RISKY}", f"Write {BARE} for that."])
def test_an_open_block_and_a_sentence_hold_no_call(text):
    assert parse(text) == ("", text, [])


@pytest.mark.parametrize("text", ["A stray `", "Run `ls`.", "```sh\nls```", "> a", "~~a~~"])
def test_a_call_may_follow_markdown(text):
    assert parse(f"{text}\n{XML}") == ("", text, [F])


@both_syntaxes
def test_a_sound_call_is_delivered_with_its_last_token(call):
    parser = ReplyParser(qwen_tokenizer(), chat=True, tools=TOOLS)
    *_, last = map(parser.feed, qwen_tokenizer().encode(f"Run `ls`:\n```\nls\n```\n{call}"))
    assert [(found.name, found.arguments) for found in last.tool_calls] == [F]


FRAGMENTS = [*CALL_TAGS, "<think>", "</think>", XML, JSON, "f>", "n>", "```", *'<{}"`\\ \n\na🙂']


@seeded
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.booleans())
def test_any_output_parses_the_same_however_it_is_split(fragments, thinking, stops):
    text = "".join(fragments)
    options = {"thinking": thinking, "tools": TOOLS, "stop": ["a<", " \n"] * stops}
    reasoning, answer, calls = parse(text, **options)
    assert run(fragments, **options) == (reasoning, answer, calls)
    if not (calls or thinking or stops or "<think>" in text):
        assert answer == text


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("<think>a", "\n"),
        ("<think>", XML),
        ("<tool_call>{", "["),
        (XML[:39], "</parameter>x"),
        (XML[:39], "</function>x<tool_call>"),
        ("", "<tool_call>{"),
        ("", XML.replace("</parameter>", "") + "a\n"),
        ("", "`<tool_call>"),
    ],
)
@pytest.mark.thinned(2)
def test_long_output_takes_linear_work(opening, unit):
    short, long = (work_to_parse(opening + unit * (size // len(unit))) for size in (600, 3_000))
    assert 3 * short < long < 6 * short


def test_the_stop_string_is_reported():
    parser = ReplyParser(qwen_tokenizer(), stop=["END", "ND!", "x"], chat=True)
    assert (feed(parser, "a EN"), parser.stop_string) == ("a ", None)
    assert (feed(parser, "D!x"), parser.stop_string) == ("", "END")


@pytest.mark.parametrize("wrap", [str, lambda s: [s], lambda s: {"a": '\\"', s: s}])
@pytest.mark.parametrize("text", ["<think>a</think>", *(c.replace("\n", "") for c in (XML, BARE))])
def test_tags_in_a_json_answer_are_data(wrap, text):
    answer = json.dumps(wrap(text), indent=1)
    assert parse(answer) == ("", answer, [])
    assert parse(f"hm</think>\n\n{answer}", tools=TOOLS, thinking=True) == ("hm", answer, [])


@both_syntaxes
@pytest.mark.parametrize("text", ['"Open quote', '{"a": 1}', 'A 5" nail'])
def test_a_call_may_follow_quotes(call, text):
    assert parse(f"{text}\n{call}") == ("", text, [F])


@both_syntaxes
@pytest.mark.parametrize(
    "frame",
    [
        'I will not write "{}" here.',
        "I will not run {} here.",
        "If I did, {} would fail.",
        "Not **{}**",
        "(Or \u201c{}\u201d)",
        "| a | {} |",
        "<code>{}</code>",
        "<!-- {} -->",
        "<pre>\n{}\n</pre>",
        "<!--\n{}\n-->",
    ],
)
def test_a_call_in_quotation_marks_or_markup_is_text(call, frame):
    text = frame.format(call)
    assert parse(text) == ("", text, [])
    assert parse(f"{text}\n{XML}\nDone")[2] == [F]


def test_a_call_that_ends_the_turn_may_follow_a_quotation_mark():
    assert parse(f'I will read "a"{XML}') == ("", 'I will read "a"', [F])


@pytest.mark.parametrize("call", [XML, JSON, BARE])
def test_a_call_to_a_tool_that_is_not_allowed_is_text(call):
    assert parse(call, allowed={"f"}) == ("", "", [F])
    assert parse(call, allowed={"g"}) == ("", call, [])
