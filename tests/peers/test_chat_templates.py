"""Real chat templates, as TRL ships them, round-trip a tool call."""

import pytest

from tests import tiny
from tests.rollout.test_turns import answer_to, divide

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "own_parser"), [("qwen2_5", False), ("qwen3", False), ("qwen3", True)])
def test_a_tool_call_and_its_result_read_as_the_template_writes_them(family, own_parser):
    from trl import chat_template_utils

    words = tiny.text_tokenizer()
    words.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    words.chat_template = getattr(chat_template_utils, f"{family}_chat_template")
    if own_parser:
        words.response_template = chat_template_utils.qwen3_template
    model = tiny.model(vocab_size=len(words), max_position_embeddings=2048, eos_token_id=words.eos_token_id)
    trainer = tiny.trainer(model=model, processing_class=words, tools=[divide], as_chat=True)

    calls = [{"type": "function", "function": {"name": "divide", "arguments": {"a": a, "b": 4}}} for a in (6, 2)]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    chat += [{"role": "tool", "name": "divide", "content": result} for result in ("1.5", "0.5")]
    prompt, whole = (
        words.apply_chat_template(x, tools=[divide], tokenize=False, add_generation_prompt=True)
        for x in (chat[:1], chat)
    )
    turn, end, expected = whole.removeprefix(prompt).partition("<|im_end|>")
    reply, row = answer_to(trainer, turn + end, words.encode(prompt))
    assert row.turns[0].message["tool_calls"] == calls and reply == expected
