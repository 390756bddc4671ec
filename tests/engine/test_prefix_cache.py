"""A prompt goes on from the longest snapshot, and gives what a cold run gives."""

import itertools
import math
import random
import shutil
from collections import Counter
from contextlib import suppress

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlx_qnext as qn
from mlx_qnext.engine import prefix_cache
from mlx_qnext.engine.memory import MAX_SPARES
from mlx_qnext.engine.prefix_cache import Kind, PrefixCache, Room, Snapshot, pack, unpack
from mlx_qnext.model.kv_cache import KVCache
from tests.support import (
    answer,
    assert_close,
    chat_like_cold,
    following_lines,
    spied,
    steps,
    submit,
    tiny,
    user,
)
from tests.support.engines import (
    NO_STOP,
)
from tests.text.builders import TEMPLATES

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def cold_demo():
    return spied("demo")


def unread(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def cancel_at(position):
    def progress(done, total):
        if done >= position:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.thinned(15)
def test_only_what_differs_is_read(tiny_folder, tmp_path, template, thinking):
    folder = shutil.copytree(tiny_folder("dense"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES[template], encoding="utf-8")
    engine, cold = spied(folder), spied(folder)

    def read(*messages):
        """The text that was processed, in which a byte is a token."""
        reply = chat_like_cold(engine, cold, messages, thinking=thinking)
        tokens = engine._inputs.template.encode(messages, thinking=thinking).tokens
        return engine.tokenizer.decode(tokens[reply.usage.cached_tokens :])

    first = [SYSTEM, user("one")]
    second = [*first, {"role": "assistant", "content": "A", "reasoning_content": "R"}, user("two")]
    third = [*second, {"role": "assistant", "content": "B"}, user("three")]
    assert "Be brief." in read(*first)
    for messages, reply in ((second, "A"), (third, "B")):
        rewritten, _, rest = read(*messages).partition("<|im_end|>")
        assert rewritten.endswith(reply) and "<|im_start|>" not in rewritten
        assert rest.startswith(f"\n<|im_start|>user\n{messages[-1]['content']}<")
    assert read(*third) == ""
    assert read(*third[:-1], user("edited")).startswith("edited<")
    assert read(SYSTEM, user("new")).startswith("new<")
    # Neither the edit nor the new chat has cost the first chat its place.
    assert read(*third) == ""


@pytest.mark.parametrize("preserved", [True, False])
@pytest.mark.thinned(2)
def test_a_reply_that_the_template_keeps_is_not_read_again(cold_demo, preserved):
    engine, messages = spied("demo", speculate=False), [user("My name is Ada.")]
    first = chat_like_cold(engine, cold_demo, messages, 40, preserve_thinking=preserved)
    messages += [answer(first), user("What is my name?")]
    second = chat_like_cold(engine, cold_demo, messages, 40, preserve_thinking=preserved)
    through_stop_token = first.usage.prompt_tokens + len(first.tokens) + 1
    assert "Ada" in second.text
    assert (second.usage.cached_tokens == through_stop_token) == preserved


@pytest.mark.parametrize("speculate", [False, 3])
@pytest.mark.thinned(2)
def test_a_new_turn_and_a_retry_copy_no_keys_or_values(monkeypatch, speculate):
    engine, messages = qn.load("demo", speculate=speculate), []
    monkeypatch.setattr(KVCache, "_copy", lambda *_: pytest.fail("It was copied."))
    for text in ("Hi", "What is 1 + 2?", "Thanks"):
        messages.append(user(text))
        stopped = engine.stream(messages)
        next(stopped), stopped.close()
        replies = [engine.chat(messages, max_tokens=30, seed=n) for n in range(2)]
        messages.append(answer(replies[-1]))
    assert unread(replies[-1]) == 0


@pytest.mark.parametrize("budget", range(700_000, 1_500_001, 200_000))
@pytest.mark.thinned(6)
def test_edits_and_new_chats_are_reused_whether_or_not_two_branches_fit(cold_demo, budget):
    engine = spied("demo", snapshot_memory=budget, speculate=False, prefill_chunk=4096)
    system = {"role": "system", "content": "the red cat " * 90}
    for n, text in enumerate(("Hi", "Hello", "Hey", "Thanks")):
        reply = engine.chat([system, user(text)], temperature=0, max_tokens=2)
        assert (unread(reply) < 12 or n == 0) and engine.snapshot_bytes <= budget
    chat_like_cold(engine, cold_demo, [system, user("Bye")])


def test_the_question_after_a_tool_loop_reads_only_from_that_loop(cold_demo):
    engine, call = spied("demo", snapshot_memory="800KB"), {"name": "f", "arguments": {}}
    messages = [SYSTEM, user("the red cat " * 10)]
    first = engine.chat(messages, max_tokens=1)
    for _ in range(6):
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
        assert unread(engine.chat(messages, max_tokens=1)) < 40
    messages += [{"role": "assistant", "content": "Done"}, user("Hi")]
    reply = chat_like_cold(engine, cold_demo, messages)
    assert reply.usage.cached_tokens == first.usage.prompt_tokens - 2  # Less "<think>\n".


def test_a_cancelled_prefill_goes_on_where_it_stopped(tiny_folder):
    engine, seen = spied(tiny_folder("next"), prefill_chunk=4), []
    with pytest.raises(KeyboardInterrupt):
        engine.generate(tiny.TOKENS, progress=cancel_at(12))
    engine.model.reset()
    reply = engine.generate(tiny.TOKENS, max_tokens=1, progress=lambda *counts: seen.append(counts))
    assert (reply.usage.cached_tokens, engine.model.prefilled) == (12, 12)
    assert seen == [(12, 24), (16, 24), (20, 24), (24, 24)]
    assert_close(engine.model.first_logits, tiny.reference("next")["prefill"][-1])


def test_an_interrupt_inside_a_pass_leaves_the_snapshots_whole(tiny_folder, monkeypatch):
    engine, calls, append = (
        spied(tiny_folder("moe"), prefill_chunk=4),
        itertools.count(),
        KVCache.append,
    )

    def interrupted(cache, block):
        if next(calls) == 5:  # The third piece's second attention layer.
            raise KeyboardInterrupt
        return append(cache, block)

    monkeypatch.setattr(KVCache, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate([*tiny.TOKENS[:8], 1, 2, 3, 4])
    assert engine.generate(tiny.TOKENS, max_tokens=1).usage.cached_tokens == 8
    assert_close(engine.model.first_logits, tiny.reference("moe")["prefill"][-1])


@pytest.mark.lengthy
def test_snapshots_stay_spread_through_a_long_prompt():
    engine, prompt = qn.load("demo", prefill_chunk=4), random.Random(0).choices(range(900), k=400)
    engine.generate(prompt, max_tokens=1)
    kept = sorted(snapshot.length for snapshot in engine.scheduler.prefix_cache)
    assert len(kept) == MAX_SPARES + 1
    assert (
        max(b - a for a, b in itertools.pairwise([0, *kept])) <= 2 * 400 / MAX_SPARES
        and kept[-2] == 396
    )
    cached = engine.generate([*prompt[:200], 1], max_tokens=1).usage.cached_tokens
    assert cached == max(length for length in kept if length <= 200)


def test_two_streams_of_one_prompt_do_not_disturb_each_other(cold_demo):
    engine = qn.load("demo", dtype="float32")
    chats = [
        [SYSTEM, user(f"Repeat: {words}")] for words in ("the red cat", "a big dog", "a big dog")
    ]
    streams = [engine.stream(chat, temperature=0, max_tokens=30) for chat in chats]
    for chat, pieces in zip(chats, zip(*itertools.zip_longest(*streams), strict=True), strict=True):
        expected = cold_demo.chat(chat, temperature=0, max_tokens=30)
        assert qn.Reply.join(filter(None, pieces)).tokens == expected.tokens


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_another_architecture_reuses_and_saves_too(request, name, tmp_path):
    folder = request.getfixturevalue(f"{name}_folder")
    engine, cold, messages = spied(folder), spied(folder), [SYSTEM, user("one")]
    first = chat_like_cold(engine, cold, messages)
    assert unread(chat_like_cold(engine, cold, messages)) == 0
    engine.save_session(tmp_path / "s", messages := [*messages, answer(first)])
    (later := spied(folder)).load_session(tmp_path / "s")
    for each in (engine, later):
        second = chat_like_cold(each, cold, [*messages, user("two")])
        assert second.usage.cached_tokens == first.usage.prompt_tokens - 2  # Less "<think>\n".


ACTIONS = ["turn", "turn", "edit", "undo", "cancel", "stop", "evict", "save", "load", "switch"]


@settings(max_examples=12, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 30)), min_size=6, max_size=12),
    st.sampled_from([0, 350_000, 700_000, 10**8]),
    st.sampled_from([5, 2048]),
    st.booleans(),
)
@pytest.mark.lengthy
def test_any_sequence_of_events_equals_cold_runs(
    cold_demo, tmp_path_factory, events, budget, chunk, thinking
):
    engine = spied("demo", snapshot_memory=budget, prefill_chunk=chunk)
    messages, other, file = [SYSTEM], [SYSTEM], tmp_path_factory.mktemp("session") / "s.json"
    for action, n in events:
        if action in ("edit", "undo"):
            messages = messages[: max(len(messages) - 2, 1)]
        asked, options = [*messages, user(f"Repeat: {n % 3}")], {"thinking": thinking}
        if action == "cancel":
            with pytest.raises(KeyboardInterrupt):
                engine.chat(asked, progress=cancel_at(min(n, 20)), **options)
        elif action == "stop":
            list(itertools.islice(engine.stream(asked, **options), n % 4))
        elif action == "evict":
            engine.scheduler.prefix_cache.evict(n * 20_000, n * 20_000)
        elif action == "save":
            engine.save_session(file, messages, **options)
        elif action == "load" and file.exists() and budget >= 700_000:
            engine.clear_snapshots()
            messages = engine.load_session(file).messages
        elif action == "switch":
            messages, other = other, messages
        if action in ("turn", "edit", "cancel", "stop"):
            reply = chat_like_cold(engine, cold_demo, asked, 1 + n % 12, **options)
            messages = [*asked, answer(reply)]
        assert engine.snapshot_bytes <= budget


