"""Small chat templates in the formats of real families, and tokenizers for them."""

import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from covey.rollout.chat import ChatFormat
from covey.trace import Segment

STOPS = ["<|im_end|>", "<|call|>", "<|return|>", "<|eot|>", "<|observation|>", "<|user|>", "</s>"]
_SPECIAL = r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<\|\"\|>|\[/?[A-Z_]{4,}\]"
_MERGES = [("\u010a", "\u010a"), ("a", "b"), ("\u0120", "a"), ("o", "k")]  # two line breaks, "ab", " a" and "ok"
JSON = "{{ {'name': c.name, 'arguments': c.arguments} | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"


def each_call(form, between=""):
    separator = "{{ '" + between + "' if not loop.last }}"
    return "{% for call in m.tool_calls %}{% set c = call.function %}" + form + separator + "{% endfor %}"


def each_argument(form, between=""):
    return "{% for k, v in c.arguments.items() %}" + form + "{{ '" + between + "' if not loop.last }}{% endfor %}"


TAGGED_JSON = each_call("<tool_call>\n" + JSON + "\n</tool_call>", "\\n")


def chatml(calls=TAGGED_JSON, content="{{ m.content }}", prompt=""):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "{% if m.tool_calls %}" + calls + "{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


def thinker(keeps, prompt=""):
    """keeps: a condition under which a turn's reasoning is written."""
    thought = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    return chatml(
        content="{% if m.reasoning_content and " + keeps + " %}" + thought + "{% endif %}{{ m.content }}", prompt=prompt
    )


def tokenizer(template, bos=False):
    """Of bytes, with a few merges. Whatever looks like a special token in the template is one."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    if bos:
        core.add_special_tokens(["<s>"])
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", len(pieces))])
    special = sorted({*re.findall(_SPECIAL, template), *STOPS} - {"</s>"})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", extra_special_tokens=special, chat_template=template
    )


def chat_format(template, stops=STOPS, bos=False, **options):
    words = tokenizer(template, bos) if isinstance(template, str) else template
    return ChatFormat(words, words.convert_tokens_to_ids(list(stops)), options)


def turn_of(chat, *pieces, after=None):
    """Each piece is encoded alone, so a turn can have other ids than its whole text would."""
    return Segment(tuple(token for piece in pieces for token in chat.encode(piece)), after, by_policy=True)


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def book(city: str, seats: int, refund: bool, rows: list[int], extras: dict[str, str] | None = None) -> str:
    """Books seats.

    Args:
        city: Where.
        seats: How many.
        refund: Whether they can be returned.
        rows: In which.
        extras: What else.
    """
    return "booked"


def look() -> str:
    """Looks."""
    return "seven"
