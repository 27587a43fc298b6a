"""The metrics' keys in `cases.csv` and `scores.json`, with their display names and formats."""

import math

METRIC_NAMES = {
    "dice": "Dice",
    "iou": "IoU",
    "hd95": "HD95",
    "surface_dice": "Surface Dice",
    "precision": "Precision",
    "recall": "Recall",
    "size_error": "Size error",
}
OBJECT_METRIC_NAMES = {"aji": "AJI", "pq": "PQ", "f1": "F1", "object_dice": "Object Dice"}
PAPER_METRICS = ("dice", "iou", "hd95")  # those that the papers' protocol also defines


def format_metric(value: float | None, metric: str, signed: bool = False) -> str:
    """Return `value` in the metric's format, or a hyphen if it is undefined."""
    if value is None or math.isnan(value):
        return "-"
    sign = "+" if signed or metric == "size_error" else ""
    return format(value, sign + {"hd95": ".2f", "size_error": ".1%"}.get(metric, ".4f"))
