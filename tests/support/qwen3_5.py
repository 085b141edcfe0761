"""Tiny random checkpoints of Qwen3.5."""

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

SHAPE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 110,
}


def write_qwen3_5(folder, experts=False, **changes):
    family = "qwen3_5_moe_text" if experts else "qwen3_5_text"
    write_checkpoint(folder, family, **SHAPE | (EXPERTS if experts else {}) | changes)
    tensors = load_file(file := folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # Some heads must remember a whole prompt, or a wrong state would hide.
            tensor[::2] -= 6
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor -= 1
    save_file(tensors, file, {"format": "pt"})
    return folder
