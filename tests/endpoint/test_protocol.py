"""What the official client gets from an endpoint."""

import dataclasses
import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from covey.rollout.endpoint.request import MOST_BYTES, MOST_DEPTH
from tests import tiny
from tests.endpoint.playing import CALLS, HTTP, IDS, TOOLS, ask, calling, client, play, refusal, saying, user


def post(endpoint, body, path="/chat/completions"):
    return HTTP.post(endpoint.base_url + path, content=body, headers={"Authorization": f"Bearer {endpoint.api_key}"})


def streamed(endpoint, messages, **options):
    """The chunks, and the completion that the client puts together from them."""
    with client(endpoint).chat.completions.stream(model=endpoint.model, messages=messages, **options) as stream:
        return [event.chunk for event in stream if event.type == "chunk"], stream.current_completion_snapshot


def test_an_answer_has_openais_shape():
    def solve(endpoint, prompt):
        return ask(endpoint, prompt, n=2, **IDS), [model.id for model in client(endpoint).models.list()], endpoint.model

    (response, names, name), _ = play(solve)
    ChatCompletion.model_validate(response.to_dict())
    words = tiny.text_tokenizer()
    assert names == [name] == [response.model]
    assert words.decode(response.prompt_token_ids) == "<user>ab<eos><assistant>"
    assert response.usage.to_dict() == {"prompt_tokens": 5, "completion_tokens": 6, "total_tokens": 11}
    for index, choice in enumerate(response.choices):
        assert (choice.index, choice.message.content, choice.finish_reason) == (index, "ok", "stop")
        assert [token.token for token in choice.logprobs.content] == ["o", "k", "<eos>"]
        assert words.decode(choice.token_ids) == "ok<eos>"


def test_a_turn_ends_at_a_stop_string_or_at_its_length():
    def solve(endpoint, prompt):
        options = [{"stop": "cd"}, {"stop": ["x", "b"]}, {"max_tokens": 2}, {"max_completion_tokens": 3}, {}]
        choices = [ask(endpoint, prompt, **IDS, **each).choices[0] for each in options]
        return [(choice.message.content, choice.finish_reason, len(choice.token_ids)) for choice in choices]

    seen, _ = play(solve, **saying(*"abcdefg"), generation_kwargs={"stop_strings": ["ef"]})
    assert seen == [
        ("ab", "stop", 4),
        ("a", "stop", 2),
        ("ab", "length", 2),
        ("abc", "length", 3),
        ("abcdef", "stop", 6),
    ]


def test_a_character_of_several_tokens_comes_whole():
    core = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(tiny.SPECIAL + pre_tokenizers.ByteLevel.alphabet())}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", extra_special_tokens=tiny.SPECIAL[1:], chat_template=tiny.TEMPLATE
    )
    text = "é 😀!"

    def solve(endpoint, prompt):
        return streamed(endpoint, prompt, n=2, stream_options={"include_usage": True}, **IDS)

    (chunks, whole), _ = play(solve, **saying(*words.tokenize(text), words=words))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert [(choice.message.content, choice.finish_reason) for choice in whole.choices] == [(text, "stop")] * 2
    tokens = whole.choices[1].logprobs.content
    assert [token.token for token in tokens] == ["", "é", " ", "", "", "", "😀", "!", "<eos>"]
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == text + "<eos>"
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 18)
    assert words.decode(chunks[0].prompt_token_ids) == "<user>ab<eos><assistant>"


def test_tool_calls_come_back_and_may_be_sent_again():
    def solve(endpoint, prompt):
        first = ask(endpoint, prompt, tools=TOOLS, **IDS).choices[0]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sum"} for call in first.message.tool_calls]
        again = ask(endpoint, [*prompt, first.message.model_dump(), *results], tools=TOOLS, **IDS)
        return first, again.prompt_token_ids

    given = calling(*CALLS)
    (first, context), trace = play(solve, **given)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content, len({call.id for call in calls})) == ("tool_calls", None, 2)
    assert [json.loads(call.function.arguments) for call in calls] == [{"amount": 2}, {"amount": 3}]
    results = "<user>tool add:sum<eos>" * 2
    whole = f"[add]<user>ab<eos><assistant>{''.join(CALLS)}<eos>{results}<assistant>"
    assert given["processing_class"].decode(context) == whole and len(trace.branches()) == 1
    assert [message["role"] for message in trace.messages()] == ["assistant", "tool", "tool", "assistant"]
    assert trace.messages()[0]["tool_calls"][1]["function"] == {"name": "add", "arguments": {"amount": 3}}


def test_what_a_request_says_of_tools():
    def solve(endpoint, prompt):
        strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
        options = [{"parallel_tool_calls": False}, {"tool_choice": "none"}, {"max_tokens": 1}]
        choices = [ask(endpoint, prompt, tools=TOOLS, **each).choices[0] for each in options]
        return *choices, streamed(endpoint, prompt, tools=strict)[1].choices[0]

    (single, none, cut, stream), _ = play(solve, **calling(*CALLS))
    assert [call.function.arguments for call in single.message.tool_calls] == ['{"amount": 2}']
    assert (none.message.content, none.message.tool_calls, none.finish_reason) == ("".join(CALLS), None, "stop")
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == (CALLS[0], None, "length")
    assert [call.function.arguments for call in stream.message.tool_calls] == ['{"amount": 2}', '{"amount": 3}']
    assert stream.finish_reason == "tool_calls"


