import numpy as np
import pytest

from edgeseg.data.layouts.detection import find_dataset
from edgeseg.data.phantoms import generate_abdomen
from edgeseg.data.splits import get_split_names, split_dataset
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import run_check, save_pairs, write_dataset_json
from tests.io.files import dicom_slices, save_nifti, save_series


def create_entry(name, patient):
    return {"image": f"images/{name}.png", "label": f"labels/{name}.png", "patient": patient}


def list_patients(directory, patients):
    write_dataset_json(directory, training=[create_entry(index, patient) for index, patient in enumerate(patients)])
    return [case["patient"] for case in find_dataset(directory, "picture").cases]


@pytest.mark.parametrize(
    "spellings",
    [("p1", "P1", " p 1\xa0", "\uff301"), ("Zo\xeb", "ZOE\u0308"), (1, "1", 1.0, "001"), (0, "0")],
)
def test_spellings_of_an_id_are_one_patient(tmp_path, spellings):
    *patients, other = list_patients(tmp_path, [*spellings, "p10"])
    assert len(set(patients)) == 1
    assert other not in patients


@pytest.mark.parametrize("placeholder", ["", " ", None, "unknown", "N/A", "Anonymous", "-", float("nan")])
def test_a_placeholder_groups_nothing(tmp_path, placeholder):
    assert list_patients(tmp_path, [placeholder] * 3) == ["0", "1", "2"]


def test_consistent_ids_keep_their_value_and_so_their_seeded_split(tmp_path):
    assert list_patients(tmp_path, ["Anna", "Anna", "Ben B"]) == ["Anna", "Anna", "Ben B"]


def test_a_test_patients_training_cases_are_dropped(tmp_path):
    save_pairs(tmp_path, "abcd")
    entries = list(map(create_entry, "abcd", ["p1", "p2", "p3", "P1"]))
    write_dataset_json(tmp_path, training=entries[:2], validation=entries[2:3], test=entries[3:])
    report = run_check(tmp_path)
    assert (get_split_names(report.splits), report.problems) == ({"train": ["b"], "val": ["c"], "test": ["d"]}, [])
    assert "Dropped a from train: it has the same patient as d in test" in str(report)


def test_dicom_patient_ids(tmp_path):
    for index, patient_id in enumerate(["mrn7", "MRN7 ", "", "", "ANONYMOUS", "ANONYMOUS", "000", "000"]):
        volume, mask = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(index))
        slices = dicom_slices(volume.pixels[..., 7:9], volume.affine)
        for dataset in slices:
            dataset.PatientID = patient_id
        save_series(tmp_path / f"images/{index}", slices)
        save_nifti(tmp_path / f"labels/{index}.nii", mask[..., 7:9], volume.affine)
    dataset = find_dataset(tmp_path, "ct")
    assert "".join(case["patient"] for case in dataset.cases) == "00234567"
    for seed in range(20):
        validation = get_split_names(split_dataset(dataset, seed))["val"]
        assert ("0" in validation) == ("1" in validation)
    entries = [{"image": f"images/{index}", "label": f"labels/{index}.nii"} for index in range(3)]
    for declared, expected_count in [(("a", None, "a"), 1), (("a", "b", None), 3)]:
        training = [entry | {"patient": patient} for entry, patient in zip(entries, declared, strict=True)]
        write_dataset_json(tmp_path, training=training)
        assert len({case["patient"] for case in find_dataset(tmp_path, "ct").cases}) == expected_count
