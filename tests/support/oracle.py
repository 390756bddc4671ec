"""What transformers makes of the tiny checkpoints. Needs torch."""

import copy
import re
from types import SimpleNamespace

import torch
import transformers
from safetensors import safe_open
from transformers.modeling_layers import MtpModel

from tests.support import tiny, vision

SMALLEST_ROUTER_GAP = 2e-4


def model_class(config):
    if "vision_config" in config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def is_hybrid(config):
    return "linear_num_key_heads" in config.get("text_config", config)


def inventory(config, scratch):
    """The names and shapes that transformers saves, and a hybrid's MTP head as Qwen names it."""
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = model_class(config).from_config(settings)
    # Qwen publishes Qwen3-Next's experts one by one, and Qwen3.5's fused.
    model.save_pretrained(scratch, save_original_format=config["model_type"] == "qwen3_next")
    with safe_open(scratch / "model.safetensors", "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    if not is_hybrid(config):
        return shapes
    hidden = settings.get_text_config().hidden_size
    for name, shape in list(shapes.items()):
        if match := re.fullmatch(r"model\.(?:language_model\.)?layers\.3\.(.*)", name):
            shapes[f"mtp.layers.0.{match[1]}"] = shape
    if streams := getattr(settings.get_text_config(), "hc_count", None):
        return _with_streams(shapes, settings.get_text_config(), streams * hidden)
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head = {f"mtp.{norm}.weight": [hidden] for norm in norms}
    return shapes | head | {"mtp.fc.weight": [hidden, 2 * hidden]}


def _with_streams(shapes, text, width):
    """Qwen cuts an n-gram table into shards, and its head has a stream mixer of its own."""
    for name, shape in list(shapes.items()):
        if name.endswith("ngram_embedding.weight"):
            parts, stem = text.split_ngram_parts, name.removesuffix("weight")
            rows, dim = shapes.pop(name)
            shapes |= {f"{stem}shard_{n}.weight": [rows // parts, dim] for n in range(parts)}
        elif match := re.search(r"hyper_connection_mixer\..*", name):
            shapes[f"mtp.{match[0]}"] = shape
    hidden = text.hidden_size
    head = {f"mtp.fc_{x}.weight": [hidden, hidden] for x in ("embedding", "hidden")}
    norms = {"mtp.pre_fc_norm_embedding.weight": [hidden], "mtp.pre_fc_norm_hidden.weight": [width]}
    return shapes | head | norms


def load(folder, config):
    model, report = model_class(config).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


@torch.no_grad()
def outputs(folder, config):
    """Logits from one pass, logits from a short prefill and then single steps, and the state."""
    model, tokens, gaps = load(folder, config), torch.tensor([tiny.TOKENS]), [1.0]

    def watch_router(router, _, result):
        ranked = result[0].sort(descending=True).values
        gaps.append((ranked[:, router.top_k - 1] - ranked[:, router.top_k]).min().item())

    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(watch_router)
    tapped = []  # What `drafters.CONFIGS` read of a model with four streams.
    for index in (0, 2) if config == tiny.ALL_CONFIGS["flash_next"] else ():
        layer = model.get_decoder().layers[index]
        layer.register_forward_hook(lambda *x: tapped.append(x[2][0].unflatten(1, (4, -1)).mean(1)))
    whole = model(input_ids=tokens).logits[0]
    assert min(gaps) > SMALLEST_ROUTER_GAP, "a router nearly ties, so correct code could differ"

    cache = transformers.DynamicCache(config=model.config)
    pieces = [tokens[:, :5], *tokens[:, 5:].split(1, dim=1)]
    stepped = [model(input_ids=piece, cache=cache).logits[0] for piece in pieces]
    found = {"prefill": whole, "decode": torch.cat(stepped)}
    if tapped:
        found["tapped"] = torch.cat(tapped[:2], dim=-1)
    if is_hybrid(config):
        found["memory"] = cache.get_recurrent_state(0, state_idx=0)[0, :2].mT
    if config in [tiny.ALL_CONFIGS[name] for name in ("dense", "moe", "next", "flash_next")]:
        found["mtp"] = draft_logits(folder, tokens)
    return {name: value.contiguous().numpy() for name, value in found.items()}


@torch.no_grad()
def logits(folder, tokens):
    """Float32 [tokens, vocab], from one pass of a model without a vision tower."""
    return load(folder, {})(torch.tensor([tokens])).logits[0].numpy()


def scores(folder, tokens):
    """The log-probability of each token after the first."""
    logprobs = torch.from_numpy(logits(folder, tokens)).log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def draft_logits(folder, tokens):
    """The MTP head's, from each hidden state but the last and the token that follows it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    mixer, streams = getattr(model.model, "hyper_connection_mixer", None), []
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = ["indexed_attention" if mixer else "full_attention"]
    if mixer:  # The head reads the streams before they are mixed.
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    head, hidden = MtpModel.from_pretrained(model).eval(), model.model(tokens).last_hidden_state
    hidden = streams[0] if mixer else hidden
    positions = torch.arange(1, tokens.shape[1])[None]
    positions = positions if model.config.model_type == "qwen3_next" else positions.expand(4, 1, -1)
    states = head.forward_layer(0, hidden[:, :-1], positions, None, input_ids=tokens[:, 1:])
    return model.lm_head(states)[0]


@torch.no_grad()
def sights(folder, name, scratch):
    """For each of `vision.conversations`: tokens, positions, and logits with six steps after."""
    model, found = load(folder, vision.config(name)), {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for case, messages in vision.conversations(scratch).items():
        inputs = _processed(folder, tokenizer, messages)
        grids = {key: value for key, value in inputs.items() if "pixel" not in key}
        cache = transformers.DynamicCache(config=model.config)
        logits = [model(**inputs, cache=cache).logits[0, -12:]]
        for token in tiny.TOKENS[:6]:
            logits.append(model(input_ids=torch.tensor([[token]]), cache=cache).logits[0])
        found |= {
            f"{case}.tokens": inputs["input_ids"][0],
            f"{case}.positions": model.model.get_rope_index(**grids)[0][:, 0].T,
            f"{case}.logits": torch.cat(logits),
        }
    return {key: value.contiguous().numpy() for key, value in found.items()}


def _processed(folder, tokenizer, messages):
    """Qwen3VLProcessor's work. Its video half needs torchvision, so frames go in as images."""
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    processor = object.__new__(transformers.Qwen3VLProcessor)
    processor.image_processor = processor.video_processor = pixels
    names = ("vision_start_token", "vision_end_token", "image_token", "video_token")
    vars(processor).update(zip(names, vision.TOKENS, strict=True))
    parts, videos = messages[0]["content"], []
    images = [part["image_url"]["url"] for part in parts if "image_url" in part]
    inputs = dict(pixels(images, return_tensors="pt"))
    if any("video_url" in part for part in parts):
        taken = [0, 2, 4, 7, 9, 11]  # Two a second, spread evenly.
        frames = pixels([vision.picture(24, 16, n) for n in taken], return_tensors="pt")
        by_frame = frames["pixel_values"].reshape(3, 2, 24, 3, 2, 16)[..., 0, :]
        inputs["pixel_values_videos"] = by_frame.permute(0, 2, 3, 1, 4).reshape(72, -1)
        inputs["video_grid_thw"] = torch.tensor([[3, 4, 6]])
        metadata = [SimpleNamespace(fps=4, frames_indices=taken)]
        videos = [processor.replace_video_token(inputs | {"video_metadata": metadata}, 0)]
    parts = [{"type": "video"} if "video_url" in part else part for part in parts]
    messages = [{"role": "user", "content": parts}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pads = [processor.replace_image_token(inputs, n) for n in range(len(images))]
    (text,), _ = processor.get_text_with_replacements([text], pads, videos)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    kinds = (ids == vision.FIRST_ID + 2) + 2 * (ids == vision.FIRST_ID + 3)
    return inputs | {"input_ids": ids, "mm_token_type_ids": kinds}
