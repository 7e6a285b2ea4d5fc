"""The errors that are the user's to fix. The command line shows them as one message, with no traceback."""


class UsageError(ValueError):
    """A setting, file or argument is wrong. The message says what, where, and what to do."""


class RewardError(RuntimeError):
    """A reward function raised, or returned something that is not one score per completion."""


class EpisodeError(Exception):
    """A user's environment or agent failed. That costs one episode, and the message is shown as its cause."""


class TrainingError(RuntimeError):
    """The run cannot go on and stay the run that was configured."""
