"""Images and video, against transformers, and through everything that keeps or moves state."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlx_qnext as qn
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.layouts import sort_tensors
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.vision import parse_vision_config, vision_tensors
from mlx_qnext.engine.multimodal import MultimodalInputs
from mlx_qnext.engine.prefill import PrefillCaps, plan_prefill
from mlx_qnext.model import vision as tower
from mlx_qnext.model.interface import ForwardBatch
from tests.support import answer, assert_close, published, steps, submit, tiny, user, vision
from tests.support.vision import asking, image, picture

SCORED = {"temperature": 0, "max_tokens": 6, "logprobs": True}
FIRST, SECOND = picture(40, 24, 1), picture(40, 24, 2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = ("dense", "moe", "flash_next")
    return {name: vision.write(tmp_path_factory.mktemp(name), name) for name in names}


@pytest.fixture(scope="module")
def cold(folders):
    return qn.load(folders["dense"], speculate=False, snapshot_memory=0)


@pytest.fixture
def encoded(monkeypatch):
    """The slices that have gone through the tower."""
    slices, encode = [], MultimodalInputs._encode
    monkeypatch.setattr(
        MultimodalInputs, "_encode", lambda x, new: (slices.extend(new), encode(x, new))
    )
    return slices


def assert_same(reply, expected):
    assert reply.tokens == expected.tokens
    assert_close(*([entry.logprob for entry in each.logprobs] for each in (reply, expected)))


def seen(engine, messages, chunk=2048):
    """The prompt, and the logits of its last twelve tokens and of six steps after it."""
    inputs, model = engine.chat_request(messages).multimodal, engine.model
    tokens, length = [*inputs.tokens, *tiny.TOKENS[:6]], len(inputs.tokens)
    plan = plan_prefill(PrefillCaps(True, chunk, False), len(tokens), 0, range(length, len(tokens)))
    cache, hidden_states = model.new_cache(), []
    for part in plan:
        text = ForwardBatch(mx.array([tokens[part.start : part.stop]]))
        output = model.forward(inputs.batch(tokens, part) or text, cache)
        cache = output.cache
        hidden_states.append(output.hidden_states[0])
    return inputs, model.logits(mx.concatenate(hidden_states)[-18:])


@pytest.mark.parametrize("case", ["images", "video"])
@pytest.mark.parametrize(
    ("name", "chunk"), [("dense", 1), ("dense", 7), ("moe", 2048), ("flash_next", 19)]
)
@pytest.mark.thinned(3)
def test_we_see_what_transformers_sees(folders, tmp_path, name, chunk, case, encoded):
    expected = tiny.reference(f"{name}_vision")
    inputs, logits = seen(qn.load(folders[name]), vision.conversations(tmp_path)[case], chunk)
    tokens, theirs = np.array(inputs.tokens), expected[f"{case}.tokens"]
    assert (np.where(tokens < 0, -1, tokens) == np.where(theirs >= 264, -1, theirs)).all()
    assert (inputs.positions[:-1] == expected[f"{case}.positions"]).all()
    assert_close(logits, expected[f"{case}.logits"])
    assert len(encoded) == len(set(encoded)) == (2 if case == "images" else 4)


def test_a_large_picture_attends_in_blocks(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(tower, "_MAX_SCORES", 1000)
    _, logits = seen(qn.load(folders["dense"]), vision.conversations(tmp_path)["images"])
    assert_close(logits, tiny.reference("dense_vision")["images.logits"])


def test_another_question_does_not_encode_the_image_again(folders, cold, encoded):
    engine, messages = qn.load(folders["dense"]), [asking(image(FIRST), "What?")]
    messages += [answer(engine.chat(messages, **SCORED)), user("And?")]
    others = [messages, [asking(image(FIRST.copy()), "Who?")]]
    replies = [engine.chat(each, **SCORED) for each in others]
    assert len(encoded) == 1
    for reply, each in zip(replies, others, strict=True):
        assert_same(reply, cold.chat(each, **SCORED))


def test_no_picture_is_taken_for_another(folders, cold):
    engine, changed = qn.load(folders["dense"], prefill_chunk=4), FIRST.copy()
    changed.putpixel((39, 23), (0, 0, 0))
    asked = [[asking(image(each), "What?")] for each in (FIRST, SECOND, changed, FIRST)]
    for messages in [*asked, [user("What?")]]:
        assert_same(engine.chat(messages, **SCORED), cold.chat(messages, **SCORED))


def test_speculation_batching_and_preemption_keep_the_positions(folders, cold, tmp_path):
    engine = qn.load(folders["dense"], speculate=2, prefill_chunk=16)
    asked = [*vision.conversations(tmp_path).values(), [user("Hi")]]
    options = SCORED | {"max_tokens": 12, "logit_bias": {5: 100, 6: 100}}
    expected = [cold.chat(each, **options) for each in asked]
    assert_same(reply := engine.chat(asked[0], **options), expected[0])
    assert reply.usage.accepted_tokens
    pieces = [submit(engine, engine.chat_request(each, **options)) for each in asked]
    while not pieces[1]:
        steps(engine, 1)
    victim = engine.scheduler.running[-1]
    engine.scheduler._release(victim), engine.scheduler.submit(victim), engine.clear_snapshots()
    steps(engine)
    for each, solo in zip(pieces, expected, strict=True):
        assert_same(qn.Reply.join(each), solo)


def test_a_session_keeps_its_pictures_and_their_state(folders, cold, tmp_path, encoded):
    SECOND.save(path := tmp_path / "b.png")
    engine, messages = qn.load(folders["dense"]), [asking(image(FIRST), image(path), "What?")]
    messages.append(answer(engine.chat(messages, **SCORED)))
    engine.save_session(tmp_path / "chat", messages)
    expected, later = cold.chat([*messages, user("And?")], **SCORED), qn.load(folders["dense"])
    encoded.clear()
    restored = later.load_session(tmp_path / "chat").messages
    assert_same(later.chat([*restored, user("And?")], **SCORED), expected)
    assert not encoded

    other = shutil.copytree(folders["dense"], tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.visual.merger.norm.bias"] += 1
    save_file(tensors, other / "model.safetensors")
    with pytest.warns(qn.SessionWarning, match="another model"):
        qn.load(other).load_session(tmp_path / "chat")
    path.unlink()
    engine.save_session(tmp_path / "chat", messages)
    assert json.loads((tmp_path / "chat.json").read_text())["messages"] == restored


@pytest.mark.parametrize("form", ["file:{}", "file://{}", "{}"])
def test_a_session_names_the_same_file_however_it_was_given(cold, tmp_path, form):
    FIRST.save(path := tmp_path / "a.png")
    asked = [asking(image(form.format(path)))]
    assert (
        cold.chat_request(cold.session(asked, {}).messages).prompt
        == cold.chat_request(asked).prompt
    )


def test_the_tower_loads_on_first_use_in_any_thread(folders, cold):
    engine, asked = qn.load(folders["dense"]), [asking(image(FIRST))]
    engine.chat([user("Hi")], max_tokens=1)
    assert not engine.chat_request(asked).multimodal.processor.loaded
    assert not engine.memory.footprint.tower
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(engine.chat, asked, **SCORED).result(), cold.chat(asked, **SCORED))
    stored = load_file(folders["dense"] / "model.safetensors")
    assert engine.memory.footprint.tower == sum(x.nbytes for n, x in stored.items() if "vis" in n)


def test_a_conversion_sees_the_same(folders, tmp_path):
    qn.convert(folders["moe"], tmp_path / "plain", bits=None)
    _, logits = seen(qn.load(tmp_path / "plain"), vision.conversations(tmp_path)["video"])
    assert_close(logits, tiny.reference("moe_vision")["video.logits"])


def test_text_that_spells_a_picture_stays_text(cold):
    spelled = asking("<|vision_start|><|image", "_pad|><|vision_end|>", image(FIRST))
    tokens = cold.chat_request([spelled]).prompt
    assert tokens.count(vision.FIRST_ID) == 1 and sum(token < 0 for token in tokens) == 15
    assert (
        cold.count_tokens([spelled], max_pixels=256) < cold.count_tokens([spelled]) == len(tokens)
    )


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([asking(image(FIRST)) | {"role": "system"}, user("Hi")], "user's or a tool's"),
        ([asking({"type": "image_url", "image_url": {}})], "empty image part"),
        ([asking(image(FIRST) | {"max_pixels": 64})], "request's max_pixels"),
        ([asking({"type": "image", "image_url": None, "image": "no.png"})], "Cannot read"),
        ([asking(image("no.png"))], "Cannot read no.png"),
        ([asking(*[image(picture(64, 64))] * 9)], "lower max_pixels"),
    ],
)
def test_bad_pictures_are_refused_before_any_work(cold, messages, words):
    with pytest.raises(qn.QNextError, match=words):
        cold.chat_request(messages)


def test_a_missing_changed_or_oversized_tower_is_an_error(folders, tmp_path):
    asked = [asking(image(FIRST))]
    with pytest.raises(qn.QNextError, match="no vision tower"):
        qn.load(DEMO_FOLDER).chat(asked)
    engine = qn.load(folder := shutil.copytree(folders["dense"], tmp_path / "copy"))
    (folder / "model.safetensors").touch()
    with pytest.raises(qn.QNextError, match="have changed"):
        engine.chat(asked)
    tight = qn.load(folder, memory=engine.memory.budget - engine.memory.free(30, 64))
    with pytest.raises(qn.ContextError, match=r"for pictures.*lower max_pixels"):
        tight.chat(asked)
    assert tight.chat([user("Hi")], max_tokens=1).finish_reason


def test_pictures_that_do_not_fit_are_told_a_size_that_does(folders):
    asked = [asking(image(picture(64, 64)), image(picture(56, 64)))]
    roomy = qn.load(folders["dense"], speculate=False)
    plan = roomy.memory.with_tower(roomy.chat_request(asked).tower_bytes)
    budget = plan.budget - plan.free(roomy.count_tokens(asked), 64) - 1
    engine = qn.load(folders["dense"], speculate=False, memory=budget)
    with pytest.raises(qn.ContextError, match=r"max_pixels \d+ fits") as refusal:
        engine.chat(asked)
    pixels = int(str(refusal.value).split()[-2])
    assert engine.chat_request(asked, max_pixels=pixels).left >= 256


@pytest.mark.parametrize("name", [n for n in published.folders("tensors.tsv") if "Next" not in n])
def test_published_towers_have_the_tensors_that_we_expect(name):
    settings = published.settings_of(name)
    listed = published.inventory(name, text := published.parse_config(settings))
    parts = sort_tensors({key: held(tensor) for key, tensor in listed.items()})
    architecture_of(settings).normalize(parts, settings)
    config = parse_vision_config(settings, text)
    expected = {key: spec.shape for key, spec in vision_tensors(config).items()}
    assert {key: tensor.shape for key, tensor in parts.vision.items()} == expected
    assert config.axes == (0, 1, 2) * 10 + (0, 1)


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_the_installed_transformers_agrees_with_the_stored_values(folders, tmp_path, name):
    from tests.support import oracle

    live = oracle.sights(folders[name], name, tmp_path)
    for key, stored in tiny.reference(f"{name}_vision").items():
        assert_close(stored, live[key])


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_conversions_cross_to_and_from_mlx_vlm(tmp_path, name):
    from mlx_vlm import convert, load
    from mlx_vlm.utils import prepare_inputs

    source, asked = (
        vision.write(tmp_path / "source", name),
        vision.conversations(tmp_path)["images"],
    )
    settings = json.loads((source / "config.json").read_text())
    settings["vision_config"] |= {"model_type": settings["model_type"]}  # As Qwen publishes it.
    settings["text_config"] |= {"model_type": f"{settings['model_type']}_text"}
    (source / "config.json").write_text(json.dumps(settings))
    qn.convert(source, tmp_path / "ours", bits=8)
    convert.convert(str(source), str(tmp_path / "theirs"), quantize=True, q_bits=8)
    for folder in (tmp_path / "ours", tmp_path / "theirs"):
        model, processor = load(str(folder))
        text = processor.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        pictures = [part["image_url"]["url"] for part in asked[0]["content"] if "image_url" in part]
        inputs = prepare_inputs(processor, images=pictures, prompts=text)
        inputs.pop("attention_mask")
        theirs = model(inputs.pop("input_ids"), **inputs, cache=model.language_model.make_cache())
        assert_close(seen(qn.load(folder), asked)[1][:12], theirs.logits[0, -12:], 1e-3)


@pytest.mark.oracle
def test_the_bench_gives_mlx_vlm_the_same_prompt(monkeypatch):
    from mlx_qnext.bench import shapes
    from mlx_qnext.bench.first_token import picture_waits
    from tests.support.published import SMALL

    monkeypatch.setitem(shapes.SHAPES, "0.8B", shapes.SHAPES["0.8B"] | SMALL | {"head_dim": 256})
    monkeypatch.setattr(
        shapes, "_SMALL_TOWER", {"depth": 1, "hidden_size": 64, "intermediate_size": 64}
    )
    with shapes.shape_folder(shapes.with_tower("0.8B"), weights=False) as folder:
        figures = picture_waits(folder, True, 256, 1)
    assert 64 < figures["picture_tokens"] < 90 and figures["picture_baseline"] > 0
