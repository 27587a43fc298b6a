"""A sampler whose batches depend only on the seed, epoch, step and rank."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import DistributedSampler

from ..utils.distributed import get_rank, get_world_size
from .datasets import TrainingSet


class SeededSampler(DistributedSampler):
    """Yields (index, seed) pairs that fill whole batches. MONAI's trainer sets its epoch.

    An epoch draws as many samples as there are, or for tiles as many as cover the images once. Samples whose pixels
    are all ignored are never drawn.

    Args:
        dataset: the training dataset.
        batch_size: the batch size of each rank.
        seed: the run's seed.
        foreground_weight: how many times as often a sample with a label is drawn as one without.
        label_weights: label name to a weight that replaces `foreground_weight`. A sample takes its labels' largest.
    """

    def __init__(
        self,
        dataset: TrainingSet,
        batch_size: int,
        seed: int,
        foreground_weight: int = 1,
        label_weights: dict[str, int] | None = None,
    ) -> None:
        super().__init__(dataset, get_world_size(), get_rank(), seed=seed)
        tile_counts = np.ceil(dataset.counts.sum(1) / dataset.settings.image_size**2).astype(int)
        if dataset.settings.field_of_view is not None:
            tile_counts = tile_counts.clip(max=1)
        weights = [(label_weights or {}).get(name, foreground_weight) for name in dataset.settings.labels]
        sample_weights = np.where(dataset.counts[:, 1:] > 0, weights, 1).max(1)
        self.pool = np.repeat(np.arange(len(dataset)), tile_counts * sample_weights)
        self.num_samples = int(np.ceil(tile_counts.sum() / (batch_size * self.num_replicas))) * batch_size

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self.draw_samples(self.epoch, self.rank))

    def draw_samples(self, epoch: int, rank: int) -> list[tuple[int, int]]:
        rng = np.random.default_rng([self.seed, epoch])
        count = self.num_samples * self.num_replicas
        indices, seeds = np.resize(rng.permutation(self.pool), count), rng.integers(2**31, size=count)
        return list(zip(indices.tolist(), seeds.tolist(), strict=True))[rank :: self.num_replicas]
