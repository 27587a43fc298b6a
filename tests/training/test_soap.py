import copy

import pytest
import torch
from torch import nn

from edgeseg.engine import Soap

SHAPES = [(5,), (1, 6, 1, 1), (3, 4, 2), (11, 1, 3, 3), (9, 17, 1, 1), (1, 2, 3, 3)]


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item()


def test_with_tiles_of_one_number_it_is_adamw():
    torch.manual_seed(0)
    ours = nn.ParameterList(torch.randn(shape) for shape in [*SHAPES, (2, 2)])
    theirs, unused = copy.deepcopy(ours), ours[-1].clone()

    def train(kind, weights, **options):
        groups = [{"params": weights[:2], "lr": 0.03, "weight_decay": 0}, {"params": weights[2:]}]
        optimizer = kind(groups, lr=0.01, weight_decay=0.5, betas=(0.9, 0.99), **options)
        descend(optimizer, lambda: sum(weight.sin().sum() ** 2 for weight in weights[:-1]), 10)

    train(Soap, ours, tile=1, refresh=3)
    train(torch.optim.AdamW, theirs)
    torch.testing.assert_close(list(ours), list(theirs))
    assert torch.equal(ours[-1], unused)


@pytest.mark.parametrize("tile", [8, 16], ids=["exact", "padded"])
def test_it_solves_what_correlated_inputs_make_hard_for_adam(tile):
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8))[0]
    x, truth = torch.randn(256, 8) @ mixing, torch.randn(8, 8)

    def error(kind, **options):
        weight = nn.Parameter(torch.zeros(8, 8))
        optimizer = kind([weight], lr=0.05, weight_decay=0, betas=(0.9, 0.99), **options)
        descend(optimizer, lambda: (x @ (weight - truth)).square().mean(), 200)
        return (weight - truth).square().mean()

    assert error(Soap, tile=tile, refresh=5) < error(torch.optim.AdamW) / 10


def test_a_saved_state_continues_exactly():
    torch.manual_seed(0)
    first = nn.ParameterList(torch.randn(shape) for shape in SHAPES)
    optimizer = Soap(first, lr=0.01, tile=4, refresh=3)
    descend(optimizer, lambda: sum(weight.sin().sum() for weight in first), 4)
    second = copy.deepcopy(first)
    resumed = Soap(second, lr=0.01, tile=4, refresh=3)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    descend(optimizer, lambda: sum(weight.sin().sum() for weight in first), 4)
    descend(resumed, lambda: sum(weight.sin().sum() for weight in second), 4)
    assert all(map(torch.equal, first, second))


def test_gradients_that_are_zero_leave_finite_weights():
    weight = nn.Parameter(torch.ones(3, 3))
    descend(Soap([weight], lr=0.1, refresh=1), lambda: weight.sum() * 0, 3)
    assert torch.equal(weight, torch.ones(3, 3))
