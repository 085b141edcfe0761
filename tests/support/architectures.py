"""A tiny random checkpoint of any causal architecture in Transformers, and the trial that it must pass."""

import dataclasses
import random
import re

import torch
from transformers import CONFIG_MAPPING, AutoConfig

import sglang_repro as sgl
from tests.support.checkpoints import Judge, generators, write_tokenizer, write_weights
from tests.support.engines import assert_nothing_held, greedy

# By the names that configs give them. The first pattern that matches counts.
SIZES = {
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|depth": 4,
    r"num_kv_shared_layers|num_.*key_value_heads|(num|n)_kv_heads|kv_n_heads": 2,
    r".*attention_heads|(num|n)_heads?": 4,
    r"hidden_size|d_model|n_embd|.*embed(ding)?_(size|dim)|word_embed_proj_dim|pooler_.*_size": 32,
    r"qk_rope_head_dim|rotary_dim|hidden_size_per_layer_input": 4,
    r"image_size": 32,
    r"patch_size": 8,
    r"mm_tokens_per_image": 4,
    r"v_head_dim": 6,
    r"global_head_dim|.*lora_rank": 16,
    r"(.*_)?head_dim|kv_channels": 8,
    r".*(moe|expert).*_size": 22,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|dff|mlp_dim": 48,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_top_?k": 2,
    r"(num|n)_shared_experts|n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"sliding_window|local_attention": 12,
    r"sliding_window_pattern|no_rope_layer_interval|global_attn_every_n_layers": 2,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
}
LATENT = {"num_key_value_heads": 4}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# What the rules above would get wrong, or leave unused.
PARTICULAR = {
    "dory": {"initializer_range": 0.2},  # It divides its scores by the square of that.
    "bamba": MAMBA,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 500.0}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 2.0},
        "ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS | {"global_head_dim": 16, "num_kv_shared_layers": 2},
    "gpt_oss": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["full_attention"] * 4},
    "hrm_text": {"prefix_lm": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "qwen3_moe": {"norm_topk_prob": True},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "xlm": {"emb_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(config_class, vocabulary):
    settings = {}
    for field in dataclasses.fields(config_class):
        name, default = field.name, field.default
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in config_class.sub_configs and (usual := getattr(config_class(), name)):
            part = type(usual)
            settings[name] = tiny_settings(part, vocabulary) | PARTICULAR.get(part.model_type, {})
        elif name == "is_decoder":
            settings[name] = True
        elif "vocab_size" in name and isinstance(default, int) and default > vocabulary:
            settings[name] = vocabulary
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            settings[name] = {"pad": 0, "eos": 2}.get(name[:3], 1)
        elif size and (default or name in ("head_dim", "num_key_value_heads") or "expert" in name):
            settings[name] = size
    if "kv_lora_rank" in settings:
        settings = {name: size for name, size in settings.items() if name != "head_dim"} | LATENT
    return settings


def write_architecture(folder, model_type, dtype=None, **changes):
    """Returns Transformers' model of it, as the judge."""
    config_class = CONFIG_MAPPING[model_type]
    settings = tiny_settings(config_class, write_tokenizer(folder))
    config = config_class(**settings | PARTICULAR.get(model_type, {}) | changes)
    with torch.device("meta"):
        if (count := generators(config).from_config(config).num_parameters()) > 10**7:
            raise ValueError(f"{model_type} still has {count} parameters")
    return judge_of(write_weights(folder, config, dtype))


def judge_of(folder):
    """Only eager attention has every model's soft cap and sinks."""
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return Judge(
        generators(AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, use_kernels=False, **settings)
        .eval(),
        None,
    )


def assert_right(engine, judge):
    """Cold, on a second turn, at a branch, and among others in a pool that evicts."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 300) for _ in range(count)]

    def ask(*prompts):
        results = engine.generate(input_ids=list(prompts), sampling_params=greedy(4), return_logprob=True)
        for prompt, result in zip(prompts, results, strict=True):
            judge.assert_greedy(prompt, result)
        return results[0]

    first = tokens(30)
    second = ask(first + ask(first)["output_ids"] + tokens(5))
    assert second["meta_info"]["cached_tokens"] == 33
    assert ask(first[:22] + tokens(6))["meta_info"]["cached_tokens"] == 22
    ask(tokens(31), first[:17] + tokens(9), tokens(25))
    assert engine.stats()["evicted_tokens"] > 0
    assert_nothing_held(engine)


def small_engine(folder, **options):
    return sgl.Engine(folder, **{"kv_tokens": 80, "step_tokens": 7, "dtype": "float32"} | options)
