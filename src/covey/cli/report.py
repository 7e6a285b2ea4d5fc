"""`covey report`."""

import argparse
from pathlib import Path

from covey.console import log


def run(command: str, words: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="covey report", description="Draw a run, or compare runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--output", type=Path, default=Path("report.html"), help="a .html, .png or .svg file")
    parser.add_argument("--x", choices=("step", "time"), default="step", help="the horizontal axis")
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help="the metrics to draw")
    flags = parser.parse_args(words)

    from covey.report.compare import write_report

    write_report(flags.runs, flags.output, x=flags.x, metrics=flags.metrics)
    log.info(f"Wrote {flags.output}")
