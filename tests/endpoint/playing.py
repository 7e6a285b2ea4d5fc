"""Trainers with an agent, and the official client for an episode's endpoint."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

import openai

from covey.trace import Prompt
from tests import tiny
from tests.rollout.scripted import script, user

IDS = {"logprobs": True, "extra_body": {"return_token_ids": True}}
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }}"
    "{% if m.role not in ('user', 'assistant') %}{{ m.role }} {{ m.name }}:{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLS = [f'<tool_call>{{"name": "add", "arguments": {{"amount": {amount}}}}}</tool_call>' for amount in (2, 3)]
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": AMOUNT}}]
HTTP = openai.DefaultHttpxClient(trust_env=False, follow_redirects=False)


def _options(endpoint):
    assert urlsplit(endpoint.base_url).hostname == "127.0.0.1"
    return {"base_url": endpoint.base_url, "api_key": endpoint.api_key, "max_retries": 0, "timeout": 60}


def client(endpoint, **options):
    return openai.OpenAI(**_options(endpoint) | {"http_client": HTTP} | options)


def async_client(endpoint):
    http = openai.DefaultAsyncHttpxClient(trust_env=False, follow_redirects=False, verify=False)
    return openai.AsyncOpenAI(**_options(endpoint), http_client=http)


def ask(endpoint, messages, **options):
    return client(endpoint).chat.completions.create(**{"model": endpoint.model, "messages": messages} | options)


def refusal(endpoint, messages, **options):
    try:
        ask(endpoint, messages, **options)
    except openai.APIStatusError as error:
        assert set(error.response.json()["error"]) == {"message", "type", "param", "code"}
        return error
    raise AssertionError(f"{options} was answered")


@dataclass
class Record:
    """What one episode sampled, as its agent was told."""

    group: int
    calls: list = field(default_factory=list)  # of (context, sampled ids)
    logprobs: list = field(default_factory=list)

    def keep(self, response):
        for choice in response.choices:
            self.calls.append((response.prompt_token_ids, choice.token_ids))
            self.logprobs += [token.logprob for token in choice.logprobs.content]
        return response.choices[0].message.to_dict()

    @property
    def reward(self):
        return sum(tiny.count_a([ids for _, ids in self.calls]))


def scripted(follows, words=None):
    """A model and its tokenizer. After a token comes `follows[token]`, or else the end of the turn."""
    words = words or tiny.text_tokenizer()
    size = -(-len(words) // 8) * 8
    model = tiny.model(vocab_size=len(words), hidden_size=size, num_hidden_layers=1, max_position_embeddings=512)
    script(model, words, {token: [following] for token, following in follows.items()}, weight=5.0)
    return {"model": model, "processing_class": words}


def saying(*tokens, words=None):
    return scripted(dict(zip(["<assistant>", *tokens], tokens, strict=False)), words)


def calling(*tokens):
    words = tiny.text_tokenizer()
    words.add_tokens(CALLS)
    words.chat_template = TOOL_TEMPLATE
    return saying(*tokens, words=words)


def agent_trainer(solve, kind="grpo", **options):
    """Two groups of four."""
    rows = [{"prompt": [user(text)], "number": number} for number, text in enumerate(["ab", "cab"])]
    settings = {"reward_funcs": None, "train_dataset": rows, "per_device_train_batch_size": 8, "max_steps": 1}
    return tiny.sgd_trainer(kind, agent=solve, **settings | {"max_completion_length": 200} | options)


def play(solve, **options):
    """What one episode's function returns or raises, and that episode's trace."""
    outcome = []

    def agent(endpoint, prompt):
        try:
            outcome.append(solve(endpoint, prompt))
        except BaseException as error:
            outcome.append(error)
        return 1.0

    trace = trace_of(agent, **options)
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0], trace


def trace_of(agent, before_requests=None, **options):
    """before_requests: is awaited on Covey's loop, before each request goes to the generator."""
    trainer = agent_trainer(agent, **saying("o", "k") | options)
    generator = trainer._run.sampler.generator
    generate = generator.generate

    async def delayed(request):
        await before_requests()
        return await generate(request)

    generator.generate = delayed if before_requests else generate
    return traces_of(trainer, 1)[0]


def traces_of(trainer, siblings):
    """Of the first row, from the sampler alone."""
    prompt = trainer._run.sampler.tokenizer.apply_chat_template([user("ab")], add_generation_prompt=True)["input_ids"]
    (group,) = trainer._run.sampler.sample([Prompt(prompt, [user("ab")], {"number": 0})], siblings, key=(0, 0, 0))
    return group.traces
