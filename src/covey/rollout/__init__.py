"""From prompts to scored groups: the agents that play episodes on a generator, and the rewards."""
