"""A tiny model of each family that the docs' table lists, with weights under which every part counts."""

import copy
from dataclasses import dataclass, field

import torch
import transformers

from tests import tiny

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
TEXT = tiny.FAST["llama"] | {"vocab_size": 12, "eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS, "pad_token_id": 0}
TEXT["max_position_embeddings"] = 256

WINDOW = {"sliding_window": 5, "layer_types": [SLIDING, FULL]}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 16, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT["num_key_value_heads"] = 4
MIXED = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
DELTA = MIXED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
CONV = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_auto_adjust_ff_dim": False}
SHARED = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "sliding_window": 5, "num_kv_shared_layers": 2}
SHARED |= {"vocab_size_per_layer_input": 12, "hidden_size_per_layer_input": 8}
AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER["patch_size"] = 2


@dataclass(frozen=True)
class Family:
    title: str
    has: str  # what it asks of the fast path
    text: dict
    tower: dict | None = None
    wrapper: dict = field(default_factory=dict)


def _tiny(kind, title, has=""):
    return Family(title, has, (tiny.FAST | tiny.PLAIN)[kind])


FAMILIES = {
    "llama": _tiny("llama", "Llama"),
    "mistral": _tiny("mistral", "Mistral", "a sliding window"),
    "qwen2": _tiny("qwen2", "Qwen2"),
    "qwen3": _tiny("qwen3", "Qwen3"),
    "gemma2": _tiny("gemma2", "Gemma 2", "capped scores and logits"),
    "granite": _tiny("granite", "Granite", "scaled logits"),
    "phi3": _tiny("phi3", "Phi-3"),
    "gpt2": _tiny("gpt2", "GPT-2"),
    "olmo3": Family("OLMo 3", "a sliding window", TEXT | WINDOW),
    "mixtral": _tiny("mixtral", "Mixtral", "experts"),
    "qwen3_moe": _tiny("qwen3_moe", "Qwen3-MoE", "experts"),
    "glm4_moe": Family("GLM-4.5", "experts", TEXT | ROUTED),
    "deepseek_v3": Family("DeepSeek V3", "latent attention, experts", TEXT | ROUTED | LATENT),
    "gpt_oss": Family(
        "gpt-oss", "attention sinks, experts", TEXT | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "qwen3_next": Family("Qwen3-Next", "gated delta nets, experts", TEXT | DELTA | QWEN_EXPERTS),
    "olmo_hybrid": Family("OLMo Hybrid", "gated delta nets", TEXT | DELTA),
    "kimi_linear": Family(
        "Kimi Linear",
        "delta attention, latent attention, experts",
        TEXT | MIXED | ROUTED | LATENT | {"num_local_experts": 4, "linear_head_dim": 8, "linear_num_heads": 2},
    ),
    "lfm2": Family("LFM2", "short convolutions", TEXT | CONV),
    "lfm3": Family(
        "LFM3",
        "short convolutions, a sliding window",
        TEXT | {"num_hidden_layers": 4, "layer_types": ["conv", SLIDING, "conv", FULL], "sliding_window": 5},
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        "Mamba 2, experts",
        TEXT
        | ROUTED
        | {"num_hidden_layers": 5, "layers_block_type": [LINEAR, "moe", FULL, LINEAR, "mlp"]}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
        | {"moe_shared_expert_intermediate_size": 16},
    ),
    "granitemoehybrid": Family(
        "Granite 4 H",
        "Mamba 2, experts, scaled logits",
        TEXT | MIXED | MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 16, "logits_scaling": 3.0},
    ),
    "falcon_h1": Family(
        "Falcon-H1",
        "Mamba 2 beside attention, scaled logits",
        TEXT | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    ),
    "mamba2": Family(
        "Mamba 2",
        "no attention at all",
        TEXT | {"num_heads": 8, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    ),
    "qwen3_5": Family(
        "Qwen3.5", "gated delta nets, positions on several axes", TEXT | DELTA | {"rope_parameters": AXES}, QWEN_TOWER
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE",
        "gated delta nets, experts",
        TEXT | DELTA | QWEN_EXPERTS | {"rope_parameters": AXES},
        QWEN_TOWER,
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "positions on several axes",
        TEXT | {"rope_parameters": AXES},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL",
        "positions on several axes",
        TEXT | {"rope_parameters": AXES},
        QWEN_TOWER | {"fullatt_block_indexes": [0]},
    ),
    "gemma3": Family(
        "Gemma 3",
        "a sliding window",
        TEXT | WINDOW | {"query_pre_attn_scalar": 8},
        TOWER | {"image_size": 32},
        {"mm_tokens_per_image": 4},
    ),
    "gemma3n_text": Family(
        "Gemma 3n, text",
        "keys shared between layers",
        TEXT | SHARED | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "gemma4": Family(
        "Gemma 4",
        "keys shared between layers",
        TEXT | SHARED | {"global_head_dim": 16},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8},
    ),
    "llama4": Family(
        "Llama 4",
        "chunked attention, queries scaled by position, experts",
        TEXT
        | {"intermediate_size_mlp": 48, "num_local_experts": 4, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 7, "floor_scale": 4, "attn_scale": 0.5},
        TOWER | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": Family(
        "Ministral 3",
        "queries scaled by position",
        TEXT
        | {"model_type": "ministral3"}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
            | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
        },
        TOWER,
        {"image_token_index": 99},
    ),
    "muse_glimmer": Family(
        "Muse Glimmer",
        "scaled and capped logits",
        TEXT | WINDOW,
        TOWER,
        {"out_hidden_size": 64, "projector_hidden_size": 16},
    ),
    "jamba": Family(
        "Jamba",
        "Mamba 1, experts",
        TEXT
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4}
        | {"mamba_d_state": 8, "mamba_dt_rank": 4, "use_mamba_kernels": False},
    ),
    "glm_moe_dsa": Family(
        "GLM-5",
        "an indexer that picks keys",
        TEXT | ROUTED | LATENT | {"index_topk": 24, "index_head_dim": 16, "index_n_heads": 32},
    ),
    "bloom": _tiny("bloom", "BLOOM", "ALiBi"),
}


@torch.no_grad()
def model(kind, **changes):
    """As initialised, a state is soon forgotten and a sink weighs nothing, so a fault in either would not show."""
    family = FAMILIES[kind]
    text = {name: TEXT[name] for name in ("vocab_size", "eos_token_id", "bos_token_id", "pad_token_id")}
    text = copy.deepcopy(text | family.text | changes)
    torch.manual_seed(0)
    if family.tower is None:
        config = transformers.AutoConfig.for_model(kind, **text)
        built = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    else:
        parts = {"text_config": text, "vision_config": dict(family.tower)} | family.wrapper
        built = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(kind, **parts))
    for name, weight in built.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-4, -2)
        elif name.endswith("sinks"):
            weight.uniform_(1, 3)
        elif weight.ndim == 3 and weight.shape[1] == 1:  # a depthwise convolution
            weight.normal_(0, 0.5)
        elif weight.ndim > 1 or name.endswith("dt_bias"):
            weight.normal_(0, 0.15)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    return built.eval()
