"""A word-level tokenizer with a chat template, so that ids can be read back as words."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>", "<end>"]
WORDS = [*"abcdefghijklmnopqrstuvwxyz", "tools", "think"]
TEMPLATE = (
    "{% if tools %}tools {% endif %}{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if thinking %} think{% endif %}{% endif %}"
)


def tokenizer(adds="<s> $A", template=TEMPLATE):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


class Stream:
    """Rows that can be iterated again but not indexed."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)
