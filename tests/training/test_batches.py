import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandGaussianNoised

from edgeseg.engine import AugmentBatch, CrossEntropy, SeededSampler, TrainingSet
from edgeseg.settings import Settings


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Ten samples, of which the first two hold the label. Also counts how often one is decoded."""
    monkeypatch.setenv("EDGESEG_CACHE", str(tmp_path))
    decoded = []

    def decode(index):
        decoded.append(index)
        return {"image": torch.full((3, 4, 4), index / 16), "label": torch.full((1, 4, 4), int(index < 2))}

    steps = Compose([decode, RandGaussianNoised("image", prob=1)])
    return TrainingSet(range(10), steps, Settings("picture", "Net", {"a": 1}, 4)), decoded


def test_a_sample_is_decoded_once_and_depends_only_on_its_seed(dataset):
    samples, decoded = dataset
    first, other, again = (samples[3, seed]["image"] for seed in (1, 2, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert sorted(decoded) == list(range(10))


def test_an_epoch_covers_every_sample_in_whole_batches(dataset):
    sampler = SeededSampler(dataset[0], batch_size=4, seed=0)
    first = list(sampler)
    assert len(first) == len(sampler) == 12
    assert {index for index, _ in first} == set(range(10))
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert sampler.draw_samples(0, 0) == first
    assert list(SeededSampler(dataset[0], batch_size=4, seed=1)) != first


def test_samples_with_a_label_are_favoured(dataset):
    sampler = SeededSampler(dataset[0], batch_size=10, seed=0, foreground_weight=4)
    fraction = np.mean([index < 2 for epoch in range(200) for index, _ in sampler.draw_samples(epoch, 0)])
    assert fraction == pytest.approx(0.5, abs=0.03)


def test_rare_classes_weigh_more(dataset):
    weights = dataset[0].class_weights(power=-0.5)
    torch.testing.assert_close(weights, torch.tensor([1, 2]) / 1.2)
    loss = CrossEntropy(weights)(torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 2, 2))
    assert loss.item() == pytest.approx(np.log(2) * 2 / 1.2)


def corner_batch():
    image = torch.zeros(64, 1, 32, 32)
    image[..., 4:16, 6:12] = 1
    return {"image": image, "label": image.clone(), "seed": torch.tensor([5])}


def test_labels_move_with_their_images():
    images, labels = AugmentBatch(rotation=180, flips=True, zoom=(0.7, 1.3), stretch=0.2, shift=0.1)(corner_batch())
    assert set(labels.unique().tolist()) == {0, 1}
    assert ((images > 0.5) != labels).float().mean() < 0.003
    assert (labels != corner_batch()["label"]).float().mean() > 0.05


def test_still_images_keep_their_own_pixels():
    batch = {"image": torch.rand(200, 1, 16, 16), "label": torch.zeros(200, 1, 16, 16), "seed": [0]}
    moves = {"rotation": 180, "zoom": (0.7, 1.3), "stretch": 0.2, "shift": 0.1, "flips": True, "quarter_turns": True}
    images, _ = AugmentBatch(**moves, still=0.4)(batch)
    before, after = (x.flatten(1).sort().values for x in (batch["image"], images))
    still = (before - after).abs().amax(1) < 1e-4
    assert still.float().mean() == pytest.approx(0.4, abs=0.1)
    assert ((images - batch["image"])[still].abs().mean((1, 2, 3)) > 0.1).float().mean() > 0.7


def test_close_ups_are_about_filled_by_their_labels():
    label = torch.zeros(200, 1, 40, 40)
    label[:-20, :, 2:22, 12:38] = 1
    batch = {"image": label + 1, "label": label, "seed": [0]}
    images, labels = AugmentBatch(close_up=0.5, flips=True, quarter_turns=True, border="zeros")(batch)
    fraction = labels[:-20].mean((1, 2, 3))
    close = fraction > 0.5
    assert close.float().mean() == pytest.approx(0.5, abs=0.1)
    assert fraction[~close].tolist() == pytest.approx([20 * 26 / 1600] * (~close).sum())
    assert fraction[close].median() == pytest.approx(0.85, abs=0.1)
    assert ((images > 1.5) != labels).float().mean() < 0.01
    assert images.min() > 0.5  # no crop leaves the image, not even of an empty label


def test_nothing_is_mirrored_unless_asked():
    def handedness(augment):
        ramps = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")).expand(64, 2, 32, 32)
        images, _ = augment({"image": ramps, "label": ramps, "seed": [0]})
        steps = torch.stack([images[..., 17, 16], images[..., 16, 17]], 1) - images[:, None, :, 16, 16]
        return set(steps.det().sign().tolist())

    assert handedness(AugmentBatch(rotation=20, quarter_turns=True, zoom=(0.8, 1.2))) == {1}
    assert handedness(AugmentBatch(flips=True)) == {1, -1}


def test_colour_changes_stay_in_range_and_follow_the_seed():
    batch = corner_batch() | {"image": torch.rand(64, 3, 32, 32)}
    augment = AugmentBatch(brightness=0.3, contrast=0.3, saturation=0.3, gamma=0.3, white_balance=0.1)
    images, labels = augment(batch)
    assert torch.equal(images, augment(batch)[0])
    assert torch.equal(labels, batch["label"])
    assert 0 <= images.min() < images.max() <= 1
    assert (images - batch["image"]).abs().mean() > 0.02
    torch.testing.assert_close(AugmentBatch()(batch)[0], batch["image"])


@pytest.mark.parametrize("artefact", ["dark_corners", "hair", "ruler"])
def test_artefacts_darken_their_share_of_the_images(artefact):
    batch = {"image": torch.full((200, 3, 32, 32), 0.8), "label": torch.ones(200, 1, 32, 32), "seed": [0]}
    images, labels = AugmentBatch(**{artefact: 0.5})(batch)
    assert (images.amin((1, 2, 3)) < 0.7).float().mean() == pytest.approx(0.5, abs=0.12)
    assert (images[labels.expand_as(images) == 0] < 0.35).all()
    assert labels.all() == (artefact != "dark_corners")


def test_margins_shrink_the_content_and_carry_no_label():
    batch = {"image": torch.rand(200, 3, 32, 32), "label": torch.ones(200, 1, 32, 32), "seed": [0]}
    batch["image"][:, 0] = torch.linspace(0, 1, 32)
    images, labels = AugmentBatch(margins=0.5)(batch)
    assert (labels.amin((1, 2, 3)) == 0).float().mean() == pytest.approx(0.4, abs=0.12)
    for image, label in zip(images, labels, strict=True):
        assert len(image[:, label[0] == 0].unique()) <= 3
        assert image[0, label[0] == 1].aminmax() == pytest.approx((0, 1), abs=0.07)


def test_background_crops_hold_nothing_of_the_label():
    batch = corner_batch()
    images, labels = AugmentBatch(background_crops=0.5, rotation=180)(batch)
    is_empty = labels.amax((1, 2, 3)) == 0
    assert is_empty.float().mean() == pytest.approx(0.5, abs=0.15)
    assert images[is_empty].max() == 0


def test_blank_images_have_one_colour_and_no_label():
    images, labels = AugmentBatch(blank=1)(corner_batch())
    assert (images.std((2, 3)).max(), labels.max()) == (0, 0)


def test_stain_changes_keep_glass_white():
    batch = corner_batch() | {"image": torch.ones(64, 3, 32, 32)}
    batch["image"][..., :16] = torch.tensor([0.5, 0.3, 0.6])[:, None, None]
    images, _ = AugmentBatch(stain=0.4)(batch)
    assert images[..., 16:].min() > 0.999
    assert images[..., 0, 0].std(0).min() > 0.03
