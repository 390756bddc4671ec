"""Write tests/data/quantized with the installed version of one quantization library.

    python scripts/make_quantized.py LIBRARY [CASE ...]

It needs the `oracle` extra and that library, which is one of `LIBRARIES`. Each folder gets what the
library saved, and transformers' float32 logits for the weights that it says those files stand for.
"""

import copy
import json
import shutil
import sys
import tempfile
import traceback
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import tiny
from tests.support.paths import DATA

TOKENS = torch.arange(0, 32, 3)[None]
SIZES = {"vocab_size": 32, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SIZES | {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}


def new_model(hybrid=False):
    if hybrid:
        config = transformers.Qwen3_5MoeTextConfig(**copy.deepcopy(HYBRID))
    else:
        config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, intermediate_size=64)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        values = tiny.random_tensor(name, parameter.shape) + ("norm" in name and not hybrid)
        parameter.data = torch.from_numpy(values).bfloat16().float()
    return model


def logits_with(weights, hybrid=False):
    """`weights` are dequantized matrices by module name, with experts fused or one by one."""
    model = new_model(hybrid)
    for name, weight in weights.items():
        experts, _, rest = name.partition(".experts.")
        if not rest:
            model.get_submodule(name).weight.data = weight.float()
            continue
        number, matrix = rest.split(".")
        fused = model.get_submodule(f"{experts}.experts")
        gate, up = fused.gate_up_proj.data[int(number)].chunk(2)
        targets = {"gate_proj": gate, "up_proj": up, "down_proj": fused.down_proj.data[int(number)]}
        targets[matrix].copy_(weight)
    return model(TOKENS).logits[0].numpy()


def linears(model):
    named = model.named_modules()
    return {n: x for n, x in named if isinstance(x, torch.nn.Linear) and n != "lm_head"}


