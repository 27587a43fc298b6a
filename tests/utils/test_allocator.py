import platform
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import psutil
from edgeseg.utils.allocator import disable_heap_trimming
def measure_retained_blocks():
    before = psutil.Process().memory_info().rss
    len(b"x" * 2**26)
    return round((psutil.Process().memory_info().rss - before) / 2**26)
print(measure_retained_blocks(), disable_heap_trimming(), measure_retained_blocks())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has the settings")
def test_freed_memory_is_measure_retained_blocks():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], text=True)
    assert output.split() == ["0", "None", "1"]
