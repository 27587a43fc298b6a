import sys

import pytest
import torch

from tools import benchmark_scan


def test_a_missing_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["benchmark_scan.py"])
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        benchmark_scan.main()


def test_rows_give_the_ratio_of_medians(monkeypatch, capsys):
    def run_once(functions, repeats, warmup):
        for function in functions.values():
            function()
        return {"chunked": 0.006, "numba": 0.002}

    mocks = {
        "BASELINE": "chunked",
        "CANDIDATE": "numba",
        "STAGES": [(4, 16, 1), (2, 32, 1)],
        "measure_median_seconds": run_once,
    }
    for name, value in mocks.items():
        monkeypatch.setattr(benchmark_scan, name, value)
    benchmark_scan.compare_backends(2, "cpu", repeats=1)
    rows = capsys.readouterr().out.splitlines()
    assert rows[0] == "| 2 | 4x4, E=16 | forward | 6.000 | 2.000 | 3.00 |"
    assert rows[5:] == ["| 2 | all | forward + backward | 12.000 | 4.000 | 3.00 |"]
