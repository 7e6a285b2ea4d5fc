"""A reward model: a sequence classifier with one output, read through its own tokenizer."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from covey.console import log
from covey.errors import UsageError
from covey.memory import Budget
from covey.models.loading import Loader, context_of, name_of
from covey.models.network import dropout_mode
from covey.models.overrides import overridden
from covey.parallel.engine import Engine
from covey.trace import Group, Prompt, Trace


class RewardModel:
    """Scores a prompt with its completion, `rows` at a time, for the scorer.

    reads_ids: it has the policy's tokenizer, and scores the very ids that were sampled, stop token included.
    """

    def __init__(self, model: Any, tokenizer: Any, engine: Engine, rows: int, reads_ids: bool) -> None:
        self.__name__ = name_of(model).rstrip("/").rpartition("/")[2] or "reward_model"
        if model.config.num_labels != 1:
            raise UsageError(
                f"The reward model {self.__name__} has the labels {', '.join(model.config.id2label.values())}. "
                "Name the one to reward: covey.rewards.classifier(model, label)."
            )
        self.model = model
        self.tokenizer = tokenizer
        self.engine = engine
        self.rows = rows
        self.reads_ids = reads_ids
        self.limit = min(tokenizer.model_max_length, context_of(model.config) or 1 << 30)
        self.budget = Budget("local_rollout_forward_batch_size", can_retry=not engine.shards_weights)
        self.warned = False

    def _text(self, prompt: Prompt, trace: Trace) -> tuple[str, bool]:
        """The prompt with its completion, and whether that text already holds the special tokens."""
        if isinstance(prompt.content, str):
            return prompt.content + trace.text, prompt.content.startswith(self.tokenizer.bos_token or "\0")
        *earlier, last = prompt.content
        first, *later = trace.messages()
        if last["role"] == "assistant":  # the completion continues it
            chat = [*earlier, last | {"content": last["content"] + first["content"]}, *later]
        else:
            chat = [*earlier, last, first, *later]
        if self.tokenizer.chat_template is None:
            return "\n\n".join(str(message["content"]) for message in chat), False
        return self.tokenizer.apply_chat_template(chat, tokenize=False), True

    def _encode(self, prompt: Prompt, trace: Trace) -> list[int]:
        """Too long a text loses its start, but for an opening special token, since the completion is what is judged."""
        ids = prompt.ids + trace.ids
        kept = 0
        if not self.reads_ids:
            text, marked = self._text(prompt, trace)
            ids = self.tokenizer(text, add_special_tokens=not marked, verbose=False)["input_ids"] or [0]
            kept = int(ids[0] in self.tokenizer.all_special_ids)
        if len(ids) <= self.limit:
            return ids
        if not self.warned:
            log.warning(f"{self.__name__} reads {self.limit} tokens, so longer texts are scored without their start.")
            self.warned = True
        return ids[:kept] + ids[kept - self.limit :]

    def _forward(self, rows: list[list[int]]) -> list[float]:
        config = self.model.config.get_text_config()
        device = self.engine.world.device
        # The model finds a row's end by its own pad id, so any other padding would move the score.
        pad = config.pad_token_id
        pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows}) if pad is None else pad
        ids = pad_sequence([torch.tensor(row) for row in rows], True, pad).to(device)
        mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True).to(device)
        with overridden("pad_token_id", [(config, pad)]):
            return self.model(input_ids=ids, attention_mask=mask).logits[:, 0].float().tolist()

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> list[float]:
        rows = [self._encode(group.prompt, trace) for group in groups for trace in group.traces]
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))

        def attempt(size: int) -> list[float]:
            parts = (order[start : start + size] for start in range(0, len(rows), size))
            return [score for part in parts for score in self._forward([rows[i] for i in part])]

        sharded = self.engine.shards_weights
        in_step = self.engine.world.lockstep(self.model, lambda: self._forward([[0]])) if sharded else nullcontext()
        with dropout_mode(self.model, False), in_step:
            scores = dict(zip(order, self.budget.run(attempt, self.rows), strict=True))
        return [scores[i] for i in range(len(rows))]


def load_reward_model(
    source: Any, tokenizer: Any, policy_tokenizer: Any, loader: Loader, engine: Engine, rows: int, may_read_ids: bool
) -> RewardModel:
    """tokenizer: the reward model's own, if the user gave one."""
    model = loader.classifier(source, "reward model")
    is_built_beside_policy = not name_of(model) and model.config.get_text_config().vocab_size >= len(policy_tokenizer)
    if tokenizer is None:
        tokenizer = policy_tokenizer if is_built_beside_policy else loader.tokenizer(model, "reward_processing_classes")
    is_same = (
        tokenizer.chat_template == policy_tokenizer.chat_template
        and tokenizer.get_vocab() == policy_tokenizer.get_vocab()
    )
    reward_model = RewardModel(model, tokenizer, engine, rows, reads_ids=may_read_ids and is_same)
    engine.place_frozen(model)
    return reward_model
