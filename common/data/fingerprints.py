"""Perceptual fingerprints, which identify an image after resizing, stretching and re-encoding.

Weights files store fingerprints, so the computation must never change. A fingerprint uses the middle frequencies of a
grey thumbnail, without their amplitude. Each bit is the XOR of the signs of two random projections of them, so it
holds no colour, no brightness and no linear measurement from which to reconstruct the image.
"""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
from PIL import Image as PillowImage

from ..errors import InputError
from ..io.images import Image, Volume

BIT_COUNT = 512
BYTE_COUNT = BIT_COUNT // 8
# In bits. Copies differ by up to about 90, distinct phantoms by at least 110, and distinct lesions by over 140.
MAX_COPY_DISTANCE = 100
THUMBNAIL_SIZE = 64
THUMBNAIL_DEPTH = 16
DEPTH_FREQUENCY_COUNT = 4
MIN_FREQUENCY = 4
MAX_IMAGE_FREQUENCY = 20
MAX_VOLUME_FREQUENCY = 24  # Two patients' volumes are more alike than their photographs.
WINDOW = (-125, 240)  # Hounsfield units. Windowed copies of CT datasets keep this range.
MIN_AMPLITUDE = 1e-3  # Smaller coefficients are rounding errors.
SEARCH_BLOCK_SIZE = 1024


def compute_fingerprint(image: Image) -> bytes:
    """Return the fingerprint of `image`, which for a volume does not depend on the file's axis order."""
    if isinstance(image, Volume):
        slice_count = len(image.axial(image.pixels))
        slices = (image.read_axial_slices(index, index + 1)[0].clip(*WINDOW) for index in range(slice_count))
        rows = np.stack([_resize(values, THUMBNAIL_SIZE, THUMBNAIL_SIZE).ravel() for values in slices])
        rows = _build_dct_matrix(THUMBNAIL_DEPTH, DEPTH_FREQUENCY_COUNT) @ _resize(rows, rows.shape[1], THUMBNAIL_DEPTH)
        planes, max_frequency = rows.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE), MAX_VOLUME_FREQUENCY
    else:
        grey = np.asarray(PillowImage.fromarray(image.pixels).convert("L"))
        planes, max_frequency = _resize(grey, THUMBNAIL_SIZE, THUMBNAIL_SIZE)[None], MAX_IMAGE_FREQUENCY
    basis = _build_dct_matrix(THUMBNAIL_SIZE, max_frequency)
    vertical, horizontal = np.indices((max_frequency, max_frequency))
    radii = np.hypot(vertical, horizontal)
    # Frequencies on the axes mostly describe borders, which all images from one device share.
    selected = (radii >= MIN_FREQUENCY) & (radii < max_frequency) & (vertical > 0) & (horizontal > 0)
    coefficients, bands = (basis @ planes @ basis.T)[:, selected], radii[selected] // 2
    if np.abs(coefficients).max() < MIN_AMPLITUDE:  # A featureless image matches only an equal thumbnail.
        return hashlib.shake_128(np.rint(planes).astype("<i4").tobytes()).digest(BYTE_COUNT)
    same_band = bands[:, None] == bands
    features = np.tanh(coefficients / (np.abs(coefficients) @ same_band / same_band.sum(0) + MIN_AMPLITUDE)).ravel()
    first, second = _build_projections(len(features)) @ features > 0
    return np.packbits(first ^ second).tobytes()


def _resize(values: np.ndarray, width: int, height: int) -> np.ndarray:
    image = PillowImage.fromarray(values).convert("F")
    return np.asarray(image.resize((width, height), PillowImage.Resampling.BICUBIC))


def _build_dct_matrix(length: int, frequency_count: int) -> np.ndarray:
    return np.cos(np.pi * np.outer(range(frequency_count), np.arange(length) + 0.5) / length) * np.sqrt(2 / length)


@cache
def _build_projections(feature_count: int) -> np.ndarray:
    """Return random signs, (2, BIT_COUNT, feature_count). They come from a hash, since NumPy's streams may change."""
    stream = hashlib.shake_128(b"edgeseg fingerprint").digest(2 * BYTE_COUNT * feature_count)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(2, BIT_COUNT, feature_count) * 2.0 - 1


def find_matches(queries: Sequence[bytes], references: Sequence[bytes]) -> list[tuple[int, int, int]]:
    """Return (distance in bits, query index, reference index) for every pair of near-duplicates, nearest first."""
    matches: list[tuple[int, int, int]] = []
    for query_start, query_signs in _iterate_sign_blocks(queries):
        for reference_start, reference_signs in _iterate_sign_blocks(references):
            distances = (BIT_COUNT - query_signs @ reference_signs.T) / 2
            rows, columns = np.nonzero(distances <= MAX_COPY_DISTANCE)
            found = distances[rows, columns].astype(int), rows + query_start, columns + reference_start
            matches += zip(*(values.tolist() for values in found), strict=True)
    return sorted(matches)


def _iterate_sign_blocks(fingerprints: Sequence[bytes]) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(fingerprints), SEARCH_BLOCK_SIZE):
        bits = np.unpackbits(np.frombuffer(b"".join(fingerprints[start : start + SEARCH_BLOCK_SIZE]), np.uint8))
        yield start, bits.reshape(-1, BIT_COUNT).astype(np.float32) * 2 - 1


def encode_fingerprints(fingerprints: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(fingerprints)).decode()


def decode_fingerprints(text: str) -> list[bytes]:
    try:
        rows = np.frombuffer(base64.b64decode(text, validate=True), np.uint8).reshape(-1, BYTE_COUNT)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the weights' fingerprints are not base64 of {BYTE_COUNT} bytes for each image ({error}): "
            "restore model.json, or delete it to use the copy inside the weights file"
        ) from error
    return [row.tobytes() for row in rows]
