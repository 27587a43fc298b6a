"""Timing for benchmarks."""

import statistics
import sys
import time
from collections.abc import Callable


def measure_median_seconds(functions: dict[str, Callable[[], object]], repeats: int, warmup: int) -> dict[str, float]:
    """Return each function's median wall time over `repeats` calls, after `warmup` untimed calls.

    The calls are interleaved, so that a change in load or clock speed affects all functions equally.
    """
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(warmup + repeats):
        for name, function in functions.items():
            _synchronize_cuda()
            start = time.perf_counter()
            function()
            _synchronize_cuda()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warmup:]) for name, times in seconds.items()}


def _synchronize_cuda() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
