"""The `covey` command. Torch is imported only once the flags have been read."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from covey import __version__
from covey.console import printable
from covey.errors import RewardError, TrainingError, UsageError

# command: (module, what it does)
_COMMANDS = {
    "demo": ("demo", "Teach a small model a task, in a minute or two on a CPU."),
    "grpo": ("train", "Train with GRPO."),
    "rloo": ("train", "Train with RLOO."),
    "ppo": ("train", "Train with PPO."),
    "distill": ("train", "Train a student on its own samples, to predict as a teacher does."),
    "eval": ("evaluate", "Score a model, or compare two, without training."),
    "check": ("check", "Hold the fast paths to the plain ones on this machine, and time them."),
    "report": ("report", "Draw a run, or compare runs."),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="covey", description="Fast, exact online RL for language models.")
    parser.add_argument("--version", action="version", version=f"covey {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(words[:1] or ["--help"]).command
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        importlib.import_module(f"covey.cli.{_COMMANDS[command][0]}").run(command, words[1:])
    except (UsageError, RewardError, TrainingError, OSError) as error:
        if os.environ.get("COVEY_TRACEBACK"):
            raise
        print(f"covey {command}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
