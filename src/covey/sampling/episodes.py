"""Multi-turn completions: what answers the policy's turn, and how the answer becomes tokens."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from covey.calling import call_with
from covey.errors import RewardError, UsageError
from covey.rollouts import Completion, Message, Prompt


class Environment(Protocol):
    """A game or a task that answers the policy. Each completion gets an instance of its own."""

    def reset(self, **row: Any) -> str | None:
        """Starts from a dataset row. Returned text is added to the prompt, and must be the same for siblings."""

    def step(self, text: str) -> tuple[str | list[Message] | None, float | None, bool]:
        """From the policy's turn to (reply, reward, done). It runs in a thread, while other rows go on decoding."""


def in_thread(work: Callable[[], Any]) -> Future[Any]:
    """A daemon thread, not a pool's, so that a call that never returns cannot hold up the exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Dialogue:
    """Turns replies into the tokens that follow a turn, without encoding the turn again."""

    def __init__(self, tokenizer: Any, stop_ids: list[int], template_options: dict[str, Any]) -> None:
        self.tokenizer, self.template_options = tokenizer, template_options
        self.stops = [tokenizer.decode([i]) for i in stop_ids]

    def after(self, turn: Message, replies: list[Message]) -> list[int]:
        """What the chat template puts between the end of `turn` and the start of the next one."""
        render = self.tokenizer.apply_chat_template
        chat = [{"role": "user", "content": "?"}, turn]
        before = render(chat, tokenize=False, **self.template_options)
        whole = render(chat + replies, tokenize=False, add_generation_prompt=True, **self.template_options)
        # Counting end markers survives templates that rewrite earlier turns, as those that drop reasoning do.
        end = max((stop for stop in self.stops if stop in before), key=before.rfind, default=None)
        rest = whole.split(end, before.count(end))[-1] if end else whole[len(os.path.commonprefix([before, whole])) :]
        return self.encode(rest)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])


class Episode:
    """One completion's exchange with its environment."""

    def __init__(
        self, environment: Any, dialogue: Dialogue, prompt: Prompt, completion: Completion, replies: int | None
    ) -> None:
        self.environment, self.dialogue, self.prompt, self.completion = environment, dialogue, prompt, completion
        self.replies_left = replies
        self.pending: Future[Any] = Future()
        self.unsent: list[Message] = []
        self.is_chat = not isinstance(prompt.content, str)
        completion.counts["turns/mean"] = 0

    def read(self, ids: list[int]) -> Message:
        return {"role": "assistant", "content": self.dialogue.tokenizer.decode(ids, skip_special_tokens=True)}

    def answer(self, turn: Message) -> Callable[[], Any] | None:
        """The work that makes (reply, reward, done), or None if the turn gets no answer."""
        return lambda: self.environment.step(turn["content"])

    def hear(self, ids: list[int], finished: bool) -> bool:
        """Takes a turn. True if an answer is on its way."""
        self.turn = self.read(ids)
        self.completion.counts["turns/mean"] += 1
        if self.is_chat:
            self.completion.messages.append(self.turn)
        work = self.answer(self.turn) if finished else None
        if work is not None:
            self.pending = in_thread(work)
        return work is not None

    def reply(self) -> list[int] | None:
        try:
            reply, reward, done = self.pending.result()
            if reward is not None:
                self.completion.environment_reward = (self.completion.environment_reward or 0.0) + float(reward)
        except Exception as error:
            raise RewardError(
                f"{type(self.environment).__name__}.step, which must return (reply, reward, done), failed: {error!r}"
            ) from error
        if done or self.replies_left == 0:
            return None
        if not self.is_chat:
            return self.dialogue.encode(reply or "")
        self.unsent = reply if isinstance(reply, list) else [{"role": "user", "content": reply or ""}]
        return self.dialogue.after(self.turn, self.unsent)

    def accept(self) -> None:
        """The reply fitted, and the policy will see it."""
        self.completion.messages += self.unsent
        if self.replies_left is not None:
            self.replies_left -= 1


class EnvironmentEpisodes:
    def __init__(
        self,
        factory: Callable[[], Environment],
        dialogue: Dialogue,
        replies: int | None,
        encode: Callable[[dict[str, Any], str], Prompt | None],
    ) -> None:
        self.factory, self.dialogue, self.replies, self.encode = factory, dialogue, replies, encode

    def __call__(self, prompt: Prompt, completions: list[Completion]) -> tuple[Prompt, list[Episode]]:
        environments = [self.factory() for _ in completions]
        openings = {call_with(env.reset, prompt=prompt.content, **prompt.columns) for env in environments}
        if len(openings) > 1:
            raise UsageError(
                "The environment's reset returned different texts for one dataset row, but a group shares its "
                "prompt. Take what is random from a column of the row, such as a seed."
            )
        if opening := openings.pop():
            prompt = self._opened(prompt, opening)
        for completion in completions:
            completion.environment_reward = 0.0
        pairs = zip(environments, completions, strict=True)
        return prompt, [Episode(env, self.dialogue, prompt, completion, self.replies) for env, completion in pairs]

    def _opened(self, prompt: Prompt, opening: str) -> Prompt:
        content = prompt.content
        if isinstance(content, str):
            content += opening
        else:
            content = [*content[:-1], content[-1] | {"content": content[-1]["content"] + opening}]
        opened = self.encode({"prompt": content}, "a prompt with its environment's opening text")
        if opened is None:
            raise UsageError("With the text from the environment's reset a prompt is too long. Shorten one of them.")
        return Prompt(opened.ids, opened.content, prompt.columns)
