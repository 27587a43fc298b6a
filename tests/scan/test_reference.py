import math

import torch

from edgeseg.scan.reference import scan_reference


def test_a_closed_form_case():
    # dt = 1, B = C = u and the decay is 1/2, so h = h / 2 + u * u and y = (h + D) * u.
    u = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).view(1, 2, 2, 1)
    W_x = torch.tensor([0.0, 1.0, 1.0]).view(1, 3, 1).expand(4, 3, 1)
    b_dt, A_log = torch.full((4, 1), math.log(math.e - 1)), torch.full((4, 1, 1), math.log(math.log(2)))
    y = scan_reference(u, W_x, torch.zeros(4, 1, 1), b_dt, A_log, torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
    states = torch.tensor(
        [
            [[1, 4.5], [11.25, 21.625]],
            [[1, 8.75], [9.5, 20.375]],
            [[7.25, 12.5], [17, 16]],
            [[8.5, 12], [15, 16]],
        ]
    )
    torch.testing.assert_close(y[0, :, :, 0], (states.sum(0) + 10) * u[0, :, :, 0])