@pytest.mark.lengthy
def test_memory_levels_off_over_a_thousand_conversations(shallow_folder):
    budget, words = 1_000_000, random.Random(0)
    engine, levels, reused = qn.load(shallow_folder, snapshot_memory=budget), [], 0
    mx.synchronize()
    loaded = mx.get_active_memory()
    for n in range(1000):
        messages = [SYSTEM, user(str(words.random())[-3:])]
        if n % 10 == 5:
            with pytest.raises(KeyboardInterrupt):
                engine.chat(messages, progress=cancel_at(25))
        else:
            reused += engine.chat(messages, max_tokens=2).usage.cached_tokens > 0
        mx.synchronize()
        levels.append(mx.get_active_memory() - loaded)
        assert engine.snapshot_bytes <= budget
    assert reused == 899
    assert budget / 2 < max(levels[500:]) <= max(levels[:500]) * 1.02
    assert max(levels) < budget * 1.2  # The allocator hands out buffers larger than asked for.
    engine.clear_snapshots()
    assert mx.get_active_memory() - loaded < budget / 100


def recounted(snapshots):
    """The snapshots' bytes, from their arrays, with each shared one counted once."""
    arrays, own = {}, 0
    for snapshot in snapshots:
        cache, hidden = snapshot.cache, snapshot.hidden_state
        buffers = [kv.buffer.array for (kv,) in cache.appended.values()]
        for array in (*cache.fixed.values(), *buffers, *cache.backlogs[0].hidden_states):
            arrays[id(array)] = array.nbytes
        own += len(snapshot.prefix) + (0 if hidden is None else hidden.nbytes)
    return own + sum(arrays.values())