def test_what_frameworks_send_by_default_works(said):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    earlier = {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "annotations": []}
    options = {"tool_choice": "auto", "parallel_tool_calls": True, "user": "me", "metadata": {"a": "b"}, "store": False}
    options |= {"response_format": {"type": "text"}, "stop": None, "n": None, "tools": [], "audio": None}
    options |= {"temperature": 1, "top_p": 1.0, "frequency_penalty": 0, "logit_bias": {}, "stream": False}

    def solve(endpoint, prompt):
        return ask(endpoint, [{"role": "developer", "content": "be"}, user(parts), earlier, *prompt], **options, **IDS)

    given = calling("o", "k")
    response, _ = play(solve, **given)
    context = given["processing_class"].decode(response.prompt_token_ids)
    assert context == "<user>system :be<eos><user>ab<eos><assistant><eos><user>ab<eos><assistant>"
    assert "The agent asks" not in said.text


def test_a_requests_own_sampling_gives_way_to_the_trainers(said):
    def solving(**options):
        return lambda endpoint, prompt: [ask(endpoint, prompt, max_tokens=9, **options) for _ in range(3)]

    def sampled(**options):
        return play(solving(**options), model=tiny.model(), processing_class=tiny.tokenizer())[1].ids

    assert sampled(temperature=0, top_p=0.1, seed=0, model="mine", tool_choice="required") == sampled()
    for words in ("own temperature", "own top_p", "own seed", "'mine'", '"required"'):
        assert said.text.count(words) == 1


def test_what_cannot_be_honoured_is_refused_and_harms_nothing():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{"}}
    refused = {
        "messages is": {"messages": []},
        "messages.0.role": {"messages": [{"content": "a"}]},
        "messages.0 is refused: it has no content": {"messages": [{"role": "user"}]},
        "takes text only": {"messages": [user([image])]},
        "function.arguments": {"messages": [user("a"), {"role": "assistant", "tool_calls": [call]}]},
        "no system here": {"messages": [{"role": "system", "content": "a"}]},
        "n is": {"n": 129},
        "max_tokens": {"max_tokens": 0},
        "stop.0": {"stop": ""},
        "top_logprobs": {"top_logprobs": 2},
        "response_format": {"response_format": {"type": "json_object"}},
        "tool_choice": {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        "function with a name": {"tools": [{"type": "custom"}]},
        "tool calls": {"tools": TOOLS},  # which this tokenizer cannot read
        "reasoning_effort must be set": {"reasoning_effort": "low"},
        "thinking must be set": {"extra_body": {"chat_template_kwargs": {"thinking": True}}},
        "best_of is refused": {"extra_body": {"best_of": 2}},
    }

    def solve(endpoint, prompt):
        for words, options in refused.items():
            error = refusal(endpoint, **{"messages": prompt} | options)
            assert error.status_code == 400 and words in error.body["message"]
        for body in (b"", b"[]", b"{", b'{"messages": NaN}', b"\xff", json.dumps({"messages": [user("\ud800")]})):
            assert post(endpoint, body).status_code == 400
        assert "chat completions" in post(endpoint, b"{}", "/responses").json()["error"]["message"]
        ask(endpoint, prompt, extra_body={"chat_template_kwargs": {"thinking": False}})

    given = saying("o", "k")
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system here') }}{% endif %}"
    given["processing_class"].chat_template = strict + tiny.TEMPLATE
    _, trace = play(solve, **given, chat_template_kwargs={"thinking": False})
    assert trace.policy_length == 3 and trace.finished and trace.failure is None


def test_size_and_nesting_have_limits():
    def nested(depth):
        return '{"messages": [{"role": "user", "content": "a"}], "metadata": ' + "[" * depth + "]" * depth + "}"

    def solve(endpoint, prompt):
        address = urlsplit(endpoint.base_url)
        with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {endpoint.api_key}\r\n"
            connection.sendall(f"{head}Content-Length: {MOST_BYTES + 1}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 413"  # though no body was sent
        assert refusal(endpoint, [user("a" * MOST_BYTES)]).code == "request_too_large"
        assert post(endpoint, iter([b" " * MOST_BYTES, b"{}"])).status_code == 413  # of no stated length
        return [post(endpoint, nested(depth)).status_code for depth in (MOST_DEPTH - 1, MOST_DEPTH, 100_000)]

    assert play(solve)[0] == [200, 400, 400]


def test_a_key_dies_with_its_episode():
    def solve(endpoint, prompt):
        ask(endpoint, prompt)
        assert refusal(dataclasses.replace(endpoint, api_key=endpoint.api_key[:-1]), prompt).status_code == 401
        return endpoint

    first, second = play(solve)[0], play(solve)[0]
    assert first.api_key != second.api_key and first.api_key not in repr(first)
    assert refusal(first, [user("a")]).code == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        client(first).models.list()


def test_the_endpoints_type_needs_neither_torch_nor_the_server():
    program = "import sys, covey; covey.Endpoint; assert not {'torch', 'aiohttp', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
