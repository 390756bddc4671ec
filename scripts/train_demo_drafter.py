"""Train the tiny DFlash 2 drafter for `demo` that the tests use.

It uses the `dflash` package's classes and nothing of mlx_qnext, so the drafter is an independent
check of our graph. Needs the `oracle` extra, and `pip install --no-deps dflash`.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
from demo.batches import draw_batches, stack
from demo.conversations import Author
from demo.optimizer import make_optimizers
from demo.tokenizer import END_OF_TEXT, word_pieces
from dflash.model import DFlash2DraftModel, extract_context_feature
from safetensors.torch import save
from torch.nn.functional import cross_entropy, pad
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Qwen3Config

ROOT = Path(__file__).resolve().parents[1]
DEMO, STORED = ROOT / "mlx_qnext" / "demo", ROOT / "tests" / "data" / "demo-dflash2"
BLOCK, WINDOW, TAPS = 8, 32, [0, 1, 2]
BLOCKS_PER_STEP, WARMUP_STEPS, TURNS = 48, 30, [1, 1, 2]
NO_LABEL = -100

# The target's tapped layers [WINDOW, taps * hidden], which positions of those exist [WINDOW],
# and the anchor followed by its labels [BLOCK].
Example = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def drafter_settings(mask_token: int) -> dict:
    return {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dflash_config": {
            "block_size": BLOCK,
            "conv_group_size": 16,
            "conv_kernel_size": 2,
            "mask_token_id": mask_token,
            "selector_rank": 16,
            "selector_top_k": 16,
            "target_layer_ids": TAPS,
        },
        "head_dim": 32,
        "hidden_size": 128,
        "initializer_range": 0.05,
        "intermediate_size": 128,
        "is_causal": False,
        "layer_types": ["sliding_attention"] * 2,
        "max_position_embeddings": 32768,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "num_target_layers": 4,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 1000, "rope_type": "default"},
        "sliding_window": WINDOW,
        "use_sliding_window": True,
        "vocab_size": 1024,
    }


@torch.no_grad()
def draw_examples(target: PreTrainedModel, batches: list) -> list[Example]:
    """One example for each token of a reply but its last."""
    examples = []
    for batch in batches:
        tokens, _ = stack(batch, "cpu")
        states = target.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
        tapped = pad(extract_context_feature(states, TAPS), (0, 0, WINDOW, 0))
        exists = torch.arange(tapped.shape[1]) >= WINDOW
        for row, conversation in enumerate(batch):
            for reply in conversation.replies:
                labels = pad(tokens[row, : reply.end], (0, BLOCK), value=NO_LABEL)
                examples += [
                    (tapped[row, n : n + WINDOW], exists[n : n + WINDOW], labels[n : n + BLOCK])
                    for n in range(reply.start, reply.end - 1)
                ]
    return examples


def loss_of(
    drafter: DFlash2DraftModel, target: PreTrainedModel, examples: list[Example]
) -> torch.Tensor:
    tapped, exists, labels = map(torch.stack, zip(*examples, strict=True))
    block = torch.full_like(labels, drafter.mask_token_id)
    block[:, 0] = labels[:, 0]
    positions = torch.arange(WINDOW + BLOCK)  # RoPE is relative, so every window can start at 0.
    is_near = positions[WINDOW:, None] - positions < WINDOW
    visible = is_near & pad(exists, (0, BLOCK), value=True)[:, None, None]
    hidden = drafter(positions[None], visible, target.get_input_embeddings()(block), tapped)

    scored, selector = labels[:, 1:] != NO_LABEL, drafter.candidate_selector
    hidden, before, wanted = hidden[:, 1:][scored], labels[:, :-1][scored], labels[:, 1:][scored]
    logits = target.lm_head(hidden)
    link = selector.predecessor_codebook(before) * selector.hidden_projection(hidden)
    scores = logits + link @ selector.successor_codebook.weight.T
    return cross_entropy(logits, wanted) + cross_entropy(scores, wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="batches to train on")
    parser.add_argument("--output", type=Path, default=STORED, help="the drafter's folder")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    tokenizer = AutoTokenizer.from_pretrained(DEMO)
    target = AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32).requires_grad_(False)
    settings = drafter_settings(tokenizer.convert_tokens_to_ids(END_OF_TEXT))
    drafter = DFlash2DraftModel(Qwen3Config(**settings))
    for name, weight in drafter.named_parameters():
        if name.endswith("base_kernel"):  # The package leaves it uninitialized.
            weight.data = torch.tensor([1.0, 0.0])[:, None].expand_as(weight).clone()
    author = Author(random.Random("drafter"), word_pieces(tokenizer))
    optimizers = make_optimizers(drafter)
    peaks = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]

    examples, losses = [], []
    for step in range(1, args.steps + 1):
        if len(examples) < BLOCKS_PER_STEP:
            examples = draw_examples(target, draw_batches(tokenizer, author, TURNS))
            author.rng.shuffle(examples)
        loss = loss_of(drafter, target, [examples.pop() for _ in range(BLOCKS_PER_STEP)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        for optimizer, peak in zip(optimizers, peaks, strict=True):
            share = min(1.0, step / WARMUP_STEPS, 2 * (1 - step / args.steps))
            optimizer.param_groups[0]["lr"] = peak * share
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if step % 100 == 0:
            mean = sum(losses[-100:]) / 100
            print(f"step {step}: loss {mean:.3f}, {time.process_time():.0f} s of CPU", flush=True)

    # The published drafters store their codebooks without `.weight`.
    tensors = {
        name.replace("codebook.weight", "codebook"): tensor.bfloat16()
        for name, tensor in drafter.state_dict().items()
    }
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (args.output / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))


if __name__ == "__main__":
    main()
