"""The agent that hands a user's function an OpenAI-compatible endpoint."""

import importlib.util
import urllib.request
from collections.abc import Callable
from typing import Any

from covey.calling import taken_by
from covey.config.common import TrainerConfig
from covey.console import warn_once
from covey.errors import UsageError
from covey.rollout.agents import Agent
from covey.rollout.calls import Limit
from covey.rollout.chat import ChatFormat
from covey.wiring.prompts import Datasets


def endpoint_agent(
    args: TrainerConfig, solve: Callable[..., Any], datasets: Datasets, chat: ChatFormat, limit: Limit
) -> Agent:
    if lacking := [name for name in ("aiohttp", "pydantic") if importlib.util.find_spec(name) is None]:
        raise UsageError(f"agent needs {' and '.join(lacking)}: install Covey's `agents` extra.")
    from covey.rollout.endpoint.agent import EndpointAgent
    from covey.rollout.endpoint.request import Sampling
    from covey.rollout.endpoint.server import HOST

    if not taken_by(solve, ["endpoint"]):
        raise UsageError("The agent must have a parameter named `endpoint`, through which it reaches the policy.")
    if not (chat.tokenizer.chat_template or chat.template_options.get("chat_template")):
        raise UsageError("An agent sends chats, but the tokenizer has no chat template. Set tokenizer.chat_template.")
    proxies = urllib.request.getproxies_environment()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(HOST):
        message = f"An agent's client may send its calls to your HTTP proxy. Add {HOST} to NO_PROXY."
        warn_once(limit.said, "proxy", message)
    return EndpointAgent(
        solve,
        chat,
        context=datasets.longest_row(args.max_completion_length),
        max_calls=None if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations + 1,
        limit=limit,
        sampling={name: getattr(args, name, None) for name in Sampling.model_fields},
    )
