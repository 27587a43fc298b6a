import pytest
import torch

from edgeseg.scan.backends.chunked import scan_chunked
from edgeseg.scan.comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from edgeseg.scan.reference import scan_reference


def compute_error_against_reference(arguments):
    expected = compute_output_and_gradients(scan_reference, [x.double() for x in arguments])
    return compute_max_error(compute_output_and_gradients(scan_chunked, arguments), expected)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1, 1), (2, 5, 7, 19, 2, 16), (1, 1, 33, 3, 1, 4), (3, 16, 1, 4, 3, 20), (1, 13, 17, 2, 1, 3)]
)
def test_output_and_gradients_match_the_reference(sizes):
    assert compute_error_against_reference(generate_scan_arguments(*sizes)) < 1e-5


def test_chunks_longer_than_a_checkpoint_match_the_reference():
    assert compute_error_against_reference(generate_scan_arguments(1, 61, 69, 2, 1, 2)) < 1e-5


@pytest.mark.parametrize("bias", [-12, 30, 200])
def test_extreme_step_sizes_match_the_reference(bias):
    u, W_x, W_dt, b_dt, A_log, D = generate_scan_arguments(1, 6, 7, 4, 1, 16)
    assert compute_error_against_reference([u, W_x, W_dt, b_dt + bias, A_log, 0 * D]) < 1e-5


def test_the_backward_pass_does_not_save_a_state_per_pixel():
    arguments = [x.requires_grad_() for x in generate_scan_arguments(1, 128, 128, 16, 1, 16)]
    saved = {}

    def record_saved_tensor(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x):
        scan_chunked(*arguments)
    all_states = 4 * arguments[0].nbytes * 16
    assert sum(saved.values()) < all_states
