from types import SimpleNamespace

import numpy as np
import pytest

from edgeseg.engine import CaseDice
from edgeseg.settings import Settings


def test_false_positives_count_for_annotated_labels_alone():
    metric = CaseDice(Settings("picture", "Net", {"a": 1, "b": 2}, 4))
    output = {"label": np.uint8([[[1, 255, 255, 255]]]), "pred": np.uint8([[[1, 1, 2, 0]]])}
    metric.iteration_completed(SimpleNamespace(state=SimpleNamespace(batch=[{"annotated": ["a"]}], output=[output])))
    assert metric.compute() == pytest.approx(2 / 3)
