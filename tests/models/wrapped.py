"""Tiny language models beside a vision tower, as such families are published."""

import copy

import torch
import transformers

from tests import tiny

TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
TEXT |= {"num_key_value_heads": 1, "vocab_size": 12, "max_position_embeddings": 128, "initializer_range": 0.15}
TEXT |= {"eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS, "pad_token_id": None}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 4, "patch_size": 2}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 16}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "spatial_merge_size": 1}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
FULL = {"layer_types": ["full_attention"]}
QWEN = FULL | {"rope_parameters": ROPE}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LLAMA4_TOWER = TOWER | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}

# The text config, the tower's, and the rest.
FAMILIES = {
    # AutoModelForCausalLM takes the language model out of these,
    "qwen3_5": (QWEN, QWEN_TOWER, {}),
    "qwen3_5_moe": (QWEN | EXPERTS, QWEN_TOWER, {}),
    "llama4": ({"intermediate_size_mlp": 16, "num_local_experts": 2}, LLAMA4_TOWER, {}),
    # loads these whole,
    "gemma3": (FULL | {"query_pre_attn_scalar": 8}, TOWER, {"mm_tokens_per_image": 4}),
    "gemma4": (
        FULL
        | {"pad_token_id": 0, "global_head_dim": 8, "vocab_size_per_layer_input": 12, "hidden_size_per_layer_input": 4},
        TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
        {},
    ),
    # and refuses these.
    "qwen3_vl": ({"rope_parameters": ROPE}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}, {}),
    "llava_next": ({}, TOWER, {"image_token_index": 99}),  # which has a weight in no layer
    "smolvlm": ({}, TOWER, {"pad_token_id": 0}),
}


def config(family, sizes=None, **options):
    text, tower, rest = copy.deepcopy(FAMILIES[family])
    return transformers.AutoConfig.for_model(
        family, text_config=TEXT | text | (sizes or {}), vision_config=tower, **rest | options
    )


def model(family="gemma3", **sizes):
    torch.manual_seed(0)
    return tiny.nudged(transformers.AutoModelForImageTextToText.from_config(config(family, sizes)).eval(), size=0.1)


def classifier(family="gemma3"):
    torch.manual_seed(1)
    return transformers.AutoModelForSequenceClassification.from_config(config(family, num_labels=1)).eval()


def of_the_tower(name):
    return not any(word in name for word in ("language_model", "text_model", "lm_head", "score", "value_head"))


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.tensor([[4, 5, 6, 7, 8]])).logits
