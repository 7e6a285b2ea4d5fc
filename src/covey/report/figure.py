"""Charts as a PNG or SVG for a paper."""

from math import ceil
from pathlib import Path
from textwrap import fill

from matplotlib import rc_context
from matplotlib.figure import Figure

from covey.console import printable
from covey.report.charts import COLORS, X_TITLES, Chart
from covey.report.curves import Axis
from covey.report.document import MARK, replacing

DASHES = ("-", "--", ":", "-.")


def write_figure(path: Path, charts: list[Chart], x: Axis) -> None:
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = ceil(len(charts) / columns)
    # A dollar sign in a label is not mathematics, and the same runs give the same bytes.
    with rc_context({"font.size": 9, "text.parse_math": False, "text.usetex": False, "svg.hashsalt": "covey"}):
        figure = Figure(figsize=(max(5, 3.5 * columns), 2.7 * rows + 0.6), layout="constrained")
        legend = {}
        for number, chart in enumerate(charts, 1):
            axes = figure.add_subplot(rows, columns, number, xlabel=X_TITLES[x], ylabel=printable(chart.title))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25, linewidth=0.5)
            if x == "step":
                axes.locator_params(axis="x", integer=True, nbins=6)
            for series in chart.series:
                curve = series.curve
                (lap, index) = divmod(series.color, len(COLORS))
                color = COLORS[index]
                dash = DASHES[lap % len(DASHES)]
                marker = "o" if len(curve.x) <= 12 else ""
                axes.fill_between(curve.x, curve.low, curve.high, color=color, alpha=0.18, linewidth=0.4)
                (line,) = axes.plot(curve.x, curve.mean, color=color, ls=dash, lw=1.4, marker=marker, markersize=3)
                legend[printable(series.label)] = line
        letters = int(13 * figure.get_figwidth())
        figure.legend(
            list(legend.values()),
            list(legend),
            title=fill(printable(" ".join(dict.fromkeys(chart.shading for chart in charts))), letters),
            loc="outside lower center",
            ncols=max(1, letters // (max(map(len, legend)) + 7)),
            frameon=False,
        )
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=300, metadata={"Date": None, "Title": MARK})
