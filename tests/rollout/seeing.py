"""Episodes with pictures, and the model's own forward on them."""

import copy
import string

import pytest
import torch

from tests import plain, tiny, vision
from tests.rollout.scripted import call, script

LOOK = call("look")


def slow_but_for(quick, cases):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def images_of(messages):
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part["image"] for content in contents for part in content if part["type"] == "image"]


def pixels(images):
    return [(image.size, image.tobytes()) for image in images]


def logprobs(model, processor, ids, written, images):
    """Of the written ids. The model is told of no placeholder that the policy drew, but for its embedding."""
    ids, written = torch.tensor([ids]), torch.tensor([written])
    is_placeholder = ids == vision.PLACEHOLDER
    inputs = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
    for name in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
        inputs[name] = (is_placeholder & ~written).long()
    inputs |= {"input_ids": ids.masked_fill(is_placeholder & written, 1), "attention_mask": torch.ones_like(ids)}
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,)):
        logits = model(**inputs, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[written[0, 1:], 0]


def rows_of(rollouts):
    """For each completion, its one call: all its ids, which are written, and its pictures."""
    return [
        [(prompt.ids + row.ids, [False] * len(prompt.ids) + row.written, images_of(prompt.content + row.messages))]
        for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True)
    ]


def after_grpo(start, processor, episodes, rewards):
    """The model after one step on groups of four, and each episode's log-probs before it."""
    model = copy.deepcopy(start)
    rows = [torch.cat([logprobs(model, processor, *each) for each in calls]) for calls in episodes]
    losses = [-advantage * row for advantage, row in zip(plain.grpo_advantages(rewards, 4), rows, strict=True)]
    plain.sgd_step(torch.cat(losses).mean(), model)
    return model, [row.tolist() for row in rows]


class Slides:
    """Answers with a picture that depends on the turn, then with the same and another among words."""

    def reset(self):
        self.shown = []

    def step(self, text):
        self.shown.append(vision.picture(len(text), 16, 24 + 8 * len(self.shown)))
        replies = [self.shown[0], ["is ", self.shown[0], " like ", self.shown[-1], "?"], None]
        return replies[len(self.shown) - 1], 0.0, len(self.shown) == 3


def trainer(family="llava", kind="grpo", folder=None, **options):
    """Of two groups of four, with short turns."""
    settings = {"per_device_train_batch_size": 8, "max_completion_length": 250, "max_turn_length": 3, "max_steps": 1}
    settings |= {"temperature": 1.0, "beta": 0.0, "shuffle_dataset": False}
    return vision.trainer(family, kind, folder, **tiny.SGD | settings | options)


def calling(*turns):
    """A LLaVA whose every turn is one of those, each a single token."""
    processor = vision.processor("llava", string.printable)
    words = processor.tokenizer
    words.add_tokens(list(turns))
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>"
    processor.chat_template = "{{ tools | tojson if tools and messages[0].content == '?' }}" + (
        processor.chat_template.replace("<eos>", calls)
    )
    model = vision.model("llava", vocab_size=len(words), hidden_size=128, num_hidden_layers=1)
    script(model, words, {"<assistant>": turns})
    return {"model": model, "processing_class": processor, "max_tool_calling_iterations": 1}
