"""The handler that shows the progress of a trainer or an evaluator."""

import logging
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar

from ..utils.distributed import get_rank
from ..utils.progress import ProgressLog

logger = logging.getLogger(__name__)


class Progress:
    """Shows an engine's progress and, for a trainer, logs a line for each epoch.

    Args:
        validator: the trainer's evaluator, whose metrics are logged. Leave it out for an evaluator.
    """

    def __init__(self, validator: Engine | None = None) -> None:
        self.validator = validator
        self.losses: list[float] = []

    def attach(self, engine: Engine) -> None:
        if get_rank() != 0:
            return
        if self.validator is None:
            ProgressBar(disable=None, desc="Images").attach(engine)
            return
        engine.add_event_handler(Events.STARTED, self.start_log)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.record_step)
        ProgressBar(disable=None).attach(engine, output_transform=lambda _: {"loss": self.losses[-1]})
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.log_epoch, self.validator.state)

    def start_log(self, trainer: Any) -> None:
        self.log = ProgressLog("Step", trainer.state.max_epochs * trainer.state.epoch_length, trainer.state.iteration)
        trainer.state.progress_log = self.log  # `run_training` stops it, however the run ends
        trainer.add_event_handler(Events.COMPLETED, self.log.stopped.set)

    def record_step(self, trainer: Any) -> None:
        output = trainer.state.output
        self.losses.append(float((output[0] if isinstance(output, list) else output)["loss"]))
        self.log.done, self.log.detail = trainer.state.iteration, f"loss {np.mean(self.losses[-20:]):.4f}, "

    def log_epoch(self, trainer: Engine, validation: Any) -> None:
        line = f"Epoch {trainer.state.epoch}/{trainer.state.max_epochs}: loss {np.mean(self.losses):.4f}"
        if validation.epoch == trainer.state.epoch:
            line += "".join(
                f", {name} {value:.4f}" for name, value in validation.metrics.items() if np.ndim(value) == 0
            )
        logger.info(line)
        self.losses.clear()
