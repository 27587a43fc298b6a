import pytest
import torch

from edgeseg.scan.backends.numba_scan import scan_cpu
from edgeseg.scan.reference import scan_reference


def generate_arguments(batch, height, width, channels, rank, states=16):
    torch.manual_seed(0)
    return [
        torch.randn(batch, height, width, channels),
        torch.randn(4, rank + 2 * states, channels) * channels**-0.5,
        torch.randn(4, channels, rank),
        torch.randn(4, channels) - 3,
        torch.randn(4, channels, states),
        torch.randn(4, channels),
    ]


def compute_results(scan, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = scan(*inputs)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad((y * weights).sum(), inputs)


def assert_matches_reference(inputs):
    for found, expected in zip(
        compute_results(scan_cpu, inputs), compute_results(scan_reference, [x.double() for x in inputs]), strict=True
    ):
        assert found.dtype == torch.float32
        assert (found - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-12


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 16, 1),
        (2, 5, 7, 32, 2),
        (1, 1, 67, 3, 1),
        (3, 33, 1, 20, 3),
        (1, 8, 8, 64, 2),
        (1, 9, 13, 7, 5, 3),
        (1, 3, 4, 16, 1, 20),
    ],
)
def test_output_and_gradients_match_the_reference(sizes):
    assert_matches_reference(generate_arguments(*sizes))


@pytest.mark.parametrize(("bias", "rate"), [(30, 0), (100, 6), (0, 12), (-12, -8)])
def test_extreme_decays_match_the_reference(bias, rate):
    inputs = generate_arguments(1, 6, 7, 16, 1)
    inputs[3][:, ::2] += bias
    inputs[4][:, :, ::2] += rate
    assert_matches_reference(inputs)


def test_an_impulse_response_matches_the_reference():
    inputs = generate_arguments(1, 12, 12, 16, 1)
    inputs[0][:, 1:] = 0
    inputs[3] += 4
    assert_matches_reference(inputs)


def test_strided_inputs_give_the_same_result():
    inputs = generate_arguments(2, 3, 5, 16, 2)
    assert torch.equal(scan_cpu(*(x.mT.contiguous().mT for x in inputs)), scan_cpu(*inputs))


def test_nan_propagates():
    inputs = generate_arguments(1, 3, 3, 16, 1)
    inputs[4][0, 5, 0] = torch.nan
    assert scan_cpu(*inputs)[..., 5].isnan().all()


def test_weights_for_other_channels_are_rejected():
    with pytest.raises(ValueError, match="for 16 channels"):
        scan_cpu(torch.zeros(1, 2, 2, 32), *generate_arguments(1, 2, 2, 16, 1)[1:])


def test_results_are_bitwise_equal_for_any_thread_count(monkeypatch):
    inputs, found = generate_arguments(2, 9, 11, 16, 1), []
    for threads in 1, 3:
        monkeypatch.setattr("edgeseg.scan.backends.numba_scan.get_usable_cpu_count", lambda threads=threads: threads)
        found.append(compute_results(scan_cpu, inputs))
    assert all(map(torch.equal, *found))
