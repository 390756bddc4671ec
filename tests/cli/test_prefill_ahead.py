"""The chat prefills while the user types, and the reply equals a cold run's."""

import re
import threading

import pytest

import mlx_qnext as qn
from mlx_qnext.engine.prefill_ahead import PrefillAhead
from tests.support import user, vision
from tests.support.terminal import leave, type_in

OPTIONS = {"temperature": 0, "max_tokens": 4, "logprobs": True}
FILE = {"type": "text", "text": "notes:\n```\nthe red cat sat on the mat\n```\n\n"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = vision.write(tmp_path_factory.mktemp("vision"))
    return qn.load(folder, dtype="float32", prefill_chunk=32)


@pytest.fixture
def ahead(engine):
    engine.clear_snapshots()
    yield (ahead := PrefillAhead())
    ahead.close()


def assert_as_cold(engine, messages, reply):
    engine.clear_snapshots()
    cold = engine.chat(messages, **OPTIONS)
    assert cold.usage.cached_tokens == 0 and reply.tokens == cold.tokens
    warm, cold = ([entry.logprob for entry in each.logprobs] for each in (reply, cold))
    assert warm == pytest.approx(cold, abs=1e-4)


@pytest.mark.parametrize(
    "opening", [[], [FILE], [vision.image(vision.picture(40, 24)), FILE]], ids=len
)
def test_only_the_new_message_is_left_to_run(engine, ahead, opening):
    earlier = [{"role": "system", "content": "Be brief."}, user("One")]
    engine.chat(earlier, **OPTIONS)
    messages = [*earlier, {"role": "assistant", "content": "An answer.", "reasoning_content": "Hm"}]
    ahead.start(engine, messages, opening, OPTIONS).result()
    asked = [*messages, vision.asking(*opening, "Why?")]
    reply = engine.chat(asked, **OPTIONS)
    left = engine.tokenizer.encode("Why?<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert reply.usage.prompt_tokens - reply.usage.cached_tokens == len(left)
    assert_as_cold(engine, asked, reply)


def test_a_retry_or_an_edit_still_resumes_at_its_turn(engine, ahead):
    engine.chat(asked := [{"role": "system", "content": "Be brief."}, user("One")], **OPTIONS)
    ahead.start(engine, [*asked, {"role": "assistant", "content": "Yes."}], [], OPTIONS).result()
    again = engine.chat(asked, **OPTIONS)
    assert again.usage.prompt_tokens - again.usage.cached_tokens <= 2
    edited = engine.chat([asked[0], user("Two")], **OPTIONS)
    before = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    assert edited.usage.cached_tokens == len(engine.tokenizer.encode(before))


def test_enter_in_mid_prefill_goes_on_from_there(engine, ahead):
    reached, entered = threading.Event(), threading.Event()

    def progress(done, total):
        if done >= 64:
            reached.set()
            entered.wait()

    done = ahead.start(engine, [], [FILE] * 5, OPTIONS, progress)
    assert reached.wait(60)
    ahead.stop()
    entered.set()
    reply = engine.chat(asked := [vision.asking(*[FILE] * 5, "Why?")], **OPTIONS)
    done.result()
    assert reply.usage.cached_tokens == 64 and not engine.scheduler.running
    assert_as_cold(engine, asked, reply)


@pytest.mark.lengthy
def test_a_model_that_runs_through_mlx_lm(qwen2_folder, ahead):
    engine = qn.load(qwen2_folder, dtype="float32")
    ahead.start(engine, [], [FILE], OPTIONS).result()
    reply = engine.chat(asked := [vision.asking(FILE, "Why?")], **OPTIONS)
    assert reply.usage.cached_tokens > len(FILE["text"])
    assert_as_cold(engine, asked, reply)


def test_a_wrong_guess_changes_nothing(engine, ahead):
    ahead.start(engine, [], [FILE], OPTIONS).result()
    assert_as_cold(engine, asked := [user("notes: none")], engine.chat(asked, **OPTIONS))


@pytest.mark.parametrize("flag", ["--prefill-ahead", "--no-prefill-ahead"])
@pytest.mark.lengthy
def test_a_file_is_read_while_the_question_is_typed(terminal, tmp_path, flag):
    (tmp_path / "long").write_text("the red cat " * 200)
    chat = terminal("demo", "--prefill-chunk", 32, "--max-tokens", 1, flag)
    chat.send(f"{tmp_path}/long\r")
    chat.expect(r"Attach long \(6\d\d tokens\)\? \[Y/n\]")
    type_in(chat, "\r")
    if flag == "--prefill-ahead":
        chat.expect("reading")
        chat.expect(r"\x1b\[K")  # The status is erased when little is left.
    reused = int(re.search(r"reused (\d+)/6\d\d", type_in(chat, "Hi\r"))[1])
    assert reused > 400 if flag == "--prefill-ahead" else reused == 0
    leave(chat)
