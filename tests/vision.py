"""Tiny vision-language models with their processors, and pictures for them. Nothing is downloaded."""

import functools
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from tests import tiny

LETTERS = string.ascii_lowercase + " ?\n"
PLACEHOLDER = 4  # in every family: the first token after `tiny.SPECIAL`

_TEXT = tiny.FAST["llama"] | {"max_position_embeddings": 512}
_TEXT |= {"eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS, "pad_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "patch_size": 4}
_SQUARE_TOWER = _TOWER | {"num_hidden_layers": 2, "image_size": 16}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IDS = {"image_token_id": 4, "video_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
_THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_RECURRENT |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "query_pre_attn_scalar": 8}

# family: its language model, its tower, and the rest of its config
_CONFIGS = {
    "idefics3": ({"model_type": "llama"}, _SQUARE_TOWER, {"image_token_id": 4, "pad_token_id": 0}),
    "llava": ({"model_type": "llama"}, _SQUARE_TOWER | {"model_type": "clip_vision_model"}, {"image_token_index": 4}),
    "gemma3": (
        _SLIDING,
        _SQUARE_TOWER,
        {"image_token_index": 4, "boi_token_index": 5, "eoi_token_index": 6}
        | {"mm_tokens_per_image": 4, "tie_word_embeddings": False},
    ),
    "qwen3_vl": ({"rope_parameters": _THREE_AXES}, _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}, _QWEN_IDS),
    "qwen3_5": (_RECURRENT | {"rope_parameters": _THREE_AXES}, _QWEN_TOWER, _QWEN_IDS),
}
FAMILIES = list(_CONFIGS)


def template(slot):
    """`tiny.TEMPLATE`, for contents that are text or parts."""
    part = "{% if part.type == 'image' %}" + slot + "{% else %}{{ part.text }}{% endif %}"
    either = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    return tiny.TEMPLATE.replace("{{ m.content }}", either + part + "{% endfor %}{% endif %}")


def tokenizer(marks, letters=LETTERS, **named):
    core = Tokenizer(models.BPE({token: i for i, token in enumerate([*tiny.SPECIAL, *marks, *letters])}, []))
    core.decoder = decoders.Fuse()
    ends = {"eos_token": "<eos>", "bos_token": "<bos>", "pad_token": "<eos>"}
    extra = [*tiny.SPECIAL[2:], *marks]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=extra, **ends, **named)


class QwenForStills(transformers.Qwen3VLProcessor):
    """Has no video processor, since that needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def image_processor(name, **options):
    try:
        return getattr(transformers, f"{name}ImageProcessorPil")(**options)
    except ImportError as error:
        if "torchvision" not in str(error).lower():
            raise
        pytest.skip(f"{name}'s processor needs torchvision under transformers {transformers.__version__}")


def processor(family="llava", letters=LETTERS):
    """A picture is 16 tokens in LLaVA, 4 in Gemma 3, 4 a tile in Idefics3, and 1 for each 8 x 8 pixels in Qwen."""
    if family == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        marks = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles]
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        parts = (image_processor("Idefics3", **sizes), tokenizer(marks, letters))
        return transformers.Idefics3Processor(*parts, image_seq_len=4, chat_template=template("<image>"))
    if family == "llava":
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
        parts = (transformers.CLIPImageProcessorPil(**sizes), tokenizer(["<image>"], letters))
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(*parts, **options, chat_template=template("<image>"))
    if family == "gemma3":
        named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        words = tokenizer(list(named.values()), letters, **named)
        square = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(square, words, template("<start_of_image>"), image_seq_length=4)
    words = tokenizer(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], letters)
    patches = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
    return QwenForStills(patches, words, template("<|vision_start|><|image_pad|><|vision_end|>"))


def model(family="llava", seed=0, letters=LETTERS, **of_the_text):
    """Each matrix is drawn again, as some families start a projector at zero and would then see nothing."""
    text, tower, rest = _CONFIGS[family]
    text = _TEXT | text | {"vocab_size": _vocabulary_size(family, letters)} | of_the_text
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(tower), **rest)
    torch.manual_seed(seed)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim >= 2:
                weight.normal_(std=0.2)
    return network


@functools.cache
def _vocabulary_size(family, letters):
    return len(processor(family, letters).tokenizer)


def built(family="llava", **options):
    return model(family, **options), processor(family, options.get("letters", LETTERS))


def saved(folder, family="llava", **options):
    for part in built(family, **options):
        part.save_pretrained(folder)
    return str(folder)


def picture(seed=0, width=32, height=24):
    """Sixteen patches of random colours."""
    colours = np.random.RandomState(seed).randint(256, size=(4, 4, 3)).astype(np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def user(*parts):
    """A message of words and pictures. None is an empty slot."""

    def typed(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image"} if part is None else {"type": "image", "image": part}

    return {"role": "user", "content": list(map(typed, parts))}


def ask(words, **columns):
    return {"prompt": [{"role": "user", "content": words}], **columns}


def rows():
    """Of three shapes, so that they differ in tokens where a family allows."""
    shapes = {"how many?": (40, 16), "what is this?": (24, 32), "and here?": (32, 32)}
    return [ask(words, image=picture(seed, *shape)) for seed, (words, shape) in enumerate(shapes.items())]


def varied(completion_ids, **_):
    return [sum(ids) % 5 + 0.01 * sum(ids) for ids in completion_ids]


def trainer(family="llava", kind="grpo", folder=None, **options):
    """`tiny.trainer` on pictures."""
    given = {"train_dataset": rows(), "reward_funcs": varied, "processing_class": processor(family)} | options
    given["model"] = given["model"] if "model" in given else model(family)
    return tiny.trainer(kind, folder, **given)
