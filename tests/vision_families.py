"""More vision-language families than `vision.py` has, tiny, each with its own processor."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import transformers

from tests import families, tiny, vision

_TEXT = tiny.FAST["llama"] | {"max_position_embeddings": 512, "pad_token_id": 0}
_TEXT |= {"eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS}
_LLAMA = {"model_type": "llama"}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
_SQUARE = _TOWER | {"image_size": 16}
_CLIP = _SQUARE | {"model_type": "clip_vision_model"}
_SIGLIP = _SQUARE | {"model_type": "siglip_vision_model"}
_SIZE = {"size": {"height": 16, "width": 16}}
_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 32}
_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_IDS = {"video_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
_QWEN_SIZES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
_ERNIE_NAMES = ("image", "video", "image_start", "image_end", "video_start", "video_end")
_ERNIE_MARKS = {f"{name}_token": f"<{name}>" for name in _ERNIE_NAMES}
_TILES = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_TILES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


@dataclass(frozen=True)
class Family:
    title: str
    has: str
    text: dict[str, Any] = field(default_factory=dict)
    tower: dict[str, Any] = field(default_factory=dict)
    wrapper: dict[str, Any] = field(default_factory=dict)
    processor: tuple[str, dict[str, Any]] | None = None  # None for those of `vision.py`
    image_processor: tuple[str, dict[str, Any]] | None = None
    marks: list[str] = field(default_factory=lambda: ["<image>"])  # the placeholder first
    named: dict[str, str] = field(default_factory=dict)  # the marks that the tokenizer has names for
    slot: str = "<image>"
    stand_in: Callable | None = None  # for a processor that needs torchvision: the tensors, and a picture's text


def _like_pixtral(pixels):
    return {"pixel_values": pixels, "image_sizes": torch.full((len(pixels), 2), 16)}, "<image><image><break>" * 2


def _like_lfm2(pixels):
    patches = pixels.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 4, 5, 1).reshape(len(pixels), 16, -1)
    shapes = {"spatial_shapes": torch.full((len(pixels), 2), 4)}
    mask = {"pixel_attention_mask": torch.ones(len(pixels), 16, dtype=torch.int32)}
    return {"pixel_values": patches} | shapes | mask, "<image>" * 4


class StandIn(transformers.LlavaProcessor):
    """Makes each picture 16 pixels square, and has `made_of` do the rest."""

    def __call__(self, images=None, text=None, **_):
        (text,) = [text] if isinstance(text, str) else text
        tensors = {}
        if images and images != [[]]:
            tensors, words = self.made_of(self.image_processor(images, return_tensors="pt").pixel_values)
            text = text.replace("<image>", words)
        return transformers.BatchFeature({**self.tokenizer([text], return_tensors="pt"), **tensors})


def _qwen(title, has, processor, text, tower):
    parts = (processor, {}), ("Qwen2VL", _QWEN_SIZES)
    slot = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(title, has, _AXES | text, tower, _QWEN_IDS, *parts, _QWEN_MARKS, slot=slot)


FAMILIES = {
    "llava": Family("LLaVA", ""),
    "llava_next": Family(
        "LLaVA-NeXT",
        "tiles, and a learnt end of each line",
        _LLAMA,
        _CLIP,
        _GRIDS,
        ("LlavaNext", {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
        ("LlavaNext", _GRIDS | {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
    ),
    "llava_onevision": Family(
        "LLaVA-OneVision",
        "the same",
        {"model_type": "qwen2"},
        _SIGLIP,
        _GRIDS | {"video_token_index": 5},
        ("LlavaOnevision", {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}),
        ("LlavaOnevision", _GRIDS | _SIZE),
        ["<image>", "<video>"],
    ),
    "idefics2": Family(
        "Idefics2",
        "a resampler",
        {"model_type": "mistral"},
        _SQUARE,
        {
            "perceiver_config": {"hidden_size": 32, "resampler_n_latents": 3, "resampler_depth": 1}
            | {"resampler_n_heads": 2, "resampler_head_dim": 8, "num_key_value_heads": 2}
        },
        ("Idefics2", {"image_seq_len": 3}),
        ("Idefics2", {"size": {"shortest_edge": 8, "longest_edge": 16}}),
        _TILES[:3],
    ),
    "idefics3": Family("Idefics3, SmolVLM", "tiles"),
    "smolvlm": Family(
        "SmolVLM2",
        "tiles",
        _LLAMA,
        _SQUARE,
        {"pad_token_id": 0},
        ("Idefics3", {"image_seq_len": 4}),  # its own needs num2words, for videos
        ("SmolVLM", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        _TILES,
    ),
    "internvl": Family(
        "InternVL",
        "tiles",
        {"model_type": "qwen2"},
        _SQUARE,
        {"image_seq_length": 4},
        ("InternVL", {"image_seq_length": 4}),
        ("GotOcr2", _SIZE | {"max_patches": 2}),
        ["<image>", "<img>", "</img>", "<video>"],
        {"context_image_token": "<image>", "start_image_token": "<img>"}
        | {"end_image_token": "</img>", "video_token": "<video>"},
    ),
    "aya_vision": Family(
        "Aya Vision",
        "tiles, a sliding window",
        {"model_type": "cohere2", "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        _SIGLIP,
        {"alignment_intermediate_size": 16},
        ("AyaVision", {"patch_size": 4, "img_size": 16, "downsample_factor": 2, "tile_token": "t"}),
        ("GotOcr2", _SIZE | {"max_patches": 2}),
        ["<|IMG_PATCH|>", "<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>"],
    ),
    "mistral3": Family(
        "Mistral 3, Pixtral",
        "a word after each line of a picture",
        {"model_type": "mistral"},
        _TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
        {},
        marks=["<image>", "<break>"],
        stand_in=_like_pixtral,
    ),
    "llama4": Family(
        "Llama 4",
        "chunked attention, experts",
        families.FAMILIES["llama4"].text,
        _SQUARE
        | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        stand_in=lambda pixels: ({"pixel_values": pixels}, "<image>" * 4),
    ),
    "lfm2_vl": Family(
        "LFM2-VL",
        "short convolutions",
        {"model_type": "lfm2"} | families.CONV,
        _TOWER | {"model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False},
        {"projector_hidden_size": 16},
        stand_in=_like_lfm2,
    ),
    "qwen2_vl": _qwen(
        "Qwen2-VL",
        "three position axes",
        "Qwen2VL",
        {},
        {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2.5-VL",
        "three position axes",
        "Qwen2_5_VL",
        {},
        _QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 16},
    ),
    "qwen3_vl": Family("Qwen3-VL", "three position axes, features added in early layers"),
    "qwen3_vl_moe": _qwen(
        "Qwen3-VL-MoE",
        "the same, experts",
        "Qwen3VL",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": Family("Qwen3.5", "three position axes, gated delta nets"),
    "glm4v": Family(
        "GLM-4V",
        "three position axes",
        _AXES,
        _QWEN_TOWER | {"image_size": 16},
        {"video_token_id": 5, "image_start_token_id": 6, "image_end_token_id": 7}
        | {"video_start_token_id": 8, "video_end_token_id": 9},
        ("Glm4v", {}),
        ("Glm4v", _QWEN_SIZES),
        ["<|image|>", "<|video|>", "<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"],
        slot="<|begin_of_image|><|image|><|end_of_image|>",
    ),
    "ernie4_5_vl_moe": Family(
        "ERNIE 4.5 VL",
        "three position axes, experts for pictures",
        {"moe_intermediate_size": [16, 16], "moe_k": 2, "moe_num_experts": 4, "mlp_layer_types": ["dense", "sparse"]}
        | {"rope_parameters": _AXES["rope_parameters"] | {"mrope_section": [1, 1, 2]}},
        {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4},
        {"video_token_id": 5, "image_start_token_id": 6, "image_end_token_id": 7}
        | {"video_start_token_id": 8, "video_end_token_id": 9},
        ("Ernie4_5_VLMoe", {}),
        ("Ernie4_5_VLMoe", _QWEN_SIZES),
        list(_ERNIE_MARKS.values()),
        _ERNIE_MARKS,
        "<image_start><image><image_end>",
    ),
    "gemma3": Family("Gemma 3", "a picture attends both ways", {"sliding_window": 3}),
    "gemma4": Family(
        "Gemma 4",
        "the same in sliding layers, embeddings for each layer",
        families.SHARED | {"global_head_dim": 16, "use_bidirectional_attention": "vision", "sliding_window": 3},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 64},
        {"boi_token_id": 5, "eoi_token_id": 6},
        ("Gemma4", {}),
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
        ["<image>", "<boi>", "<eoi>", "<audio>", "<boa>", "<eoa>"],
        {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    ),
    "mllama": Family(
        "Llama 3.2 Vision",
        "cross-attention",
        {"cross_attention_layers": [1]},
        {"hidden_size": 16, "intermediate_size": 24, "attention_heads": 2, "patch_size": 4, "image_size": 16}
        | {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 32},
        {},
        ("Mllama", {}),
        ("Mllama", _SIZE),
        ["<|image|>"],
        slot="<|image|>",
    ),
}

# Its prompt attends both ways, and nothing that the processor gives says where that ends.
PALIGEMMA = Family(
    "PaliGemma",
    "",
    {"model_type": "gemma"},
    _SIGLIP,
    {"projection_dim": 32, "hidden_size": 32},
    ("PaliGemma", {}),
    ("Siglip", _SIZE | {"image_seq_length": 16}),
)

# In a row with pictures, its wrapper swaps the embeddings of five more ids.
OVIS2 = Family(
    "Ovis2",
    "",
    {"model_type": "qwen2"},
    _SQUARE | {"vocab_size": 20, "hidden_stride": 2},
    {"hidden_size": 32, "visual_indicator_token_ids": [5, 6, 7, 8, 9], "vocab_size": 39},
    marks=["<image>", "<a>", "<b>", "<c>", "<d>", "<e>"],
    stand_in=lambda pixels: ({"pixel_values": pixels}, "<a>" + "<image>" * 4 + "<e>"),
)


def processor(family):
    """With no part for video or sound, as those need more libraries."""
    words = vision.tokenizer(family.marks, **family.named)
    if family.stand_in:
        own = type("StandIn", (StandIn,), {"made_of": staticmethod(family.stand_in)})
        return own(transformers.SiglipImageProcessorPil(**_SIZE), words, chat_template=vision.template(family.slot))
    name, sizes = family.image_processor
    pictures = vision.image_processor(name, **sizes)
    name, options = family.processor
    whole = getattr(transformers, f"{name}Processor")
    absent = dict.fromkeys(set(whole.get_attributes()) - {"image_processor", "tokenizer"})

    class ForStills(whole):
        def __init__(self, image_processor, tokenizer):
            parts = {"image_processor": image_processor, "tokenizer": tokenizer} | absent
            with (
                mock.patch.object(whole, "check_argument_for_proper_class"),
                mock.patch.object(ForStills, "get_attributes", whole.get_attributes),
            ):
                super().__init__(**parts, **options, chat_template="<bos>" + vision.template(family.slot))

    return ForStills(pictures, words)


@torch.no_grad()
def built(kind, family=None):
    family = family or FAMILIES[kind]
    if not (family.processor or family.stand_in):
        return vision.built(kind, **family.text)
    own_processor = processor(family)
    text = _TEXT | family.text | {"vocab_size": len(own_processor.tokenizer)}
    text |= {name: text["vocab_size"] for name in text if name.startswith("vocab_size")}
    parts = copy.deepcopy({"text_config": text, "vision_config": family.tower} | family.wrapper)
    config = transformers.AutoConfig.for_model(kind, **parts)
    config.image_token_id = vision.PLACEHOLDER
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or name.endswith("_gate"):  # at the start some of these shut the pictures out
            weight.normal_(std=0.2)
    return model, own_processor