def assert_totals_are_right(engine):
    cache = engine.scheduler.prefix_cache
    assert engine.snapshot_bytes == recounted(cache)
    assert cache._not_spare.total == recounted(x for x in cache if x.kind != Kind.SPARE)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.lengthy
def test_the_running_totals_equal_a_recount(shallow_folder, seed):
    """Prompts end just below 256 tokens, so replies grow the buffers that snapshots share."""
    chance, budget = random.Random(seed), [1_500_000, 10**8][seed % 2]
    options = {"speculate": 2 - seed % 3, "prefill_chunk": 100, "snapshot_memory": budget}
    engine, seen = qn.load(shallow_folder, **options), Counter()
    cache, known = engine.scheduler.prefix_cache, [[1] * 245, [2] * 245]
    for _ in range(16):
        requests = []
        for _ in range(chance.randint(1, 3)):
            start = chance.choice(known)[: chance.choice([120, 245, 245, 300])]
            prompt = start + chance.choices([3, 4], k=chance.choice([0, 5, 9]))
            requests.append(engine.text_request(prompt, max_tokens=14, seed=0, **NO_STOP))
            submit(engine, requests[-1])
        most_steps, most_tokens = chance.choice([(3, 999), (99, 258), (99, 258), (99, 999)])
        for _ in range(most_steps):
            if max(each.computed for each in requests) > most_tokens or not steps(engine, 1):
                break
            # What a reply adds to a buffer is counted every 256 tokens, and when it ends.
            if not any(each.is_decoding for each in engine.scheduler.running):
                assert_totals_are_right(engine)
        for request in requests:
            seen["resumed"] += bool(request.outputs.cached_tokens)
            has_grown = len(request.prompt) < 255 < 258 < request.length
            seen["grown, and cancelled"] += has_grown and not request.ended
            seen["grown, and finished"] += has_grown and request.ended
            request.cancel(), known.append(request.tokens)
        steps(engine)
        assert_totals_are_right(engine)
        if chance.random() < 0.3:
            cache.evict(limit := chance.random() * engine.snapshot_bytes)
            assert_totals_are_right(engine)
            assert engine.snapshot_bytes <= limit
    assert min(seen.values()) > 0
    cache.evict(0)
    assert engine.snapshot_bytes == 0 and not [*cache]


