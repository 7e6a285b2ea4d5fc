"""The agent that hands an episode to a user's function, with an endpoint of its own."""

import inspect
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from covey.calling import call_with, cause_of, keywords_for, parameters_of, taken_by
from covey.concurrency import in_thread, result_of
from covey.console import warn_once
from covey.data.copies import own_copy
from covey.errors import EpisodeError, UsageError
from covey.rollout.agents import Episode
from covey.rollout.calls import Limit
from covey.rollout.chat import ChatFormat
from covey.rollout.endpoint import Endpoint
from covey.rollout.endpoint.album import sendable
from covey.rollout.endpoint.answerer import Answerer
from covey.rollout.endpoint.request import MODEL, MOST_BYTES, MOST_BYTES_WITH_PICTURES, ChatRequest, Refusal, Sampling
from covey.rollout.endpoint.server import server
from covey.rollout.endpoint.session import Call, Session, Silence
from covey.rollout.endpoint.transcript import transcript
from covey.rollout.instances import reward_of
from covey.rollout.scorer import AGENT
from covey.trace import Ending, FailedScore, Prompt, Trace
from covey.users_loop import on_users_loop, replace_if_blocked

_LOOK_EVERY = 0.5  # seconds, at an agent that has not returned


@dataclass(frozen=True)
class _Raised:
    """The user's error as a value, so that a SystemExit or a CancelledError of theirs is not taken for ours."""

    error: BaseException


