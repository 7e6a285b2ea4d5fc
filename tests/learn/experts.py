"""Tiny mixtures of experts. Those whose config declares a coefficient declare 0, unless a test says otherwise."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_TEXT = {"vocab_size": 12, "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None, "initializer_range": 0.15}
_TEXT |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 128}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
_OFF = {"router_aux_loss_coef": 0.0}
_LOCAL = _OFF | {"num_local_experts": 4}
_QWEN = _OFF | {"num_experts": 4, "moe_intermediate_size": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _QWEN | _HYBRID | {"shared_expert_intermediate_size": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_LOSS_FREE = {"n_routed_experts": 4, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
FAMILIES = {
    "mixtral": _LOCAL,
    "qwen3_moe": _QWEN,
    "olmoe": _OFF | {"num_experts": 4},
    "gpt_oss": _LOCAL | {"sliding_window": 5, "rope_parameters": _ROPE},
    "granitemoe": _LOCAL,
    "granitemoehybrid": _LOCAL
    | _HYBRID
    | {"shared_intermediate_size": 8, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "jamba": _OFF
    | {
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
    "qwen3_next": _DELTA,
    "qwen3_5_moe": _DELTA | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}},
    "llama4": _LOCAL | {"intermediate_size_mlp": 16},
    "deepseek_v3": _LOSS_FREE | _LATENT | {"first_k_dense_replace": 1},
    "glm4_moe": _LOSS_FREE | {"first_k_dense_replace": 1},
    "nemotron_h": _LOSS_FREE
    | {"layers_block_type": ["full_attention", "moe"], "moe_shared_expert_intermediate_size": 8},
}
_VISION = {
    "llama4": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "qwen3_5_moe": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 16,
        "patch_size": 2,
    },
}


def model(family="mixtral", **options):
    torch.manual_seed(0)
    text = copy.deepcopy(_TEXT | FAMILIES[family] | options)
    if family in _VISION:
        config = AutoConfig.for_model(family, text_config=text, vision_config=dict(_VISION[family]))
        built = AutoModelForImageTextToText.from_config(config)
    else:
        built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **text))
    with torch.no_grad():
        for weight in built.parameters():
            if weight.ndim > 1:  # some routers start at 0, where every choice is a tie
                weight.normal_(std=0.15)
    return built.eval()