def test_an_interrupt_at_any_line_leaves_the_totals_right_and_the_lock_free(shallow_folder):
    engine = qn.load(shallow_folder, speculate=False, prefill_chunk=2, snapshot_memory=400_000)
    interrupted = set()

    def trace(frame, event, _):
        code, place = frame.f_code, (frame.f_code, frame.f_lineno)
        if code.co_filename != prefix_cache.__file__ and code.co_name != "_held_bytes":
            return None
        # A generator may be closed by the garbage collector, which ignores exceptions.
        if event == "line" and place not in interrupted and code.co_name != "<genexpr>":
            interrupted.add(place)
            raise KeyboardInterrupt
        return trace

    replies = []
    while len(replies) < 6:  # By then snapshots have been resumed from, demoted and evicted.
        with suppress(KeyboardInterrupt), following_lines(trace):
            replies.append(engine.generate([1, 2, 3, 4, len(replies)], max_tokens=2))
        with engine.scheduler.lock(0) as is_held:
            assert is_held
        assert_totals_are_right(engine)
    assert len(interrupted) > 80


def test_eviction_with_nothing_to_evict_does_no_work_for_each_snapshot(shallow_folder):
    engine, cache = qn.load(shallow_folder), PrefixCache()
    running, room = engine.model.new_cache(), Room(engine.memory, spare=1e9)

    def lines_run(count):
        for n in range(count):
            kind = Kind.SPARE if n < count // 20 else Kind.KEY
            cache.insert(Snapshot(pack([n]), running, kind))
        lines = []

        def trace(*_):
            lines.append(None)
            return trace

        with following_lines(trace):
            cache.evict(1e9), cache.make_room(room, running)
        assert len([*cache]) == count
        return len(lines)

    lines_run(20)  # The first call fills caches of Python's own.
    assert lines_run(20) == lines_run(256)


def eviction_order(cache):
    """The first token and the kind of each snapshot, as they are evicted one by one."""
    order = []
    while before := {*cache}:
        cache.evict(math.inf, spare=cache.nbytes - 1)
        (gone,) = before - {*cache}
        order.append((unpack(gone.prefix)[0], gone.kind))
    return order


def test_concurrent_conversations_are_evicted_in_the_order_that_they_began(shallow_folder):
    engine = qn.load(shallow_folder, speculate=False)
    for token, max_tokens in ((1, 12), (2, 6), (3, 3)):  # The first to begin is the last to end.
        submit(engine, engine.text_request([token] * (9 - token), max_tokens=max_tokens, **NO_STOP))
        steps(engine, 2)
    steps(engine)
    expected = [(token, kind) for token in (1, 2, 3) for kind in (Kind.TAIL, Kind.KEY)]
    assert eviction_order(engine.scheduler.prefix_cache) == expected


def test_a_prefix_that_two_requests_computed_is_kept_as_long_as_the_later_needs(shallow_folder):
    model, cache = qn.load(shallow_folder).model, PrefixCache()
    first, second, third = (cache.touch(pack([token])) for token in (1, 2, 1))
    for token, stamp in ((1, third), (2, second), (1, first)):
        cache.insert(Snapshot(pack([token]), model.new_cache(), stamp=stamp))
    assert eviction_order(cache) == [(2, Kind.KEY), (1, Kind.KEY)]
