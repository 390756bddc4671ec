"""What the dflash package and SpecForge make of the tiny drafters.

Needs the `oracle` extra, and `pip install --no-deps dflash specforge`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import numpy as np
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from tests.support import drafters


@torch.no_grad()
def everything():
    """-> each random drafter's tensor shapes, and all the references."""
    target = AutoModelForCausalLM.from_pretrained(DEMO_FOLDER, dtype=torch.float32).eval()
    shapes, found = {}, _trained(target)
    tokens = torch.tensor([drafters.TOKENS])
    states = target(tokens, output_hidden_states=True).hidden_states
    for name in drafters.CONFIGS:
        model, tensors = _random_model(name)
        shapes[name] = {key: list(x.shape) for key, x in tensors.items()}
        each = [_draft(model, tensors, target, tokens, states, n) for n in drafters.ANCHORS]
        logits, drafts = map(torch.cat, zip(*each, strict=True))
        found |= {f"{name}.logits": logits[..., :: drafters.LOGIT_STRIDE], f"{name}.drafts": drafts}
    return shapes, {key: x.contiguous().numpy() for key, x in found.items()}


def _trained(target):
    """For each question: its prompt, the greedy reply, and the drafts after each of its tokens."""
    model = DFlash2DraftModel(Qwen3Config.from_pretrained(drafters.TRAINED)).eval()
    stored = load_file(drafters.TRAINED / "model.safetensors")
    _load(model, {name: _in_four_bits(name, x.float()) for name, x in stored.items()})
    tokenizer, found = AutoTokenizer.from_pretrained(DEMO_FOLDER), {}
    for n, question in enumerate(drafters.QUESTIONS):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        tokens = target.generate(prompt, do_sample=False, max_new_tokens=60)
        states = target(tokens, output_hidden_states=True).hidden_states
        anchors = range(prompt.shape[1], tokens.shape[1])
        drafts = torch.cat([_draft(model, {}, target, tokens, states, at)[1] for at in anchors])
        reply = tokens[0, anchors.start :]
        found |= {f"{n}.prompt": prompt[0], f"{n}.reply": reply, f"{n}.drafts": drafts}
    return found


def _in_four_bits(name, tensor):
    if tensor.ndim != 2 or "codebook" in name:
        return tensor
    return torch.from_numpy(np.array(mx.dequantize(*mx.quantize(mx.array(tensor.numpy())))))


def _draft(model, tensors, target, tokens, states, anchor):
    """-> the logits [1, drafts, vocab] and the drafts [1, drafts] after the token at `anchor`."""
    size, previous = model.block_size, tokens[:, anchor]
    block = torch.tensor([[previous, *[model.mask_token_id] * (size - 1)]])
    inputs = {
        "position_ids": torch.arange(anchor + size)[None],
        "noise_embedding": target.get_input_embeddings()(block),
        "target_hidden": extract_context_feature(states, model.target_layer_ids)[:, :anchor],
    }
    if isinstance(model, DFlashDraftModel):
        hidden = model(**inputs)[:, 1:]
        logits = model.compute_logits(hidden, target.lm_head)
        if isinstance(model, DFlash2DraftModel):
            return logits, model.propose(hidden, previous, target.lm_head, 0)[0]
        return logits, logits.argmax(-1)
    # SpecForge trains every row of a DSpark block, and makes its masks outside the model.
    make_mask = _specforge("algorithms.common.dflash_family_model").create_dflash_sdpa_mask
    where = torch.tensor([[anchor]]), torch.tensor([[True]]), anchor, size, "cpu"
    windows = {"full_attention": None, "sliding_attention": drafters.WINDOW}
    hidden = model(**inputs, attention_mask={k: make_mask(*where, x) for k, x in windows.items()})
    if "d2t" not in tensors:
        logits = target.lm_head(hidden)
        sample = model.markov_head.sample_block_tokens
        return logits, sample(logits, first_prev_token_ids=previous, hidden_states=hidden)[0]
    logits, drafts = hidden @ tensors["lm_head.weight"].T, []
    for row in logits.unbind(1):
        best = model.markov_head.apply_step_logits(row, token_ids=previous, hidden_states=None)
        drafts.append(previous := best.argmax(-1) + tensors["d2t"][best.argmax(-1)])
    return logits, torch.stack(drafts, dim=1)


def _random_model(name):
    """-> the model, and the tensors of its checkpoint."""
    settings, more = drafters.CONFIGS[name], {}
    if name == "speculators":  # The same network in SpecForge's terms.
        layers = {"layer_types": settings["transformer_layer_config"]["layer_types"]}
        settings = drafters.CONFIGS["dspark"] | layers | {"block_size": settings["block_size"]}
        more = {"d2t": (320,), "lm_head.weight": (320, 128), "t2d": (1024,)}
    config = Qwen3Config(**settings, attn_implementation="sdpa")
    kinds = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}
    model = (kinds.get(name) or _specforge("modeling.draft.dspark").DSparkDraftModel)(config)
    if more:
        model.markov_head.markov_w2 = torch.nn.Linear(64, 320, bias=False)
    own = {k.replace("codebook.weight", "codebook"): x.shape for k, x in model.state_dict().items()}
    tensors = {k: torch.from_numpy(drafters.random_tensor(k, x)) for k, x in (own | more).items()}
    _load(model, {key: tensors[key] for key in own})
    return model.eval(), tensors


def _load(model, tensors):
    model.load_state_dict({k.replace("codebook", "codebook.weight"): x for k, x in tensors.items()})


def _specforge(module):
    """One of its modules, without the packages' `__init__` files, which import whole servers."""
    parts = ["specforge", *module.split(".")]
    known = sys.modules.get("specforge")
    paths = (
        known.__path__ if known else importlib.util.find_spec(parts[0]).submodule_search_locations
    )
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(name := ".".join(parts[:depth]), ModuleType(name))
        package.__path__ = [str(Path(paths[0], *parts[1:depth]))]
    return importlib.import_module(".".join(parts))
