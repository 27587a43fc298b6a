"""How many threads this process should run."""

import math
import os
import sys
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def get_usable_cpu_count() -> int:
    """The minimum of the affinity mask, the container's quota, OMP_NUM_THREADS and torch's setting, if loaded."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _read_cpu_quotas(_CGROUPS, _MEMBERSHIP)
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        limits.append(int(requested))
    # Another thread may still be importing torch.
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        limits.append(torch_threads())
    return min(limits)


@cache
def _read_cpu_quotas(root: Path, membership: Path) -> tuple[int, ...]:
    """The CPU quotas, rounded up, of this process's control groups and their parents, in cgroup v2 and v1."""
    quotas = []
    for line in _read_text_or_empty(membership).splitlines():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for directory in (group, *group.parents):
            v1_quota = _read_text_or_empty(root / "cpu" / directory / "cpu.cfs_quota_us") + _read_text_or_empty(
                root / "cpu" / directory / "cpu.cfs_period_us"
            )
            match (_read_text_or_empty(root / directory / "cpu.max") or v1_quota).split():
                case [quota, period] if quota.isdecimal():
                    quotas.append(math.ceil(int(quota) / int(period)))
    return tuple(quotas)


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
