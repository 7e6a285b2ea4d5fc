"""`covey report`: one run's page, or several runs side by side."""

from difflib import get_close_matches
from pathlib import Path

from covey.console import log
from covey.errors import UsageError
from covey.keeping import keep_unless_marked
from covey.report.charts import Chart, Series
from covey.report.curves import Axis, Curve, band
from covey.report.document import MARK, write_page
from covey.report.labels import bands, differing, settings
from covey.report.page import RunPage

# What a comparison page shows unless told otherwise, and each one's title.
TITLES = {
    "reward": "Reward",
    "eval_reward": "Held-out reward",
    "divergence": "Divergence from the teacher",
    "eval_divergence": "Held-out divergence",
    "kl": "KL per token",
    "objective/kl": "KL per completion",
    "entropy": "Entropy per token",
    "frac_reward_zero_std": "Share of groups that tie",
    "completions/mean_length": "Mean completion length",
    "completions/clipped_ratio": "Share of completions cut off",
    "clip_ratio/region_mean": "Share clipped",
    "loss/value_avg": "Value loss",
    "grad_norm": "Gradient norm",
    "step_time": "Seconds per step",
}

Bands = dict[str, list[RunPage]]


def write_report(runs: list[Path], output: Path, *, x: Axis = "step", metrics: list[str] | None = None) -> None:
    """Write `runs` to `output`, as a page (.html) or a figure (.png, .svg)."""
    output = Path(output)
    suffix = output.suffix.lower()
    if suffix not in (".html", ".png", ".svg"):
        raise UsageError(f"Cannot tell what to write to {output}: end its name with .html, .png or .svg.")
    if x not in ("step", "time"):
        raise UsageError(f"x is {x!r}; it must be 'step' or 'time'.")
    if not runs:
        raise UsageError("Name at least one run folder.")
    pages = [RunPage(folder) for folder in {Path(run).resolve(): Path(run) for run in runs}.values()]
    for page in pages:
        page.update()
        if x == "time" and page.curves.names and "elapsed" not in page.curves.names:
            raise UsageError(f"{page.run.folder} has no 'elapsed' in its metrics, so no wall time. Use --x step.")
    logged = list(dict.fromkeys(name for page in pages for name in page.curves.names))
    has_teacher = any(page.run.has_teacher for page in pages)
    titles = {name: title for name, title in TITLES.items() if has_teacher or not name.endswith("divergence")}
    if not metrics and suffix != ".html":
        metrics = [name for name in ("reward", "divergence") if name in logged and name in titles] or ["reward"]
    _check_metrics(metrics or [], logged)
    by_folder = {page.run.folder: page for page in pages}
    labelled = {label: [by_folder[r.folder] for r in group] for label, group in bands([p.run for p in pages]).items()}
    per_function = [name for name in logged if name.startswith("rewards/") and name.endswith("/mean")]
    names = metrics or [*titles, *(per_function if len(per_function) > 1 else [])]
    charts = [chart for name in names if (chart := _chart(name, titles, labelled, x)).series]
    if metrics and not charts:
        raise UsageError(f"No line with {', '.join(metrics)} has 'elapsed', so there is no wall time. Use --x step.")
    _warn_of_short_runs(labelled)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        keep_unless_marked(output, MARK.encode())
        if suffix != ".html":
            from covey.report.figure import write_figure  # matplotlib is slow to import, and pages do without it

            write_figure(output, charts, x)
        elif len(pages) == 1:
            pages[0].write(output, x, charts if metrics else None)
        else:
            _write_comparison(output, charts, labelled, x)
    except OSError as error:
        raise UsageError(f"Could not write {output}: {error}") from error


def _check_metrics(metrics: list[str], logged: list[str]) -> None:
    problems = []
    for name in metrics:
        if name not in logged:
            near = get_close_matches(name, logged, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else f"Logged so far: {', '.join(logged) or 'nothing'}."
            problems.append(f"No run has logged '{name}'. {hint}")
    if problems:
        raise UsageError("\n".join(problems))


def _chart(name: str, titles: dict[str, str], labelled: Bands, x: Axis) -> Chart:
    series = []
    for color, (label, pages) in enumerate(labelled.items()):
        if curves := [curve for page in pages if (curve := page.curves.get(name, x))]:
            series.append(Series(f"{label} ({len(curves)} runs)" if len(pages) > 1 else label, band(curves), color))
    return Chart(titles.get(name, name), name if name in titles else "", series)


def _main_curve(page: RunPage) -> Curve | None:
    return page.curves.get("reward", "step") or page.curves.get("divergence", "step")


def _warn_of_short_runs(labelled: Bands) -> None:
    for label, pages in labelled.items():
        ends = {page.run.folder: curve.x[-1] for page in pages if (curve := _main_curve(page))}
        if ends and min(ends.values()) < 0.9 * max(ends.values()):
            short = min(ends, key=ends.__getitem__)
            log.warning(f"The band '{label}' stops at step {ends[short]:.0f}, where {short} ends. Other runs go on.")


def _write_comparison(output: Path, charts: list[Chart], labelled: Bands, x: Axis) -> None:
    leads = [pages[0].run for pages in labelled.values()]
    pages = [page for group in labelled.values() for page in group]
    differences = [[name, *(settings(run).get(name, "") for run in leads)] for name in differing(leads)]
    write_page(
        output,
        charts,
        x,
        title=f"{len(pages)} runs compared",
        subtitle="A line is the mean over seeds. Its band runs from the lowest seed to the highest.",
        figures=[],
        findings=[{**finding, "run": str(page.run.folder)} for page in pages for finding in page.findings],
        groups=[],
        tables={
            "Runs": [[label, "\n".join(str(p.run.folder) for p in group)] for label, group in labelled.items()],
            "Settings that differ": [["", *labelled], *differences] if differences else [],
        },
    )
