"""Training and validation datasets, which decode and resize each case once and read it back from a disk cache."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose, RandomizableTrait, apply_transform
from torch import Tensor

from ..errors import InputError
from ..labels import IGNORE_CLASS
from ..settings import Settings
from ..transforms.reading import Data
from ..transforms.sampling import ToSamplesd
from ..transforms.validation import validate_transform_order
from ..transforms.volume_augmentation import AugmentVolume
from ..utils.distributed import get_rank, get_world_size
from .pickling import pickle_for_workers
from .sample_cache import SampleCache


class FixedTransforms:
    """Applies `steps` to a case. Unlike `Compose` it has no random state, which would change the cache key."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = steps

    def __call__(self, case: Any) -> Any:
        for step in self.steps:
            case = apply_transform(step, case)
        return case


class StackedSamples(FixedTransforms):
    """Also stacks the resulting samples in compact types, and counts each sample's pixels by class."""

    def __init__(self, steps: Sequence[Any], class_count: int) -> None:
        super().__init__(steps)
        self.class_count = class_count

    def __call__(self, case: Data) -> dict[str, Tensor]:
        samples = flatten_samples(super().__call__(case))
        if len(shapes := {tuple(sample["image"].shape) for sample in samples}) > 1:
            raise InputError(f"the samples of {case['image']} must have one shape, not {sorted(shapes)}")
        dtypes = {"image": torch.float16, "label": torch.uint8, "geometry": torch.float32}
        stacks = {
            key: torch.stack([to_plain_tensor(sample[key]).to(dtype).contiguous() for sample in samples])
            for key, dtype in dtypes.items()
            if key in samples[0]
        }
        classes = [*range(self.class_count), IGNORE_CLASS]
        counts = torch.stack([torch.bincount(label.flatten(), minlength=256) for label in stacks["label"]])
        counts[:, classes[-2]] = counts[:, classes[-2] : IGNORE_CLASS].sum(1)  # every level of a distance target
        return stacks | {"counts": counts[:, classes]}


class TrainingSet(Dataset):
    """2D samples. As in MONAI's `CacheDataset`, the transforms before the first random one run once.

    Args:
        data: the cases.
        transform: converts a case to a list of samples, and may then change each at random.
        settings: the model's settings.
        volume_augmentation: for CT with a `field_of_view`, how each sample is drawn from its volume.
    """

    def __init__(
        self,
        data: Sequence[Data],
        transform: Compose,
        settings: Settings,
        volume_augmentation: AugmentVolume | None = None,
    ) -> None:
        super().__init__(data, transform)
        self.settings, self.volume_augmentation = settings, volume_augmentation or AugmentVolume()
        steps = transform.flatten().transforms
        if any(isinstance(step, ToSamplesd) for step in steps):
            validate_transform_order(transform)
        first_random = next((i for i, step in enumerate(steps) if isinstance(step, RandomizableTrait)), len(steps))
        self.random_transform = Compose(steps[first_random:])
        self.cache = SampleCache(data, StackedSamples(steps[:first_random], len(settings.ids)))
        case_counts = [np.array(case["counts"].tolist()) for case in self.cache.fill("Loading training cases")]
        self.case_starts = np.cumsum([0, *map(len, case_counts)])
        self.is_empty_case = [not counts[:, 1:-1].any() for counts in case_counts]
        counts = np.concatenate([np.zeros((0, len(settings.ids) + 1), int), *case_counts])
        self.counts = counts[:, :-1]  # of each class's pixels in each sample
        self.has_ignored_pixels = bool(counts[:, -1].any())

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers that start by forkserver or spawn get the dataset pickled, and plain pickle refuses a lambda."""
        return restore_dataset, (type(self), pickle_for_workers(vars(self)))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, key: Any) -> Data:
        index, seed = key if isinstance(key, tuple) else (key, 0)
        rng = np.random.default_rng(seed)
        sample = self.draw_sample(range(len(self))[index], rng)
        if self.random_transform.transforms:
            with torch.random.fork_rng(devices=[]):  # some transforms draw from torch's generator, not their own
                torch.default_generator.manual_seed(seed)
                results = flatten_samples(self.random_transform.set_random_state(seed)(sample))
            sample = results[rng.integers(len(results))]
        return {"image": to_plain_tensor(sample["image"]), "label": to_plain_tensor(sample["label"]), "seed": seed}

    def draw_sample(self, index: int, rng: np.random.Generator) -> Data:
        case_index = int(np.searchsorted(self.case_starts, index, side="right")) - 1
        case, index = self.cache[case_index], index - int(self.case_starts[case_index])
        if "geometry" in case:
            return self.volume_augmentation(case, index, self.is_empty_case[case_index], self.settings, rng)
        sample = {name: case[name][index] for name in ("image", "label")}
        if self.settings.scale is not None:
            size = self.settings.image_size
            top, left = (rng.integers(length - size + 1) for length in sample["label"].shape[1:])
            sample = {name: value[:, top : top + size, left : left + size] for name, value in sample.items()}
        return {name: value.float() for name, value in sample.items()}

    def class_weights(self, power: float) -> Tensor:
        """Return each class's fraction of the pixels to `power`, scaled so that the mean pixel has weight 1."""
        pixels = torch.tensor(self.counts.sum(0), dtype=torch.float32)
        fractions = pixels / pixels.sum()
        weights = torch.where(fractions > 0, fractions, 1) ** power
        return weights / (weights * fractions).sum()


def restore_dataset(dataset_class: type, state: bytes) -> Any:
    dataset: Any = object.__new__(dataset_class)
    vars(dataset).update(pickle.loads(state))
    return dataset


def flatten_samples(result: Any) -> list[Data]:
    return [item for part in result for item in flatten_samples(part)] if isinstance(result, list) else [result]


def to_plain_tensor(value: Any) -> Tensor:
    """Drop MONAI's metadata, which would slow every operation of the step."""
    return value.as_tensor() if hasattr(value, "as_tensor") else torch.as_tensor(value)


class ValidationSet(Dataset):
    """This rank's part of the validation cases.

    Args:
        data: the cases. If there are none, those of `training` are used.
        transform: reads a case, without randomness.
        training: the training dataset.
    """

    def __init__(self, data: Sequence[Data], transform: Compose, training: TrainingSet) -> None:
        validate_transform_order(transform)
        cases = list(data or training.data)
        # A rank without cases must still take part in the sums, so it gets one that is not counted.
        super().__init__(cases[get_rank() :: get_world_size()] or [{**case, "counted": False} for case in cases[:1]])
        self.cache = SampleCache(self.data, FixedTransforms(transform.flatten().transforms))
        for _ in self.cache.fill("Loading validation cases"):
            pass

    def __getitem__(self, index: Any) -> Data:
        names = {key: value for key, value in self.data[index].items() if key in ("name", "patient")}
        return self.cache[index] | names
