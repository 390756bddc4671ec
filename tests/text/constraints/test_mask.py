import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import tokenizers

from mlx_qnext.errors import QNextError
from mlx_qnext.text.constraints import grammar
from mlx_qnext.text.constraints.mask import GrammarCompiler
from mlx_qnext.text.parsing.reply import ReplyParser, ToolCall
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.tokenizer import Tokenizer
from tests.support.replies import json_call, xml_call
from tests.text.builders import QWEN_CONFIG, TEMPLATES, byte_level, sentencepiece, tool

XML, JSON = "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B-Instruct"
both_syntaxes = pytest.mark.parametrize("name", [XML, JSON], ids=["xml", "json"])
with_and_without_thinking = pytest.mark.parametrize("thinking", [False, True])

# Whole tags as ordinary tokens, and tokens that straddle a tag's end, so that walks meet them.
AWKWARD = ["</thi", "nk>", "nk>x", "<tool_", "call>", "call>{", "</parameter>", "</function>"]
AWKWARD += ["<parameter=", "<function=", "<function=ping></function>", "</parameter></function>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[a-c]+$", "minLength": 2, "maxLength": 3},
        "count": {"type": "integer", "minimum": 1, "maximum": 40},
        "ratio": {"type": "number", "minimum": 0, "maximum": 1},
        "unit": {"enum": ["°C", "<think>", 7]},
        "note": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
        "done": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["text", "count", "tags"],
    "additionalProperties": False,
    "$defs": {
        "word": {"type": "string", "maxLength": 4},
        "tree": {
            "type": "object",
            "properties": {"leaf": {"$ref": "#/$defs/word"}, "next": {"$ref": "#/$defs/tree"}},
            "additionalProperties": False,
        },
    },
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
PARAMETERS = {"save": SCHEMA, "ping": NOTHING}
TYPES = {"object": [dict], "array": [list], "string": [str], "integer": [int]}
TYPES |= {"number": [int, float], "boolean": [bool], "null": [type(None)]}


def function(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def chain(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


TOOLS = [function(*item) for item in PARAMETERS.items()]


def fits(value, schema):
    """Validation of the keywords above, with nothing in common with the code under test."""
    checks = {
        "$ref": lambda to: fits(value, SCHEMA["$defs"][to.split("/")[-1]]),
        "$defs": lambda _: True,
        "type": lambda name: type(value) in TYPES[name],
        "anyOf": lambda options: any(fits(value, option) for option in options),
        "enum": lambda options: value in options,
        "pattern": lambda pattern: re.fullmatch(pattern, value),
        "minLength": lambda n: len(value) >= n,
        "maxLength": lambda n: len(value) <= n,
        "maxItems": lambda n: len(value) <= n,
        "minimum": lambda n: value >= n,
        "maximum": lambda n: value <= n,
        "items": lambda item: all(fits(v, item) for v in value),
        "properties": lambda known: all(fits(v, known.get(k, {})) for k, v in value.items()),
        "required": lambda names: set(names) <= set(value),
        "additionalProperties": lambda _: set(value) <= set(schema["properties"]),
    }
    return all(checks[keyword](argument) for keyword, argument in schema.items())


class Model:
    def __init__(self, tokenizer, source):
        self.tokenizer = tokenizer
        self.template = ChatTemplate({"default": source}, tokenizer)
        self.size = tokenizer.size + 5
        self.compiler = GrammarCompiler(tokenizer, self.template, tokenizer.stop_tokens, self.size)
        # Uniform walks would take long to leave a string, and would seldom spell a tag.
        spellings = map(tokenizer.token_bytes, range(self.size))
        self.weights = np.array([20.0 if re.search(rb'["<>}\]\n]', s) else 1 for s in spellings])

    def mask(self, chat=True, thinking=False, **options):
        return self.compiler.make(chat=chat, thinking=thinking, **options)

    def walk(self, seed, start="", chat=True, thinking=False, **options):
        """The answer and the calls of a random reply, after `start`, which is forced."""
        mask = self.mask(chat, thinking, **options)
        tools = None if options.get("tool_choice") == "none" else options.get("tools")
        parser = ReplyParser(self.tokenizer, chat=chat, thinking=thinking, tools=tools)
        forced, random, deltas = self.tokenizer.encode(start), np.random.default_rng(seed), []
        for _ in range(20_000):
            if forced:
                token = forced.pop(0)
            else:
                odds = self.weights * mask.allowed()
                token = int(random.choice(self.size, p=odds / odds.sum()))
            if token in self.tokenizer.stop_tokens:
                deltas.append(parser.finish(True))
                calls = [call for delta in deltas for call in delta.tool_calls]
                return "".join(delta.text for delta in deltas), calls
            mask.accept(token)
            deltas.append(parser.feed(token))
        pytest.fail("The reply does not end.")

    def permits(self, text, **options):
        mask = self.mask(**options)
        for token in self.tokenizer.encode(text):
            if (allowed := mask.allowed()) is not None and not allowed[token]:
                return False
            if token not in self.tokenizer.stop_tokens:
                mask.accept(token)
        return True


@cache
def model(name):
    if name == "llama":
        return Model(Tokenizer(sentencepiece(), {"eos_token": "</s>"}), "{{ messages[0].content }}")
    source = json.loads(byte_level().to_str())
    vocabulary = source["model"]["vocab"]
    for piece in AWKWARD:
        vocabulary.setdefault(piece, len(vocabulary))
    backend = tokenizers.Tokenizer.from_str(json.dumps(source))
    return Model(Tokenizer(backend, QWEN_CONFIG), TEMPLATES[name])


def assert_valid(text, calls):
    assert calls and not text
    for call in calls:
        assert fits(call.arguments, PARAMETERS[call.name]), call


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (XML, {}),
        (XML, {"thinking": True}),
        (XML, {"thinking": True, "tools": TOOLS, "tool_choice": "none"}),
        (JSON, {}),
        (JSON, {"chat": False}),
        ("llama", {}),
        ("llama", {"chat": False}),
    ],
)
@pytest.mark.thinned(6)
def test_any_walk_gives_valid_json(name, options):
    for seed in range(20):
        text, calls = model(name).walk(seed, response_format=held_to(SCHEMA), **options)
        assert fits(json.loads(text), SCHEMA) and not calls
        text, _ = model(name).walk(seed, response_format={"type": "json_object"}, **options)
        assert isinstance(json.loads(text), dict)


