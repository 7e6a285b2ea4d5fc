"""The agent that hands a user's function an OpenAI-compatible endpoint."""

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.errors import UsageError
from covey.rollout.agents import Agent
from covey.wiring.prompts import Datasets


def endpoint_agent(
    args: TrainerConfig, given: Arguments, datasets: Datasets, stop_ids: list[int], said: set[str]
) -> Agent:
    raise UsageError("agent is not supported.")
