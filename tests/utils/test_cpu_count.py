import os
import sys
from types import SimpleNamespace

import pytest

from edgeseg.utils import cpu_count


@pytest.fixture
def cgroup_root(monkeypatch, tmp_path):
    """A process that may run on 8 CPUs, in the control group /jobs/ours, with no other limit."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(cpu_count, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpu_count, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("0::/jobs/ours\n")
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"jobs/ours/cpu.max": "max 100000"}, 8),
        ({"jobs/ours/cpu.max": "250000 100000"}, 3),
        ({"jobs/ours/cpu.max": "400000 100000", "jobs/cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_quotas(cgroup_root, files, expected):
    for name, text in files.items():
        (cgroup_root / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup_root / name).write_text(text + "\n")
    assert cpu_count.get_usable_cpu_count() == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads(cgroup_root, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert cpu_count.get_usable_cpu_count() == expected


def test_torchs_setting(cgroup_root, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(get_num_threads=lambda: 5))
    assert cpu_count.get_usable_cpu_count() == 5
