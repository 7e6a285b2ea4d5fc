"""An OpenAI-compatible endpoint through which a user's agent plays an episode.

`server.py` takes a request on its own thread, a `Session` passes it to Covey's loop, and there an `Answerer` samples
the answer. `agent.py` runs the user's function, and `transcript.py` makes one trace of the calls that were answered.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """What an OpenAI client needs to reach the policy, for one episode."""

    base_url: str
    api_key: str = field(repr=False)  # it names the episode, and dies with it
    model: str
