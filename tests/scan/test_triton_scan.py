"""The kernels without a GPU: their results in Triton's interpreter, and their compilation for real targets."""

import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import edgeseg  # noqa: E402
from edgeseg.scan.backends import triton_kernels, triton_scan  # noqa: E402
from edgeseg.scan.comparison import (  # noqa: E402
    compute_max_error,
    compute_output_and_gradients,
    generate_scan_arguments,
)
from edgeseg.scan.operator import selective_scan, use_backend  # noqa: E402
from edgeseg.scan.reference import scan_reference  # noqa: E402


@pytest.fixture(scope="module")
def run_in_interpreter():
    """Calls a function in another process, since Triton chooses its interpreter on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
            # This fills new tensors with NaN, which exposes reads of uninitialized memory.
            process.submit(torch.use_deterministic_algorithms, True).result()
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result()


def compute_error_against_reference(sizes, bias=0, max_chunk_length=16, compiled=False):
    u, W_x, W_dt, b_dt, A_log, D = generate_scan_arguments(*sizes)
    arguments = [u.mT.contiguous().mT, W_x, W_dt, b_dt + bias, A_log, D]
    scan = torch.compile(selective_scan, backend="aot_eager", fullgraph=True, dynamic=True, disable=not compiled)
    with (
        use_backend("triton"),
        mock.patch.multiple(triton_scan, WARPS_TO_FILL_GPU=1, MAX_CHUNK_LENGTH=max_chunk_length),
    ):
        found = compute_output_and_gradients(scan, arguments)
    return compute_max_error(found, compute_output_and_gradients(scan_reference, [x.double() for x in arguments]))


@pytest.mark.parametrize(
    "sizes, options",
    [
        pytest.param((1, 1, 1, 1, 1, 1), {}, id="one pixel"),
        pytest.param((2, 6, 3, 19, 2, 5), {}, id="two images and two blocks of channels"),
        pytest.param((1, 5, 14, 16, 1, 16), {"max_chunk_length": 32}, id="long chunks and three tiles"),
        pytest.param((1, 3, 6, 4, 1, 16), {"bias": 100}, id="huge steps"),
        pytest.param((1, 3, 5, 4, 16, 16), {"bias": -12}, id="tiny steps"),
        pytest.param((1, 2, 3, 3, 1, 2), {"compiled": True}, id="compiled"),
    ],
)
def test_output_and_gradients_match_the_reference(run_in_interpreter, sizes, options):
    assert run_in_interpreter(compute_error_against_reference, sizes, **options) < 1e-5


def run_carry_kernel(summaries, reverse):
    sequences, chunks, _, state = summaries.shape
    initial_states = torch.empty(sequences, chunks, state)
    triton_kernels.carry_over_chunks[sequences,](summaries, initial_states, chunks, reverse)
    return initial_states


@pytest.mark.parametrize("reverse", [False, True])
def test_the_state_is_carried_over_many_chunks(run_in_interpreter, reverse):
    summaries = torch.rand(2, 35, 2, 256)
    initial_states, h = run_in_interpreter(run_carry_kernel, summaries, reverse), torch.zeros(2, 256)
    for chunk in sorted(range(35), reverse=reverse):
        torch.testing.assert_close(initial_states[:, chunk], h)
        h = summaries[:, chunk, 0] * h + summaries[:, chunk, 1]


def test_each_copy_of_the_package_has_its_own_operators():
    spec = importlib.util.spec_from_file_location("other_copy", edgeseg.__file__)
    sys.modules["other_copy"] = importlib.util.module_from_spec(spec)
    importlib.import_module("other_copy.scan.backends.triton_scan")
    arguments = [x.to("meta") for x in generate_scan_arguments(1, 2, 3, 4, 1, 2)]
    for operators in (torch.ops.edgeseg_scan_backends_triton_scan, torch.ops.other_copy_scan_backends_triton_scan):
        assert operators.forward(*arguments)[0].shape == (1, 2, 3, 4)


@pytest.mark.parametrize("architecture, E, R", [(80, 64, 2), (90, 16, 1)])
def test_every_launch_compiles(monkeypatch, architecture, E, R):
    compiled = []

    def compile_only(kernel, *args, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                signature[parameter.name], aligned[index,] = "*fp32", [["tt.divisibility", 16]]
            else:
                signature[parameter.name] = "i32"
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
        compiled.append(triton.compile(source, target, options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    compute_output_and_gradients(triton_scan.scan_triton, generate_scan_arguments(1, 4, 4, E, R, 16))
    assert len(compiled) == 8
    assert all(kernel.asm["cubin"] and f"sm_{architecture}" in kernel.asm["ptx"] for kernel in compiled)
