"""Keeps an image, its near-duplicates and its patient within one split."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .cases import Case, Dataset
from .fingerprints import decode_fingerprints, encode_fingerprints, find_matches
from .inspection import Contents
from .splits import SplitNames, Splits

SPLIT_RANKS = {"train": 0, "val": 1}  # Of two splits, the one of lower rank loses its copy.
TEST_RANK = 2


def get_split_rank(split: str) -> int:
    return SPLIT_RANKS.get(split, TEST_RANK)


def remove_leaks(dataset: Dataset, splits: Splits, contents: Contents, notes: list[str], problems: list[str]) -> Splits:
    """Return `splits` without the cases whose image or patient is also in a split of higher rank."""
    splits = drop_exact_duplicates(dataset, splits, contents, notes, problems)
    dropped = set()
    for split, rank in SPLIT_RANKS.items():
        held_out = {
            case["name"]: (other, case) for other in splits if get_split_rank(other) > rank for case in splits[other]
        }
        cases = [case for case in splits.get(split, []) if case["name"] not in held_out]
        reasons = {}
        if not dataset.published:  # GlaS has patients in both of its official splits.
            by_patient = {case["patient"]: name for name, (_, case) in held_out.items()}
            reasons = {
                case["name"]: ("it has the same patient as", by_patient[case["patient"]])
                for case in cases
                if case["patient"] in by_patient
            }
        references = [name for name in held_out if contents[name].fingerprint]
        for _, name, index in reversed(
            match_cases(cases, contents, [contents[name].fingerprint for name in references])
        ):
            reasons[name] = "it is a near-duplicate of", references[index]
        for name, (reason, kept) in reasons.items():
            dropped.add((split, name))
            notes.append(f"Dropped {name} from {split}: {reason} {kept} in {held_out[kept][0]}.")
    return _drop_cases(dataset, splits, dropped, notes, problems)


def drop_exact_duplicates(
    dataset: Dataset, splits: Splits, contents: Contents, notes: list[str], problems: list[str]
) -> Splits:
    """An identical image in two splits is a problem where the user put it there, and is otherwise dropped."""
    given_splits = {case["name"]: split for split, cases in dataset.splits.items() for case in cases}
    copies = defaultdict(list)
    for split in sorted(splits, key=lambda split: -get_split_rank(split)):
        for case in splits[split]:
            if image_hash := contents[case["name"]].image_hash:
                copies[image_hash].append((split, case))
    dropped = set()
    for (kept_split, kept), *others in copies.values():
        for split, case in others:
            given, kept_given = given_splits.get(case["name"]), given_splits.get(kept["name"])
            if given != kept_given and not dataset.published:
                problems.append(
                    f"{case['image']} ({given}) and {kept['image']} ({kept_given}) are the same image in two splits, "
                    "which inflates scores. Remove one."
                )
            elif case["name"] != kept["name"] and get_split_rank(split) < get_split_rank(kept_split):
                dropped.add((split, case["name"]))
                notes.append(
                    f"Dropped {case['name']} from {split}: it is the same image as {kept['name']} in {kept_split}."
                )
    return _drop_cases(dataset, splits, dropped, notes, problems)


def _drop_cases(
    dataset: Dataset, splits: Splits, dropped: set[tuple[str, str]], notes: list[str], problems: list[str]
) -> Splits:
    kept = {split: [case for case in cases if (split, case["name"]) not in dropped] for split, cases in splits.items()}
    if any(splits.get(split) and not kept[split] for split in SPLIT_RANKS):
        kept["train"] = kept["val"] = kept.get("train") or kept.get("val", [])
        if kept["train"]:
            notes.append("No other image is left for validation, so it uses the training cases.")
        else:
            problems.append(
                f"{dataset.directory}: every training case has its image or its patient in the test split. Add other "
                'cases, or declare each "patient" in dataset.json if different patients share a DICOM PatientID.'
            )
    return kept


def match_cases(cases: Sequence[Case], contents: Contents, fingerprints: Sequence[bytes]) -> list[tuple[int, str, int]]:
    """Return (distance, case name, index in `fingerprints`) for every near-duplicate pair, nearest first."""
    names = [case["name"] for case in cases if contents[case["name"]].fingerprint]
    matches = find_matches([contents[name].fingerprint for name in names], fingerprints)
    return [(distance, names[row], index) for distance, row, index in matches]


def find_seen_cases(dataset: Dataset, contents: Contents, trained_fingerprints: Sequence[bytes]) -> set[str]:
    """Return the names of the cases that show one of the trained images, or the patient of one."""
    names = {name for _, name, _ in match_cases(dataset.cases, contents, trained_fingerprints)}
    patients = set() if dataset.published else {case["patient"] for case in dataset.cases if case["name"] in names}
    return names | {case["name"] for case in dataset.cases if case["patient"] in patients}


def encode_split_fingerprints(names: SplitNames, contents: Contents) -> dict[str, str]:
    return {split: encode_fingerprints(contents[name].fingerprint for name in names[split]) for split in names}


def match_recorded_split(splits: Splits, contents: Contents, fingerprints: Mapping[str, str]) -> SplitNames | None:
    """Return the names that the images in `fingerprints` have in `splits`, or None if this is another dataset.

    It is the same dataset if most of the smaller set is in the other, and their test splits mostly agree. ISIC 2017
    and 2018 share their images, but not their test splits.
    """
    recorded = {split: decode_fingerprints(text) for split, text in fingerprints.items()}
    if set(recorded.get("val", [])) <= set(recorded.get("train", [])):  # The run validated on its training cases.
        recorded["val"] = []
    slots = [(split, fingerprint) for split, values in recorded.items() for fingerprint in values]
    cases = {case["name"]: case for part in splits.values() for case in part}
    own_splits = {case["name"]: split for split, part in splits.items() for case in part}
    matches = match_cases(list(cases.values()), contents, [fingerprint for _, fingerprint in slots])
    # Each fingerprint claims one case, so that a copy which the run dropped does not join its original's split.
    names: dict[int, str] = {}
    recorded_splits: dict[str, str] = {}
    for _, name, index in sorted(matches, key=lambda match: (match[0], own_splits[match[1]] != slots[match[2]][0])):
        if index not in names and name not in recorded_splits:
            names[index], recorded_splits[name] = name, slots[index][0]
    agreements = [split == "test" for name, split in recorded_splits.items() if own_splits[name] == "test"]
    if 2 * len(names) <= min(len(cases), len(slots)) or (agreements and 2 * sum(agreements) <= len(agreements)):
        return None
    return {split: [names[index] for index in sorted(names) if slots[index][0] == split] for split in recorded}
