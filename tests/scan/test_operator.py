import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from edgeseg.errors import InputError
from edgeseg.scan.backends.chunked import scan_chunked
from edgeseg.scan.backends.numba_scan import scan_cpu
from edgeseg.scan.comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from edgeseg.scan.operator import selective_scan, use_backend
from edgeseg.scan.reference import scan_reference

ARGUMENTS = generate_scan_arguments(2, 5, 7, 6, 2, 16)
OTHER_IMAGE = generate_scan_arguments(3, 9, 8, 6, 2, 16)[0]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.W_x, self.W_dt, self.b_dt, self.A_log, self.D = (torch.nn.Parameter(x) for x in ARGUMENTS[1:])

    def forward(self, u):
        return selective_scan(u, self.W_x, self.W_dt, self.b_dt, self.A_log, self.D)


def assert_matches_reference(function, u):
    assert compute_max_error([torch.as_tensor(function(u))], [scan_reference(u, *ARGUMENTS[1:])]) < 1e-5


def test_a_cpu_runs_numba_by_default():
    with use_backend("chunked"):
        assert torch.equal(selective_scan(*ARGUMENTS), scan_chunked(*ARGUMENTS))
    assert torch.equal(selective_scan(*ARGUMENTS), scan_cpu(*ARGUMENTS))


def test_an_unknown_backend_is_rejected():
    with pytest.raises(InputError, match=r"'cuda'.*triton"), use_backend("cuda"):
        pass


@pytest.mark.parametrize("index", range(6))
def test_shapes_that_disagree_are_rejected(index):
    arguments = [x[..., 1:] if i == index else x for i, x in enumerate(ARGUMENTS)]
    with pytest.raises(ValueError, match="The scan takes"):
        selective_scan(*arguments)


@pytest.mark.parametrize("backend", ["numba", "chunked"])
def test_autocast_changes_nothing(backend):
    u, *weights = ARGUMENTS
    with use_backend(backend):
        expected = selective_scan(u.bfloat16().float(), *weights)
        with torch.autocast("cpu", torch.bfloat16):
            found = selective_scan(u.bfloat16(), *weights)
    assert found.dtype == torch.float32
    assert torch.equal(found, expected)


def test_meta_tensors_count_only_the_projections():
    with FlopCounterMode(display=False) as counter:
        y = Layer().to("meta")(torch.empty(1, 8, 8, 6, device="meta"))
    assert y.shape == (1, 8, 8, 6)
    assert counter.get_flop_counts()["Global"] == {torch.ops.aten.bmm: 2 * 4 * 64 * 6 * (2 + 32 + 2)}


def test_a_scripted_file_runs_with_torch_alone(tmp_path):
    torch.jit.script(Layer()).save(tmp_path / "layer.pt")
    torch.save(OTHER_IMAGE, tmp_path / "u.pt")
    code = "import torch; torch.save(torch.jit.load('layer.pt')(torch.load('u.pt')), 'y.pt')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_matches_reference(lambda _: torch.load(tmp_path / "y.pt"), OTHER_IMAGE)


def test_a_trace_is_valid_for_other_sizes():
    assert_matches_reference(torch.jit.trace(Layer(), ARGUMENTS[0]), OTHER_IMAGE)


def test_an_exported_program_keeps_output_and_gradient():
    u, *weights = ARGUMENTS
    found = compute_output_and_gradients(torch.export.export(Layer(), (u,)).module(), [u])
    assert compute_max_error(found, compute_output_and_gradients(lambda u: scan_reference(u, *weights), [u])) < 1e-5


def test_onnx_holds_standard_operators_and_takes_any_batch():
    u = generate_scan_arguments(3, 19, 15, 6, 2, 16)[0]
    model = torch.onnx.export(Layer().eval(), (u[:2],), dynamic_shapes=({0: "batch"},), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    assert [node.op_type for node in model.graph.node].count("Scan") == 2
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for images in (u[:1], u):
        assert_matches_reference(lambda u: session.run(None, {"u": u.numpy()})[0], images)


def test_compile_does_not_unroll_the_chunked_loops():
    nodes = []

    def record_nodes(graph, _):
        nodes.extend(graph.graph.nodes)
        return graph

    with use_backend("chunked"):
        assert_matches_reference(torch.compile(Layer(), backend=record_nodes), ARGUMENTS[0])
    assert len(nodes) < 50