@dataclass(frozen=True)
class EndpointAgent:
    """Calls the user's function once for an episode, and makes a trace of the calls that it has answered.

    context: the most tokens in a call with its answer.
    limit: on the time that the function may go without a call.
    sampling: how the trainer samples, by the names in a request. An option that it lacks is 0 or empty.
    """

    solve: Callable[..., Any]
    chat: ChatFormat
    context: int | None
    max_calls: int | None
    limit: Limit
    sampling: Mapping[str, Any]

    @property
    def said(self) -> set[str]:
        return self.limit.said

    async def __call__(self, episode: Episode) -> Trace:
        answerer = Answerer(episode, self.chat, min(filter(None, (self.context, episode.rules.context)), default=None))
        most_bytes = MOST_BYTES_WITH_PICTURES if self.chat.can_see else MOST_BYTES
        session = Session(
            lambda call: self._start(call, answerer), episode.rules.max_tokens, self.max_calls, most_bytes
        )
        try:
            with server().serving(session) as endpoint:
                returned = await self._play(self._keywords(endpoint, episode.prompt), session.silence, answerer)
        finally:
            await answerer.close()
            episode.segments, episode.turns = transcript(session.answers)
        reward = self._reward(returned, session)
        is_cut_off = any(choice.is_cut_off for choice in session.answers[-1].choices)
        episode.finished = not (is_cut_off or session.is_out_of_room)
        episode.ending = Ending.LENGTH if is_cut_off else Ending.RETURNED if episode.finished else Ending.REFUSED
        trace = episode.trace({"turns/mean": len(session.answers)}, {AGENT: reward})
        return replace(trace, content=session.answers[0].messages)

    def _keywords(self, endpoint: Endpoint, prompt: Prompt) -> dict[str, Any]:
        columns = keywords_for(self.solve, prompt.columns, ["endpoint", "prompt"], self.said)
        row = {keyword: prompt.columns[column] for keyword, column in columns.items()}
        row["prompt"] = sendable(prompt) if taken_by(self.solve, ["prompt"]) else None
        required = [name for name, each in parameters_of(self.solve).items() if each.default is each.empty]
        if lacking := [name for name in required if name not in (*row, "endpoint")]:
            offered = ", ".join(map(str, ["endpoint", "prompt", *prompt.columns]))
            raise UsageError(f"The agent needs {', '.join(lacking)}, but is given {offered}.")
        return own_copy(row) | {"endpoint": endpoint}

    def _start(self, call: Call, answerer: Answerer) -> None:
        """On the server's thread."""
        request = call.request
        options = self.chat.template_options
        if names := [name for name, value in request.template_options.items() if options.get(name) != value]:
            call.end(Refusal(f"{names[0]:.80} must be set in the config's chat_template_kwargs, and be the same here."))
        else:
            self._tell_of_unused(request)
            answerer.start(call)

    def _tell_of_unused(self, request: ChatRequest) -> None:
        for name, value in request.model_dump(include=set(Sampling.model_fields), exclude_none=True).items():
            if name == "seed" or (value or None) != (self.sampling.get(name) or None):
                message = f"The agent asks for its own {name}. It is not used: every call samples as the config says."
                warn_once(self.said, f"request's {name}", message)
        if any(part["detail"] not in (None, "auto") for part in request.pictures):
            message = "The agent asks for a picture's detail. It is not used: the processor sizes every picture."
            warn_once(self.said, "request's detail", message)
        if request.model != MODEL:
            warn_once(self.said, "request's model", f"The agent asks for {request.model!r:.80}, and gets the policy.")
        if request.tool_choice == "required":
            message = 'The agent asks for tool_choice="required". It gets "auto": the policy has to learn to call one.'
            warn_once(self.said, "request's tool_choice", message)

    async def _play(self, keywords: dict[str, Any], silence: Silence, answerer: Answerer) -> Any:
        """The function is called in a thread. If that gives an awaitable, it goes to the users' loop."""
        has_begun = True

        def call() -> Any:
            silence.release()
            try:
                return call_with(self.solve, **keywords)
            except BaseException as error:
                return _Raised(error)
            finally:
                silence.hold()

        async def finish(awaitable: Awaitable[Any]) -> Any:
            nonlocal has_begun
            has_begun = True
            silence.release()
            try:
                return await awaitable
            except BaseException as error:
                return _Raised(error)
            finally:
                silence.hold()

        def seconds_silent() -> float:
            # Siblings that block the users' loop keep this one from beginning. That is no fault while they make calls.
            return silence.longest if has_begun else min(time.monotonic() - queued_at, server().idle_seconds)

        returned = await self._result(in_thread(call), seconds_silent, answerer)
        if not inspect.isawaitable(returned):
            return returned
        has_begun, queued_at = False, time.monotonic()
        running = on_users_loop(finish(returned))
        try:
            return await self._result(running, seconds_silent, answerer)
        finally:
            running.cancel()

    async def _result(self, future: Future[Any], seconds_silent: Callable[[], float], answerer: Answerer) -> Any:
        timeout = self.limit.allowed
        while True:
            with suppress(TimeoutError):
                await result_of(future, timeout=min(_LOOK_EVERY, timeout))
            is_done = future.done()
            if answerer.error is not None:
                raise answerer.error
            if (seconds := seconds_silent()) > timeout:
                replace_if_blocked(timeout)
                raise EpisodeError(f"The agent got no further for {timeout:g} s. tool_timeout is the limit.")
            self.limit.warn_if_slow("An agent has made no call for", seconds)
            if is_done:
                return future.result()

    def _reward(self, returned: Any, session: Session) -> float | None:
        if isinstance(returned, _Raised):
            cause = f"The agent raised {cause_of(returned.error)}"
            if not (session.is_out_of_room and session.answers and _comes_of_a_refusal(returned.error)):
                raise EpisodeError(cause) from returned.error
            message = "An episode that meets a limit is unfinished, and earns 0. For another reward, catch the error."
            warn_once(self.said, "agent with no room", f"{message} {cause}")
            return 0.0
        if not session.answers:
            raise EpisodeError("The agent returned, but no call to its endpoint was answered.")
        if isinstance(returned, FailedScore):
            raise EpisodeError(returned.cause)
        if isinstance(returned, str | bytes):  # its last answer, and no reward even if it spells a number
            raise EpisodeError(f"The agent returned {returned!r:.80}. Give a finite number or None.")
        reward = reward_of(returned, "The agent")
        return None if reward is None or math.isnan(reward) else reward


def _comes_of_a_refusal(error: BaseException | None) -> bool:
    """Clients put the status or the error's code in their message, and frameworks wrap that in errors of their own."""
    while error is not None and not re.search(r"\b400\b|_exceeded", str(error)):
        error = error.__cause__ or error.__context__
    return error is not None