@both_syntaxes
@with_and_without_thinking
@pytest.mark.thinned(6)
def test_any_walk_gives_the_required_calls(name, thinking):
    counts, keys = set(), set()
    for seed in range(40):
        text, calls = model(name).walk(seed, thinking=thinking, tools=TOOLS, tool_choice="required")
        assert_valid(text, calls)
        counts.add(len(calls))
        keys.update(*(call.arguments for call in calls))
    assert {1, 2} <= counts
    assert keys == set(SCHEMA["properties"])


@both_syntaxes
def test_one_call_if_named_or_not_parallel(name):
    for seed in range(10):
        text, calls = model(name).walk(seed, tools=TOOLS, tool_choice=named("save"))
        assert_valid(text, calls)
        assert [call.name for call in calls] == ["save"]
        options = {"tool_choice": "required", "parallel_tool_calls": False}
        assert len(model(name).walk(seed, tools=TOOLS, **options)[1]) == 1


@both_syntaxes
@with_and_without_thinking
@pytest.mark.thinned(3)
def test_tools_with_a_format_give_calls_or_json(name, thinking):
    called = set()
    for seed in range(25):
        options = {"tools": TOOLS, "response_format": held_to(SCHEMA)}
        text, calls = model(name).walk(seed, thinking=thinking, **options)
        called.add(bool(calls))
        if calls:
            assert_valid(text, calls)
        else:
            assert fits(json.loads(text), SCHEMA)
    assert called == {True, False}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_is_permitted(name):
    arguments = {"text": "if a < b:\n  é\n", "count": 3, "note": None, "tags": ["x", "</function>"]}
    calls = [ToolCall("1", "save", arguments), ToolCall("2", "ping", {})]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}]
    written = model(name).template.render(chat).replace("\nNone\n", "\nnull\n")
    written = re.search(r"<tool_call>.*</tool_call><\|im_end\|>", written, re.S)[0]
    assert model(name).permits(written, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("name", [XML, "llama"])
def test_a_budget_may_close_the_thinking(name):
    options = {"thinking": True, "response_format": held_to(SCHEMA)}
    assert fits(json.loads(model(name).walk(0, "a </thi\n</think>\n\n", **options)[0]), SCHEMA)


def test_thinking_is_free_but_is_no_place_to_end():
    options = {"response_format": {"type": "json_object"}}
    assert model(XML).permits("a {<tool_call></think>\n\n{}<|im_end|>", thinking=True, **options)
    assert not model(XML).permits("a<|im_end|>", thinking=True, **options)
    assert model(JSON).permits("<think>a</think>{}<|im_end|>", **options)
    # This template opens the thinking itself, so here it has been turned off.
    assert not model(XML).permits("<think>", **options)
    assert not model(JSON).permits("<think>", chat=False, **options)


@pytest.mark.parametrize(("name", "write"), [(XML, xml_call), (JSON, json_call)])
def test_a_required_call_may_be_drafted_or_made_in_a_thought(name, write):
    options = {"thinking": True, "tools": TOOLS, "tool_choice": named("ping")}
    ping, other = write("ping"), write("save", text="a", count=1, tags=[])
    draft = f"{other}\nNo.\n</think>\n\n"
    assert model(name).permits(f"{draft}{ping}<|im_end|>", **options)
    assert [call.name for call in model(name).walk(0, draft, **options)[1]] == ["ping"]
    assert model(name).permits(f"a\n{ping}\n<|im_end|>", **options)
    for thought in (other, f"{other}\n{ping}", f"{ping} no", f"```\n{ping}", f"{ping}</think>"):
        assert not model(name).permits(f"{thought}<|im_end|>", **options)


@pytest.mark.parametrize("limit", [{}, {"maxLength": 2000}, {"pattern": "^.{1,100}$"}])
def test_a_bare_string_may_hold_anything_but_the_tags_of_a_call(limit):
    options = {"tools": [tool("f", s={"type": "string", **limit})], "tool_choice": "required"}
    assert model(XML).permits(xml_call(s="<p><<param </function> é<") + "<|im_end|>", **options)
    for tag in ("<parameter=", "</parameter>", "<function=", "<tool_call>", "</tool_call>"):
        assert not model(XML).permits(xml_call(s=f"a<{tag}b"), **options)


def wide(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}


@pytest.mark.parametrize(("name", "write"), [(XML, xml_call), (JSON, json_call)])
def test_a_thousand_optional_properties_work(name, write):
    arguments = {"p0": 0, "p1": 1, "p999": 2}
    forced = {"tools": [function("f", wide(1000))], "tool_choice": "required"}
    assert model(name).permits(write(**arguments) + "<|im_end|>", **forced)
    assert model(name).permits(json.dumps(arguments), response_format=held_to(wide(1000)))


def referring(count, shared):
    definitions = {
        str(i): wide(3) | {"required": [f"p{i % 3}"], "maxItems": i} for i in range(count)
    }
    properties = {f"r{i}": {"$ref": f"#/$defs/{0 if shared else i}"} for i in range(count)}
    return function("f", {"properties": properties, "$defs": definitions})


@pytest.mark.parametrize("shared", [False, True])
def test_a_grammar_grows_linearly_with_references(shared):
    functions = [referring(count, shared)["function"] for count in (15, 150)]
    short, long = (len(grammar.reply([], [f], xml=True, several=False)) for f in functions)
    assert long < 11 * short
    forced = {"tools": [referring(150, shared)], "tool_choice": "required"}
    assert model(XML).permits(xml_call(r147={"p0": 1}), **forced)
    assert not model(XML).permits(xml_call(r147={"p1": 1}), **forced)


@pytest.mark.parametrize(
    ("names", "permitted"),
    [({"type": "string"}, True), ({"$ref": "#/$defs/key"}, False), ({"pattern": "^a"}, False)],
)
def test_property_names_are_enforced(names, permitted):
    schema = {"propertyNames": names, "additionalProperties": {"type": "integer"}}
    options = {"response_format": held_to(schema | {"$defs": {"key": {"enum": ["a", "b"]}}})}
    assert model(XML).permits('{"a": 1}<|im_end|>', **options)
    assert not model(XML).permits('{"a": "1"}', **options)
    assert model(XML).permits('{"c": 1}', **options) == permitted


@both_syntaxes
def test_a_forced_call_has_the_types_that_the_parser_reads(name):
    properties = {"a": {"type": "bool"}, "b": "dict", "description": {"type": "list[int]"}}
    schema = {"properties": properties, "required": list(properties)}
    [call] = model(name).walk(0, tools=[function("f", schema)], tool_choice=named("f"))[1]
    assert [type(call.arguments[key]) for key in properties] == [bool, dict, list]


@pytest.mark.parametrize("start", ["", "{", '{"a":', '{"a": 1', "{}"])
def test_white_space_is_bounded(start):
    assert not model(XML).permits(start + " " * 99, response_format={"type": "json_object"})


def test_none_forbids_only_a_call():
    options = {"tools": TOOLS, "tool_choice": "none"}
    assert model(XML).permits("a <tool_calls> b<|im_end|>", **options)
    assert not model(XML).permits("a<tool_call>", **options)
    mask = model(XML).mask(**options)
    mask.accept(model(XML).tokenizer.token_id("<tool_"))
    banned = map(model(XML).tokenizer.token_bytes, np.flatnonzero(~mask.allowed()).tolist())
    assert set(banned) == {b"call>", b"call>{", b"<tool_call>"}


@both_syntaxes
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True, "maxItems": 0},
        {"type": "string", "format": "colour", "pattern": "(?=a)"},
        {"type": "string", "minLength": 3, "maxLength": 1},
        {"type": "boolean", "not": {}},
        {"type": "text", "enum": 3},
        {"$ref": "other.json"},
        {"$ref": "#/nowhere"},
        chain(400),
    ],
)
def test_an_unsupported_tool_schema_is_loosened(name, odd):
    parameters = {"properties": {"odd": odd}, "required": ["odd"], "additionalProperties": False}
    for seed in range(2):
        text, calls = model(name).walk(
            seed, tools=[function("f", parameters)], tool_choice=named("f")
        )
        assert not text and "odd" in calls[0].arguments


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": "json"}, "response_format is not"),
        ({"response_format": {"type": "json_schema"}}, "response_format is not"),
        ({"response_format": held_to({"type": "text"})}, "Invalid type"),
        ({"response_format": held_to({"uniqueItems": True})}, "uniqueItems"),
        ({"response_format": held_to({"not": {}, "x-guidance": {"lenient": True}})}, "unsupported"),
        ({"response_format": held_to({"items": {"$ref": "other.json"}})}, "nothing is fetched"),
        ({"response_format": held_to(chain(5000))}, "too many references"),
        ({"response_format": held_to(wide(1001))}, "too many properties"),
        ({"response_format": held_to({"anyOf": [wide(900)] * 6})}, "too many properties"),
        (
            {
                "response_format": held_to(
                    {"allOf": [wide(600), {"$ref": "#/$defs/a"}], "$defs": {"a": wide(600)}}
                )
            },
            "too many properties",
        ),
        ({"response_format": held_to(wide(900) | {"anyOf": [{}] * 30})}, "too many properties"),
        ({"response_format": held_to({"allOf": [{"oneOf": [wide(1)] * 2}] * 20})}, "too many"),
        ({"tool_choice": "required", "tools": [function("f", wide(1001))]}, "tool 'f' has too"),
        ({"tool_choice": "any"}, "tool_choice is not"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": named("g"), "tools": TOOLS}, "not in tools"),
        ({"tool_choice": "required", "tools": [tool("a>b")]}, "Rename"),
        ({"parallel_tool_calls": "yes"}, "true or false"),
        ({"tools": TOOLS, "chat": False}, "Raw text"),
    ],
)
def test_bad_options_are_explained(options, cause):
    with pytest.raises(QNextError, match=cause):
        model(XML).mask(**options)


