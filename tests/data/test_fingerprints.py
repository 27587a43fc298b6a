import hashlib
from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import zoom

from edgeseg.data.fingerprints import compute_fingerprint, decode_fingerprints, encode_fingerprints, find_matches
from edgeseg.data.phantoms import generate_abdomen, generate_lesions
from edgeseg.data.splits import get_split_names
from edgeseg.errors import InputError
from edgeseg.io.images import RgbImage, Volume
from edgeseg.io.reading import read_image
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import LESION, run_check, save_lesions
from tests.io.files import ORIENTATIONS, turned

STORED = Path(__file__).parents[1] / "formats/format_1"


def list_matching_pairs(queries, references):
    return sorted((query, reference) for _, query, reference in find_matches(queries, references))


@pytest.mark.parametrize("size", [(96, 72), (48, 36), (64, 64), (300, 100)])
def test_the_training_copy_of_a_resized_image_is_dropped(tmp_path, size):
    save_lesions(tmp_path / "train", range(2))
    save_lesions(tmp_path / "train", range(2, 6), "copy", size)
    save_lesions(tmp_path / "val", range(2, 4))
    save_lesions(tmp_path / "test", range(4, 6))
    report = run_check(tmp_path)
    assert get_split_names(report.splits) == {"train": ["0", "1"], "val": ["2", "3"], "test": ["4", "5"]}
    assert report.problems == []
    assert "Dropped copy4 from train: it is a near-duplicate of 4 in test" in str(report)


@pytest.mark.parametrize(
    ("generate", "labels", "count"),
    [(generate_lesions, LESION, 200), (generate_abdomen, SYNAPSE_LABELS, 30), (generate_abdomen, LESION, 30)],
)
def test_distinct_phantoms_do_not_match(generate, labels, count):
    fingerprints = [compute_fingerprint(generate(labels, np.random.default_rng(seed))[0]) for seed in range(count)]
    assert list_matching_pairs(fingerprints, fingerprints) == [(index, index) for index in range(count)]


def test_uniform_images_match_only_at_the_same_level():
    fingerprints = [compute_fingerprint(RgbImage(np.full((9, 9, 3), level, np.uint8))) for level in (0, 10, 20, 10)]
    assert list_matching_pairs(fingerprints[:3], fingerprints[3:]) == [(1, 0)]


def test_a_volume_matches_reoriented_windowed_and_resampled_copies():
    volume, _ = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(0))
    copies = [
        Volume(*turned(volume.pixels, volume.affine, ORIENTATIONS[21])),
        Volume((volume.pixels.clip(-125, 275) + 125) / 400, volume.affine, 400, -125),
        Volume(zoom(volume.pixels, (0.75, 0.75, 1), order=1), volume.affine),
    ]
    assert len(find_matches(list(map(compute_fingerprint, copies)), [compute_fingerprint(volume)])) == len(copies)


@pytest.mark.parametrize(
    ("path", "kind", "expected"),
    [
        (
            "images/test/images/phantom_010.png",
            "picture",
            "p6zLdN77k0GV6UwbiGSQLY0MdN3Zl1dfhhWfNMMPDo5NU5f9Ih6LG1M2rWgqQ+vpGwY1+bOTrgjDRwm52wVBFA==",
        ),
        (
            "volumes/test/images/phantom_002.nii.gz",
            "ct",
            "vQj1lY+8+Kyo0IjAi+lxpr73LCglHZieeonwypSNX04VneAykXypWM2QlJo96TL1RwyZ4PTAWkI7RLO9wbr3NQ==",
        ),
    ],
)
def test_stored_fingerprints_stay_valid(path, kind, expected):
    [(distance, _, _)] = find_matches(
        [compute_fingerprint(read_image(STORED / path, kind))], decode_fingerprints(expected)
    )
    assert distance <= 2


def test_encoding_and_search_at_the_size_of_isic():
    fingerprints = [hashlib.sha512(b"%d" % index).digest() for index in range(2700)]
    text = encode_fingerprints(fingerprints)
    assert len(text) < 250_000
    assert find_matches(fingerprints[2500:2501], decode_fingerprints(text)) == [(0, 0, 2500)]
    with pytest.raises(InputError, match="fingerprints"):
        decode_fingerprints(text[:-8])
