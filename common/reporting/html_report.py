"""The scores as one HTML page that needs no other file, script or network."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..metrics.aggregation import compute_case_scores
from ..metrics.names import METRIC_NAMES, OBJECT_METRIC_NAMES, PAPER_METRICS, format_metric
from ..utils.atomic import write_text
from .csv_table import escape_surrogates
from .overlays import PREDICTION_COLOUR, TRUTH_COLOUR
from .thumbnails import ThumbnailStore

WORST_CASE_COUNT = 10
HISTOGRAM_BIN_COUNT = 20
PERCENTILES = {"Minimum": 0, "10%": 10, "25%": 25, "Median": 50, "75%": 75, "90%": 90, "Maximum": 100}
PROVENANCE_NAMES = {
    "model": "Model",
    "bundle": "Bundle",
    "weights": "Weights",
    "weights_sha256": "SHA-256",
    "predictions": "Predictions",
    "dataset": "Dataset",
    "image_directory": "Images",
    "split": "Split",
    "excluded_count": "Training images excluded",
    "date": "Date",
}
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Segmentation scores</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ margin: 2rem 0 .5rem }}
p, small {{ color: #525c6b }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ padding: .4rem .7rem; border-bottom: 1px solid #d8dde4; text-align: right; vertical-align: top }}
th:first-child {{ text-align: left }}
tbody th, small {{ font-weight: normal }}
thead {{ background: #f1f4f8 }}
small {{ display: block }}
.cases {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1rem }}
figure {{ margin: 0; overflow-wrap: anywhere }}
img {{ display: block; width: 100%; max-height: 28rem; object-fit: contain; background: black }}
.key {{ display: inline-block; width: 1.4em; height: .4em; vertical-align: middle; outline: 2px solid black }}
dl {{ display: grid; grid-template-columns: fit-content(40%) 1fr; gap: .1rem 1.5rem }}
dt {{ color: #525c6b }}
dd {{ margin: 0; overflow-wrap: anywhere }}
.histogram {{ display: flex; align-items: end; gap: 2px; height: 10rem; padding-top: 1.5rem; border-bottom: 1px solid }}
.histogram div {{ flex: 1; position: relative; background: #3b6ea5; print-color-adjust: exact }}
.histogram small {{ position: absolute; bottom: 100%; width: 100%; text-align: center }}
.axis {{ display: flex; justify-content: space-between; margin-bottom: 1rem }}
</style>
<h1>Segmentation scores</h1>
<dl>{provenance}</dl>
<p>{count}. Each score is a mean over a case's labels and then over cases{intervals}. For research use.</p>
{overall}
<p>Surface Dice has a tolerance of {tolerance}. A positive size error means that the prediction is too large.</p>
{published_note}
{objects}
<h2>By label</h2>
{labels}
<h2>Distribution</h2>
<p>The number of cases by Dice, and the percentiles of each score over cases, in the default protocol.</p>
{histogram}
{percentiles}
<h2>Cases</h2>
<p><span class="key" style="background: rgb{reference_colour}"></span> Reference &emsp;
<span class="key" style="background: rgb{prediction_colour}"></span> Prediction &emsp;
Ranked by Dice in the default protocol. A CT is shown at the axial slice with the most labels.</p>
{cases}
<h2>Protocols</h2>
{protocols}
<p>Labels that are in only one of a case's masks, and so have no default HD95: {undefined}.
Every case is in cases.csv, and the means are in scores.json.</p>
</html>
"""
PUBLISHED_NOTE = """<p>The published figures are their authors' own, with their weights and test split.
They were not measured here.</p>"""


def escape_text(value: str) -> str:
    return html.escape(escape_surrogates(value))


def format_heading(protocol: Mapping[str, Any], metric: str) -> str:
    return METRIC_NAMES[metric] + (f", {protocol['hd95_unit']}" if metric == "hd95" else "")


