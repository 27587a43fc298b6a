import json
import shutil

import numpy as np
import pytest
from PIL import Image

from edgeseg import Segmenter
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.paths import find_bundle, get_weights_path
from edgeseg.data.cases import read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.metrics.overlap import compute_dice, count_overlap
from tools import robustness


def test_the_shipped_weights_find_a_phantom_lesion(image_dataset, run_cli, tmp_path):
    assert Segmenter("mambaulite_isic2017").labels == {"lesion": 1}
    run_cli("evaluate", "mambaulite_isic2017", "--data", image_dataset, "--split", "all", "--output", tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["dice"] > 0.8


def test_the_shipped_weights_keep_their_validation_score(shared_directory, run_cli, tmp_path):
    for part in ("images", "labels"):
        (tmp_path / "data" / part).mkdir(parents=True)
        for path in sorted((shared_directory / "data" / "isic2017" / "val" / part).iterdir())[::3]:
            shutil.copy(path, tmp_path / "data" / part)
    run_cli("evaluate", "mambaulite_isic2017", "--data", tmp_path / "data", "--split", "all", "--output", tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["cases"] == 50
    assert scores["dice"] > 0.87


@pytest.mark.parametrize("perturbation", list(robustness.PERTURBATIONS)[1:])
def test_the_shipped_weights_are_robust_to_perturbations(perturbation, shared_directory):
    segmenter = Segmenter("mambaulite_isic2017")
    cases = find_dataset(shared_directory / "data" / "isic2017", "picture").splits["val"][::3]
    baseline_dice = robustness.score_perturbation(segmenter, cases, robustness.keep_unchanged)
    assert (
        robustness.score_perturbation(segmenter, cases, robustness.PERTURBATIONS[perturbation]) > baseline_dice - 0.03
    )


@pytest.fixture(scope="module")
def ct_segmenter():
    return Segmenter("evitunet_synapse")


def test_the_shipped_ct_weights_are_small_and_name_no_case(ct_segmenter):
    weights = get_weights_path(find_bundle("evitunet_synapse"))
    assert weights.stat().st_size < 16e6
    assert read_weights_metadata(weights).split == {}
    assert (ct_segmenter.settings.variant, len(ct_segmenter.settings.component_rules)) == ("s0", 8)


def test_the_shipped_ct_weights_segment_a_dicom_series(ct_segmenter, shared_directory):
    directory = shared_directory / "data" / "ct_dicom"
    case = {"image": str(directory / "series"), "label": str(directory / "labels.nii.gz")}
    volume, reference = read_case(case, "ct", ct_segmenter.labels)
    ids = [ct_segmenter.labels[name] for name in ("liver", "aorta")]
    assert (compute_dice(count_overlap(reference, ct_segmenter.segment(volume), ids)) > [0.92, 0.8]).all()


def test_the_shipped_ct_weights_find_no_organ_in_a_held_out_limb(ct_segmenter, shared_directory):
    assert not ct_segmenter(shared_directory / "data" / "ct_clean" / "no_organs" / "calf.nii.gz").any()


def test_the_shipped_nucleus_weights_count_alike_at_40x_and_20x(shared_directory):
    [case, *_] = find_dataset(shared_directory / "data" / "monuseg_instances", "picture").splits["val"]
    image, segmenter = Image.open(case["image"]).convert("RGB"), Segmenter("evitunet_monuseg")
    counts = [segmenter.segment_instances(np.asarray(image.reduce(n)), pixel_size=0.25 * n).max() for n in (1, 2)]
    assert counts[1] == pytest.approx(counts[0], rel=0.1)
    assert counts[0] == pytest.approx(len(np.unique(Image.open(case["label"]))) - 1, rel=0.3)
