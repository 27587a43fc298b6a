"""Stochastic weight averaging (Izmailov et al., 2018)."""

from typing import Any

from ignite.engine import Engine, Events
from torch.optim.swa_utils import AveragedModel


class AverageWeights:
    """Averages the weights over the end of the run, and puts the mean into the network before the last validation.

    Args:
        average: holds the mean. List it in `checkpoint_objects`, so that a resumed run continues it.
        fraction: the fraction of the steps, at the end of the run, that are averaged.
    """

    def __init__(self, average: AveragedModel, fraction: float) -> None:
        self.average, self.fraction = average, fraction

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.update_average)

    def update_average(self, trainer: Any) -> None:
        total = trainer.state.max_epochs * trainer.state.epoch_length
        if trainer.state.iteration > total * (1 - self.fraction):
            self.average.update_parameters(trainer.network)
            if trainer.state.iteration == total:
                trainer.network.load_state_dict(self.average.module.state_dict())
