import numpy as np
import pytest

from edgeseg import InputError
from edgeseg.bundle.config import read_config
from edgeseg.bundle.paths import find_bundle
from edgeseg.labels import SYNAPSE_LABELS
from edgeseg.postprocessing.components import remove_implausible_components
from edgeseg.settings import Settings

RULES = read_config(find_bundle("evitunet_synapse"), "train.json")["component_rules"]
SPACING = np.array([5.0, 1.0, 1.0])
ABDOMEN = [
    ("liver", np.s_[70:100, 20:120, 40:140]),
    ("aorta", np.s_[55:130, 130:150, 110:130]),
    ("left_kidney", np.s_[60:80, 170:215, 130:175]),
    ("spleen", np.s_[82:98, 180:230, 120:180]),
]


def create_mask(regions, labels=SYNAPSE_LABELS, slice_count=160):
    mask = np.zeros((slice_count, 250, 200), np.uint8)
    for name, box in regions:
        mask[box] = labels[name]
    return mask


def apply_rules(mask, labels=SYNAPSE_LABELS, rules=RULES):
    settings = Settings("ct", "Net", labels, 64, window=(0, 1), component_rules=rules)
    remove_implausible_components(mask := mask.copy(), SPACING, settings)
    return mask


@pytest.mark.parametrize(
    "region",
    [
        ("liver", np.s_[140:152, 20:90, 40:110]),  # 294 ml in a shoulder
        ("liver", np.s_[75:77, 200:211, 21:30]),
        ("liver", np.s_[90:91, 201:202, 21:22]),  # between the points of the subsample
        ("spleen", np.s_[140:156, 170:230, 120:190]),  # larger than the spleen
        ("left_kidney", np.s_[5:9, 170:190, 130:150]),
        ("right_kidney", np.s_[40:42, 50:65, 130:145]),  # where the patient has none
        ("stomach", np.s_[0:4, 50:100, 50:100]),
    ],
)
def test_a_component_that_cannot_be_the_organ_is_removed(region):
    assert np.array_equal(apply_rules(create_mask([*ABDOMEN, region])), create_mask(ABDOMEN))


@pytest.mark.parametrize(
    "regions",
    [[], [("right_kidney", np.s_[25:42, 60:105, 80:125])], [("left_kidney", np.s_[25:42, 150:195, 80:125])]],
    ids=["single kidney", "pelvic kidney", "transplant beside the native kidney"],
)
def test_kidneys_are_kept(regions):
    mask = create_mask([*ABDOMEN, *regions])
    assert np.array_equal(apply_rules(mask), mask)


def test_organs_that_the_scan_truncates_are_kept():
    mask = create_mask(ABDOMEN)[99:]
    assert np.array_equal(apply_rules(mask), mask)


@pytest.mark.parametrize("slice_count", [1, 3])
def test_a_scan_of_a_few_slices_keeps_its_organs(slice_count):
    mask = create_mask(
        [("liver", np.s_[:, 20:70, 40:90]), ("spleen", np.s_[:, 180:200, 120:140])], slice_count=slice_count
    )
    assert np.array_equal(apply_rules(mask), mask)


def test_small_components_without_an_abdomen_are_removed():
    regions = [("liver", np.s_[0:6, 20:60, 40:80]), ("spleen", np.s_[50:52, 100:120, 40:60])]
    assert not apply_rules(create_mask(regions)).any()


def test_a_label_without_a_rule_is_unchanged():
    labels = {"liver": 1, "tumour": 2}
    regions = [ABDOMEN[0], ("tumour", np.s_[80:85, 50:70, 60:80]), ("tumour", np.s_[3:4, 5:6, 7:8])]
    mask = create_mask(regions, labels)
    assert np.array_equal(apply_rules(mask, labels, {"liver": RULES["liver"]}), mask)


@pytest.mark.parametrize("rules", [{"lvier": {}}, {"liver": {"minimum": 1}}, {"liver": {"min_fraction": 2}}])
def test_invalid_rules_are_refused(rules):
    with pytest.raises(InputError, match="min_fraction"):
        apply_rules(create_mask([]), rules=rules)
