import pytest

from edgeseg.scan.comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from edgeseg.scan.operator import selective_scan, use_backend
from edgeseg.scan.reference import scan_reference


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1, 1), (2, 5, 7, 6, 2, 16)])
def test_output_and_gradients_match_the_reference(mock_mamba_ssm, sizes):
    arguments = generate_scan_arguments(*sizes)
    with use_backend("mamba"):
        found = compute_output_and_gradients(selective_scan, arguments)
    assert compute_max_error(found, compute_output_and_gradients(scan_reference, arguments)) < 1e-5