def save(folder, model, tensors, scheme=None):
    model.config.save_pretrained(folder)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    if scheme:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def compressed_tensors(folder, groups, layout=None):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import utils

    model, weights = new_model(), {}
    config = q.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        args, weight, extra = module.quantization_scheme.weights, module.weight.data, {}
        if hasattr(module, "weight_global_scale"):
            extra["global_scale"] = utils.generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data = extra["global_scale"]
        down, across = (*module.weight_scale.shape, 1)[:2]
        blocks = weight.reshape(down, -1, across, weight.shape[1] // across)
        ranges = (
            x.reshape(module.weight_scale.shape) for x in (blocks.amin((1, 3)), blocks.amax((1, 3)))
        )
        scale, zero = utils.calculate_qparams(*ranges, args, **extra)
        module.weight_scale.data = scale
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
        if hasattr(module, "weight_g_idx"):
            extra["g_idx"] = (torch.randperm(weight.shape[1]) // args.group_size).int()
            module.weight_g_idx.data = extra["g_idx"]
        for key, parameter in module.named_parameters():
            if key.startswith("input_"):
                parameter.data.fill_(1)
        weights[name] = q.fake_quantize(weight, scale, zero, args, **extra)
        module.quantization_status = q.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    if hasattr(compressor, "compress_model"):
        compressor.compress_model(model)
        save(folder, model, model.state_dict())
    else:
        save(folder, model, compressor.compress(model, model.state_dict()))
    compressor.update_config(folder)
    return logits_with(weights)


def compressed_cases(release):
    def ints(bits, size=None, target="Linear", **more):
        strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
        return {target: {"targets": [target], "weights": {"num_bits": bits} | strategy | more}}

    def packed(groups):
        return partial(compressed_tensors, groups=groups, layout="pack-quantized")

    def preset(name, layout):
        return partial(compressed_tensors, groups={name: ["Linear"]}, layout=layout)

    cases = {"w8a8": preset("W8A8", "int-quantized")}
    if release < (0, 10):
        return cases | {"int4-zeros": packed(ints(4, 32, symmetric=False))}
    cases |= {
        "nvfp4": preset("NVFP4", "nvfp4-pack-quantized"),
        "int3-zeros": packed(ints(3, 32, symmetric=False)),
        "int6-channel": packed(ints(6)),
    }
    if release < (0, 13):
        return cases | {"act-order": packed(ints(4, 32, actorder="group"))}
    embedding = {"embedding": packed(ints(4, 64) | ints(8, 32, "Embedding"))}
    if release < (0, 18):
        return embedding | {
            "embedding-channel": packed(ints(4) | ints(8, None, "Embedding")),
            "int5": packed(ints(5, 32)),
        }
    return (cases | embedding) | {
        "int7-zeros": packed(ints(7, 32, symmetric=False)),
        "mxfp4": preset("MXFP4", "mxfp4-pack-quantized"),
        "mxfp8": preset("MXFP8", "mxfp8-quantized"),
        "fp8": preset("FP8_DYNAMIC", "float-quantized"),
    }


def modelopt(folder, recipe, hybrid=False, fp8_attention=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model, config = new_model(hybrid).bfloat16(), copy.deepcopy(getattr(mtq, recipe))
    model.config.architectures = [type(model).__name__]
    if fp8_attention:
        fp8 = {"num_bits": (4, 3), "axis": None}
        for kind in ("weight", "input"):
            config["quant_cfg"].append(
                {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": fp8}
            )
    mtq.quantize(model, config, lambda model: model(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    saved, weights = load_file(folder / "model.safetensors"), {}
    for name in [x.removesuffix(".weight_scale") for x in saved if x.endswith(".weight_scale")]:
        codes, scale = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
        shape = torch.Size((len(codes), codes.shape[1] * (1 + (codes.dtype == torch.uint8))))
        if f"{name}.weight_scale_2" in saved:
            kind = qtensor.NVFP4QTensor
            options = {"double_scale": saved[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
        elif scale.dtype == torch.uint8:
            kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
            options = {"block_sizes": {-1: 32}}
        else:
            kind, options, scale = qtensor.FP8QTensor, {}, scale.reshape(-1, 1)
        matrix = kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **options)
        weights[name.replace("language_model.", "")] = matrix
    return logits_with(weights, hybrid)


def modelopt_cases(release):
    cases = {"fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG")}
    if release < (0, 44):  # Its NVFP4 needs CUDA.
        return cases
    return cases | {
        "nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
        "hybrid-mixed": partial(
            modelopt, recipe="NVFP4_DEFAULT_CFG", hybrid=True, fp8_attention=True
        ),
        "fp8-channel": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "mxfp4": partial(modelopt, recipe="MXFP4_DEFAULT_CFG"),
        "mxfp8": partial(modelopt, recipe="MXFP8_DEFAULT_CFG"),
    }


def auto_round(folder, layout="auto_round", hybrid=False, **options):
    from auto_round import AutoRound

    words = tiny.write(folder.with_name("tokenizer"), {}, {})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(words / "tokenizer.json"))
    options = options if "scheme" in options else {"group_size": 32} | options
    rounder = AutoRound(new_model(hybrid), tokenizer, iters=0, disable_opt_rtn=True, **options)
    model, _ = rounder.quantize()
    weights = {n.removesuffix(".orig_layer"): x.weight.clone() for n, x in linears(model).items()}
    rounder.save_quantized(str(folder), format=layout)
    return logits_with(weights, hybrid)


def auto_round_cases(release):
    cases = {
        "int4": partial(auto_round, layer_config={"model.layers.0.mlp.down_proj": {"bits": 8}}),
        "int2-zeros": partial(auto_round, bits=2, sym=False),
        "int3": partial(auto_round, bits=3),
        "as-gptq": partial(auto_round, layout="auto_gptq"),
    }
    sample = {"dataset": [torch.arange(32)[None]], "seqlen": 32, "nsamples": 1, "batch_size": 1}
    if release < (0, 16):
        return cases | {"int4-zeros": partial(auto_round, sym=False)}
    return cases | {
        "hybrid": partial(auto_round, hybrid=True),
        "int5-zeros": partial(auto_round, bits=5, sym=False),
        "as-awq": partial(auto_round, layout="auto_awq"),
        "mxfp4": partial(auto_round, scheme="MXFP4"),
        "nvfp4": partial(auto_round, scheme="NVFP4", **sample),
    }


def rounded(weight, bits, symmetric):
    """Round to the nearest, in groups of 32. -> the weights, the scales and the zero points."""
    groups, top = weight.reshape(len(weight), -1, 32), 2**bits - 1
    low = -groups.abs().amax(-1) if symmetric else groups.amin(-1)
    scales = (((-low if symmetric else groups.amax(-1)) - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    levels = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    return ((levels - zeros[..., None]) * scales[..., None]).flatten(1), scales, zeros


def packed_by(pack, folder, scheme, bits, symmetric):
    """Only the library's packer and config run, because its whole quantizer wants a GPU."""
    model, weights = new_model(), {}
    for name, linear in linears(model).items():
        weights[name], scales, zeros = rounded(linear.weight.data, bits, symmetric)
        linear.weight.data = weights[name]
        model.set_submodule(name, pack(linear, scales, zeros))
    save(folder, model, model.state_dict(), scheme)
    return logits_with(weights)


def gptqmodel(folder, bits, symmetric):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=32, sym=symmetric, offload_to_disk=False)

    def pack(linear, scales, zeros):
        sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
        packed = TorchLinear(bits, 32, symmetric, False, **sizes, bias=False)
        packed.pack_original(linear, scales, zeros, torch.arange(linear.in_features).int() // 32)
        convert_gptq_v2_to_v1_format_module(packed, config)
        return packed

    return packed_by(pack, folder, config.to_dict(), bits, symmetric)


def gptqmodel_cases(release):
    return {
        "int4": partial(gptqmodel, bits=4, symmetric=True),
        "int4-zeros": partial(gptqmodel, bits=4, symmetric=False),
        "int3-zeros": partial(gptqmodel, bits=3, symmetric=False),
    }


def autoawq(folder):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM

    def pack(linear, scales, zeros):
        return WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)

    return packed_by(pack, folder, AwqConfig(q_group_size=32).to_transformers_dict(), 4, False)


LIBRARIES = {
    "compressed-tensors": ("compressed-tensors", compressed_cases),
    "modelopt": ("nvidia-modelopt", modelopt_cases),
    "auto-round": ("auto-round", auto_round_cases),
    "gptqmodel": ("gptqmodel", gptqmodel_cases),
    "autoawq": ("autoawq", lambda release: {"int4-zeros": autoawq}),
}


def main(library, *chosen):
    package, list_cases = LIBRARIES[library]
    cases, failed = list_cases(tuple(map(int, version(package).split(".")[:2]))), []
    for name in chosen or cases:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            (written := Path(scratch, "model")).mkdir()
            try:
                logits = cases[name](written)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            folder = DATA / "quantized" / f"{library}-{version(package)}-{name}"
            folder.mkdir(parents=True, exist_ok=True)
            for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
                for file in written.rglob(pattern):
                    shutil.copyfile(file, folder / file.name)
            np.save(folder / "logits.npy", logits)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
