"""Writes a page as one file. All data travels as JSON, which the scripts in assets/ put on the page as text."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from covey.errors import UsageError
from covey.report.charts import COLORS, X_TITLES, Chart, Series
from covey.report.curves import Axis

MARK = "Covey report"  # near the start of every page and figure
_SCRIPTS = ("base", "charts", "completions", "page")  # each uses those before it


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_page(path: Path, charts: list[Chart], x: Axis, **content: Any) -> None:
    content |= {
        "colors": COLORS,
        "xTitle": X_TITLES[x],
        "charts": [
            asdict(replace(chart, series=[])) | {"series": list(map(_series, chart.series))} for chart in charts
        ],
    }
    # With no "<" in it, nothing in the data can end its script element.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    here = Path(__file__).parent / "assets"
    with replacing(path) as partial, partial.open("wb") as page:
        page.write((here / "page.html").read_bytes())
        page.write(f'<script id="data" type="application/json">{data}</script>\n'.encode())
        for script in (_plotly_script(), *(here / f"{name}.js" for name in _SCRIPTS)):
            page.write(b"<script>")
            with script.open("rb") as source:
                shutil.copyfileobj(source, page)
            page.write(b"</script>\n")


def _plotly_script() -> Path:
    """Found without importing plotly, which the training process has no use for."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise UsageError("The report draws its charts with plotly, which is missing: pip install plotly")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def _series(series: Series) -> dict[str, Any]:
    curve = series.curve
    parts = ("x", "mean") if np.array_equal(curve.low, curve.high) else ("x", "mean", "low", "high")
    rounded = {part: [float(f"{value:.7g}") for value in getattr(curve, part).tolist()] for part in parts}
    return {"label": series.label, "color": series.color, **rounded}
