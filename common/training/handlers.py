"""Ignite handlers for training and scoring."""

import math
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, PrepareBatch
from torch import nn
from torch.utils.data import default_collate

from ..errors import InputError


class GuardStep:
    """Before the optimizer step, stops on a loss that is not finite, and clips the gradients.

    It leaves later handlers a copy of the loss on the CPU, so that reading it does not wait for a GPU's backward pass.

    Args:
        max_norm: the largest gradient norm, or None for no clipping.
    """

    def __init__(self, max_norm: float | None = None) -> None:
        self.max_norm = max_norm

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self.copy_loss)
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def copy_loss(self, trainer: Any) -> None:
        loss = trainer.state.output["loss"].detach()
        self.loss = loss.to("cpu", non_blocking=loss.is_cuda)
        self.copy_event = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def __call__(self, trainer: Any) -> None:
        if self.max_norm:
            if trainer.scaler is not None:
                trainer.scaler.unscale_(trainer.optimizer)
            nn.utils.clip_grad_norm_(trainer.network.parameters(), self.max_norm, foreach=True)
        if self.copy_event is not None:
            self.copy_event.synchronize()
        trainer.state.output["loss"] = self.loss
        if not math.isfinite(loss := self.loss.item()):
            raise InputError(
                f"the loss became {loss} in epoch {trainer.state.epoch}, so training stopped; the last good "
                "checkpoint and weights are kept: try a lower learning_rate"
            )


class AddLoss:
    """Adds a loss term that needs more than logits and labels.

    Args:
        term: maps the trainer's state to a scalar.
    """

    def __init__(self, term: Callable[[Any], torch.Tensor]) -> None:
        self.term = term

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self)

    def __call__(self, trainer: Any) -> None:
        trainer.state.output["loss"] = trainer.state.output["loss"] + self.term(trainer.state)


class CalibrateNorms:
    """Recomputes batch norm's statistics before validation.

    The running statistics lag behind the weights, after few steps so far that every mask is empty. All ranks use
    rank 0's batches, so that they validate the same network.

    Args:
        network: the network in training.
        loader: the training data loader.
        prepare_batch: the batch augmentation.
        batches: the number of batches to average over.
    """

    def __init__(self, network: nn.Module, loader: Any, prepare_batch: PrepareBatch, batches: int) -> None:
        self.network, self.loader, self.prepare_batch, self.batches = network, loader, prepare_batch, batches

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, evaluator: Engine) -> None:
        size, device = self.loader.batch_size, next(self.network.parameters()).device
        draws = self.loader.sampler.draw_samples(evaluator.state.epoch, rank=0)[: self.batches * size]
        samples = [self.loader.dataset[draw] for draw in draws]
        batches = (default_collate(samples[start : start + size]) for start in range(0, len(samples), size))
        torch.optim.swa_utils.update_bn((self.prepare_batch(batch, device) for batch in batches), self.network)
