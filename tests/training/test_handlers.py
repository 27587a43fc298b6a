import logging
import re
import time
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events
from monai.losses import DiceCELoss, DiceFocalLoss
from torch.optim.swa_utils import AveragedModel

from edgeseg.engine import AverageWeights, Progress
from edgeseg.labels import IGNORE_CLASS
from edgeseg.training.losses import MaskedLoss


def test_progress_is_logged_even_during_a_slow_step(monkeypatch, caplog):
    def run_step(engine, _):
        deadline = time.monotonic() + 30
        while engine.state.iteration == 3 and "Step 2/" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"loss": 0.25}

    monkeypatch.setattr("edgeseg.utils.progress.LOG_INTERVAL", 0.01)
    trainer = Engine(run_step)
    Progress(SimpleNamespace(state=SimpleNamespace(epoch=0))).attach(trainer)
    with caplog.at_level(logging.INFO, "edgeseg"):
        trainer.run(range(4), max_epochs=2)
    assert re.search(r"Step 2/8: loss 0.2500, \d:\d\d:\d\d left", caplog.text)
    assert trainer.state.progress_log.stopped.is_set()


@pytest.mark.parametrize(("fraction", "expected"), [(0.3, 9), (0, 10)])
def test_the_last_epoch_ends_with_the_averaged_weights(fraction, expected):
    trainer = Engine(lambda engine, _: torch.nn.init.constant_(engine.network.weight, engine.state.iteration))
    trainer.network, weights = torch.nn.Linear(1, 1), []
    AverageWeights(AveragedModel(trainer.network), fraction).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: weights.append(trainer.network.weight.item()))
    trainer.run(range(5), max_epochs=2)
    assert weights == pytest.approx([5, expected])


@pytest.mark.parametrize("loss_class", [DiceCELoss, DiceFocalLoss])
@pytest.mark.parametrize("channels", [1, 3])
def test_ignored_pixels_have_no_effect_on_any_loss(loss_class, channels):
    loss = MaskedLoss(loss_class(sigmoid=channels == 1, softmax=channels > 1, to_onehot_y=channels > 1))
    logits, labels = torch.randn(2, channels, 4, 4, requires_grad=True), torch.randint(2, (2, 1, 4, 4)).float()
    assert loss(logits, labels) == loss.loss(logits, labels)
    labels[..., :2] = IGNORE_CLASS
    loss(logits, labels).backward()
    assert not logits.grad[..., :2].any()
    assert logits.grad[..., 2:].all()
