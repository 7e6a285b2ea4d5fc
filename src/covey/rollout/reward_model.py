"""A reward model: a sequence classifier with one output, read through its own tokenizer."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from covey.console import warn_once
from covey.data.messages import text_in
from covey.data.templates import rendered
from covey.generate.text import decoded
from covey.memory import Budget
from covey.models.backbone import dropout_mode
from covey.models.loading import Loader, context_of, is_name, name_of, too_many_outputs
from covey.models.overrides import overridden, without_cudnn_attention
from covey.models.packed_classifier import PackedClassifier
from covey.models.precision import matrices, scores_in_fp32, widen_when_called
from covey.models.processors import tokenizer_of
from covey.models.wrappers import core_of, is_pipeline, reads_tokens
from covey.parallel.engine import Engine
from covey.pictures import has_pictures, plain_ids
from covey.trace import Group, Message, Prompt, Trace, prompts_of


class RewardModel:
    """Scores a prompt with its completion, `rows` at a time, for the scorer.

    may_read_ids: if it has the policy's tokenizer, it scores the very ids that were sampled, stop token included.
    autocast: the type of its products. The score is in fp32 all the same.
    """

    def __init__(
        self,
        model: Any,
        name: str,
        tokenizer: Any,
        policy_tokenizer: Any,
        engine: Engine,
        rows: int,
        may_read_ids: bool,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.__name__ = name.rstrip("/").rpartition("/")[2] or "reward_model"
        self.model = model
        self.config = core_of(model).config
        self.processing_class = tokenizer
        self.tokenizer = tokenizer = tokenizer_of(tokenizer)
        self.policy_tokenizer = policy_tokenizer
        self.engine = engine
        self.rows = rows
        self.autocast = autocast
        self.has_policys_tokenizer = (
            tokenizer.chat_template == policy_tokenizer.chat_template
            and tokenizer.get_vocab() == policy_tokenizer.get_vocab()
        )
        self.reads_ids = may_read_ids and self.has_policys_tokenizer
        self.limit = min(tokenizer.model_max_length, context_of(self.config) or 1 << 30)
        self.budget = Budget("local_rollout_forward_batch_size", can_retry=not engine.shards_weights)
        self.said: set[str] = set()
        self.packed: PackedClassifier | None = None  # once it is on its device, unless it is sharded

    def _text(self, prompt: Prompt, trace: Trace) -> tuple[str, bool]:
        """The prompt with its completion, and whether that text already holds the special tokens."""
        if isinstance(prompt.content, str):
            return prompt.content + trace.text, prompt.content.startswith(self.tokenizer.bos_token or "\0")
        *earlier, last = map(_in_words, prompt.content)
        first, *later = map(_in_words, trace.messages())
        if last["role"] == "assistant":  # the completion continues it
            chat = [*earlier, last | {"content": last["content"] + first["content"]}, *later]
        else:
            chat = [*earlier, last, first, *later]
        if self.tokenizer.chat_template is None:
            return "\n\n".join(str(message["content"]) for message in chat), False
        return rendered(self.tokenizer, chat), True

    def _rows(self, group: Group) -> list[list[int]]:
        prompts = prompts_of([group])
        reads_ids = self.reads_ids
        lacks_text = any(trace.content is None for trace in group.traces)
        if lacks_text and any(prompt.ids != prompts[0].ids for prompt in prompts):  # a rollout_func's, not the rows'
            reads_ids |= self.has_policys_tokenizer and group.prompt.is_chat
            prompts = [self._from_its_ids(prompt) for prompt in prompts]
        return [self._encode(prompt, trace, reads_ids) for prompt, trace in zip(prompts, group.traces, strict=True)]

    def _from_its_ids(self, prompt: Prompt) -> Prompt:
        text = decoded(self.policy_tokenizer, plain_ids(prompt.ids), skip_special_tokens=True)
        return Prompt(prompt.ids, [{"role": "user", "content": text}] if prompt.is_chat else text)

    def _encode(self, prompt: Prompt, trace: Trace, reads_ids: bool) -> list[int]:
        """Too long a text loses its start, but for an opening special token, since the completion is what is judged."""
        ids = list(trace.branches()[-1].ids)  # the conversation as it ended
        kept = 0
        if has_pictures(ids):
            warn_once(self.said, "pictures", f"{self.__name__} scores the text alone, and is not shown the pictures.")
        if not reads_ids or has_pictures(ids):
            text, marked = self._text(prompt, trace)
            ids = self.tokenizer(text, add_special_tokens=not marked, verbose=False)["input_ids"] or [0]
            kept = int(ids[0] in self.tokenizer.all_special_ids)
        if len(ids) <= self.limit:
            return ids
        cut = f"{self.__name__} reads {self.limit} tokens, so longer texts are scored without their start."
        warn_once(self.said, "cut", cut)
        return ids[:kept] + ids[kept - self.limit :]

    def _forward(self, rows: list[list[int]], packed: PackedClassifier | None = None) -> list[float]:
        config = self.config.get_text_config()
        device = self.engine.world.device
        # The model finds a row's end by its own pad id, so any other padding would move the score.
        pad = config.pad_token_id
        pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows}) if pad is None else pad
        with (
            overridden("pad_token_id", [(config, pad)]),
            torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False),
            scores_in_fp32(self.model),
            without_cudnn_attention(),
        ):
            output = packed.logits(rows, pad) if packed else self.model(**_padded(rows, pad, device))
        scores = getattr(output, "logits", output).reshape(len(rows), -1)
        if scores.shape[1] != 1:
            raise too_many_outputs("reward model", self.__name__, self.config, scores.shape[1])
        return scores[:, 0].float().tolist()

    def _scores(self, rows: list[list[int]], packed: PackedClassifier | None) -> list[float]:
        scores = self._forward(rows, packed)
        may_have_spread = packed and not all(map(math.isfinite, scores))  # in a forest, one row's NaN reaches others
        return self._forward(rows) if may_have_spread else scores

    @torch.no_grad()
    def check_outputs(self) -> None:
        """A config may be wrong about the head, so the model is asked. Every process must call it."""
        if self.config.num_labels != 1:
            with dropout_mode(self.model, False):
                self._forward([self.tokenizer("a")["input_ids"] or [0]])

    def why_padded(self, runs_alone: bool) -> str | None:
        """None if it reads a forest. runs_alone: no other thread can call it, and meet its attention changed."""
        if self.packed is None:
            return "it is sharded"
        return self.packed.fault() or (None if runs_alone else "the run has turns or an async reward")

    @torch.no_grad()
    def score(self, groups: Sequence[Group], runs_alone: bool) -> list[float]:
        rows = [row for group in groups for row in self._rows(group)]
        packed = None if self.why_padded(runs_alone) else self.packed
        # A batch of a forest gains from common starts, and a padded one from like lengths.
        order = sorted(range(len(rows)), key=lambda i: rows[i] if packed else -len(rows[i]))

        def attempt(size: int) -> list[float]:
            parts = (order[start : start + size] for start in range(0, len(rows), size))
            return [score for part in parts for score in self._scores([rows[i] for i in part], packed)]

        sharded = self.engine.shards_weights
        in_step = self.engine.world.lockstep(self.model, lambda: self._forward([[0]])) if sharded else nullcontext()
        with dropout_mode(self.model, False), in_step:
            scores = dict(zip(order, self.budget.run(attempt, self.rows), strict=True))
        return [scores[i] for i in range(len(rows))]


def _padded(rows: list[list[int]], pad: int, device: torch.device) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], True, pad)
    mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def _in_words(message: Message) -> Message:
    return message | {"content": text_in(message["content"])} if isinstance(message.get("content"), list) else message


def is_reward_model(source: Any) -> bool:
    """Whether it is a model, or the name of one, that is still to become a `RewardModel`."""
    return is_name(source) or reads_tokens(source)


def load_reward_model(
    source: Any,
    tokenizer: Any,
    policy_tokenizer: Any,
    loader: Loader,
    engine: Engine,
    rows: int,
    may_read_ids: bool,
    autocast: torch.dtype | None,
) -> RewardModel:
    """tokenizer: the reward model's own, if the user gave one. autocast: for one that is named."""
    model = loader.classifier(source, "reward model")
    core = core_of(model)
    name = name_of(source if is_name(source) else core)
    if tokenizer is None and is_pipeline(source):
        tokenizer = source.tokenizer
    if tokenizer is None:
        is_built_beside_policy = not name and core.config.get_text_config().vocab_size >= len(policy_tokenizer)
        tokenizer = policy_tokenizer if is_built_beside_policy else loader.tokenizer(name, "reward_processing_classes")
    stored = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if not (is_name(source) and stored <= {torch.float32, autocast}):
        autocast = None  # the user has chosen its type
    reward_model = RewardModel(model, name, tokenizer, policy_tokenizer, engine, rows, may_read_ids, autocast)
    types = {}
    if is_name(source):  # a model that was passed is still its owner's
        types = matrices(model.requires_grad_(False), autocast)
    engine.place_frozen(model, types)
    widen_when_called(model, types)
    reward_model.check_outputs()
    if not engine.shards_weights:
        reward_model.packed = PackedClassifier(model, autocast, reward_model.limit)
    return reward_model
