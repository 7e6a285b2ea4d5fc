"""TRL's helpers for a dataset's rows, which scripts pass to `dataset.map`. None changes the row that it is given."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from covey.data.templates import rendered
from covey.errors import UsageError
from covey.models.processors import tokenizer_of

Row = Mapping[str, Any]

# For a tokenizer with no template. The first gives "User: Hi\n\nAssistant:", and the second " Hi".
SIMPLE_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
SIMPLE_QUERY_CHAT_TEMPLATE = "{% for turn in messages %}{{ ' ' ~ turn.content }}{% endfor %}"

_ANSWERS = ("completion", "chosen", "rejected")
_CHATS = ("prompt", "messages", *_ANSWERS)
_KINDS_OF_ROW = (
    {"messages"},
    {"prompt"},
    {"prompt", "completion"},
    {"prompt", "completion", "label"},
    {"prompt", "chosen", "rejected"},
    {"chosen", "rejected"},
)
_CHATML = {"from": "role", "value": "content"}


def is_conversational(example: Row) -> bool:
    """Whether the row's prompt, or else its messages or answers, is a list of messages with roles."""
    return next((_is_chat(example[column], {"role"}) for column in _CHATS if column in example), False)


def is_conversational_from_value(example: Row) -> bool:
    """Whether the row has `conversations` in ShareGPT's form, with `from` and `value`."""
    return _is_chat(example.get("conversations"), set(_CHATML))


def _is_chat(value: Any, keys: set[str]) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and keys <= value[0].keys()


def maybe_convert_to_chatml(example: Row) -> dict[str, Any]:
    """The row with `role` and `content` for `from` and `value`, and with `messages` for `conversations`."""

    def renamed(message: Any) -> Any:
        return (
            {_CHATML.get(key, key): value for key, value in message.items()} if isinstance(message, dict) else message
        )

    row = dict(example)
    if "conversations" in row:
        row["messages"] = row.pop("conversations")
    return row | {column: list(map(renamed, row[column])) for column in _CHATS if isinstance(row.get(column), list)}


def prepare_multimodal_messages(messages: list[Any], images: list[Any] | None = None) -> list[Any]:
    """The chat with each content as parts, and with the images in its empty slots or before its first user's words."""
    from covey.data.picture_rows import PictureFinder  # it needs NumPy, which the other helpers do without

    chat, _ = PictureFinder(has_pictures=True).placed(messages, {"images": images}, "images", "The chat")
    return chat


def apply_chat_template(
    example: Row, processing_class: Any = None, tools: list[Any] | None = None, **template_kwargs: Any
) -> dict[str, Any]:
    """The row's chats as text: `messages` as `text`, a prompt ready to be answered, and an answer without its prompt.

    processing_class: the tokenizer or a processor, which older scripts pass as `tokenizer`.
    """
    tokenizer = template_kwargs.pop("tokenizer", processing_class)
    if tokenizer is None:
        raise UsageError("apply_chat_template needs a tokenizer, as in fn_kwargs={'processing_class': tokenizer}.")
    columns = {column for column in (*_CHATS, "label") if column in example}
    if columns not in _KINDS_OF_ROW:
        kinds = "; ".join(" and ".join(sorted(kind)) for kind in _KINDS_OF_ROW)
        raise KeyError(f"The row has {sorted(columns)}, but must have just one of these: {kinds}.")
    options = (example.get("chat_template_kwargs") or {}) | template_kwargs

    def text_of(messages: list[Any], **ending: bool) -> str:
        return rendered(tokenizer_of(tokenizer), messages, tools=tools or None, **options | ending)

    if "messages" in example:
        return {"text": text_of(example["messages"])}
    wholes = {name: text_of(example.get("prompt", []) + example[name]) for name in _ANSWERS if name in example}
    if "prompt" not in example:
        return wholes
    last_role = example["prompt"][-1]["role"]
    if last_role not in ("user", "tool", "assistant"):
        raise UsageError(f"A prompt ends with a message of the user, a tool or the assistant, not of {last_role!r}.")
    goes_on = last_role == "assistant"
    opening = text_of(example["prompt"], add_generation_prompt=not goes_on, continue_final_message=goes_on)
    prompt = commonprefix([opening, *wholes.values()])  # a template may open a turn with more than an answer has
    answers = {name: whole.removeprefix(prompt) for name, whole in wholes.items()}
    return {"prompt": prompt} | answers | ({"label": example["label"]} if "label" in example else {})


def maybe_apply_chat_template(
    example: Row, processing_class: Any = None, tools: list[Any] | None = None, **template_kwargs: Any
) -> Row:
    """`apply_chat_template` for a row of chats. A row of plain text is returned as it is."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def extract_prompt(example: Row) -> dict[str, Sequence[Any]]:
    """The start that `chosen` and `rejected` share, as `prompt`, and the rest of each."""
    chosen = example["chosen"]
    rejected = example["rejected"]
    pairs = list(zip(chosen, rejected, strict=False))
    fork = next((place for place, (one, other) in enumerate(pairs) if one != other), None)
    if fork is None:
        fork = max(len(pairs) - 1, 0)  # so that neither is left empty
    elif chosen[:fork][-1:] == " ":
        fork -= 1  # tokenizers join a space to the word after it
    return {"prompt": chosen[:fork], "chosen": chosen[fork:], "rejected": rejected[fork:]}


def maybe_extract_prompt(example: Row) -> Row:
    """`extract_prompt` for a pair that has no prompt of its own form, chat or text. Others are returned as they are."""
    if "chosen" not in example or "rejected" not in example:
        return example
    if "prompt" in example and _is_chat(example["prompt"], {"role"}) == _is_chat(example["chosen"], {"role"}):
        return example
    return extract_prompt(example)
