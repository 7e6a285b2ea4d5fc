"""`covey report`: one run's page, or several runs side by side."""

from difflib import get_close_matches
from pathlib import Path
from statistics import fmean

from covey.console import log
from covey.errors import UsageError
from covey.keeping import keep_unless_marked
from covey.report.bands import Band, bands_of, cautions
from covey.report.charts import Chart, Series, is_of_use, prompts_in, thinning
from covey.report.curves import Axis, band
from covey.report.document import MARK, write_page
from covey.report.ends import when
from covey.report.labels import differing, settings
from covey.report.names import capitalised, figure, held_out_sets, reward_functions, span
from covey.report.page import NOT_FROM_THE_START, RunPage, all_clear, as_clock

# What a comparison page shows unless told otherwise. Here a chart has one metric and a line for each run, and a
# figure has no note, so these titles say more than those of one run's page.
TITLES = {
    "reward": "Reward",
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
    "episodes/failed": "Share of episodes that failed",
    "step_time": "Seconds per step",
    "time/idle": "Idle seconds per step",
}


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
    held_out = {name: capitalised(f"{title} reward") for name, title in held_out_sets(logged).items()}
    titles = {"reward": TITLES["reward"]} | held_out
    titles |= {name: title for name, title in TITLES.items() if has_teacher or not name.endswith("divergence")}
    if not metrics and suffix != ".html":
        metrics = [name for name in ("reward", "divergence") if name in logged and name in titles] or ["reward"]
    _check_metrics(metrics or [], logged)
    bands = bands_of(pages)
    per_function = reward_functions(logged)
    usual = [name for name in titles if any(is_of_use(name, page.curves, has_teacher) for page in pages)]
    names = metrics or [*usual, *(per_function if len(per_function) > 1 else [])]
    charts = [chart for name in names if (chart := _chart(name, titles, bands, x)).series]
    if metrics and not charts:
        raise UsageError(f"No line with {', '.join(metrics)} has 'elapsed', so there is no wall time. Use --x step.")
    said = cautions(bands)
    for caution in said:
        log.warning(caution)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        keep_unless_marked(output, MARK.encode())
        if suffix != ".html":
            from covey.report.figure import write_figure  # matplotlib is slow to import, and pages do without it

            write_figure(output, charts, x)
        elif len(pages) == 1:
            pages[0].write(output, x, charts if metrics else None)
        else:
            _write_comparison(output, charts, bands, said, x)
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


def _chart(name: str, titles: dict[str, str], bands: list[Band], x: Axis) -> Chart:
    series = []
    shading = []
    for color, each in enumerate(bands):
        if curves := [curve for page in each.pages if (curve := page.curves.get(name, x))]:
            label = f"{each.label} ({len(curves)} runs)" if len(each.pages) > 1 else each.label
            series.append(Series(label, band(curves), color))
            if len(curves) > 1:
                shading.append("Shading runs from the lowest run to the highest.")
            if series[-1].curve.x[-1] < 0.9 * (end := max(curve.x[-1] for curve in curves)):
                shading.append(f"{label} stops where the first of its runs does. Another goes on to {figure(end)}.")
    if series:
        shading.append(thinning(max((each.curve for each in series), key=lambda curve: curve.lines_per_point)))
    note = name if name in titles else ""
    if held_out_sets([name]):
        note += f", over {prompts_in([page.curves for each in bands for page in each.pages], name)}"
    return Chart(titles.get(name, name), note, series, " ".join(filter(None, dict.fromkeys(shading))))


def _results(bands: list[Band]) -> dict[str, object]:
    titles = {name: title for each in bands for page in each.pages for name, title in page.headline_metrics.items()}
    columns = [(name, end) for end in ("last", "first") for name in titles]  # a phone shows only the first few

    def cell(each: Band, name: str, end: str) -> str:
        if not (figures := [found for page in each.pages if (found := getattr(page.ends, end)(name))]):
            return ""
        values = [found.value for found in figures]
        spread = f" ({span(values)})" if len(values) > 1 else ""
        some = f", {len(values)} of {len(each.pages)} runs" if len(values) < len(each.pages) else ""
        is_late = end == "first" and name.startswith("eval_") and any(found.steps[0] for found in figures)
        return f"{figure(fmean(values))}{spread}\n{when(figures)}{some}{NOT_FROM_THE_START if is_late else ''}"

    def row(each: Band) -> list[str]:
        seconds = [page.seconds for page in each.pages if page.seconds is not None]
        cells = [cell(each, name, end) for name, end in columns]
        return [each.label, ", ".join(each.seeds), *cells, as_clock(fmean(seconds)) if seconds else ""]

    head = ["", "Seeds", *(f"{titles[name]}, {end}" for name, end in columns), "Training time"]
    return {
        "title": "Results: the mean over runs, and their range",
        "head": head,
        "rows": list(map(row, bands)),
        "open": True,
    }


def _write_comparison(output: Path, charts: list[Chart], bands: list[Band], said: list[str], x: Axis) -> None:
    leads = [each.lead for each in bands]
    labels = [each.label for each in bands]
    pages = [page for each in bands for page in each.pages]
    differences = [[name, *(settings(run).get(name, "") for run in leads)] for name in differing(leads)]
    folders = [[each.label, "\n".join(str(page.run.folder) for page in each.pages)] for each in bands]
    findings = [{**finding, "run": str(page.run.folder)} for page in pages for finding in page.findings]
    write_page(
        output,
        charts,
        x,
        title=f"{len(pages)} runs compared",
        subtitle="A line is the mean of runs that differ only in their seeds, over the stretch that all of them cover.",
        cautions=said,
        results=_results(bands),
        findings=sorted(findings, key=lambda finding: not finding["current"]),
        allClear=all_clear(pages),
        tables=[
            {"title": "Settings that differ", "head": ["", *labels], "rows": differences, "open": True},
            {
                "title": "Runs. A reward counts by its code, but not by the lists, dicts or files that it reads",
                "rows": folders,
            },
        ],
    )
