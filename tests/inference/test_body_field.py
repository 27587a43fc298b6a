"""A CT network sees a field of fixed size in mm around the body, and neighbouring slices at distances in mm."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from edgeseg.engine import AugmentVolume, SeededSampler, ToSamplesd, TrainingSet
from edgeseg.inference.body_field import locate_fields
from edgeseg.inference.runners.base import Runner
from edgeseg.inference.segmentation import segment_image
from edgeseg.inference.slabs import iterate_field_batches
from edgeseg.io.images import RAS_TO_AXIAL, Volume
from edgeseg.labels import IGNORE_CLASS
from edgeseg.settings import Settings
from edgeseg.transforms.reading import to_meta_tensor

SETTINGS = Settings("ct", "Net", {"a": 3}, 96, window=(-200, 300), field_of_view=300, slice_offsets=[-6, 0, 6])


class ThresholdRunner(Runner):
    batch_size = 4

    def compute_logits(self, images):
        assert images.shape[1:] == (96, 96, 3)
        return images[:, None, :, :, 1] - 100


def create_volume(pixels, spacing):
    return Volume(pixels, RAS_TO_AXIAL.T @ np.diag([*spacing, 1]))


def create_body(radius=120, spacing=(3, 1.5, 1.5), centre=(0, 0), extent=700):
    """A cylinder on a table, with an organ of 200 HU that touches the skin on the patient's left."""
    x, y = (np.arange(-extent / 2, extent / 2, step) - offset for step, offset in zip(spacing[1:], centre, strict=True))
    plane = np.where(np.hypot(x[:, None], y) < radius, 0, -1000)
    plane[np.hypot(x[:, None] - radius + 42, y) < 36] = 200
    plane[:, -8] = 100
    return create_volume(np.repeat(plane[None].astype(np.int16), 6, 0), spacing)


def read_inputs(volume, settings=SETTINGS):
    batches = iterate_field_batches(volume, locate_fields(volume, settings.field_of_view), settings, 4)
    return np.concatenate([inputs for _, inputs in batches])


@pytest.mark.parametrize("change", [{"centre": (150, -90)}, {"spacing": (3, 0.8, 2)}, {"extent": 420}])
def test_the_input_does_not_depend_on_position_spacing_or_extent(change):
    assert np.abs(read_inputs(create_body(**change)) - read_inputs(create_body())).mean() < 3


@pytest.mark.parametrize("radius", [120, 280])
def test_the_mask_covers_a_body_of_any_size(radius):
    volume = create_body(radius, centre=(20, -30))
    mask, organ = segment_image(volume, ThresholdRunner(), SETTINGS), volume.pixels == 200
    assert set(np.unique(mask)) == {0, 3}
    assert 2 * (organ & (mask == 3)).sum() / (organ.sum() + np.count_nonzero(mask)) > 0.93


@pytest.mark.parametrize("slice_spacing", [0.5, 2.5, 10])
def test_channels_lie_at_their_distances_in_mm(slice_spacing):
    heights = np.arange(0, 60.1, slice_spacing, dtype=np.float32)
    volume = create_volume(np.tile(heights[:, None, None], (1, 20, 20)), (slice_spacing, 5, 5))
    expected = (heights[:, None] + SETTINGS.slice_offsets).clip(0, 60)
    np.testing.assert_allclose(read_inputs(volume)[:, 48, 48], expected, atol=1e-3)


def test_a_file_without_spacing_is_taken_as_400_mm_wide():
    volume = create_body(spacing=(3, 2, 2), extent=400)
    unknown = Volume(volume.pixels, RAS_TO_AXIAL.T, unit=None)
    np.testing.assert_array_equal(read_inputs(unknown), read_inputs(volume))


def test_a_volume_without_a_body_gets_an_empty_mask():
    volume = create_volume(np.full((1, 2, 3), -1000, np.int16), (1, 1, 1))
    assert not segment_image(volume, ThresholdRunner(), SETTINGS).any()


def create_dataset(volume, mask, augmentation=None, settings=SETTINGS):
    case = {"image": to_meta_tensor(volume, ""), "label": torch.tensor(mask, dtype=torch.uint8)[None]}
    return TrainingSet([case], Compose([ToSamplesd(settings, 1.5)]), settings, augmentation)


@pytest.mark.parametrize("radius", [120, 220])
def test_training_sees_what_prediction_sees(radius):
    volume = create_body(radius, centre=(20, -30))
    volume = replace(volume, pixels=volume.pixels + 10 * np.arange(6, dtype=np.int16)[:, None, None])
    dataset = create_dataset(volume, np.zeros(volume.shape))
    found = torch.stack([dataset[index]["image"] for index in range(6)]).permute(0, 2, 3, 1) * 500 - 200
    assert np.abs(found.numpy() - read_inputs(volume)).mean() < 1.5


def test_labels_follow_the_augmented_image_and_are_never_mirrored():
    volume = create_body()
    augmentation = AugmentVolume(rotation=20, zoom=(0.8, 1.2), stretch=0.2, shift=10, tilt=8, warp=5)
    dataset = create_dataset(volume, (volume.pixels == 200) * 3, augmentation)
    samples = [dataset[3, seed] for seed in range(20)]
    for sample in samples:
        assert ((sample["image"][1] > 0.6) != sample["label"][0]).float().mean() < 0.003
        assert sample["label"][0].nonzero()[:, 0].float().mean() > 55
    assert (samples[0]["label"] != samples[1]["label"]).float().mean() > 0.005
    assert torch.equal(dataset[3, 0]["image"], samples[0]["image"])


def test_a_case_without_labels_is_also_mirrored():
    volume = create_body()
    dataset = create_dataset(volume, np.zeros(volume.shape), AugmentVolume(mirror_empty_cases=True))
    rows = [(dataset[3, seed]["image"][1] > 0.6).nonzero()[:, 0].float().mean() for seed in range(20)]
    assert min(rows) < 40 < 55 < max(rows)


def test_intensity_changes_leave_air_and_labels_unchanged():
    volume = create_body()
    changes = {"enhancement": (0.4, 0.6), "label_enhancement": 0.1, "contrast": 0.1, "brightness": 10, "noise": 10}
    mask = (volume.pixels == 200) * 3
    plain, changed = (create_dataset(volume, mask, AugmentVolume(**values))[3, 1] for values in ({}, changes))
    assert torch.equal(plain["label"], changed["label"])
    assert not changed["image"][plain["image"] == 0].any()
    assert 60 < changed["image"][1][changed["label"][0] == 1].median() * 500 - 200 < 160


def test_ignored_voxels_reach_the_loss_and_wholly_ignored_slices_are_not_drawn():
    volume = create_body(extent=280)
    mask = np.full(volume.shape, 255)
    mask[4:][volume.pixels[4:] == 200] = 3
    dataset = create_dataset(volume, mask, settings=replace(SETTINGS, field_of_view=270))
    assert dataset.has_ignored_pixels
    assert set(dataset[5]["label"].unique().tolist()) == {1, IGNORE_CLASS}
    assert {index for index, _ in SeededSampler(dataset, 8, 0)} == {4, 5}
