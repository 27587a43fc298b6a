import numpy as np
import pytest

from edgeseg.data.cases import read_case
from edgeseg.data.checks import check_dataset
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.data.phantoms import generate_abdomen, write_phantoms
from edgeseg.data.splits import split_dataset
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import get_split_sizes


def write_and_check(directory, kind, labels, **options):
    write_phantoms(directory, kind, labels, **options)
    dataset = find_dataset(directory, kind)
    return check_dataset(dataset, split_dataset(dataset), kind, labels)


@pytest.mark.parametrize("kind", ["ct", "picture"])
@pytest.mark.parametrize("labels", [{"a": 1}, {"a": 3, "b": 7}, SYNAPSE_LABELS, {f"n{n}": n for n in range(1, 14)}])
def test_every_case_holds_every_label_and_passes_the_check(tmp_path, kind, labels):
    report = write_and_check(tmp_path, kind, labels, cases=6)
    assert (get_split_sizes(report.splits), report.problems) == ({"train": 4, "val": 1, "test": 1}, [])
    assert list(report.label_counts.values()) == [get_split_sizes(report.splits)] * len(labels)


@pytest.mark.parametrize("kind", ["ct", "picture"])
def test_the_seed_decides_the_content(tmp_path, kind):
    a, b, c = (write_and_check(tmp_path / str(n), kind, {"a": 1}, cases=1, seed=n // 2) for n in range(3))
    assert a.content_hash == b.content_hash != c.content_hash


def test_a_lesion_is_the_dark_part(tmp_path):
    for case in write_and_check(tmp_path, "picture", {"a": 1}, cases=6).splits["train"]:
        image, mask = read_case(case, "picture", {"a": 1})
        assert np.mean((image.pixels[..., 1] < 120) == mask) > 0.98


def test_organs_have_their_own_side_and_density():
    volume, mask = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(0))
    left = {name: np.nonzero(volume.axial(mask) == value)[1].mean() for name, value in SYNAPSE_LABELS.items()}
    assert max(left["liver"], left["right_kidney"]) < 32 < min(left["spleen"], left["left_kidney"])
    assert np.diff(sorted(volume.pixels[mask == value].mean() for value in SYNAPSE_LABELS.values())).min() > 25
