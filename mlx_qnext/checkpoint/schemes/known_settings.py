"""Settings of the quantization libraries that we know, beyond those that the decoders use.

Most are harmless. They say how the levels were chosen, which modules were left alone (the tensors
show that), which kernel to run, or how to quantize activations and the KV cache, which we run at
full precision.
"""

AUTO_ROUND_INTEGERS = ("int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym", "opt_rtn_int_sym")
AUTO_ROUND_ROTATIONS = dict.fromkeys(
    ("rotation_config", "rotation_configs", "hadamard_config", "spinquant_config"),
    "rotates the weights",
)

# AutoRound writes these into the configs of all the formats that it exports.
AUTO_ROUND = {
    *("autoround_version", "provider", "dataset", "iters", "nsamples", "seqlen", "seed", "lr"),
    *("batch_size", "train_bs", "minmax_lr", "amp", "gradient_accumulate_steps", "scale_dtype"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext"),
    *("low_gpu_mem_usage", "disable_opt_rtn", "supported_types", "regex_config", "fp_layers"),
    *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "ignore_layers"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "in_blocks"),
    *("static_kv_dtype", "static_kv_granularity"),
    *("static_attention_dtype", "static_attention_granularity"),
}

# From GPTQModel, AutoGPTQ, AutoAWQ, optimum and transformers.
GPTQ_AND_AWQ = AUTO_ROUND | {
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "mse", "meta"),
    *("act_group_aware", "hyb_act", "gptaq", "v2", "v2_alpha", "fallback", "failsafe", "hessian"),
    *("tokenizer", "model_seqlen", "pad_token_id", "cache_block_outputs", "max_input_length"),
    *("module_name_preceding_first_block", "modules_in_block_to_quantize", "lm_head"),
    *("modules_to_not_convert", "model_name_or_path", "model_file_base_name", "activation"),
    *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "do_fuse"),
    *("fuse_max_seq_len", "modules_to_fuse"),
    "zero_point",  # AWQ stores its zero points even if they are all the middle level.
}

FP8 = AUTO_ROUND | {
    *("activation_scheme", "kv_cache_scheme", "kv_cache_quant_algo", "dequantize", "producer"),
    *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore"),
    # The tensors' types and shapes say the same as these.
    *("weight_per_tensor", "act_per_tensor", "bits", "group_size", "sym", "data_type"),
    *("packing_format", "extra_config"),
}

COMPRESSED_TENSORS = {
    *("version", "provider", "producer", "quantization_status", "global_compression_ratio"),
    *("ignore", "kv_cache_scheme", "attention_input_activations", "run_compressed", "dequantize"),
    "use_optimized_inference",
}
COMPRESSED_GROUP = {"input_activations", "output_activations"}
COMPRESSED_WEIGHTS = {"observer", "observer_kwargs", "zp_dtype"}

MODELOPT = {
    *("producer", "quant_library", "ignore", "exclude_modules", "modules_to_not_convert"),
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported"),
    "config_groups",  # It restates `quant_algo` for readers of compressed-tensors.
}
