"""The agent that plays each episode."""

from typing import Any

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.rollout.agents import Agent, single_turn
from covey.rollout.chat import ChatFormat
from covey.rollout.environments import EnvironmentAgent
from covey.rollout.scorer import AGENT, ENVIRONMENT
from covey.rollout.tools import ToolAgent
from covey.wiring.endpoint import endpoint_agent
from covey.wiring.prompts import Datasets


def agent_of(args: TrainerConfig, given: Arguments, datasets: Datasets, stop_ids: list[int], said: set[str]) -> Agent:
    encoder = datasets.encoder
    template_options: dict[str, Any] = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]
    if given.agent:
        return endpoint_agent(args, given, datasets, stop_ids, said)
    if given.tools:
        chat = ChatFormat(encoder.tokenizer, stop_ids, template_options | {"tools": given.tools})
        return ToolAgent(given.tools, chat, args.max_tool_calling_iterations, args.tool_timeout)
    if given.environment:
        chat = ChatFormat(encoder.tokenizer, stop_ids, template_options)
        return EnvironmentAgent(given.environment, chat, args.max_tool_calling_iterations, encoder.encode, said)
    return single_turn


def own_reward_names(given: Arguments) -> tuple[str, ...]:
    """Those under which the episodes bring rewards of their own."""
    if given.agent:
        return (AGENT,)
    return (ENVIRONMENT,) if given.environment else ()
