"""The agent that hands a user's function an OpenAI-compatible endpoint."""

import importlib.util
import urllib.request

from covey.arguments import Arguments
from covey.calling import taken_by
from covey.config.common import TrainerConfig
from covey.config.fields import is_left_unset
from covey.console import warn_once
from covey.errors import UsageError
from covey.rollout.agents import Agent
from covey.rollout.calls import Limit
from covey.rollout.chat import ChatFormat
from covey.wiring.prompts import Datasets


def endpoint_agent(
    args: TrainerConfig, given: Arguments, datasets: Datasets, stop_ids: list[int], said: set[str]
) -> Agent:
    if lacking := [name for name in ("aiohttp", "pydantic") if importlib.util.find_spec(name) is None]:
        raise UsageError(f"agent needs {' and '.join(lacking)}: install Covey's `agents` extra.")
    from covey.rollout.endpoint.agent import EndpointAgent
    from covey.rollout.endpoint.request import Sampling
    from covey.rollout.endpoint.server import HOST

    assert given.agent is not None
    if not taken_by(given.agent, ["endpoint"]):
        raise UsageError("The agent must have a parameter named `endpoint`, through which it reaches the policy.")
    tokenizer = datasets.encoder.tokenizer
    template_options = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]
    if not (tokenizer.chat_template or template_options.get("chat_template")):
        raise UsageError("An agent sends chats, but the tokenizer has no chat template. Set tokenizer.chat_template.")
    proxies = urllib.request.getproxies_environment()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(HOST):
        warn_once(said, "proxy", f"An agent's client may send its calls to your HTTP proxy. Add {HOST} to NO_PROXY.")
    return EndpointAgent(
        given.agent,
        ChatFormat(tokenizer, stop_ids, template_options, datasets.encoder.pictures),
        context=datasets.longest_row(args.max_completion_length),
        max_calls=None if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations + 1,
        limit=Limit(None if is_left_unset(args, "tool_timeout") else args.tool_timeout, said),
        sampling={name: getattr(args, name, None) for name in Sampling.model_fields},
    )
