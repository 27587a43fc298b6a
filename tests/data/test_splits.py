from pathlib import Path

import pytest

from edgeseg.data.cases import Dataset
from edgeseg.data.splits import get_split_names, split_dataset
from edgeseg.errors import InputError
from tests.data.samples import get_split_sizes


def create_cases(patients, case_count=1, prefix="p"):
    return [{"name": f"{prefix}{p}-{n}", "patient": f"{prefix}{p}"} for p in patients for n in range(case_count)]


def create_dataset(test_fraction=0, **splits):
    return Dataset(Path("data"), "test", splits, test_fraction=test_fraction)


def get_patients(part):
    return {case["patient"] for case in part}


def test_validation_is_drawn_by_patient_and_seed():
    data = create_dataset(train=create_cases(range(20), 3))
    splits = split_dataset(data, seed=1)
    assert get_split_sizes(splits) == {"train": 51, "val": 9, "test": 0}
    assert not get_patients(splits["train"]) & get_patients(splits["val"])
    assert splits == split_dataset(data, seed=1) != split_dataset(data, seed=2)
    assert len(data.cases) == 60


@pytest.mark.parametrize(("total", "test"), [(2594, 260), (200, 30)])
def test_a_drawn_test_split_is_the_same_for_every_seed_and_fold(total, test):
    data = create_dataset(test / total, train=create_cases(range(total)))
    drawn = split_dataset(data)["test"]
    assert len(drawn) == test
    assert drawn == split_dataset(data, seed=5, fold=3)["test"]


def test_five_folds_validate_every_patient_once():
    data = create_dataset(train=create_cases(range(9), 2), val=create_cases(range(9, 12), 2), test=create_cases([12]))
    folds = [split_dataset(data, fold=fold) for fold in range(5)]
    assert sorted(p for fold in folds for p in get_patients(fold["val"])) == sorted(f"p{n}" for n in range(12))
    for fold in folds:
        assert len(fold["train"]) + len(fold["val"]) == 24
        assert not get_patients(fold["train"]) & get_patients(fold["val"])
        assert fold["test"] == create_cases([12])
    with pytest.raises(InputError, match="no fold 5"):
        split_dataset(data, fold=5)
    with pytest.raises(InputError, match="4 patients cannot fill 5 folds"):
        split_dataset(create_dataset(train=create_cases(range(4))), fold=0)


def test_one_patient_validates_on_itself_and_warns(caplog):
    splits = split_dataset(create_dataset(train=create_cases([0], 2)))
    assert splits["train"] == splits["val"] == create_cases([0], 2)
    assert "uses the training cases" in caplog.text
    assert split_dataset(create_dataset(train=create_cases([0], 2)), recorded=get_split_names(splits)) == splits
    grown = split_dataset(create_dataset(train=create_cases([0, 1], 2)), recorded=get_split_names(splits))
    assert (get_patients(grown["train"]), get_patients(grown["val"])) == ({"p0"}, {"p1"})


@pytest.mark.parametrize("seed", range(5))
def test_a_recorded_split_is_kept_as_the_dataset_grows(seed):
    data = create_dataset(0.2, train=create_cases(range(20), 2))
    before = split_dataset(data, seed=9, fold=seed)
    assert split_dataset(data, seed, recorded=get_split_names(before)) == before
    after = split_dataset(create_dataset(0.2, train=create_cases(range(30), 3)), seed, recorded=get_split_names(before))
    assert sum(get_split_sizes(after).values()) == 90
    assert sum(len(get_patients(part)) for part in after.values()) == 30
    for split, part in before.items():
        assert after[split][: len(part)] == part


def test_another_dataset_ignores_the_recorded_split():
    recorded = get_split_names(split_dataset(create_dataset(0.2, train=create_cases(range(20)))))
    other = create_dataset(train=[*create_cases(range(20), prefix="q"), {"name": recorded["test"][0], "patient": "x"}])
    assert split_dataset(other, recorded=recorded) == split_dataset(other)


def test_overriding_the_directories_split_warns(caplog):
    recorded = {"train": ["p0-0", "p1-0"], "val": ["p2-0"], "test": []}
    splits = split_dataset(
        create_dataset(train=create_cases([0]), val=create_cases([2]), test=create_cases([1])), recorded=recorded
    )
    assert get_split_names(splits) == recorded
    assert "p1-0" in caplog.text