def format_score(protocol: Mapping[str, Any], metric: str) -> str:
    """Return the mean with its interval, or nothing if `protocol` does not define `metric`."""
    if metric not in protocol:
        return ""
    unit = f" {protocol['hd95_unit']}" if metric == "hd95" and protocol[metric] is not None else ""
    bounds = [format_metric(bound, metric) for bound in protocol["intervals"][metric] or ()]
    return f"<b>{format_metric(protocol[metric], metric)}</b>{unit}<small>{' to '.join(bounds)}</small>"


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join(f"<tr><th>{name}</th>{''.join(f'<td>{c}</td>' for c in cells)}</tr>" for name, *cells in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def render_provenance(provenance: Mapping[str, Any]) -> str:
    return "\n".join(
        f"<dt>{name}</dt><dd>{escape_text(str(provenance[key]))}</dd>"
        for key, name in PROVENANCE_NAMES.items()
        if provenance.get(key) is not None
    )


def render_overall_table(summary: Mapping[str, Any], published: Mapping[str, Any] | None) -> str:
    header = ["", *(f"{name} protocol<small>measured here</small>" for name in ("Default", "Papers'"))]
    rows = {
        metric: [name, format_score(summary, metric), format_score(summary["paper_protocol"], metric)]
        for metric, name in METRIC_NAMES.items()
    }
    if published:
        header.append(f"Published<small>on {escape_text(published['on'])}</small>")
        for metric, row in rows.items():
            row.append(format_metric(published.get(metric), metric) if metric in PAPER_METRICS else "")
    return render_table(header, rows.values())


def render_label_table(summary: Mapping[str, Any]) -> str:
    columns = [("default", summary, metric) for metric in METRIC_NAMES]
    columns += [("papers'", summary["paper_protocol"], metric) for metric in PAPER_METRICS]
    header = [f"{format_heading(protocol, metric)}<small>{name}</small>" for name, protocol, metric in columns]
    rows = [
        [
            escape_text(label),
            *(format_metric(protocol["labels"][label][metric], metric) for _, protocol, metric in columns),
        ]
        for label in summary["labels"]
    ]
    return render_table(["Label", *header], rows)


def render_object_scores(objects: Mapping[str, Any]) -> str:
    parts = {"All cases": objects, "Test A": objects.get("test_a"), "Test B": objects.get("test_b")}
    rows = [
        [
            name,
            *(format_metric(scores[metric], metric) for metric in OBJECT_METRIC_NAMES),
            *(f"{scores[count]:,}" for count in ("reference_count", "predicted_count")),
        ]
        for name, scores in parts.items()
        if scores
    ]
    table = render_table(["", *OBJECT_METRIC_NAMES.values(), "Reference objects", "Predicted objects"], rows)
    return f"<h2>Objects</h2>\n<p>AJI and PQ are means over cases. F1 and object Dice pool all objects.</p>\n{table}"


def render_histogram(dice: Sequence[float]) -> str:
    edges = np.arange(HISTOGRAM_BIN_COUNT + 1) / HISTOGRAM_BIN_COUNT
    counts = np.histogram(dice, edges)[0].tolist()
    bars = "".join(
        f'<div title="Dice {low:.2f} to {high:.2f}: {count}" style="height: {count / max(*counts, 1):.1%}">'
        f"<small>{count or ''}</small></div>"
        for count, low, high in zip(counts, edges[:-1], edges[1:], strict=True)
    )
    ticks = "".join(f"<small>{tick:.2f}</small>" for tick in np.linspace(0, 1, 5))
    return f'<div class="histogram">{bars}</div><div class="axis">{ticks}</div>'


def render_percentile_table(summary: Mapping[str, Any], case_scores: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        [
            format_heading(summary, metric),
            str(len(scores)),
            *(format_metric(np.percentile(list(scores.values()), q), metric) for q in PERCENTILES.values()),
        ]
        for metric, scores in case_scores.items()
        if scores
    ]
    return render_table(["", "Cases", *PERCENTILES], rows)


def render_protocol_table(grid: int | None) -> str:
    rows = [
        ["Grid", "The file's own", f"{grid} &times; {grid}" if grid else "The file's own"],
        ["Label absent from the reference", "Dice 0 if predicted, else excluded", "Dice 1 if predicted, else 0"],
        ["HD95", "The larger direction, in mm where known", "Both directions pooled, in pixels"],
        ["HD95 where either mask lacks the label", "Excluded", "0"],
    ]
    return render_table(["", "Default", "Papers'"], rows)


def render_case_figures(dice: Mapping[str, float], thumbnails: ThumbnailStore) -> str:
    """Return the worst, median and best case, and then the worst ones if there are more than those three."""
    ranked = sorted(dice, key=dice.__getitem__)

    def render_grid(titles: Mapping[int, str]) -> str:
        figures = "\n".join(
            f'<figure><img alt="Outlines of the reference and the prediction" '
            f'src="data:image/jpeg;base64,{base64.b64encode(thumbnails.read_jpeg(name)).decode()}"><figcaption>'
            f"<b>{titles[rank]}</b>: Dice {dice[name]:.4f}<small>{escape_text(name)}</small></figcaption></figure>"
            for rank, name in enumerate(ranked)
            if rank in titles
        )
        return f'<div class="cases">{figures}</div>'

    titles = {len(ranked) // 2: "Median", 0: "Worst", len(ranked) - 1: "Best"} if len(ranked) > 1 else {0: "Only case"}
    if len(ranked) <= len(titles):
        return render_grid(titles)
    worst_titles = {rank: str(rank + 1) for rank in range(min(WORST_CASE_COUNT, len(ranked)))}
    return f"{render_grid(titles)}\n<h2>The {len(worst_titles)} worst cases</h2>\n{render_grid(worst_titles)}"


def write_report(
    path: Path,
    summary: Mapping[str, Any],
    published: Mapping[str, Any] | None,
    rows: Sequence[Mapping[str, Any]],
    thumbnails: ThumbnailStore,
) -> None:
    """Write the page.

    Args:
        path: The HTML file.
        summary: The content of `scores.json`.
        published: A paper's figures for the scored dataset, or None.
        rows: The rows of `cases.csv`, unformatted.
        thumbnails: A thumbnail for each case.
    """
    case_count = summary["cases"]
    case_scores = {metric: compute_case_scores(rows, metric) for metric in METRIC_NAMES}
    page = PAGE.format(
        provenance=render_provenance(summary["provenance"]),
        count=f"{case_count} case{'s' * (case_count != 1)}",
        intervals=", with a bootstrap 95% interval below it" * (case_count > 1),
        overall=render_overall_table(summary, published),
        tolerance=f"{summary['surface_tolerance']:g} {summary['hd95_unit']}",
        published_note=PUBLISHED_NOTE if published else "",
        objects=render_object_scores(summary["objects"]) if "objects" in summary else "",
        labels=render_label_table(summary),
        histogram=render_histogram(list(case_scores["dice"].values())),
        percentiles=render_percentile_table(summary, case_scores),
        reference_colour=TRUTH_COLOUR,
        prediction_colour=PREDICTION_COLOUR,
        cases=render_case_figures(case_scores["dice"], thumbnails),
        protocols=render_protocol_table(summary["paper_protocol"]["grid"]),
        undefined=summary["hd95_undefined"],
    )
    write_text(path, page)
