"""Groups the cases of one patient, by the ids in dataset.json and in DICOM headers."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from ..io.paths import find_dicom_directories, is_dicom, list_visible_entries
from .cases import Case

# Matched against a normalised id without punctuation.
PLACEHOLDER_ID = re.compile(
    r"|x+|na|nan|nil|none|null|unk|unknown|missing|empty|blank|undefined|unspecified|notavailable|removed|redacted"
    r"|(anon|anonymous|anonymi[sz]ed|deid|deidentified|no)?(patient)?(id)?"
)


def normalize_patient_id(patient_id: str) -> str | None:
    """Return one key for all spellings of `patient_id`, or None if it is empty or a placeholder."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", patient_id).casefold())
    text = "".join(char for char in text if not char.isspace() and unicodedata.category(char) not in ("Cc", "Cf"))
    if number := re.fullmatch(r"0*(\d+)(\.0)?", text):  # Spreadsheets drop leading zeros, and add a decimal.
        return number[1]
    return None if PLACEHOLDER_ID.fullmatch(re.sub(r"[\W_]", "", text)) else text


def read_dicom_patient_id(path: Path) -> str | None:
    """Return the normalised PatientID of a DICOM file or directory, or None if it has no usable one."""
    directories = find_dicom_directories(path) if path.is_dir() else None
    files = [path] if directories is None else (file for item in directories for file in list_visible_entries(item))
    for file in filter(is_dicom, files):
        import pydicom

        try:
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
            if "PatientID" in header:
                key = normalize_patient_id(str(header.PatientID or ""))
                return None if key == "0" else key
        except Exception:  # Decoding the case reports the damaged file.
            return None
    return None


def group_patients(cases: list[Case]) -> None:
    """Give the cases of one patient the same "patient" value: the least of those that they had.

    A patient whose cases agree already keeps its value, and with it its position in every seeded split.
    """
    declared = [normalize_patient_id(case.get("patient_id", "")) for case in cases]
    dicom_ids = [read_dicom_patient_id(Path(case["image"])) for case in cases]
    declared_by_dicom_id: dict[str, set[str]] = defaultdict(set)
    for key, dicom_id in zip(declared, dicom_ids, strict=True):
        if key and dicom_id:
            declared_by_dicom_id[dicom_id].add(key)
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for dicom_id, keys in declared_by_dicom_id.items():
        # A DICOM id under which dataset.json declares several patients is a placeholder.
        if len(keys) == 1 and (root := find_root(*keys)) != find_root(dicom_id):
            parents[find_root(dicom_id)] = root
    groups = defaultdict(list)
    for case, key, dicom_id in zip(cases, declared, dicom_ids, strict=True):
        if key is None:
            case["patient"] = case["name"]
        if key := key or (dicom_id if len(declared_by_dicom_id.get(dicom_id or "", ())) < 2 else None):
            groups[find_root(key)].append(case)
    for group in groups.values():
        patient = min(case["patient"] for case in group)
        for case in group:
            case["patient"] = patient
