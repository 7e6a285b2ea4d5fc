"""Policies whose turns are known, for tests of tools and environments."""

import json

import torch

from tests import tiny

TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
    "{{ '<assistant>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def script(model, words, follows, weight=3.0):
    """Makes its next token any of `follows[last token]`, or else <eos>. It has one layer, as wide as the vocabulary."""
    index, decoder = words.get_vocab(), model.get_decoder()
    (layer,) = decoder.layers
    with torch.no_grad():
        decoder.embed_tokens.weight.copy_(torch.eye(*decoder.embed_tokens.weight.shape))
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head):
            linear.weight.zero_()
        for token, column in index.items():
            model.lm_head.weight[[index[choice] for choice in follows.get(token, ["<eos>"])], column] = weight
    return model


def policy(follows):
    """A scripted model, and its tokenizer."""
    words = tiny.text_tokenizer()
    words.add_tokens(sorted({token for choices in follows.values() for token in choices if len(token) > 1}))
    words.chat_template = TEMPLATE
    model = tiny.model(vocab_size=len(words), hidden_size=128, num_hidden_layers=1, max_position_embeddings=1024)
    return {"model": script(model, words, follows), "processing_class": words}


def trainer(*turns, kind="grpo", follows=None, **options):
    """Of one step on two groups of four. Each turn of the policy is one of `turns`."""
    settings = {"reward_funcs": None, "train_dataset": [{"prompt": [user(text)]} for text in ("ab", "cab")]}
    settings |= {"per_device_train_batch_size": 8, "max_completion_length": 300, "max_steps": 1, "beta": 0.0}
    settings |= {"shuffle_dataset": False, "learning_rate": 1e-9}
    return tiny.trainer(kind, **policy(follows or {"<assistant>": turns or "a"}) | settings | options)


def trained(*turns, **options):
    built = trainer(*turns, **options)
    built.train()
    return built


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


class Spy:
    """A reward of 0 that keeps what it is shown."""

    __name__ = "spy"

    def __init__(self):
        self.prompts, self.raw_prompts, self.completions, self.raw_completions = [], [], [], []

    def __call__(self, prompts, raw_prompts, completions, raw_completions):
        self.prompts += prompts
        self.raw_prompts += raw_prompts
        self.completions += completions
        self.raw_completions += raw_completions
        return [0.0] * len(prompts)

    @property
    def results(self):
        return [turn["content"] for turns in self.completions for turn in turns if turn["role"] == "tool"]