def test_a_template_without_calls_cannot_force_one():
    with pytest.raises(QNextError, match="neither"):
        model("llama").mask(tools=TOOLS, tool_choice="required")


def test_a_dead_end_is_an_error():
    with pytest.raises(QNextError, match="schema"):
        model(XML).walk(0, response_format=held_to({"$ref": "#"}))


def test_threads_share_one_compiler():
    fresh = Model(model(XML).tokenizer, TEMPLATES[XML])
    options = {"response_format": held_to(SCHEMA)}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda seed: fresh.walk(seed, **options), range(8)))
    assert replies == [model(XML).walk(seed, **options) for seed in range(8)]


def test_a_free_reply_needs_no_llguidance():
    program = f"""
import sys
from mlx_qnext.text.constraints.mask import GrammarCompiler
options = dict(response_format={{"type": "text"}}, tools={TOOLS}, tool_choice="auto")
assert GrammarCompiler(None, None, [0], 1).make(chat=True, thinking=True, **options) is None
assert "llguidance" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("name", "write"), [(XML, xml_call), (JSON, json_call)])
def test_allowed_tools_leaves_the_reply_free_but_for_the_names_of_calls(name, write):
    def permits(text, *names):
        allowed = {"mode": "auto", "tools": [*map(named, names)]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        tools = [*TOOLS, tool("pings")]
        return model(name).permits(f"{text}<|im_end|>", tools=tools, tool_choice=choice)

    ping, save = write("ping"), write("save", text="a")
    assert permits("No <tool_call> here.", "ping") and permits(f"So\n{ping}\n{ping}", "ping")
    assert permits(save, "save") and permits(save, "ping", "save")
    assert not (permits(save, "ping") or permits(f"{ping}\n{save}", "ping") or permits(ping))
    assert not permits(write("pings"), "ping")
