"""Means over labels and cases, and their confidence intervals."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

BOOTSTRAP_SAMPLE_COUNT = 2000


def compute_defined_mean(values: Iterable[float]) -> float | None:
    """Return the mean of the `values` that are not NaN, or None if there is no such value."""
    defined = [value for value in values if not np.isnan(value)]
    return float(np.mean(defined)) if defined else None


def compute_case_score(label_scores: Iterable[float]) -> float:
    """Return a case's mean over the labels whose score is defined, or NaN, which excludes the case from a mean."""
    mean = compute_defined_mean(label_scores)
    return np.nan if mean is None else mean


def compute_bootstrap_interval(values: Iterable[float]) -> list[float] | None:
    """Return the 95% percentile bootstrap interval of the mean of the non-NaN `values`, or None for fewer than 2."""
    defined = np.array([value for value in values if not np.isnan(value)])
    if len(defined) < 2:
        return None
    rng = np.random.default_rng(0)
    batch_size = 100  # bounds the memory for a large dataset
    means = [
        rng.choice(defined, (batch_size, len(defined))).mean(1) for _ in range(BOOTSTRAP_SAMPLE_COUNT // batch_size)
    ]
    return np.percentile(means, [2.5, 97.5]).tolist()


def compute_case_scores(rows: Iterable[Mapping[str, Any]], metric: str) -> dict[str, float]:
    """Return the score of each case that has one, from `rows` that hold "case" and `metric` for one label each."""
    label_scores = defaultdict(list)
    for row in rows:
        label_scores[row["case"]].append(row[metric])
    scores = {case: compute_case_score(values) for case, values in label_scores.items()}
    return {case: score for case, score in scores.items() if not np.isnan(score)}
