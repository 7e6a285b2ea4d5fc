"""The agent that plays each episode."""

from typing import Any

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.config.fields import is_left_unset
from covey.rollout.agents import Agent, single_turn
from covey.rollout.callees import Callee
from covey.rollout.calls import Limit
from covey.rollout.chat import ChatFormat
from covey.rollout.environments import EnvironmentAgent
from covey.rollout.factories import FactoryAgent
from covey.rollout.openings import Opener
from covey.rollout.scorer import AGENT, ENVIRONMENT
from covey.rollout.tools import ToolAgent
from covey.wiring.endpoint import endpoint_agent
from covey.wiring.prompts import Datasets
from covey.wiring.tools import pools_of


def agent_of(args: TrainerConfig, given: Arguments, datasets: Datasets, stop_ids: list[int], said: set[str]) -> Agent:
    if not given.has_turns:
        return single_turn

    encoder = datasets.encoder
    template_options: dict[str, Any] = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]
    chat = ChatFormat(encoder.tokenizer, stop_ids, template_options, encoder.pictures)
    max_replies = args.max_tool_calling_iterations
    # The default suits a tool, whose lateness is only told to the model. An environment's would cost the episode.
    limit = Limit(None if is_left_unset(args, "tool_timeout") else args.tool_timeout, said)
    if given.agent:
        return endpoint_agent(args, given.agent, datasets, chat, limit)

    opener = Opener(encoder.encode, limit, chat.can_see)
    if given.environment:
        return EnvironmentAgent(given.kept(Callee, given.environment), chat, max_replies, opener, limit)

    pools = pools_of(given)
    tool_agent = None
    if given.tools or any(pool.tools for pool in pools.values()):
        chat.check_reads_tool_calls()
        tools = {tool.__name__: given.kept(Callee, tool) for tool in given.tools or ()}
        tool_agent = ToolAgent(tools, chat, max_replies, Limit(args.tool_timeout, said), methods_limit=limit)
    return tool_agent if tool_agent and not pools else FactoryAgent(pools, tool_agent, opener, limit, given.choices)


def own_reward_names(given: Arguments) -> tuple[str, ...]:
    """Those under which the episodes bring rewards of their own."""
    if given.agent:
        return (AGENT,)
    if given.environment:
        return (ENVIRONMENT,)
    return tuple(dict.fromkeys(pool.kind.__name__ for pool in pools_of(given).values() if pool.has_reward))
